"""Made the files in version_2/, which hold what is new since version 1. Do not run it to mend a
test: it never overwrites a file, and a new case needs a new name.

    python -m tests.checkpoints.make_version_2
"""

from dataclasses import dataclass

import numpy as np

import deepity as dp
from tests.checkpoints.kept import Kept, three_samples


@dataclass(frozen=True)
class Averaged(dp.Rule):
    """It keeps an array between batches."""

    share: float

    def variables(self, graph):
        return {"mean": (2, 3)}

    def learn(self, net):
        gradients = net.settle().gradients()
        net.kept["mean"] = self.share * net.kept["mean"] + gradients["0.weight"]
        return gradients | {"0.weight": net.kept["mean"]}


@dataclass(frozen=True)
class Damped(dp.Solver):
    factor: float

    def displacement(self, move, pull):
        return self.factor * move.rate * pull


def fading(node, step):
    return 0.1 / (1 + step)


# The interpreter compiles nothing, which keeps the tests quick.
def interpreted(*layers, **keywords):
    return dp.PCN(*layers, fuse=False, **keywords)


def stack(depth):
    return dp.Linear(3, 2), *(x for _ in range(depth) for x in (dp.TanH(), dp.Linear(2, 2)))


def dense():
    return interpreted(*stack(2))


def images():
    return interpreted(
        dp.Convolution(2, 2, 2, bias=False, dilation=2, groups=2),
        dp.BatchNorm(1e-3, 0.2),
        *(dp.SiLU(), dp.Upsample(2), dp.Dropout(0.25)),
        dp.Residual(dp.GroupNorm(1, 1e-3), dp.Softplus(), skip=dp.Gain(0.5)),
        dp.Sequential(dp.GlobalAvgPool(), dp.Linear(2, 2)),
        input_shape=(2, 4, 4),
    )


def patches():
    return interpreted(
        *(dp.Patches(2, 2), dp.Convolution1D(3, 2, pad=1), dp.Softmax(), dp.RMSNorm(1e-3)),
        *(dp.TokenMean(), dp.Linear(3, 2)),
        input_shape=(1, 2, 4),
    )


def tokens():
    g = dp.Graph().node("x", 3).node("h", (3, 4)).node("y", (3, 2), energy=dp.CrossEntropy(-1))
    g.connect("x", "h", dp.Embedding(2, 4), dp.PositionEmbedding(), dp.LayerNorm(1e-3))
    attention = dp.Attention(2, causal=True, rotary=True, dropout=0.25)
    g.connect("h", "y", attention, dp.GeLU("tanh"), dp.Linear(4, 2))
    return interpreted(g, inputs="x", outputs="y")


def cells():
    g = dp.Graph().node("x", (1, 2, 2)).node("seen", (1, 2, 2)).node("gru", 2).node("lstm", 2)
    g.node("slow", 2, tau="learned", initial="learned", noise_std=0.1, prior=dp.Sparse())
    g.node("errors", 2, "concat", dp.RectifiedErrors()).node("y", 2, tau=np.array([1.5, 2]))
    g.connect("x", "seen", dp.ConvLSTM(1, 1, hard_gates=True))
    g.connect("seen", "gru", dp.Flatten(), dp.GRU(2)).connect("gru", "lstm", dp.LSTM(2))
    g.connect("lstm", "slow", dp.Bias()).connect("slow", "errors").connect("errors", "y")
    return dp.FeedbackChain(g, inputs="x", outputs="y", fuse=False)


def constrained():
    g = dp.Graph().node("x", 3).node("a", 2, prox=dp.L1(0.01)).node("b", 3, prox="nonnegative")
    g.node("c", 2).node("y", 2).connect("x", "a", dp.Shared("w", dp.Linear(3, 2)))
    g.connect("a", "b", dp.Shared("w", dp.Linear(2, 3), transpose=True))
    g.connect("b", "c", dp.Linear(3, 2, constraint=dp.Sign([1, -1, 0])))
    g.connect("c", "y", dp.Linear(2, 2, constraint="unit_columns"))
    return interpreted(g, inputs="x", outputs="y")


def encoded():
    g = dp.Graph().node("x", 3).node("h", 2, prior="gaussian").node("y", 2)
    g.connect("x", "h", dp.Linear(3, 2), weight=0).connect("h", "y", dp.Linear(2, 2))
    return interpreted(g.connect("h", "x", dp.Linear(2, 3), feedback=True), inputs="x", outputs="y")


def imported():
    """What `from_torch` writes down, spelled out so that these tests need no PyTorch."""
    calls = (
        ("a:0", "linear", (("value", "x"), ("value", "/a.weight")), ()),
        (":1", "getitem", (("value", "a:0"), ("tuple", ("...",), ("slice", 1, None, None))), ()),
        (":2", "mul", (("value", ":1"), np.array([0.5])), ()),
        (":3", "cat", (("tuple", ("value", ":1"), ("value", ":2")),), (("dim", 1),)),
    )
    layer = dp.Imported(("x",), calls, ((("a.weight", "tied.weight"), (2, 3), True),))
    g = dp.Graph().node("x", 3).node("y", 2).connect("x", "y", layer)
    return interpreted(g, inputs="x", outputs="y")


# Each is a function that builds the network, and the arguments of its `configure`.
CASES = {
    "images": (images, {"clip_norm": 0.5, "use_cross_entropy": True}),
    "patches": (patches, {"optimizer": "sgd", "solver": dp.MomentumSolver(0.5)}),
    "tokens": (tokens, {"optimizer": "sgd", "solver": dp.GradientSolver()}),
    "cells": (cells, {"init": "forward"}),
    "constrained": (
        constrained,
        {
            "inference_rate": {"a": 0.1, "b": 0.2, "c": 0.05, "y": 0.1},
            "precision": {"b": 2.0},
            "rate_scales": {"c->y": 0.5},
        },
    ),
    "imported": (imported, {}),
    "deep": (lambda: dp.PCN(*stack(7)), {"inference_rate": 0.02}),
    "alm": (dense, {"rule": dp.AugmentedLagrangian(2.0, 0.5), "solver": dp.NesterovSolver(0.5)}),
    "ep": (dense, {"rule": dp.EquilibriumPropagation(0.2, "random_sign")}),
    "monte_carlo": (dense, {"rule": dp.MonteCarlo(3), "noise": 0.1}),
    "forward_update": (dense, {"rule": dp.ForwardUpdate(), "solver": dp.AdamSolver(0.8, 0.9)}),
    "fixed_prediction": (dense, {"rule": dp.FixedPrediction()}),
    "z_il": (dense, {"rule": dp.ZIL()}),
    "hybrid": (encoded, {"rule": dp.Hybrid(), "solver": "nesterov"}),
    "own": (dense, {"rule": Averaged(0.5), "solver": Damped(0.5), "inference_rate": fading}),
}


def configured(name):
    build, options = CASES[name]
    return build().configure(seed=0, learning_rate=0.01, **options)


def data(name, net, rng):
    return rng.integers(2, size=(2, 3, 3)) if name == "tokens" else three_samples(name, net, rng)


VERSION_2 = Kept(2, configured, [Averaged, Damped, fading])

if __name__ == "__main__":
    VERSION_2.make_missing(CASES, data)
