"""Cases whose every link is one product. Unless it says otherwise, a case is a training step in
float32, with squared error, AdamW and the tree schedule."""

import math
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import numpy as np

INFERENCE_RATE, LEARNING_RATE, WEIGHT_DECAY = 0.05, 1e-4, 1e-2
FEEDBACK_RATE, PRECISION_RATE, MOMENTUM, NUDGE, NOISE = 1e-3, 0.01, 0.9, 0.5, 0.01
SOLVER_EPS = 1e-4  # of Adam on the states. A smaller one turns rounding errors into whole steps
FIT_BATCHES = 8  # in the epoch that a case of `fit` times


class Conv(NamedTuple):
    channels: int
    kernel: int = 3
    stride: int = 1

    @property
    def padding(self):
        return self.kernel // 2


class Link(NamedTuple):
    """An activation (none from the input), then a convolution or, without one, a dense layer."""

    source: int
    target: int
    conv: Conv | None = None


@dataclass(frozen=True)
class Case:
    """With `convs`, `widths[0]` is the image's shape, and the dense layers follow them."""

    name: str
    widths: tuple
    activation: str
    batch: int
    steps: int
    floor: float | None = None  # times the fastest peer
    convs: tuple[Conv, ...] = ()
    schedule: str = "tree"
    rule: str = "pc"
    cyclic: bool = False  # each hidden layer is also predicted by the one above it
    call: str = "train_step"
    inference_rate: float = INFERENCE_RATE
    activation_last: bool = False  # in each hidden prediction, rather than first

    @property
    def is_plain_dense_step(self):
        kind = self.convs, self.schedule, self.rule, self.cyclic, self.call
        return kind == ((), "tree", "pc", False, "train_step")

    @property
    def has_images(self):
        return bool(self.convs)

    @property
    def shapes(self):
        shapes = [self.widths[0] if self.convs else (self.widths[0],)]
        for conv in self.convs:
            sizes = (
                (n + 2 * conv.padding - conv.kernel) // conv.stride + 1 for n in shapes[-1][1:]
            )
            shapes.append((conv.channels, *sizes))
        return shapes + [(width,) for width in self.widths[1:]]

    @property
    def links(self):
        nodes = range(len(self.shapes))
        convs = dict(enumerate(self.convs))
        links = [Link(a, b, convs.get(a)) for a, b in pairwise(nodes)]
        return links + [Link(b, a) for a, b in pairwise(nodes[1:-1]) if self.cyclic]

    def weight_shape(self, link):
        source, target = self.shapes[link.source], self.shapes[link.target]
        if link.conv:
            return target[0], source[0], link.conv.kernel, link.conv.kernel
        return target[0], math.prod(source)

    def data(self):
        rng, rows = (
            np.random.default_rng(0),
            self.batch * (FIT_BATCHES if self.call == "fit" else 1),
        )
        X = rng.random((rows, *self.shapes[0]), np.float32)
        if self.rule == "cross_entropy":
            return X, np.eye(self.widths[-1], dtype=np.float32)[
                rng.integers(self.widths[-1], size=rows)
            ]
        return X, rng.uniform(-1, 1, (rows, self.widths[-1])).astype(np.float32)

    def weights(self):
        """Each link's weight, in PyTorch's layout, and bias."""
        rng, weights = np.random.default_rng(1), []
        for link in self.links:
            shape = self.weight_shape(link)
            std = (2 / (shape[0] + shape[1]) / math.prod(shape[2:])) ** 0.5
            std *= 0.3 if link.source > link.target else 1
            std = 1 if self.rule == "alm" else std  # which has muPC's multipliers
            weights.append(
                (rng.normal(0, std, shape).astype(np.float32), np.zeros(shape[0], np.float32))
            )
        return weights

    def flops(self):
        """In the products of a plain step, less those on errors that are still zero."""
        first, *rest = (
            math.prod(self.weight_shape(link)) * math.prod(self.shapes[link.target][1:])
            for link in self.links
        )
        waits = (len(self.shapes) - 1 - link.target for link in self.links[1:])
        passes = (3 + 2 * max(0, self.steps - wait) for wait in waits)
        return (
            2
            * self.batch
            * (2 * first + sum(n * size for n, size in zip(passes, rest, strict=True)))
        )


CONVS = Conv(32), Conv(64, 3, 2), Conv(128, 3, 2)
FEEDBACK = {"rule": "through_time", "cyclic": True}  # with a loss at the last timestep

# The geometric mean is over these.
PLAIN_CASES = [
    Case("headline", (784, 512, 512, 10), "sigmoid", 250, 20, 1.25),
    Case("small", (784, 128, 10), "tanh", 64, 50, 2.5),
    Case("sine", (1, 32, 32, 1), "tanh", 32, 20, 3),
    Case("online", (784, 256, 256, 10), "tanh", 1, 20, 1.8),
    Case("deep", (784, *[128] * 30, 10), "tanh", 64, 32, 2.5),
    Case("funnel", (784, 512, 256, 64, 10), "tanh", 256, 20, 1.4),
    Case("wide", (3072, 2048, 2048, 10), "tanh", 256, 8, 1.25),
    Case("conv", ((3, 32, 32), 10), "relu", 64, 8, 2.5, CONVS),
]
MEAN_FLOORS = {"avx2": 2, "avx512": 2.6, "amx": 2.6}
CASES = {
    case.name: case
    for case in [
        *PLAIN_CASES,
        Case("dkp", (784, 512, 10), "sigmoid", 1000, 2, 1.2, rule="direct"),
        Case(
            "feedback-chain", (*[128] * 11, 10), "tanh", 64, 20, 1.7, schedule="chain", **FEEDBACK
        ),
        Case("feedback-tree", (*[128] * 11, 10), "tanh", 64, 20, 1.5, **FEEDBACK),
        Case("alm", (784, *[32] * 127, 10), "relu", 64, 256, 3, rule="alm", inference_rate=0.2),
    ]
}
