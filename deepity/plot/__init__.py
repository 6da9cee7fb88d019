"""Pictures of networks and of what they do. They need matplotlib, the extra `plot`.

Each function draws on `ax`, or on a new figure, and returns the axes.
"""

from deepity.plot.diagrams import graph, matrix, schedule
from deepity.plot.results import activity, energy, flow, history, images

__all__ = ["activity", "energy", "flow", "graph", "history", "images", "matrix", "schedule"]
