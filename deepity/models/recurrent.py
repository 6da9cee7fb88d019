"""Published feedback models of the visual cortex, as networks ready to `configure`."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from deepity.compiler.trace import ops
from deepity.compiler.trace.images import Sizes, pair
from deepity.errors import shape_of
from deepity.graphs.graph import Graph
from deepity.layers import (
    Bias,
    ConvLSTM,
    Convolution,
    Function,
    GlobalAvgPool,
    GroupNorm,
    HardTanH,
    Layer,
    Linear,
    MaxPool,
    RectifiedErrors,
    ReLU,
    Upsample,
)
from deepity.networks.feedback import FeedbackChain, FeedbackTree
from deepity.rules.energies import Sparse

CORNET_AREAS = {"V1": 64, "V2": 128, "V4": 256, "IT": 512}


def cornet_rt(classes: int = 1000, size: Sizes = 224, **keywords: Any) -> FeedbackTree:
    """CORnet-RT (Kubilius et al., 2018) for colour images of this size.

    Its areas are "V1", "V2", "V4" and "IT". The readout takes a timestep of its own, so the
    paper's five are six here, which is the default. `keywords` go to the network.
    """
    sides = pair("size", size)
    graph, below = _with_clock(Graph().node("input", (3, *sides))), "input"
    for area, channels in CORNET_AREAS.items():
        kernel, stride = (7, 4) if area == "V1" else (3, 2)
        sides = ((sides[0] - 1) // stride + 1, (sides[1] - 1) // stride + 1)
        shape, arriving, summed = (channels, *sides), f"{area}.input", f"{area}.sum"
        graph.node(arriving, shape, "mul", state=False).node(summed, shape, state=False)
        graph.node(area, shape)
        graph.connect(
            below, arriving, _convolution(channels, kernel, stride), GroupNorm(32), ReLU()
        )
        if area != "V1":
            graph.connect("begun", arriving, delay=1)
        graph.connect(arriving, summed).connect(area, summed, feedback=True)
        graph.connect(summed, area, _convolution(channels, bias=False), GroupNorm(32), ReLU())
        below = area
    graph.node("output", classes).connect(
        below, "output", GlobalAvgPool(), Linear(channels, classes)
    )
    return FeedbackTree(graph, inputs="input", outputs="output", **keywords)


def prednet(
    shape: Sequence[int], channels: Sequence[int] = (48, 96, 192), **keywords: Any
) -> FeedbackChain:
    """PredNet (Lotter et al., 2017) for frames of this (channels, height, width), from 0 to 1.

    `channels` are those of the layers above the frame's own. Layer l has the nodes "R<l>", "P<l>"
    and "E<l>". The output, "P0", is the prediction of each frame from those before it. The loss is
    the mean of "E0" after the first frame, and needs no Y.

    A frame that equals its prediction leaves no error, so to feed the predictions back from step t
    on, give `interventions=[Clamp("E0", 0, at=slice(t, None))]`. `keywords` go to the network.
    """
    frame, widths = shape_of("shape", shape), shape_of("channels", channels)
    if len(frame) != 3 or any(side % 2 ** len(widths) for side in frame[1:]):
        raise ValueError(
            f"shape must be (channels, height, width), with sides that can be halved {len(widths)} "
            f"times, not {frame}."
        )
    graph, widths = _with_clock(Graph().node("input", frame)), (frame[0], *widths)
    for level, width in enumerate(widths):
        sides, above = [side >> level for side in frame[1:]], sum(widths[level + 1 : level + 2])
        graph.node(f"R{level}.input", (2 * width + above, *sides), "concat", state=False)
        graph.node(f"R{level}", (width, *sides)).node(f"P{level}", (width, *sides))
        graph.node(f"E{level}", (2 * width, *sides), "concat", RectifiedErrors())
    for level, width in enumerate(widths):
        r, p, e = (f"{letter}{level}" for letter in "RPE")
        graph.connect(e, f"{r}.input", feedback=True)
        if level + 1 < len(widths):
            graph.connect(f"R{level + 1}", f"{r}.input", Upsample(2))
        graph.connect(f"{r}.input", r, ConvLSTM(width, 3, hard_gates=True))
        graph.connect(r, p, *_rectified(width), *[HardTanH()] * (not level)).connect(p, e)
        if level:
            graph.connect(f"E{level - 1}", e, *_rectified(width), MaxPool(2))
        else:
            graph.connect("input", e)
    errors = graph.nodes["E0"].shape
    graph.node("loss", errors, "mul", prior=Sparse(1 / math.prod(errors), width=1e-12))
    graph.connect("E0", "loss").connect("begun", "loss", delay=1)
    return FeedbackChain(graph, inputs="input", outputs="P0", **keywords)


def _with_clock(graph: Graph) -> Graph:
    """Read with a delay of 1, "begun" is 0 at the first timestep and then 1, the cosine of 0."""
    return graph.node("zero", 1).node("begun", 1).connect("zero", "begun", Function(ops.cos))


def _rectified(channels: int) -> list[Layer]:
    """The bias starts at 0, since a random one can silence a frame's only channel for good."""
    return [_convolution(channels, bias=False), Bias(), ReLU()]


def _convolution(channels: int, kernel: int = 3, stride: int = 1, bias: bool = True) -> Convolution:
    return Convolution(channels, kernel, kernel, stride, stride, kernel // 2, kernel // 2, bias)
