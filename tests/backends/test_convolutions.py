"""The CPU's ways through a convolution: tiles of pixels, runs of pixels and Winograd's patches."""

from itertools import product

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import deepity as dp
from deepity.backends.cpu import CPUBackend, frequencies, winograd, winograd_gradients
from deepity.backends.cpu.jit import Linker
from deepity.compiler.ir.tables import Window
from tests.support.compare import assert_close, assert_identical

# Kernels and strides that Winograd's method takes.
WINDOWS = [
    ((3, 3), (1, 1)),
    ((3, 3), (2, 2)),
    ((4, 4), (2, 2)),
    ((3, 5), (1, 2)),
    ((2, 2), (1, 1)),
    ((5, 5), (1, 1)),
    ((4, 7), (1, 2)),
]


def drawn(seed, is_winograd):
    """A layer, the same in PyTorch, and a batch's shape."""
    rng = np.random.default_rng(seed)
    inputs, outputs = rng.integers(16 if is_winograd else 1, 50, 2).tolist()
    kernel, stride = WINDOWS[seed // 2] if is_winograd else rng.integers(1, 4, (2, 2)).tolist()
    padding = [int(rng.integers(side)) for side in kernel]
    kind, function = [(dp.Convolution, F.conv2d), (dp.ConvolutionTranspose, F.conv_transpose2d)][
        seed % 2
    ]
    shape = (1, 2, 7)[seed % 3], inputs, *rng.integers(14, 30, 2).tolist()
    layer = kind(outputs, *kernel, *stride, *padding)
    return layer, lambda x, w, b: function(x, w, b, stride, padding), shape


def forced(monkeypatch):
    """Take Winograd's way even where it is the slower. Gives the routines that are then used."""
    used, closure = set(), Linker.closure
    monkeypatch.setattr(Linker, "closure", lambda *x, **k: used.add(x[1]) or closure(*x, **k))
    monkeypatch.setattr(frequencies, "_saving", lambda _: 1e9)
    monkeypatch.setattr(frequencies, "LEAST_SHARED", 0)
    return used


def results(layer, shape, **settings):
    first = dp.Convolution(shape[1], 1, 1)
    net = dp.PCN(first, layer, input_shape=shape[1:], **settings).configure(seed=0, rule="backprop")
    X = np.random.default_rng(0).normal(size=shape)
    output = net.predict(X)
    return net, X, {"output": output, **net.gradients(X, np.ones_like(output))}


@pytest.mark.parametrize(
    ("seed", "is_winograd"), [*product(range(6), [0]), *product(range(14), [1])]
)
def test_values_and_gradients_equal_pytorchs(seed, is_winograd, monkeypatch):
    used = forced(monkeypatch) if is_winograd else None
    layer, function, shape = drawn(seed, is_winograd)
    dtype, tolerance = ("float32", 1e-5) if seed % 5 < 4 else ("float64", 1e-13)
    net, X, ours = results(layer, shape, dtype=dtype)
    weights = {k: torch.tensor(w).double().requires_grad_() for k, w in net.state_dict().items()}
    first, second = list(weights.values())[:2], list(weights.values())[2:]
    output = function(F.conv2d(torch.tensor(X), *first), *second)
    ((output - 1).square().sum() / 2 / len(X)).backward()
    expected = {"output": output.detach().numpy()} | {k: w.grad.numpy() for k, w in weights.items()}
    assert_close(ours, expected, tolerance)
    if is_winograd:
        assert winograd.convolve in used
        assert (winograd_gradients.correlate in used) == (type(layer) is dp.Convolution)


@pytest.mark.parametrize("is_winograd", [False, True])
@pytest.mark.parametrize("seed", [0, 5])
def test_the_number_of_threads_changes_no_bit(seed, is_winograd, monkeypatch):
    if is_winograd:
        forced(monkeypatch)
    layer, _, shape = drawn(seed, is_winograd)
    alone, *others = (results(layer, shape, device=CPUBackend(n))[2] for n in (1, 3, 7))
    for found in others:
        assert_identical(found, alone)


def test_winograd_sums_a_gradient_over_frames_and_within_a_loop(monkeypatch):
    used, rng = forced(monkeypatch), np.random.default_rng(0)
    frames, Y = rng.normal(size=(4, 3, 17, 7, 9)), rng.normal(size=(3, 18, 7, 9))

    def trained(fuse):
        settings = {"input_shape": (17, 7, 9), "dtype": "float64", "fuse": fuse}
        cell = dp.FeedbackChain(dp.ConvLSTM(18, 3), **settings).configure(seed=0)
        layers = [dp.Convolution(n, 3, 3, 1, 1, 1, 1) for n in (16, 18)]
        net = dp.PCN(layers, **settings).configure(seed=0, use_ipc=True, inference_rate=0.05)
        net.train_step(frames[0], Y, 4)
        return cell.gradients(sequence=frames, Y=Y) | net.state_dict()

    assert_close(trained(True), trained(False), 1e-9)
    assert winograd_gradients.correlate in used


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize(("stride", "products"), [(1, 36), (2, 81)])
def test_a_patch_takes_few_products(stride, products, transposed):
    window = Window((16, 16), (3, 3), (stride, stride), (1, 1), transposed=transposed)
    assert frequencies.form_of(window).is_needed.sum() == products


def test_a_few_small_images_go_without_winograd(monkeypatch):
    net = dp.PCN(dp.Convolution(16, 3, 3, 1, 1, 1, 1), input_shape=(16, 8, 8)).configure(seed=0)
    X = np.random.default_rng(0).normal(size=(9, 16, 8, 8))
    many = net.predict(X)
    monkeypatch.setattr(winograd, "tiling", None)
    assert_close(net.predict(X[:2]), many[:2], 1e-5)
