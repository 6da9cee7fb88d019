"""The augmented Lagrangian's published run on Fashion-MNIST, beside backprop and plain PC.

The recipe is that of Seely and Gould (arXiv:2605.31022), whose code reports 78.66% for backprop,
77.75% for their rule and 68.13% for plain PC, from seed 0. One short epoch leaves the weights near
their start, so the draw is worth a point either way: --their-draws repeats the authors' own.
"""

import argparse

import numpy as np
from mnist_runs import layers, print_header, print_row

import deepity as dp

WIDTH, BATCH = 32, 64

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--depth", type=int, default=32)
parser.add_argument("--rules", nargs="+", default=["backprop", "alm", "pc"])
parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
parser.add_argument("--steps-per-layer", type=int, help="for every rule; the authors take 2")
parser.add_argument("--rate", type=float, help="the inference rate, in place of the automatic one")
parser.add_argument("--device", default="cpu")
parser.add_argument(
    "--their-draws",
    action="store_true",
    help="use the weights and the batches that each seed gives the authors; needs JAX",
)
arguments = parser.parse_args()

(X, y), (X_test, y_test) = dp.datasets.fashion_mnist()
X, X_test = ((images - X.mean()) / X.std() for images in (X, X_test))


def their_weights(net, seed):
    from jax import random

    shapes = {name: weight.shape for name, weight in net.state_dict().items()}
    keys = dict(zip(shapes, random.split(random.PRNGKey(seed), len(shapes)), strict=True))
    return {name: np.array(random.normal(keys[name], shape)) for name, shape in shapes.items()}


def their_order(seed):
    """They shuffle on loading and again for the epoch, and drop the last, short batch."""
    order = np.random.default_rng(seed).permutation(len(X))
    return order[order][: len(X) // BATCH * BATCH]


def accuracy(rule, seed):
    stack = layers([WIDTH] * (arguments.depth - 1), dp.ReLU(), bias=False)
    net = dp.PCN(*stack, device=arguments.device, batch_size=BATCH).configure(
        seed=seed,
        rule=rule,
        inference_rate=arguments.rate,
        use_mu_pc_scaling=True,
        use_residual_connections=True,
        optimizer="Adam",
        learning_rate=0.001 * (WIDTH / arguments.depth) ** 0.5,
    )
    rows = slice(None)
    if arguments.their_draws:
        net.load_state_dict(their_weights(net, seed))
        rows = their_order(seed)
    history = net.fit(
        X[rows],
        y[rows],
        steps=arguments.steps_per_layer and arguments.steps_per_layer * arguments.depth,
        shuffle=not arguments.their_draws,
        validation=(X_test, y_test),
        progress=False,
    )
    return history["val_accuracy"][-1]


print_header("Rule", *(f"Seed {seed}" for seed in arguments.seeds))
for rule in arguments.rules:
    print_row(rule, *(f"{accuracy(rule, seed):.2%}" for seed in arguments.seeds))
