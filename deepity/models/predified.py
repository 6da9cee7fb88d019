"""Predictive dynamics for a network that was trained without them."""

from __future__ import annotations

import math
from dataclasses import replace
from itertools import pairwise
from typing import Any

from deepity.compiler.trace import ops
from deepity.compiler.trace.tensor import Shape
from deepity.errors import real_number
from deepity.graphs.graph import Graph
from deepity.layers import (
    Convolution,
    ConvolutionTranspose,
    Flatten,
    Function,
    Gain,
    Layer,
    Linear,
    Reshape,
    Shared,
)
from deepity.networks.feedback import FeedbackChain
from deepity.networks.network import Network
from deepity.networks.pretrained import refuse_rescaling, with_weights


def predify(
    net: Network[Any],
    forward: float = 0.4,
    feedback: float = 0.1,
    correction: float = 0.01,
    **keywords: Any,
) -> FeedbackChain:
    """A feed-forward network, frozen, with a decoder for each hidden state (Choksi et al., 2021).

    The first timestep is the forward pass. At each later one a state takes the share `forward` of
    its drive and `feedback` of its prediction from above, keeps the rest, and moves `correction`
    down the gradient of its own decoder's error. `fit(X, steps=1)` trains the decoders.
    `keywords` are those of the new network's constructor and of its `configure`.
    """
    wiring, old = net.wiring, net.graph
    stages = [name for name in wiring.states if name not in (*wiring.inputs, *wiring.outputs)]
    if old.feedback_edges or len(wiring.inputs) != 1 or not stages:
        raise ValueError("predify needs one input, a hidden state or more, and no feedback edges.")
    if real_number("forward", forward) + real_number("feedback", feedback) > 1:
        raise ValueError(f"The shares forward={forward} and feedback={feedback} exceed 1.")
    refuse_rescaling(net.options)

    graph = Graph()
    drives = {name: f"{name}.drive" for name in stages}
    for name, node in old.nodes.items():
        if name in drives:
            graph.node(name, node.shape)
            node = replace(node, name=drives[name], state=False)
        graph.node(**vars(node))
    for edge in old.edges.values():
        graph.add(replace(edge, target=drives.get(edge.target, edge.target)))
    # Read a timestep late, this is 0 at the first and then 1.
    graph.node("zero", 1).node("begun", 1).connect("zero", "begun", Function(ops.cos))

    for below, name in pairwise([*wiring.inputs, *stages]):
        shape, lower = wiring.shapes[name], wiring.shapes[below]
        drive, change, gated = drives[name], f"{name}.change", f"{name}.gated"
        prediction, error = f"{below}.prediction", f"{below}.error"
        decoder, back, reach = _decoder(f"{name}.decoder", shape, lower)
        graph.node(prediction, lower).connect(name, prediction, *decoder)
        graph.node(error, lower, prior="gaussian")
        graph.connect(prediction, error).connect(below, error, Gain(-1))

        from_above = feedback * (name != stages[-1])
        step = -real_number("correction", correction) * 2 / math.sqrt(reach)
        graph.node(change, shape, state=False).connect(drive, change, Gain(forward - 1))
        graph.connect(name, change, Gain(1 - forward - from_above), feedback=True)
        graph.connect(error, change, *back, Gain(step), feedback=True)
        if below in drives:
            graph.connect(prediction, f"{below}.change", Gain(feedback), feedback=True)
        graph.node(gated, shape, "mul", state=False).connect(change, gated)
        graph.connect("begun", gated, delay=1).connect(gated, name).connect(drive, name)

    kept = {"device": net.device, "dtype": net.dtype, "fuse": net.fuse}
    kept |= {"use_cross_entropy": net.options.use_cross_entropy}
    ends = {"inputs": wiring.inputs, "outputs": wiring.outputs}
    predified = with_weights(FeedbackChain, graph, net.state_dict(), **ends, **kept | keywords)
    predified.freeze(*old.edges)
    return predified


def _decoder(name: str, shape: Shape, lower: Shape) -> tuple[list[Layer], list[Layer], int]:
    """Its layers, those of its transpose, and how many of its outputs one unit affects."""
    if len(shape) == len(lower) == 3 and min(lower[1] - shape[1], lower[2] - shape[2]) >= 0:
        sides = list(zip(shape[1:], lower[1:], strict=True))
        strides = [(wide - 1) // (narrow - 1) if narrow > 1 else 1 for narrow, wide in sides]
        pads = [(stride + 1) // 2 for stride in strides]
        kernel = [
            wide + 2 * pad - (narrow - 1) * stride
            for (narrow, wide), stride, pad in zip(sides, strides, pads, strict=True)
        ]
        window: Any = *kernel, *strides, *pads
        down = Shared(name, ConvolutionTranspose(lower[0], *window))
        up = Shared(name, replace(Convolution(shape[0], *window), bias=False))
        return [down], [up], lower[0] * math.prod(kernel)
    units, outputs = math.prod(shape), math.prod(lower)
    down = Shared(name, Linear(units, outputs))
    up = Shared(name, Linear(outputs, units, bias=False), transpose=True)
    return [Flatten(), down, Reshape(lower)], [Flatten(), up, Reshape(shape)], outputs
