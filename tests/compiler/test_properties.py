"""Seeded random programs give the same with each pass, without it, and in PyTorch."""

import numpy as np
import pytest
import torch

import deepity as dp
from deepity import ops
from deepity.compiler.pipeline import DEBUGGING, PASSES
from deepity.compiler.plan.hazards import depth_first
from deepity.compiler.trace.batch import batch_sum, spread
from deepity.compiler.trace.loops import Scan
from deepity.runtime.devices import backend_for
from tests.support.compare import assert_close, assert_identical
from tests.support.graphs import random_batch, random_graph, with_delays
from tests.support.programs import evaluate, with_gradients

# Each takes `ops` or `torch`, two arrays of one shape, and a square matrix.
STEPS = (
    lambda xp, a, b, w: xp.tanh(a) - b,
    lambda xp, a, b, w: -(a * -b) / (2 + xp.cos(a)),
    lambda xp, a, b, w: xp.sigmoid(a @ w) + 0 * b,
    lambda xp, a, b, w: xp.maximum(a, -b) + xp.minimum(a, 0.5 * a),
    lambda xp, a, b, w: xp.where(a > b, -a, 0 * b) @ w.T / 4,
    lambda xp, a, b, w: a - xp.mean(b, -1, keepdims=True),
    lambda xp, a, b, w: a * xp.softmax(b, 1),
    lambda xp, a, b, w: xp.concat([a[..., 1:], b[..., :1]], -1),
    lambda xp, a, b, w: (a - a) + xp.sqrt(1 + xp.square(-b)),
    lambda xp, a, b, w: xp.sin(
        a.reshape(a.shape[0], -1)[:, :1].reshape(-1, *[1] * (a.ndim - 1)) + b
    ),
)


def random_case(seed):
    """Arrays of a random shape, and a function that makes a random expression of them."""
    rng = np.random.default_rng(seed)
    shape = (
        rng.choice([1, 3, 20]),
        *rng.choice([2, 3, 5], rng.integers(3)),
        rng.choice([2, 9, 33]),
    )
    a, b, w = rng.normal(size=shape), rng.normal(size=shape), rng.normal(size=[shape[-1]] * 2) / 2
    choices = [(rng.integers(len(STEPS)), *rng.integers(2 + n, size=2)) for n in range(7)]

    def expression(xp, *values, w):
        values = list(values)
        for step, *operands in choices:
            values.append(STEPS[step](xp, *(values[i] for i in operands), w))
        return values[-1] + values[-2], values[-3]

    return a, b, w, expression


@pytest.fixture
def without(monkeypatch):
    return lambda *passes: monkeypatch.setattr(DEBUGGING, "off", passes)


@pytest.mark.parametrize("seed", range(12))
def test_expressions_and_their_gradients(seed, without, device):
    a, b, w, expression = random_case(seed)
    inputs = [torch.tensor(x, requires_grad=True) for x in (a, b, w)]
    y = expression(torch, *inputs[:2], w=inputs[2])[0]
    slopes = torch.autograd.grad(y.sin().sum(), inputs, materialize_grads=True)
    traced = with_gradients(lambda a, b, w: expression(ops, a, b, w=w)[0])
    ours = evaluate(backend_for(device, True), traced, [a, b], [w])
    assert_close(ours, {"y": y.detach()} | {f"d{i}": g for i, g in enumerate(slopes)}, 1e-10)
    without(*PASSES)
    assert_close(evaluate(backend_for(device, True), traced, [a, b], [w]), ours, 1e-13)


