"""Layers: forward maths and initial weights."""

from deepity.layers.activations import (
    Function,
    Gain,
    GeLU,
    HardTanH,
    LeakyReLU,
    ReLU,
    Sigmoid,
    SiLU,
    Softmax,
    Softplus,
    TanH,
)
from deepity.layers.base import Layer, Parameter
from deepity.layers.bias import Bias
from deepity.layers.blocks import Residual, Sequential
from deepity.layers.cells import GRU, LSTM, ConvLSTM, RectifiedErrors
from deepity.layers.constraints import L1, Sign
from deepity.layers.convolutions import Convolution, Convolution1D, ConvolutionTranspose
from deepity.layers.dropout import Dropout
from deepity.layers.imported import Imported
from deepity.layers.linear import Linear
from deepity.layers.norms import BatchNorm, GroupNorm, LayerNorm, RMSNorm
from deepity.layers.pools import (
    AvgPool,
    GlobalAvgPool,
    GlobalMaxPool,
    LocalResponseNorm,
    MaxPool,
    Upsample,
)
from deepity.layers.reshaping import Flatten, Reshape
from deepity.layers.shared import Shared
from deepity.layers.tokens import Attention, Embedding, Patches, PositionEmbedding, TokenMean

__all__ = [
    "GRU",
    "L1",
    "LSTM",
    "Attention",
    "AvgPool",
    "BatchNorm",
    "Bias",
    "ConvLSTM",
    "Convolution",
    "Convolution1D",
    "ConvolutionTranspose",
    "Dropout",
    "Embedding",
    "Flatten",
    "Function",
    "Gain",
    "GeLU",
    "GlobalAvgPool",
    "GlobalMaxPool",
    "GroupNorm",
    "HardTanH",
    "Imported",
    "Layer",
    "LayerNorm",
    "LeakyReLU",
    "Linear",
    "LocalResponseNorm",
    "MaxPool",
    "Parameter",
    "Patches",
    "PositionEmbedding",
    "RMSNorm",
    "ReLU",
    "RectifiedErrors",
    "Reshape",
    "Residual",
    "Sequential",
    "Shared",
    "SiLU",
    "Sigmoid",
    "Sign",
    "Softmax",
    "Softplus",
    "TanH",
    "TokenMean",
    "Upsample",
]
