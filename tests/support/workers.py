"""What test_processes runs in a fresh interpreter, and the network that it trains."""

import multiprocessing
import os
import sys
import threading

import numpy as np

import deepity as dp
from deepity.backends.cpu import CPUBackend
from tests.support.compare import assert_identical
from tests.support.variants import everything

X, Y = np.split(np.random.default_rng(0).normal(size=(128, 110)).astype(np.float32), [100], axis=1)


def network(seed, device="cpu", init="random"):
    layers = dp.Linear(100, 128), dp.TanH(), dp.Linear(128, 10)
    return dp.PCN(*layers, device=device).configure(seed=seed, init=init)


def trained(net):
    net.fit(X, Y, epochs=4, progress=False)
    return net


def inherited(_):
    return trained(INHERITED)


def check_workers(method):
    """The parent's own threads are busy, and one holds a network's lock, as the workers start."""
    expected = everything(trained(network(0, CPUBackend(threads=1))))
    busy, done, held = network(1, CPUBackend(threads=2)), threading.Event(), threading.Event()

    def keep_busy():
        with INHERITED._executor.lock:
            while not done.is_set():
                busy.train_step(X, Y)
                held.set()

    thread = threading.Thread(target=keep_busy)
    thread.start()
    held.wait()
    with multiprocessing.get_context(method).Pool(2) as pool:
        done.set()
        sent = pool.map(trained, [network(0, CPUBackend(threads=2))] * 2, chunksize=1)
        for net in (*sent, pool.apply(inherited, [None])):
            assert_identical(everything(net), expected)
    thread.join()


def check_threads():
    def threads_started():
        before = len(os.listdir("/proc/self/task"))
        net = network(0)
        for _ in range(5):
            net.train_step(X, Y)
        return len(os.listdir("/proc/self/task")) - before

    cores = sorted(os.sched_getaffinity(0))
    assert threads_started() == 0
    del os.environ["OMP_NUM_THREADS"]
    os.sched_setaffinity(0, cores[:1])
    assert threads_started() == 0
    os.sched_setaffinity(0, cores[:2])
    assert threads_started() == len(cores[:2]) - 1


INHERITED = network(0, CPUBackend(threads=2))

if __name__ == "__main__":
    check_threads() if sys.argv[1] == "threads" else check_workers(sys.argv[1])
