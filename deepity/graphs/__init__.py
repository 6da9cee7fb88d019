"""A network's topology, and the schedules that run it in time."""

from deepity.graphs.graph import Graph
from deepity.graphs.splitters import Merger, Splitter

__all__ = ["Graph", "Merger", "Splitter"]
