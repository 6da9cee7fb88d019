"""What the defaults cost: each call as a newcomer makes it, against the same call tuned."""

import statistics
import time
from functools import partial

import numpy as np

import deepity as dp
from benchmarks import processor

BATCH, STEPS = 32, 10
ROUNDS, CALLS = 15, 256  # a turn spans the longest gap between measurements of the curvature
WARM_UP_CALLS = 2500  # by when the gaps have grown to that


def mean_seconds(call, count):
    began = time.perf_counter()
    for _ in range(count):
        call()
    return (time.perf_counter() - began) / count


def compare(name, default, tuned, limit):
    for call in (default, tuned):
        call()
    turns = [[mean_seconds(call, CALLS) for call in (default, tuned)] for _ in range(ROUNDS)]
    slow, fast = (1e6 * statistics.median(each) for each in zip(*turns, strict=True))
    print(f"| {name} | {slow:.0f} | {fast:.0f} | **{slow / fast:.2f}** | {limit} |", flush=True)


def pair(layers):
    """With the automatic rate and with a chosen one. They hardly learn, so it stays stable."""
    options = {"seed": 0, "learning_rate": 1e-6}
    return [dp.PCN(layers()).configure(**options, inference_rate=x) for x in (None, 0.05)]


rng = np.random.default_rng(0)
raw, labels = rng.random((BATCH, 784)), rng.integers(10, size=BATCH)
X, Y = raw.astype(np.float32), np.eye(10, dtype=np.float32)[labels]

print(f"On {processor.description()}:\n")
print("| Call | Default, µs | Tuned, µs | Times as long | Limit |\n|---|---|---|---|---|")

automatic, chosen = pair(lambda: [784, 128, 10])
compare("`settle`", *(partial(net.settle, {"input": X}, STEPS) for net in (automatic, chosen)), 1.2)

automatic, chosen = pair(lambda: [dp.Linear(784, 128), dp.TanH(), dp.Linear(128, 10)])
default, tuned = partial(automatic.train_step, raw, labels), partial(chosen.train_step, X, Y, STEPS)
mean_seconds(default, WARM_UP_CALLS)
compare("`train_step`", default, tuned, 1.15)
