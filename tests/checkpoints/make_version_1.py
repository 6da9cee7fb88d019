"""Made the files in version_1/, which every later release must open. Do not run it to mend a test:
it never overwrites a file, and a new case needs a new name.

    python -m tests.checkpoints.make_version_1
"""

from dataclasses import dataclass

import numpy as np

import deepity as dp
from tests.checkpoints.kept import Kept


@dataclass(frozen=True)
class Gain(dp.Layer):
    offset: float

    def parameters(self, shape):
        return {"gain": dp.Parameter(shape, lambda rng, shape: np.ones(shape))}

    def forward(self, x, gain):
        return x * gain + self.offset


def gated(x, y):
    return x * dp.ops.sigmoid(y)


DENSE = dp.Linear(3, 2), dp.TanH(), dp.Linear(2, 2), dp.ReLU(), dp.Linear(2, 2)
RECURRENT = dp.Merger("s", dp.Linear(2, 3), op="mul"), *DENSE[:2], dp.Splitter("s"), DENSE[-1]
IMAGE_LAYERS = (
    *(dp.Convolution(2, 3, 2, 1, 2, 1, 0), dp.LocalResponseNorm(2), dp.MaxPool(2)),
    *(dp.ConvolutionTranspose(2, 2, 2, 2, 2, bias=False), dp.HardTanH(), dp.AvgPool(2)),
    *(dp.GlobalMaxPool(), dp.Flatten(), dp.Reshape(2), dp.Linear(2, 2)),
)


def graph():
    g = dp.Graph().node("x", 3).node("code", 2, prior=dp.Sparse())
    g.node("both", 5, merge="concat", state=False).node("h", 2, activation=dp.ops.tanh)
    g.node("bits", 2, energy=dp.Bernoulli()).node("y", 2, energy=dp.CrossEntropy())
    g.node("gate", 2, merge=gated, energy=dp.Gaussian())
    g.connect("x", "both").connect("code", "both", dp.Sigmoid())
    g.connect("both", "h", dp.Linear(5, 2, mask=np.eye(2, 5) == 0), name="masked")
    g.connect("h", "h", dp.Linear(2, 2, bias=False), delay=2)
    g.connect("h", "bits", dp.GeLU(), dp.Linear(2, 2))
    g.connect("h", "gate", Gain(0.5)).connect("bits", "gate", dp.LeakyReLU(0.2))
    g.connect("gate", "y", dp.Function(dp.ops.sin), dp.Linear(2, 2))
    g.connect("y", "h", dp.Linear(2, 2), feedback=True, error="down", weight=0.01)
    return dp.PCN(g, inputs="x", outputs="y", schedule="chain", dtype="float64")


# Each is a function that builds the network, and the arguments of its `configure`.
CASES = {
    "PCN": (graph, {"optimizer": dp.Adam(0.8, 0.9, 1e-6), "lmbda": 0.01}),
    "SimplePCN": (lambda: dp.SimplePCN([3, 2, 2]), {"noise": 0.01, "init": "random"}),
    "SequentialPCN": (
        lambda: dp.SequentialPCN(*DENSE, fuse=False),
        {"use_mu_pc_scaling": True, "use_residual_connections": True, "use_epc": True},
    ),
    "GaussSeidelPCN": (
        lambda: dp.GaussSeidelPCN(*DENSE),
        {"optimizer": dp.SGD(0.9), "inference_rate": 0.05, "dist": "uniform(-1,1)", "nudge": 0.5},
    ),
    "DKPPCN": (lambda: dp.DKPPCN(*DENSE), {"psi_optimizer": dp.AdamW(), "feedback_rate": 0.02}),
    "FullPCN": (
        lambda: dp.FullPCN(*DENSE),
        {"use_ipc": True, "use_momentum": True, "momentum_beta": 0.5, "use_cross_entropy": True},
    ),
    "ConvolutionalPCN": (
        lambda: dp.ConvolutionalPCN(*IMAGE_LAYERS, input_shape=(1, 4, 8), batch_size=2),
        {},
    ),
    "SimpleConvolutionalPCN": (
        lambda: dp.SimpleConvolutionalPCN(dp.Flatten(), DENSE[0], input_shape=(1, 1, 3)),
        {"rule": "backprop", "optimizer": "sgd"},
    ),
    "FeedbackNet": (lambda: dp.FeedbackNet(*RECURRENT, dtype="mixed"), {}),
    "FeedbackChain": (lambda: dp.FeedbackChain(*RECURRENT), {"use_cross_entropy": True}),
    "FeedbackTree": (lambda: dp.FeedbackTree(*RECURRENT), {"optimizer": "ADAM"}),
}


def configured(name):
    build, options = CASES[name]
    net = build().configure(seed=0, learning_rate=0.01, **options)
    if name == "PCN":
        net.freeze("h->bits")
    return net


VERSION_1 = Kept(1, configured, [Gain, gated])

if __name__ == "__main__":
    VERSION_1.make_missing(CASES)
