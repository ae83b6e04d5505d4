"""From archived episodes to a better model in the running cell."""
