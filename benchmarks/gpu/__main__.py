"""Time the fixed cases in Deepity, jitted JAX and PyTorch with CUDA graphs, and print a table."""

import argparse
import math
import os
import statistics
import time

from benchmarks.cases import PLAIN_CASES
from benchmarks.layered_cases import FIXED

parser = argparse.ArgumentParser(description=__doc__)
# Direct feedback draws its own matrices in each library, so the energies cannot be compared.
names = [name for name, case in FIXED.items() if case.rule != "direct"]
parser.add_argument("--cases", nargs="+", choices=names, default=names)
parser.add_argument("--tf32", action="store_true", help='against dtype="mixed"')
parser.add_argument("--rounds", type=int, default=3)
parser.add_argument("--seconds", type=float, default=0.05, help="of each turn")
arguments = parser.parse_args()

os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
# These let JAX too put its whole step in a CUDA graph.
os.environ["XLA_FLAGS"] = (
    "--xla_gpu_enable_command_buffer=FUSION,CUBLAS,CUBLASLT,CUDNN,CUSTOM_CALL,WHILE "
    "--xla_gpu_graph_min_graph_size=1"
)
from benchmarks.gpu import contenders  # noqa: E402


def turn(step):
    times, deadline = [], time.perf_counter() + arguments.seconds
    while len(times) < 5 or time.perf_counter() < deadline:
        began = time.perf_counter()
        step()
        times.append(time.perf_counter() - began)
    return statistics.median(times)


def entered(who, steps):
    """Each way of writing the step, with the energy after a few of them."""
    return {(who, way): (step, [step() for _ in range(6)][-1]) for way, step in steps.items()}


def race(entrants):
    """Each contender's milliseconds, with its best way of writing the step."""
    energies = {key: energy for key, (_, energy) in entrants.items()}
    ours, tolerance = energies["Deepity", ""], 1e-2 if arguments.tf32 else 1e-3
    if not all(math.isclose(x, ours, rel_tol=tolerance) for x in energies.values()):
        raise RuntimeError(f"The contenders do not compute the same energy: {energies}")
    turns = [{key: turn(x[0]) for key, x in entrants.items()} for _ in range(arguments.rounds)]
    best = {}
    for who, way in entrants:
        timing = 1e3 * statistics.median(each[who, way] for each in turns)
        best[who] = min(timing, best.get(who, timing))
    return best


contenders.use_precision(arguments.tf32)
print(contenders.torch.cuda.get_device_name())
print("| Case | Deepity, ms | JAX, ms | PyTorch, ms | Ratio |\n|---|---|---|---|---|")
ratios = []
for case in map(FIXED.get, arguments.cases):
    # JAX times candidate kernels as it compiles, so nothing else may use the GPU meanwhile.
    jax = entered("JAX", contenders.jax_steps(case))
    deepity = entered("Deepity", contenders.deepity_steps(case, arguments.tf32))
    best = race(deepity | jax | entered("PyTorch", contenders.torch_steps(case)))
    ratio = min(best["JAX"], best["PyTorch"]) / best["Deepity"]
    ratios += [ratio] * (case in PLAIN_CASES)
    cells = case.name, *(f"{ms:.3g}" for ms in best.values()), f"{ratio:.2f}"
    print(f"| {' | '.join(cells)} |", flush=True)
if ratios:
    print(f"Geometric mean of {len(ratios)} plain cases: {statistics.geometric_mean(ratios):.2f}")
