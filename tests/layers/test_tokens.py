"""Embeddings, attention and the transformers that are made of them."""

import runpy
import sys
from pathlib import Path

import numpy as np
import pytest

import deepity as dp
from deepity.backends.cpu import CPUBackend, workspace
from deepity.compiler.pipeline import planned
from deepity.compiler.trace import structured
from deepity.runtime.devices import backend_for
from tests.support.compare import assert_close, assert_identical
from tests.support.programs import evaluate, with_gradients
from tests.support.torch_layers import compare
from tests.support.torch_reference import Reference, UnrolledReference

CASES = [
    (dp.Embedding(131, 19), (5,)),
    (dp.Embedding(3, 1), (2, 3)),
    (dp.PositionEmbedding(), (5, 19)),
    (dp.Attention(3), (29, 21)),
    (dp.Attention(1, causal=True), (5, 35)),
    (dp.Attention(3, causal=True, rotary=True), (6, 18)),
    (dp.Attention(2, rotary=True), (1, 4)),
    (dp.Attention(3, causal=True), (3, 3)),
    (dp.Attention(2, causal=True), (144, 32)),  # in blocks of queries, the last of them short
    (dp.Patches(7, 2), (3, 4, 6)),
    (dp.TokenMean(), (5, 7)),
]


@pytest.mark.parametrize(("fuse", "dtype"), [(False, "float64"), (True, "float32")])
@pytest.mark.parametrize(("layer", "shape"), CASES, ids=[type(x).__name__ for x, _ in CASES])
def test_values_and_gradients_are_pytorchs(layer, shape, fuse, dtype, device):
    rng, size = np.random.default_rng(0), (67, *shape)
    x = rng.integers(layer.vocabulary, size=size) if layer.vocabulary else rng.normal(size=size)
    compare(layer, x, backend_for(device, fuse), dtype)


@pytest.mark.parametrize("where", ["interpreter", "cpu", "gpu"])
def test_a_token_that_numbers_no_row_reads_nan_and_writes_nothing(where, request):
    backend = (
        request.getfixturevalue("gpu") if where == "gpu" else backend_for("cpu", where == "cpu")
    )
    tokens = np.array([[2, -1, 3, 0.5, 1e30, np.nan, -np.inf, 0]])
    lookup = with_gradients(lambda x, table: table[x])
    results = evaluate(backend, lookup, [tokens], [np.array([4.0, 5, 6])], "float32")
    np.testing.assert_array_equal(results["y"], [[6, *[np.nan] * 6, 4]])
    np.testing.assert_allclose(results["d1"], [np.cos(4), 0, np.cos(6)], rtol=1e-6)


TOKENS = np.random.default_rng(0).integers(7, size=(5, 8))
X, Y = TOKENS[:, :-1], TOKENS[:, 1:]


def language_model(blocks=1, rotary=False, **settings):
    layers = dp.models.transformer(7, 12, 3, blocks, rotary)
    net = dp.PCN(layers, input_shape=7, dtype="float64", **settings)
    return net.configure(seed=0, inference_rate=0.05)


def test_a_transformer_settles_and_learns_as_autograd_on_its_energy_does(schedule, device):
    net = language_model(2, schedule=schedule, device=device)
    reference = Reference(net)
    states = reference.settle({"input": X, "output": np.eye(7)[Y]}, 6, 0.05, schedule)
    assert_close(net.settle({"input": X, "output": Y}, 6).states, states)
    assert_close(net.gradients(X, Y, 6), reference.gradients(states), 1e-9)


def test_a_vision_transformer_does_too(device):
    net = dp.PCN(
        dp.models.vit(7, 2, 6, 2, 1), input_shape=(3, 4, 6), dtype="float64", device=device
    )
    images, labels = np.random.default_rng(0).normal(size=(5, 3, 4, 6)), Y[:, 0]
    reference = Reference(net.configure(seed=0, inference_rate=0.05))
    states = reference.settle({"input": images, "output": np.eye(7)[labels]}, 4, 0.05, net.schedule)
    assert_close(net.gradients(images, labels, 4), reference.gradients(states), 1e-9)


