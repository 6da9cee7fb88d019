"""Backpropagation through time, against PyTorch's autograd."""

from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import deepity as dp
from deepity.compiler.ir.node import Kind, tracing
from deepity.compiler.pipeline import optimized, planned
from deepity.compiler.trace.programs import program_of
from deepity.compiler.trace.structured import outer, product
from tests.support.compare import assert_close
from tests.support.graphs import ladder, random_graph, with_delays
from tests.support.torch_reference import UnrolledReference

ENDS = {"inputs": "x", "outputs": "y", "dtype": "float64"}


def random_case(seed, schedule, **options):
    graph = with_delays(random_graph(seed, widths=(1, 3, 7, 17, 65)), seed)
    net = dp.FeedbackNet(graph, schedule=schedule, **ENDS, **options).configure(seed=seed)
    steps, rng = net.schedule.steps_to_reach("y") + 4, np.random.default_rng(seed)
    return net, *(rng.normal(size=(steps, 5, *graph.nodes[name].shape)) for name in "xy")


@pytest.mark.parametrize("seed", range(12))
def test_random_graphs(seed, schedule, device):
    """Each seed takes another mix of held or changing data, loss, truncation and back end."""
    fuse = seed % 4 != 3
    net, xs, ys = random_case(seed, schedule, fuse=fuse, device=device)
    steps, reference = len(xs), UnrolledReference(net)
    call = {"sequence": xs} if seed % 2 else {"X": xs[0], "steps": steps}
    xs = xs if seed % 2 else np.stack([xs[0]] * steps)
    call |= [{"Y": ys[0]}, {"Y": ys[0], "loss_at": "all"}, {"Y": ys, "loss_at": "all"}][seed % 3]
    first = net.schedule.steps_to_reach("y") - 1 if "loss_at" in call else steps - 1
    call["truncate"] = truncate = 3 if seed >= 6 else None
    cuts = range(steps - truncate, 0, -truncate) if truncate else ()
    loss, expected = reference.loss_and_gradients(xs, call["Y"], first, cuts)

    outputs = [states["y"].detach() for states in reference.unrolled(xs)]
    assert_close(net.run(sequence=xs), np.stack(outputs))
    assert_close(net.gradients(**call), expected)
    before = net.configure(seed=seed, optimizer="SGD", learning_rate=0.5).state_dict()
    assert net.train_step(**call) == pytest.approx(loss, rel=1e-11)
    assert_close(net.state_dict(), {key: w - 0.5 * expected[key] for key, w in before.items()})


def test_images_in_a_sequence_under_cross_entropy(device):
    net = dp.FeedbackChain(
        dp.Convolution(4, 3, 3, pad_h=1, pad_w=1),
        dp.Merger("top", dp.ConvolutionTranspose(4, 2, 2, 2, 2)),
        dp.ReLU(),
        dp.MaxPool(2),
        dp.Merger("top", op="concat"),
        dp.Convolution(3, 1, 1),
        dp.TanH(),
        dp.Splitter("top"),
        dp.Flatten(),
        dp.Linear(18, 5),
        input_shape=(2, 4, 6),
        dtype="float64",
        device=device,
    ).configure(seed=0, use_cross_entropy=True)
    rng = np.random.default_rng(0)
    xs, labels = rng.normal(size=(4, 3, 2, 4, 6)), rng.integers(5, size=(4, 3))
    w = {key: torch.tensor(x, requires_grad=True) for key, x in net.state_dict().items()}
    top, loss = torch.zeros(3, 3, 2, 3).double(), 0
    for x, label in zip(torch.tensor(xs), torch.tensor(labels), strict=True):
        down = F.conv_transpose2d(top, w["1.0.weight"], w["1.0.bias"], stride=2)
        low = F.max_pool2d((F.conv2d(x, w["0.weight"], w["0.bias"], padding=1) + down).relu(), 2)
        top = F.conv2d(torch.cat([low, top], 1), w["5.weight"], w["5.bias"]).tanh()
        logits = F.linear(top.flatten(1), w["9.weight"], w["9.bias"])
        loss += F.cross_entropy(logits, label) / 4
    loss.backward()

    gradients = net.gradients(sequence=xs, Y=labels, loss_at="all")
    assert_close(gradients, {key: x.grad for key, x in w.items()})
    assert_close(net.predict(sequence=xs), logits.softmax(1).detach())
    assert_close(net.run(sequence=xs, nodes="top")[-1], top.detach())


