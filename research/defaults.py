"""Whether each preset learns with every default, over activations, losses and depths.

Each cell is the accuracy on held-out Fashion-MNIST images, by squared error / by cross-entropy.
"""

import argparse

from mnist_runs import layers, print_header, print_row

import deepity as dp

PRESETS = {
    "SimplePCN": (dp.SimplePCN, {}),
    "GaussSeidelPCN": (dp.GaussSeidelPCN, {}),
    "DKPPCN": (dp.DKPPCN, {}),
    "learned precisions": (dp.PCN, {"precision_rate": 0.01}),
    "backprop": (dp.PCN, {"rule": "backprop"}),
}
ACTIVATIONS = {"relu": dp.ReLU(), "tanh": dp.TanH(), "sigmoid": dp.Sigmoid(), "gelu": dp.GeLU()}

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--presets", nargs="+", choices=PRESETS, default=list(PRESETS))
parser.add_argument("--depths", type=int, nargs="+", default=[2, 4, 8])
parser.add_argument("--images", type=int, default=20_000)
parser.add_argument("--width", type=int, default=96)
parser.add_argument("--seed", type=int, default=0)
arguments = parser.parse_args()
(X, y), _ = dp.datasets.fashion_mnist()
train, held_out = (X[: arguments.images], y[: arguments.images]), (X[-3000:], y[-3000:])


def accuracy(name, depth, activation, cross_entropy):
    kind, options = PRESETS[name]
    net = kind(layers([arguments.width] * (depth - 1), activation))
    net.configure(seed=arguments.seed, use_cross_entropy=cross_entropy, **options)
    return net.fit(*train, validation=held_out, progress=False)["val_accuracy"][-1]


print_header("Preset", "Layers", *ACTIVATIONS)
for name in arguments.presets:
    for depth in arguments.depths:
        cells = [
            " / ".join(f"{accuracy(name, depth, x, use):.0%}" for use in (False, True))
            for x in ACTIVATIONS.values()
        ]
        print_row(name, depth, *cells)