def test_gradients_through_time_are_pytorchs(schedule, device):
    graph = dp.Graph().node("x", 7).node("h", (7, 6)).node("y", (7, 7))
    graph.connect("x", "h", dp.Embedding(7, 6), dp.PositionEmbedding())
    graph.connect("h", "h", dp.Attention(2), dp.Convolution1D(7, 3, pad=1, groups=7), feedback=True)
    graph.connect("h", "y", dp.RMSNorm(0.1), dp.Linear(6, 7))
    net = dp.FeedbackNet(
        graph, inputs="x", outputs="y", schedule=schedule, dtype="float64", device=device
    )
    frames = np.stack([X, Y, X[::-1], Y[::-1]])
    reference = UnrolledReference(net.configure(seed=0))
    _, expected = reference.loss_and_gradients(frames, np.eye(7)[Y], first=3)
    assert_close(net.gradients(sequence=frames, Y=Y), expected, 1e-9)


@pytest.mark.parametrize("rotary", [False, True])
def test_no_output_changes_with_a_later_token(rotary, device):
    net, other = language_model(rotary=rotary, device=device), X.copy()
    other[:, 4:] = (other[:, 4:] + 1) % 7
    first, second = net.predict(X), net.predict(other)
    np.testing.assert_array_equal(first[:, :4], second[:, :4])
    assert (first[:, 4:] != second[:, 4:]).all()


def test_the_number_of_threads_changes_no_bit():
    many = np.tile(TOKENS, (41, 1))
    alone, shared = (
        language_model(device=CPUBackend(threads)).gradients(many[:, :-1], many[:, 1:], 3)
        for threads in (1, 3)
    )
    assert_identical(shared, alone)


def test_dense_layers_on_tokens_move_no_elements(monkeypatch):
    plans = []
    monkeypatch.setattr(workspace, "planned", lambda x: plans.append(planned(x)) or plans[-1])
    net = dp.PCN(dp.Linear(5, 9), dp.LayerNorm(), dp.Linear(9, 7), input_shape=(3, 5))
    net.configure(inference_rate=0.1).train_step(np.ones((2, 3, 5)), np.ones((2, 3, 7)))
    net.predict(np.ones((2, 3, 5)))
    found = {kernel.op for plan in plans for kernel in plan.kernels}
    assert structured.product in found
    assert structured.take not in found


def test_each_pixel_may_have_a_class():
    net = dp.PCN(dp.Convolution(3, 1, 1), input_shape=(1, 3, 3), fuse=False).configure(seed=0)
    images, labels = np.ones((5, 1, 3, 3)), np.stack([X[:, :3], X[:, 3:6], Y[:, 4:]], 1) % 3
    one_hot = np.moveaxis(np.eye(3)[labels], -1, 1)
    assert_identical(net.gradients(images, labels), net.gradients(images, one_hot))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda net: net.predict(X + 1), "X has token 7 in row .; tokens run from 0 to 6"),
        (lambda net: net.predict(X / 2), "X has token .\\.5 in row 0"),
        (lambda net: net.train_step(X, Y - 1), "Y has class -1 in row"),
        (lambda net: net.train_step(X, Y[:, 1:]), r"Class indices must have shape \(rows, 7\)"),
        (lambda _: dp.PCN(dp.models.transformer()), "give input_shape="),
        (lambda _: dp.PCN(dp.Attention(2), input_shape=6), r"\(tokens, features\)"),
        (lambda _: dp.PCN(dp.Attention(4), input_shape=(3, 6)), "must divide the 6 features"),
        (lambda _: dp.PCN(dp.Attention(2, rotary=True), input_shape=(3, 6)), "of even size"),
        (lambda _: dp.PCN(dp.Patches(2, 2), input_shape=(1, 4, 5)), "must divide the sides"),
    ],
)
def test_what_cannot_work_is_refused_with_the_reason(call, message):
    with pytest.raises(ValueError, match=message):
        call(language_model(fuse=False))


def test_the_example_learns_and_writes(monkeypatch, capsys):
    monkeypatch.setattr(dp.datasets, "tiny_shakespeare", lambda: ["to be or not " * 60] * 3)
    arguments = "--context", "6", "--stride", "1", "--prompt", "to", "--temperature", "0.1"
    monkeypatch.setattr(sys, "argv", ["language_model.py", *arguments])
    runpy.run_path(Path(__file__).parents[2] / "examples" / "language_model.py")
    assert "to be or not " * 5 in capsys.readouterr().out
