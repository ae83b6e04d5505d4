"""Which slot is the hand going to?"""
