"""The fused path against the interpreter."""

from dataclasses import replace
from itertools import pairwise

import array_api_strict
import numpy as np
import pytest

import deepity as dp
from deepity.backends.cpu import CPUBackend, Target
from tests.support.compare import TOLERANCE, assert_close, assert_identical
from tests.support.graphs import random_batch, random_graph

pytestmark = pytest.mark.filterwarnings("ignore:With steps=")

HOST = Target.host()
TARGETS = {
    "avx2": replace(HOST, cpu="haswell", features="", vector_bytes=32, registers=16),
    "neon tiles": replace(HOST, vector_bytes=16, registers=32),
}


def trained(seed, rows, **settings):
    graph = random_graph(seed)
    net = dp.PCN(graph, inputs="x", outputs="y", **settings)
    net.configure(
        seed=seed,
        inference_rate=0.02,
        optimizer=dp.SGD(0.5),
        learning_rate=1e-2,
    )
    X, Y = random_batch(graph, rows, seed)
    gradients = net.gradients(X, Y, 5)
    energies = np.array([net.train_step(X, Y, steps) for steps in (3, 0, 6)])
    return {
        "gradients": gradients,
        "weights": net.state_dict(),
        "outputs": {"y": net.predict(X, 4), "energies": energies},
    }


def assert_agree(seed, rows, device, dtype, **settings):
    expected = trained(seed, rows, dtype=dtype, fuse=False, **settings)
    for name, values in trained(seed, rows, dtype=dtype, device=device, **settings).items():
        assert_close(values, expected[name], TOLERANCE[dtype])


@pytest.mark.parametrize("seed", range(16))
def test_random_graphs(seed, schedule, device):
    rows = (1, 3, 29, 333)[seed % 4]
    assert_agree(seed, rows, device, "float32" if seed % 3 else "float64", schedule=schedule)


@pytest.mark.parametrize("scale", [1e-30, 1e3])
def test_extreme_values(scale, device):
    """Without biases this network is homogeneous, so its gradients scale as the data's square."""
    layers = [x for m, n in pairwise((7, 33, 17, 3)) for x in (dp.Linear(m, n, False), dp.ReLU())]
    X, Y = np.split(np.random.default_rng(0).normal(size=(9, 10)), [7], axis=1)
    fused, plain = (
        dp.PCN(layers[:-1], **settings).configure(seed=0, inference_rate=0.1)
        for settings in ({"device": device}, {"fuse": False, "dtype": "float64"})
    )
    expected = {key: scale * x for key, x in plain.gradients(X, Y, 5).items()}
    assert_close(fused.gradients(X * scale**0.5, Y * scale**0.5, 5), expected, TOLERANCE["float32"])


@pytest.mark.skipif(not HOST.is_x86 or HOST.vector_bytes < 32, reason="needs a processor with AVX2")
@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("seed", range(4))
def test_other_vector_widths(seed, target, monkeypatch):
    monkeypatch.setattr("deepity.backends.cpu.dots.LEAST_WEIGHTS", 1)
    monkeypatch.setattr("deepity.backends.cpu.dots.LEAST_LENGTH", 16)
    backend = CPUBackend(target=TARGETS[target])
    assert_agree(seed, (1, 23)[seed // 2], backend, ("float32", "float64")[seed % 2])


@pytest.mark.parametrize("seed", range(3))
def test_the_interpreter_keeps_to_the_array_api(seed, schedule):
    backend = dp.ArrayBackend(array_api_strict, array_api_strict.Device("device1"))
    assert_agree(seed, 3, backend, "float64", schedule=schedule)


@pytest.mark.parametrize("rows", [2, 401])
def test_the_number_of_threads_changes_no_bit(rows):
    alone, shared = (trained(5, rows, device=CPUBackend(threads)) for threads in (1, 3))
    for name in alone:
        assert_identical(shared[name], alone[name])
