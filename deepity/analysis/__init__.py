"""Looking into a network: its summary, its response to a disturbance, and how it is learning."""