@pytest.mark.parametrize("seed", range(len(PASSES) + 1))
def test_loops(seed, without, device):
    a, b, w, expression = random_case(100 + seed)
    steps = seed % 5 + 1

    def looped(a, b, w):
        loop = Scan(keeps_changes=seed % 2 == 1)
        now = loop.carry({"a": a, "b": b, "c": ops.tanh(a @ w), "late": 0 * a})
        first, second = expression(ops, now["a"], now["b"], w=w)
        error = now["c"] - ops.tanh(now["a"] @ w)
        following = {
            "a": now["a"] + 0.3 * ops.tanh(first),
            "b": ops.sin(second + spread(loop.step, a)),
        }
        frames = loop.record(now["late"].reshape(None, -1))
        final = loop.close(following | {"c": now["c"] - 0.5 * error, "late": error @ w})
        return final | {"again": ops.tanh(final["a"] @ w), "sum": batch_sum(frames)}

    x, y, m = map(torch.tensor, (a, b, w))
    c, late, total = (x @ m).tanh(), 0 * x, 0
    for step in range(steps):
        (first, second), error = expression(torch, x, y, w=m), c - (x @ m).tanh()
        total = total + late.flatten(1).sum(0)
        x, y, c, late = x + 0.3 * first.tanh(), (second + step).sin(), c - 0.5 * error, error @ m
    expected = {"a": x, "b": y, "c": c, "late": late, "again": (x @ m).tanh(), "sum": total}
    for off in ((), PASSES[seed : seed + 1] or PASSES):
        without(*off)
        found = evaluate(backend_for(device, True), looped, [a, b], [w], steps=steps)
        assert_close(found, expected, 1e-10)


@pytest.mark.filterwarnings("ignore:With steps=")
@pytest.mark.parametrize("name", [x for x in PASSES if x not in ("changes", "low_precision")])
def test_no_pass_changes_a_bit_of_a_network(name, schedule, without):
    seed = PASSES.index(name)
    graph = with_delays(random_graph(seed, widths=(3, 17)), seed)
    X, Y = random_batch(graph, 5, seed)
    image = dp.Convolution(3, 2, 2), dp.TanH(), dp.Flatten(), dp.Linear(12, 4), dp.Linear(4, 2)

    def trained():
        net, data = dp.PCN(graph, inputs="x", outputs="y", schedule=schedule), (X, Y)
        if name == "row_orders":
            net = dp.PCN(image, input_shape=(1, 3, 3), schedule=schedule)
            data = np.eye(9)[:2], [0, 1]
        if name == "moves":
            layers = dp.Linear(4, 4), dp.Attention(2, causal=True), dp.TokenMean(), dp.Linear(4, 2)
            net = dp.PCN(layers, input_shape=(70, 4), schedule=schedule)
            data = np.random.default_rng(0).normal(size=(2, 70, 4)), [0, 1]
        net.configure(seed=0, inference_rate=0.05)
        return {steps: net.train_step(*data, steps) for steps in (2, 9)} | net.state_dict()

    expected = trained()
    without(name)
    assert_identical(trained(), expected)


@pytest.mark.parametrize("seed", range(8))
def test_slices_transposes_and_joins_in_any_order(seed, device):
    def rearranged(concat, x):
        rng = np.random.default_rng(seed)
        for _ in range(5):
            axis = int(rng.integers(1, 4))
            size, before = x.shape[axis], (slice(None),) * axis
            parts = [x[(*before, slice(n, None, 2))] for n in rng.integers(size, size=3)]
            x = [parts[0], concat(parts, axis), concat(parts[:2], axis), x.mT][rng.integers(4)]
        return x

    x = torch.tensor(np.random.default_rng(seed).normal(size=(2, 6, 7, 5)), requires_grad=True)
    y = rearranged(torch.cat, x)
    y.sin().sum().backward()
    traced = with_gradients(lambda x: rearranged(ops.concat, x))
    ours = evaluate(backend_for(device, True), traced, [x.detach().numpy()])
    assert_close(ours, {"y": y.detach(), "d0": x.grad}, 1e-12)


@pytest.mark.parametrize("seed", range(5))
def test_depth_first_order_leaves_memory_as_the_given_order_does(seed):
    rng = np.random.default_rng(seed)
    work = [
        (rng.integers(30, size=2).tolist(), rng.integers(30, size=1).tolist()) for _ in range(60)
    ]

    def memory_after(order):
        memory, seen = {}, {}
        for number in order:
            reads, writes = work[number]
            seen[number] = [memory.get(x) for x in reads]
            memory |= dict.fromkeys(writes, number)
        return memory, seen

    order = list(depth_first(work))
    assert order != sorted(order) == list(range(60))
    assert memory_after(order) == memory_after(range(60))
