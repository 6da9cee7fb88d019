"""Feedback networks: states are overwritten at each timestep, and learn through time."""
