"""Where will the arms be?"""
