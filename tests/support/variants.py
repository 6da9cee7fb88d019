"""A small network of every preset and rule, each with the arguments that `fit` trains it on."""

import numpy as np

import deepity as dp

ROWS = 13  # in batches of 4, the last has one row
_rng = np.random.default_rng(0)
X, FRAMES = _rng.normal(size=(ROWS, 4)), _rng.normal(size=(6, ROWS, 4))
IMAGES, CLASSES = _rng.normal(size=(ROWS, 2, 4, 4)), _rng.integers(3, size=ROWS)

DENSE = dp.Linear(4, 5), dp.TanH(), dp.Linear(5, 5), dp.TanH(), dp.Linear(5, 3)
CONVOLUTIONAL = dp.Convolution(3, 3, 3), dp.ReLU(), dp.Flatten(), dp.Linear(12, 3)
RECURRENT = dp.Merger("s", dp.Linear(5, 4)), *DENSE[:2], dp.Splitter("s"), dp.Linear(5, 3)


def variant(kind, layers=DENSE, data=None, built=None, **options):
    def network(seed=0, **where):
        net = kind(*layers, batch_size=4, **(built or {}), **where)
        return net.configure(seed=seed, learning_rate=0.01, **options)

    return network, data or {"X": X, "Y": CLASSES}


def on_images(kind):
    return variant(kind, CONVOLUTIONAL, {"X": IMAGES, "Y": CLASSES}, {"input_shape": (2, 4, 4)})


VARIANTS = {
    **{
        kind.__name__: variant(kind)
        for kind in (dp.PCN, dp.SimplePCN, dp.SequentialPCN, dp.GaussSeidelPCN, dp.DKPPCN)
    },
    "FullPCN": variant(dp.FullPCN, use_momentum=True, psi_optimizer=dp.SGD(0.5)),
    "ConvolutionalPCN": on_images(dp.ConvolutionalPCN),
    "SimpleConvolutionalPCN": on_images(dp.SimpleConvolutionalPCN),
    "FeedbackNet": variant(dp.FeedbackNet, RECURRENT, use_cross_entropy=True),
    "FeedbackChain": variant(
        dp.FeedbackChain, RECURRENT, {"sequence": FRAMES, "Y": CLASSES, "loss_at": "all"}
    ),
    "FeedbackTree": variant(
        dp.FeedbackTree,
        RECURRENT,
        {"sequence": FRAMES, "Y": CLASSES, "loss_at": "all", "truncate": 2},
    ),
    "generative": variant(dp.PCN, [[4, 5, 2]], {"X": X}),
    "label feedback": variant(dp.PCN, (dp.Merger("s", dp.Linear(3, 4)), *DENSE, dp.Splitter("s"))),
    "backprop": variant(dp.PCN, rule="backprop", optimizer=dp.SGD(0.9), lmbda=0.1),
    "incremental": variant(dp.PCN, use_ipc=True),
    "error-based": variant(dp.PCN, use_epc=True),
    "precisions": variant(dp.PCN, precision_rate=0.1, optimizer="Adam"),
    "muPC": variant(dp.PCN, use_mu_pc_scaling=True, use_residual_connections=True),
    "nudged": variant(dp.PCN, nudge=0.5, use_cross_entropy=True),
    "noisy": variant(dp.PCN, noise=0.1, init="random"),
    "falling automatic rate": variant(dp.PCN, dist="normal(0,3)"),
}


def everything(net):
    """All that training changes."""
    progress = net._snapshot().progress
    rest = {"random": progress.random_state, "options": progress.options, **progress.attributes}
    return {**progress.variables, **{name: repr(x) for name, x in rest.items()}}


def untimed(history):
    return {name: values for name, values in history.items() if name != "seconds"}
