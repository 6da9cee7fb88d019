"""Time examples/mnist.py, from start to finish, beside the cost of pydeepity's published recipe.

That recipe is 100 epochs of the headline case. Its time is extrapolated from its measured step.
"""

import subprocess
import sys
import time

from benchmarks.cases import CASES
from benchmarks.environments import PEERS, ROOT
from benchmarks.race import Field

began = time.perf_counter()
subprocess.run([sys.executable, ROOT / "examples" / "mnist.py"], check=True)
print(f"Deepity: {time.perf_counter() - began:.1f} s in all")

case = CASES["headline"]
with Field([PEERS["pydeepity"]]) as field:
    epoch = field.race(case, 5, 1.0)["pydeepity"].seconds * 60_000 / case.batch
print(f"pydeepity: {epoch:.1f} s an epoch, so {100 * epoch:.0f} s for its published 98.21%")
