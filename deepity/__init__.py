"""Predictive coding networks and feedback networks, compiled for the CPU and the GPU."""

import importlib
from types import ModuleType
from typing import TYPE_CHECKING

from deepity import ops
from deepity.analysis.diagnosis import Diagnosis
from deepity.analysis.response import Response
from deepity.backends.interpreter import ArrayBackend
from deepity.checkpoints import CheckpointError
from deepity.errors import DivergenceError
from deepity.graphs import Graph, Merger, Splitter
from deepity.layers import (
    AvgPool,
    Convolution,
    ConvolutionTranspose,
    Flatten,
    Function,
    GeLU,
    GlobalMaxPool,
    HardTanH,
    Layer,
    LeakyReLU,
    Linear,
    LocalResponseNorm,
    MaxPool,
    Parameter,
    ReLU,
    Reshape,
    Sigmoid,
    TanH,
)
from deepity.networks.feedback import FeedbackChain, FeedbackNet, FeedbackTree
from deepity.networks.network import load
from deepity.networks.pcn import PCN
from deepity.networks.presets import (
    DKPPCN,
    ConvolutionalPCN,
    FullPCN,
    GaussSeidelPCN,
    SequentialPCN,
    SimpleConvolutionalPCN,
    SimplePCN,
)
from deepity.optimizers import SGD, Adam, AdamW, Optimizer
from deepity.rules import (
    Bernoulli,
    CrossEntropy,
    Energy,
    Gaussian,
    Sparse,
)
from deepity.runtime.ranks import mpi_rank
from deepity.runtime.settled import Settled
from deepity.training import CosineDecay, LinearDecay, Source, StepDecay

if TYPE_CHECKING:
    from deepity import datasets as datasets
    from deepity import models as models
    from deepity import plot as plot

__version__ = "0.1.0"

__all__ = [
    "DKPPCN",
    "PCN",
    "SGD",
    "Adam",
    "AdamW",
    "ArrayBackend",
    "AvgPool",
    "Bernoulli",
    "CheckpointError",
    "Convolution",
    "ConvolutionTranspose",
    "ConvolutionalPCN",
    "CosineDecay",
    "CrossEntropy",
    "Diagnosis",
    "DivergenceError",
    "Energy",
    "FeedbackChain",
    "FeedbackNet",
    "FeedbackTree",
    "Flatten",
    "FullPCN",
    "Function",
    "GaussSeidelPCN",
    "Gaussian",
    "GeLU",
    "GlobalMaxPool",
    "Graph",
    "HardTanH",
    "Layer",
    "LeakyReLU",
    "Linear",
    "LinearDecay",
    "LocalResponseNorm",
    "MaxPool",
    "Merger",
    "Optimizer",
    "Parameter",
    "ReLU",
    "Reshape",
    "Response",
    "SequentialPCN",
    "Settled",
    "Sigmoid",
    "SimpleConvolutionalPCN",
    "SimplePCN",
    "Source",
    "Sparse",
    "Splitter",
    "StepDecay",
    "TanH",
    "load",
    "mpi_rank",
    "ops",
]


def __getattr__(name: str) -> ModuleType:
    """These load on first use, which keeps `import deepity` quick."""
    if name in ("datasets", "models", "plot", "sklearn"):
        return importlib.import_module(f"deepity.{name}")
    raise AttributeError(f"module 'deepity' has no attribute {name!r}")
