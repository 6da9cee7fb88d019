"""A network's topology, and the schedules that run it in time."""

from deepity.graphs.graph import Graph
from deepity.graphs.interventions import Add, Clamp, Intervention, Scale
from deepity.graphs.splitters import Merger, Splitter

__all__ = ["Add", "Clamp", "Graph", "Intervention", "Merger", "Scale", "Splitter"]
