"""Networks among threads and processes, and their use of memory."""

import gc
import multiprocessing
import sys
import tracemalloc
import weakref
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest

import deepity as dp
from deepity.backends.cpu import CPUBackend, cores
from deepity.backends.cpu.threads import default_threads
from deepity.memory import memory_limit
from tests.support.compare import assert_identical
from tests.support.processes import assert_succeeds
from tests.support.variants import everything
from tests.support.workers import X, Y, network, trained

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="needs /proc and cgroups")


@pytest.fixture
def busy_device(device):
    """A device whose calls also compete for the worker threads."""
    return CPUBackend(threads=2) if device == "cpu" else device


def in_threads(function, arguments):
    with ThreadPoolExecutor(len(arguments)) as pool:
        return list(pool.map(function, arguments))


def test_networks_in_separate_threads_train_as_they_do_alone(busy_device):
    together = in_threads(lambda seed: trained(network(seed, busy_device)), [0, 1, 2])
    for seed, net in enumerate(together):
        assert_identical(everything(net), everything(trained(network(seed, busy_device))))


def test_one_network_answers_several_threads(busy_device):
    net, parts = network(0, busy_device, init="forward"), [X[:3], X[3:64], X[64:]]
    answers = in_threads(lambda x: [net.predict(x[: 1 + i]) for i in range(60)], parts)
    for x, outputs in zip(parts, answers, strict=True):
        for i, output in enumerate(outputs):
            np.testing.assert_array_equal(output, net.predict(x[: 1 + i]))


def test_steps_from_two_threads_are_each_made_whole(busy_device):
    shared, alone = network(0, busy_device), network(0, busy_device)
    in_threads(lambda _: [shared.train_step(X, Y) for _ in range(25)], [0, 1])
    for _ in range(50):
        alone.train_step(X, Y)
    assert_identical(everything(shared), everything(alone))


def test_a_checkpoint_saved_during_training_is_of_one_step(tmp_path):
    net, alone = network(0), network(0)
    with ThreadPoolExecutor(1) as pool:
        net.train_step(X, Y)
        pool.submit(lambda: [net.train_step(X, Y) for _ in range(40)])
        net.save(tmp_path / "net")
    loaded = dp.load(tmp_path / "net")
    for _ in range(41):
        alone.train_step(X, Y)
        if (alone.state_dict()["0.bias"] == loaded.state_dict()["0.bias"]).all():
            break
    assert_identical(everything(loaded), everything(alone))


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_workers_repeat_a_seeded_run_bit_for_bit(method):
    if method not in multiprocessing.get_all_start_methods():
        pytest.skip(f"needs {method}")
    assert_succeeds("tests.support.workers", method)


@on_linux
def test_threads_follow_the_affinity_and_omp_num_threads():
    assert_succeeds("tests.support.workers", "threads", OMP_NUM_THREADS="1")


@on_linux
@pytest.mark.parametrize(
    ("own", "launchers", "quota", "variables", "expected"),
    [
        (8, 128, 128, {}, 8),
        (16, 16, 2, {}, 2),
        (16, 16, 2, {"OMP_NUM_THREADS": "16"}, 2),
        (128, 128, 128, {}, 64),
        (8, 8, 128, {"MPI_LOCALNRANKS": "8"}, 1),
        (8, 128, 8, {"OMPI_COMM_WORLD_LOCAL_SIZE": "8"}, 1),
        (4, 32, 128, {"OMPI_COMM_WORLD_LOCAL_SIZE": "8"}, 4),
        (8, 8, 8, {"SLURM_STEP_TASKS_PER_NODE": "4(x2),3"}, 2),
        (2, 2, 2, {"MPI_LOCALNRANKS": "3"}, 1),
        (8, 8, 8, {"MPI_LOCALNRANKS": "8", "OMP_NUM_THREADS": "2"}, 2),
    ],
)
def test_threads_keep_to_a_ranks_share_of_the_cores_and_the_quota(
    own, launchers, quota, variables, expected, monkeypatch
):
    monkeypatch.setattr("os.environ", variables)
    monkeypatch.setattr(cores, "_affinity", lambda other: set(range(launchers if other else own)))
    monkeypatch.setattr("os.getppid", lambda: 7)
    monkeypatch.setattr("proclimits.get_cpu_limit", lambda: quota - 0.5)
    monkeypatch.setattr(cores, "_quota", cores._quota.__wrapped__)
    assert default_threads() == expected


@on_linux
def test_a_jobs_memory_limit_comes_before_the_machines(monkeypatch):
    monkeypatch.setattr("proclimits.get_memory_budget", lambda: SimpleNamespace(limit=12345))
    assert memory_limit.__wrapped__() == 12345


def test_a_network_too_large_for_memory_is_refused_before_it_is_allocated(monkeypatch):
    assert 2**28 < memory_limit() < 2**50
    with pytest.raises(MemoryError, match=r"100,000,010,000,000 weights needs 372,529.1 GiB"):
        dp.PCN(dp.Linear(10**7, 10**7))
    net = dp.PCN(dp.Linear(1000, 1000))
    monkeypatch.setattr("deepity.memory.memory_limit", lambda: 18e6)
    with pytest.raises(MemoryError, match="1,001,000 weights"):
        net.configure(optimizer="Adam", lmbda=0.5)
    assert net.configure(optimizer="SGD").options.lmbda == 0


def growth(repeated, times):
    """The bytes that the second half of some repeats adds."""
    tracemalloc.start()
    held = []
    for _ in range(2):
        for index in range(times):
            repeated(index)
        gc.collect()
        held.append(tracemalloc.get_traced_memory()[0])
    tracemalloc.stop()
    return held[1] - held[0]


def test_memory_is_flat_over_steps_and_batch_sizes():
    # The first half has each way of splitting a batch: large, tiny, odd and single.
    net, sizes = network(0), iter([*range(100, 4, -2), 3, 1, *range(99, 0, -2)])
    assert growth(lambda _: net.train_step(X[:4], Y[:4], 2), 500) < 2000
    assert growth(lambda _: net.train_step(X[: (n := next(sizes))], Y[:n], 2), 50) < 20_000


def test_a_dropped_network_is_freed_without_the_collector():
    gc.disable()
    try:
        net = trained(network(0))
        workspace = weakref.ref(net._executor.workspace)
        del net
        assert workspace() is None
    finally:
        gc.enable()
