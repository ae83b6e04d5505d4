"""How does the co-carried table tilt, and which move levels it?"""
