"""What a new process waits for: the import, and a first step with every default."""

import argparse
import statistics
import subprocess
import sys

from benchmarks import processor

IMPORT = "import time; began = time.perf_counter(); import deepity"
FIRST_STEP = """
import itertools, time
import deepity as dp
(X, y), _ = dp.datasets.mnist_sample()
layers = [x for m, n in itertools.pairwise({widths}) for x in (dp.TanH(), dp.Linear(m, n))]
net = dp.PCN(*layers[1:]).configure(seed=0)
began = time.perf_counter()
net.train_step(X[:64], y[:64])
"""
GRAPH_STEP = """
import itertools, time
import numpy as np
import deepity as dp
count, graph, rng = {count}, dp.Graph(), np.random.default_rng(0)
for node in range(count):
    graph.node(str(node), 16, activation=dp.TanH() if 0 < node < count - 1 else None)
for a, b in {pairs}:
    graph.connect(str(a), str(b), dp.Linear(16, 16), feedback=a > b)
X, Y = rng.random((2, 32, 16), np.float32)
began = time.perf_counter()
dp.PCN(graph, inputs="0", outputs=str(count - 1)).configure(seed=0).train_step(X, Y, 20)
"""
# Fifty strands lead from the input to the output, and each node also reads an earlier one.
SPARSE = """sorted(
    {(a, b) for b in range(1, count) for a in (max(0, b - 50), int(rng.integers(b)))}
    | {(count - 1 - back, count - 1) for back in range(1, 51)}
)"""
# Each reads every other, but nothing leads back into the input or out of the output.
DENSE = "((a, b) for a, b in itertools.permutations(range(count), 2) if b > 0 and a < count - 1)"

PROGRAMS = {
    "import deepity": IMPORT,
    "first step, 784-512-512-10": FIRST_STEP.format(widths=[784, 512, 512, 10]),
    "first step, 128 layers of 128": FIRST_STEP.format(widths=[784, *[128] * 127, 10]),
    "first step, a graph of 500 nodes (limit 3 s)": GRAPH_STEP.format(count=500, pairs=SPARSE),
    "first step, 40 nodes all joined (limit 3 s)": GRAPH_STEP.format(count=40, pairs=DENSE),
}

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--only", default="", help="the programs whose names contain this")
parser.add_argument("--rounds", type=int, default=5)
arguments = parser.parse_args()

print(f"On {processor.description()}:")
for name, program in PROGRAMS.items():
    if arguments.only not in name:
        continue
    command = [sys.executable, "-c", f"{program}\nprint(time.perf_counter() - began)"]
    seconds = statistics.median(
        float(subprocess.check_output(command)) for _ in range(arguments.rounds)
    )
    print(f"{name}: {seconds:.2f} s")
