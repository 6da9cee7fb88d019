"""Predictive coding networks and feedback networks, compiled for the CPU and the GPU."""

import importlib
from types import ModuleType
from typing import TYPE_CHECKING

from deepity import ops as ops
from deepity.analysis.diagnosis import Diagnosis as Diagnosis
from deepity.analysis.response import Response as Response
from deepity.backends.interpreter import ArrayBackend as ArrayBackend
from deepity.checkpoints.files import CheckpointError as CheckpointError
from deepity.errors import DivergenceError as DivergenceError
from deepity.graphs import *
from deepity.interop import from_torch as from_torch
from deepity.layers import *
from deepity.networks.feedback import FeedbackChain as FeedbackChain
from deepity.networks.feedback import FeedbackNet as FeedbackNet
from deepity.networks.feedback import FeedbackTree as FeedbackTree
from deepity.networks.network import load as load
from deepity.networks.pcn import PCN as PCN
from deepity.networks.presets import *
from deepity.optimizers import *
from deepity.rules import *
from deepity.runtime.ranks import mpi_rank as mpi_rank
from deepity.runtime.settled import Settled as Settled
from deepity.training import *

if TYPE_CHECKING:
    from deepity import datasets as datasets
    from deepity import models as models
    from deepity import plot as plot
else:
    _OURS = (
        x for x, value in list(globals().items()) if "deepity" in getattr(value, "__module__", "")
    )
    __all__ = ["ops", *_OURS]

__version__ = "0.1.0"


def __getattr__(name: str) -> ModuleType:
    """These load on first use, which keeps `import deepity` quick."""
    if name in ("datasets", "models", "plot", "sklearn"):
        return importlib.import_module(f"deepity.{name}")
    raise AttributeError(f"module 'deepity' has no attribute {name!r}")