def test_each_output_is_scored_from_its_own_arrival_with_its_own_weight(device):
    graph = dp.Graph().node("x", 2).node("u", 2).node("near", 2).node("far", 2)
    graph.connect("x", "near", dp.Linear(2, 2)).connect("u", "near", dp.Linear(2, 2))
    graph.connect("near", "far", dp.Linear(2, 2), weight=0.25)
    net = dp.FeedbackNet(graph, inputs=["x", "u"], outputs=["near", "far"], device=device)
    rng = np.random.default_rng(0)
    x, us = rng.normal(size=(5, 2)), rng.normal(size=(3, 5, 2))
    Y = {"near": rng.normal(size=(3, 5, 2)), "far": rng.normal(size=(5, 2))}
    ys = net.run({"x": x}, sequence={"u": us})
    near, far = (np.square(ys[name] - Y[name]).sum(2).mean(1) / 2 for name in Y)
    loss = net.train_step({"x": x}, Y, sequence={"u": us}, loss_at="all")
    assert loss == pytest.approx(near.mean() + 0.25 * far[1:].mean(), rel=1e-5)


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 3e-5), ("mixed", 2e-2)])
def test_lower_precisions(dtype, tolerance, schedule, device):
    options = {"inputs": "x", "outputs": "h3", "schedule": schedule, "device": device}
    X = np.random.default_rng(0).normal(size=(40, 64))
    rough, exact = (
        dp.FeedbackNet(ladder(3, 64), dtype=x, **options).configure(seed=0).gradients(X, X, 8)
        for x in (dtype, "float64")
    )
    assert_close(rough, exact, tolerance)


def plan_of(net, *call):
    with tracing():
        return planned(optimized(program_of(net._model.update(*call).gradients), {}))


def products_in_loops(plan):
    loops = [block.kernels for block in plan.blocks if block.loop]
    return [sum(k.op is product for k in x) for x in loops]


def test_loops_take_each_product_once_and_never_mix_samples(schedule):
    net = dp.FeedbackNet(ladder(4), inputs="x", outputs="h4", schedule=schedule)
    plan = plan_of(net, ["clamp/x", "clamp/h4"])
    loops = [block.kernels for block in plan.blocks if block.loop]
    assert products_in_loops(plan) == [6, 6]  # the input's is hoisted
    assert all(kernel.type.kind == Kind.BATCH for kernels in loops for kernel in kernels)
    assert sum(k.op is outer for k in plan.kernels) == 7


@pytest.mark.parametrize(("delay", "period"), [(None, 2), (2, 3)])
@pytest.mark.parametrize("steps", [9, 10, 11])
def test_a_tree_skips_the_values_that_cannot_reach_its_last_output(delay, period, steps, device):
    graph = ladder(3).node("y", 4).connect("h3", "y", dp.Linear(4, 4))
    graph.edges |= {name: replace(graph.edges[name], delay=delay) for name in graph.feedback_edges}
    net = dp.FeedbackTree(graph, **ENDS, device=device)
    before = net.configure(seed=0, optimizer="SGD", learning_rate=1.0).state_dict()
    X, Y = np.random.default_rng(0).normal(size=(2, 5, 4))
    reference = UnrolledReference(net)
    loss, slopes = reference.loss_and_gradients(np.stack([X] * steps), Y, steps - 1)
    assert_close(net.predict(X, steps), net.run(X, steps)[-1])
    assert net.train_step(X, Y, steps) == pytest.approx(loss, rel=1e-11)
    assert_close({key: w - net.state_dict()[key] for key, w in before.items()}, slopes)

    stride = net._model.stride(["clamp/x"], steps)
    assert stride.length == period
    plan = plan_of(net, ["clamp/x", "clamp/y"], stride)
    assert products_in_loops(plan) == [5, 5]


def test_the_two_halves_of_a_step_set_the_default_steps_too():
    layers = dp.Merger("h"), dp.Linear(3, 3), dp.TanH(), dp.Splitter("h")
    whole, halves = (dp.FeedbackChain(layers, fuse=False).configure(seed=0) for _ in range(2))
    whole.train_step(np.eye(3), np.eye(3), 7)
    halves.apply_gradients(halves.gradients(np.eye(3), np.eye(3), 7))
    assert len(halves.run(np.eye(3))) == 7
    np.testing.assert_allclose(halves.predict(np.eye(3)), whole.predict(np.eye(3)), 1e-5)
