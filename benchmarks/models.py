"""The networks of the layered cases. Each takes a sample's shape, and Splitters mark states."""

from itertools import pairwise

import deepity as dp

ACTIVATIONS = {"tanh": dp.TanH(), "relu": dp.ReLU(), "gelu": dp.GeLU(), "silu": dp.SiLU()}
NORMS = {"layer": dp.LayerNorm, "rms": dp.RMSNorm, "group": lambda: dp.GroupNorm(2)}
POOLS = {"max": dp.MaxPool(2), "mean": dp.AvgPool(2)}


def mlp(shape, classes, widths, activation="tanh", norm=None):
    layers = [dp.Linear(shape[0], widths[0])]
    for number, sizes in enumerate(pairwise([*widths, classes]), 1):
        layers += [dp.Splitter(f"h{number}"), *_activated(activation, norm), dp.Linear(*sizes)]
    return layers


def conv_pairs(shape, classes, widths):
    blocks = [[_conv(width, 3, stride), dp.ReLU()] for width in widths for stride in (2, 1)]
    return _classifier(blocks, widths[-1], classes)


def pooled(shape, classes, widths, kernel, pool, activation, norm=None):
    blocks = [[_conv(n, kernel), *_activated(activation, norm), POOLS[pool]] for n in widths]
    return _classifier(blocks, widths[-1], classes)


def separable(shape, classes, widths, kernel, activation):
    """After a stem, each block is a depthwise convolution and then a pointwise one."""
    f = ACTIVATIONS[activation]
    blocks = [[_conv(m, kernel, 2, groups=m), f, _conv(n, 1), f] for m, n in pairwise(widths)]
    return _classifier([[_conv(widths[0], 3, 2), f], *blocks], widths[-1], classes)


def vgg7(shape, classes):
    return dp.models.vgg7(classes, shape[1:])


def resnet(shape, classes, widths):
    return dp.models.resnet(classes, widths, blocks=1)


def resnet18(shape, classes):
    def normalised(*sizes):
        return _conv(*sizes, bias=False), dp.BatchNorm()

    blocks = [[*normalised(64, 7, 2), dp.ReLU(), dp.MaxPool(3, 2, 1)]]
    for before, width in pairwise([64, 64, 64, 128, 128, 256, 256, 512, 512]):
        stride = width // before
        skip = dp.Sequential(*normalised(width, 1, stride)) if stride > 1 else None
        branch = *normalised(width, 3, stride), dp.ReLU(), *normalised(width, 3)
        blocks.append([dp.Residual(*branch, skip=skip), dp.ReLU()])
    return _classifier(blocks, 512, classes)


def vit(shape, classes, patch, width, heads, blocks):
    return dp.models.vit(classes, patch, width, heads, blocks)


def transformer(shape, classes, width, heads, blocks):
    return dp.models.transformer(classes, width, heads, blocks)


def fabricpc_transformer(shape, classes, width, heads, blocks):
    """The same products, with states where FabricPC has them: a third is inside each MLP."""
    graph, stream = dp.Graph().node("input", shape), "embedded"
    graph.node(stream, (*shape, width)).connect("input", stream, dp.Embedding(classes, width))
    for number in range(blocks):
        mixed, inner, out = (f"{name}{number}" for name in ("mixed", "inner", "out"))
        graph.node(mixed, (*shape, width)).node(inner, (*shape, 4 * width))
        graph.node(out, (*shape, width))
        graph.connect(stream, mixed, dp.Residual(dp.LayerNorm(), dp.Attention(heads, causal=True)))
        graph.connect(mixed, inner, dp.LayerNorm(), dp.Linear(width, 4 * width), dp.GeLU("tanh"))
        graph.connect(inner, out, dp.Linear(4 * width, width)).connect(mixed, out)
        stream = out
    graph.node("output", (*shape, classes))
    return graph.connect(stream, "output", dp.Linear(width, classes))


def recurrent(shape, classes, cell, width):
    if cell == "ConvLSTM":
        return _classifier([[dp.ConvLSTM(width, 3)]], width, classes)
    return [getattr(dp, cell)(width), dp.Splitter("h1"), dp.Linear(width, classes)]


def _activated(activation, norm):
    return [*([NORMS[norm]()] if norm else []), ACTIVATIONS[activation]]


def _conv(channels, side, stride=1, **options):
    return dp.Convolution(channels, side, side, stride, stride, side // 2, side // 2, **options)


def _classifier(blocks, channels, classes):
    layers = [x for i, block in enumerate(blocks, 1) for x in (*block, dp.Splitter(f"h{i}"))]
    return [*layers, dp.GlobalAvgPool(), dp.Linear(channels, classes)]
