"""The augmented Lagrangian's published run on Fashion-MNIST, beside backprop and plain PC.

The recipe is that of Seely and Gould (arXiv:2605.31022), who report 78.66% for backprop, 77.75%
for their rule and 68.13% for plain PC.
"""

import argparse

from mnist_runs import layers, print_header, print_row

import deepity as dp

WIDTH = 32

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--depth", type=int, default=32)
parser.add_argument("--rules", nargs="+", default=["backprop", "alm", "pc"])
parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
parser.add_argument("--device", default="cpu")
arguments = parser.parse_args()

(X, y), (X_test, y_test) = dp.datasets.fashion_mnist()
X, X_test = ((images - X.mean()) / X.std() for images in (X, X_test))

print_header("Rule", *(f"Seed {seed}" for seed in arguments.seeds))
for rule in arguments.rules:
    cells = []
    for seed in arguments.seeds:
        stack = layers([WIDTH] * (arguments.depth - 1), dp.ReLU(), bias=False)
        net = dp.PCN(*stack, device=arguments.device, batch_size=64).configure(
            seed=seed,
            rule=rule,
            use_mu_pc_scaling=True,
            use_residual_connections=True,
            optimizer="Adam",
            learning_rate=0.001 * (WIDTH / arguments.depth) ** 0.5,
        )
        history = net.fit(X, y, 1, 2 * arguments.depth, validation=(X_test, y_test), progress=False)
        cells.append(f"{history['val_accuracy'][-1]:.2%}")
    print_row(rule, *cells)
