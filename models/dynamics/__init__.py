"""Is the robot moving as it should?"""
