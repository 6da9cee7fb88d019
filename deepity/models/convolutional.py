"""Published convolutional networks, as lists of layers whose Splitters mark the states."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import product

from deepity.compiler.trace.images import Sizes, pair
from deepity.errors import one_of, whole_number
from deepity.graphs.sequences import stream_shapes
from deepity.graphs.splitters import Item, Merger, Splitter
from deepity.layers import (
    BatchNorm,
    Convolution,
    ConvolutionTranspose,
    Flatten,
    GeLU,
    GlobalAvgPool,
    GlobalMaxPool,
    HardTanH,
    Layer,
    Linear,
    LocalResponseNorm,
    MaxPool,
    ReLU,
    Residual,
    Sequential,
    TanH,
)

SPOERER_NAMES = ("B", "B-K", "B-F", "BL", "BT", "BLT")


def lenet5(classes: int = 10) -> list[Item]:
    """LeNet-5 (LeCun et al., 1998) for 28x28 images, with max pools and a linear readout."""
    return _lenet5(classes, [], [])


def lenet5_feedback(classes: int = 10) -> list[Item]:
    """`lenet5`, in which s4 feeds back to s2 and c5 to s4, each over its receptive field."""
    from_s4 = Merger("s4", ConvolutionTranspose(6, 6, 6, 2, 2, bias=False))
    from_c5 = Merger("c5", ConvolutionTranspose(16, 5, 5, bias=False))
    return _lenet5(classes, [from_s4], [from_c5])


def vgg5(classes: int = 10, size: Sizes = 32) -> list[Item]:
    """PCX's VGG-5 (Pinchetti et al., arXiv:2407.01163) for images of this size."""
    return _vgg(["128p", "256p", "512p", "512p"], classes, size, GeLU())


def vgg7(classes: int = 200, size: Sizes = 56) -> list[Item]:
    """PCX's VGG-7 for images of this size."""
    return _vgg(["128p", "128", "256p", "256v", "512p", "512v"], classes, size, HardTanH())


def resnet(classes: int = 10, widths: Sequence[int] = (16, 32, 64), blocks: int = 3) -> list[Item]:
    """The CIFAR ResNet of He et al. (arXiv:1512.03385), with a state after every block.

    Each width has `blocks` blocks of two convolutions, so the default is ResNet-20. From one width
    to the next the image is halved, and the shortcut is a 1x1 convolution.
    """

    def normalised(width: int, side: int, stride: int = 1) -> tuple[Layer, Layer]:
        pad = side // 2
        return Convolution(width, side, side, stride, stride, pad, pad, bias=False), BatchNorm()

    layers: list[Item] = [*normalised(widths[0], 3), Splitter("stem"), ReLU()]
    for stage, block in product(range(len(widths)), range(whole_number("blocks", blocks))):
        width, stride = widths[stage], 2 if stage and not block else 1
        skip = Sequential(*normalised(width, 1, stride)) if stride > 1 else None
        residual = Residual(*normalised(width, 3, stride), ReLU(), *normalised(width, 3), skip=skip)
        layers += [residual, Splitter(f"block{stage + 1}_{block + 1}"), ReLU()]
    return [*layers, GlobalAvgPool(), Linear(widths[-1], classes)]


def spoerer(name: str, classes: int = 10, size: Sizes = 32) -> list[Item]:
    """A network of Spoerer, McClure and Kriegeskorte (2017), for images of this size.

    "B" is bottom-up only; "B-K" has 5x5 kernels and "B-F" twice the maps. "BL" adds lateral
    connections, "BT" top-down ones, and "BLT" both.
    """
    one_of("network", name, SPOERER_NAMES)
    maps, side = 64 if name == "B-F" else 32, 5 if name == "B-K" else 3
    # The pool drops the last pixel of an odd side, which less cropping brings back.
    pad_h, pad_w = (1 - pixels % 2 for pixels in pair("size", size))
    downward = ConvolutionTranspose(maps, 3, 3, 2, 2, pad_h, pad_w, False, (pad_h, pad_w))
    # The paper's alpha of 1e-4 scales the sum over five maps; this layer's scales their mean.
    normalise = LocalResponseNorm(5, alpha=5e-4, beta=0.5)

    def layer(state: str, *from_above: Merger) -> list[Item]:
        upward = Convolution(maps, side, side, pad_h=side // 2, pad_w=side // 2)
        lateral = Convolution(maps, 3, 3, pad_h=1, pad_w=1, bias=False)
        sideways = [Merger(state, lateral)] if "L" in name else []
        return [upward, *sideways, *from_above, ReLU(), normalise, Splitter(state)]

    top_down = [Merger("h2", downward)] if "T" in name else []
    return [
        *layer("h1", *top_down),
        MaxPool(2),
        *layer("h2"),
        GlobalMaxPool(),
        Linear(maps, classes),
    ]


def _lenet5(classes: int, to_s2: list[Item], to_s4: list[Item]) -> list[Item]:
    return [
        *(Convolution(6, 5, 5, pad_h=2, pad_w=2), MaxPool(2), *to_s2, TanH(), Splitter("s2")),
        *(Convolution(16, 5, 5), MaxPool(2), *to_s4, TanH(), Splitter("s4")),
        *(Convolution(120, 5, 5), TanH(), Splitter("c5")),
        *(Flatten(), Linear(120, 84), TanH(), Splitter("f6")),
        Linear(84, classes),
    ]


def _vgg(blocks: list[str], classes: int, size: Sizes, activation: Layer) -> list[Item]:
    """A block is its channels, then "p" if it is pooled or "v" if it is not padded."""
    layers: list[Item] = []
    for number, block in enumerate(blocks, start=1):
        pad = 0 if "v" in block else 1
        layers += [Convolution(int(block.rstrip("pv")), 3, 3, pad_h=pad, pad_w=pad), activation]
        layers += [MaxPool(2)] if "p" in block else []
        layers.append(Splitter(f"h{number}"))
    layers.append(Flatten())
    (features,) = stream_shapes(layers, (3, *pair("size", size)))[-1]
    return [*layers, Linear(features, classes)]
