"""The machine's float32 peak: nothing but independent multiply-adds, on every core."""

import ctypes
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from deepity.backends.cpu import Target
from deepity.backends.cpu.jit import jit_for, linking
from deepity.backends.cpu.threads import default_threads

CHAINS, ROUNDS = 12, 20_000_000


def multiply_adds(e, /, values):
    factor = e.splat(e.load_scalar(values))
    totals = [e.variable(factor + chain) for chain in range(CHAINS)]
    with e.loop(0, ROUNDS):
        for total in totals:
            total.value = e.fma(factor, factor, total.value)
    for total in totals[1:]:
        totals[0].value += total.value
    e.store(totals[0].value, values, e.vector_bytes - values % e.vector_bytes)


def peak_flops():
    target, threads = Target.host(), default_threads()
    with linking(jit_for(target, 4)) as linker:
        closures = [
            linker.closure(multiply_adds, np.full(48, 1e-3, np.float32)) for _ in range(threads)
        ]
    run = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(closures[0].function)
    times = []
    with ThreadPoolExecutor(threads) as pool:
        for _ in range(10):
            began = time.perf_counter()
            list(pool.map(run, [closure.address for closure in closures]))
            times.append(time.perf_counter() - began)
    return 2 * threads * CHAINS * ROUNDS * target.vector_bytes / 4 / min(times)
