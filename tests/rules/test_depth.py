"""Errors far below a state's last digit, and Adam's learning from them."""

import numpy as np
import pytest
import torch

import deepity as dp
from deepity import ops
from deepity.compiler.ir.node import Op
from deepity.compiler.trace import elementwise, structured
from deepity.compiler.trace.loops import Scan
from deepity.runtime.devices import backend_for
from tests.support import deep_reference
from tests.support.compare import assert_close, assert_identical
from tests.support.programs import evaluate

X, Y = np.random.default_rng(0).normal(size=(2, 16, 8))


def tower(depth, **settings):
    layers = [x for _ in range(depth) for x in (dp.TanH(), dp.Linear(8, 8))]
    return dp.PCN(layers[1:], **settings)


def random_case(seed, schedule, device, depth, rate):
    """Float32 gradients of a random deep network, and those of the equations."""
    rng = np.random.default_rng(seed)
    activations = rng.choice(list(deep_reference.ACTIVATIONS), depth)
    skips, steps = rng.random(depth) < 0.3, depth + int(rng.integers(depth))
    graph = deep_reference.graph_of(activations, skips, 6)
    net = dp.PCN(graph, inputs="0", outputs=str(depth), schedule=schedule, device=device)
    net.configure(seed=seed, inference_rate=rate)
    x, y = rng.normal(size=(2, 6)).astype(np.float32)
    call = net.state_dict(), activations, skips, x, y, steps, rate, schedule == "chain"
    return net.gradients(x, y, steps), deep_reference.gradients(*call)


def assert_true_to_a_thousandth(ours, expected):
    in_range = {key: x for key, x in expected.items() if np.linalg.norm(x) > 1e-30}
    assert_close({key: ours[key] for key in in_range}, in_range, 1e-3)
    return min(map(np.linalg.norm, in_range.values()))


@pytest.mark.filterwarnings("ignore:With steps=")
@pytest.mark.parametrize(("depth", "rate"), [(40, 0.1), (24, 0.02), (12, 0.002)])
def test_deep_gradients_are_those_of_the_equations(depth, rate, schedule, device):
    assert assert_true_to_a_thousandth(*random_case(depth, schedule, device, depth, rate)) < 1e-15


@pytest.mark.filterwarnings("ignore:With steps=")
def test_every_back_end_keeps_them(gpu):
    for device in (gpu, dp.ArrayBackend(np)):
        assert assert_true_to_a_thousandth(*random_case(1, "tree", device, 7, 0.002)) < 1e-12


FUNCTIONS = {
    **{
        x: (getattr(ops, x), getattr(torch, x)) for x in ("abs", "exp", "sin", "cos", "tanh", "erf")
    },
    "sigmoid": (ops.sigmoid, torch.sigmoid),
    "log": (lambda x: ops.log(x * x + 0.1), lambda x: (x * x + 0.1).log()),
    "power": (
        lambda x: (x**2 + 1) ** -0.75 / ops.sqrt(2 + ops.sin(x)),
        lambda x: (x**2 + 1) ** -0.75 / (2 + x.sin()).sqrt(),
    ),
    "clip": (lambda x: ops.clip(x, -0.5, 0.5), lambda x: x.clamp(-0.5, 0.5)),
    "extremes": (
        lambda x: ops.maximum(x, -2 * x) + ops.minimum(x, 0.3),
        lambda x: x.maximum(-2 * x) + x.clamp(max=0.3),
    ),
    "leaky": (dp.LeakyReLU(0.1).forward, lambda x: torch.nn.functional.leaky_relu(x, 0.1)),
    "softplus": (ops.softplus, torch.nn.functional.softplus),
    "softmax": (ops.softmax, lambda x: x.softmax(-1)),
    "log_softmax": (ops.log_softmax, lambda x: x.log_softmax(-1)),
    "max": (lambda x: ops.max(x, 1, True), lambda x: x.amax(1, True)),
    "pool": (
        lambda x: ops.max_pool2d(x.reshape(None, 1, 4, 4), 2),
        lambda x: torch.max_pool2d(x.reshape(-1, 1, 4, 4), 2),
    ),
    "overlapping pool": (
        lambda x: ops.max_pool2d(x.reshape(None, 1, 4, 4), 3, 2, 1),
        lambda x: torch.max_pool2d(x.reshape(-1, 1, 4, 4), 3, 2, 1),
    ),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_each_function_gives_its_change_of_any_size(name, device):
    ours, theirs = FUNCTIONS[name]
    x, direction = np.random.default_rng(0).normal(size=(2, 6, 16)).astype(np.float32)
    sizes = np.array([1e-25, 1e-12, 1e-5, 0.02, 0.5, 3])

    def change(x, push):
        loop = Scan(keeps_changes=True)
        moved = loop.close({"x": loop.carry({"x": x})["x"] + push})["x"]
        return {"change": ours(moved) - ours(x)}

    push = direction * sizes[:, None]
    start, step = torch.tensor(x).double(), torch.tensor(push)
    slope = torch.autograd.functional.jvp(theirs, start, step)[1]
    expected = [*slope[:2], *(theirs(start + step) - theirs(start))[2:]]
    found = evaluate(backend_for(device, True), change, [x, push], dtype="float32", steps=1)
    assert_close(dict(enumerate(found["change"])), dict(enumerate(expected)), 3e-5)


def test_every_op_with_a_gradient_has_an_exact_change():
    every = [
        x
        for module in (elementwise, structured)
        for x in vars(module).values()
        if isinstance(x, Op)
    ]
    inexact = [x for x in every if x.gradient and not (x.change or x.linear_in)]
    assert inexact == []


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"use_momentum": True},
        {"precision_rate": 0.1},
        {"nudge": 0.5},
        {"feedback": "random"},
        {"use_cross_entropy": True},
    ],
    ids=str,
)
def test_float32_agrees_with_float64_under_each_option(options, schedule, device):
    single, double = (
        tower(12, dtype=dtype, schedule=schedule, device=device).configure(
            seed=0, inference_rate=0.05, **options
        )
        for dtype in ("float32", "float64")
    )
    labels = np.arange(16) % 8
    expected = double.gradients(X, labels, 14)
    assert 0 < np.abs(expected["0.weight"]).max() < 1e-10
    assert_close(single.gradients(X, labels, 14), expected, 1e-3)


def test_a_query_keeps_small_errors_beside_a_mask_and_a_tolerance(device):
    single, double = (
        tower(12, dtype=x, device=device).configure(seed=0, inference_rate=0.02)
        for x in ("float32", "float64")
    )
    call = {
        "clamp": {"input": X, "h3": X, "output": Y},
        "mask": {"h3": False},
        "steps": 14,
        "tol": 1e-9,
    }
    expected = double.settle(**call).errors
    assert 0 < np.abs(expected["h1"]).max() < 1e-14
    assert_close(single.settle(**call).errors, expected, 1e-3)


def moves(net, step):
    before = net.state_dict()
    step()
    return {key: np.abs(w - before[key]).mean() for key, w in net.state_dict().items()}


@pytest.mark.parametrize("optimizer", ["ADAM", "ADAMW"])
def test_adam_moves_every_layer_alike_while_the_rate_falls(optimizer, device):
    net = tower(14, device=device).configure(seed=0, learning_rate=1e-4, optimizer=optimizer)
    for rate in np.repeat([0.1, 0.03, 0.01], 3):
        net.set_inference_rate(rate)
        sizes = moves(net, lambda: net.train_step(X, Y, 16))
        np.testing.assert_allclose(list(sizes.values()), 1e-4, rtol=0.4)
    assert np.abs(net.gradients(X, Y, 16)["0.weight"]).max() < 1e-22


def test_a_falling_rate_leaves_the_steps_beside_a_wide_layer_as_they_were():
    """Its errors, summed over so many units, are larger than the output's."""
    layers = [dp.Linear(X.shape[1], 8), dp.TanH(), dp.Linear(8, 4000), dp.TanH()]
    net = dp.PCN(*layers, dp.Linear(4000, Y.shape[1])).configure(seed=0, learning_rate=1e-7)
    for rate in np.repeat([0.1, 0.01], 3):
        net.set_inference_rate(rate)
        sizes = moves(net, lambda: net.train_step(X, Y, 2))
        np.testing.assert_allclose(list(sizes.values()), 1e-7, rtol=0.2)


def test_at_one_rate_it_is_pytorchs_adam_with_no_eps(device):
    net = tower(10, dtype="float64", device=device).configure(
        seed=0, inference_rate=0.05, lmbda=0.1
    )
    weights = {key: torch.tensor(w) for key, w in net.state_dict().items()}
    groups = [
        {"params": [w], "weight_decay": 0.1 * ("weight" in key)} for key, w in weights.items()
    ]
    adam = torch.optim.AdamW(groups, eps=1e-300)
    for batch in np.split(np.arange(16), 4):
        for key, g in net.gradients(X[batch], Y[batch], 12).items():
            weights[key].grad = torch.tensor(g)
        adam.step()
        net.train_step(X[batch], Y[batch], 12)
    assert_close(net.state_dict(), weights, 1e-6)


@pytest.mark.parametrize("depth", [2, 12])
def test_the_two_halves_make_a_whole_step(depth, device):
    whole, halves = (
        tower(depth, device=device).configure(seed=0, precision_rate=0.1) for _ in range(2)
    )
    for rate in (0.1, 0.1, 0.02):
        whole.set_inference_rate(rate), halves.set_inference_rate(rate)
        whole.train_step(X, Y)
        halves.apply_gradients(halves.gradients(X, Y))
    assert_identical(halves.state_dict() | halves.precisions, whole.state_dict() | whole.precisions)
    assert (whole.precisions["output"] != 1).all()


def test_a_plain_dict_of_any_size_moves_deep_weights():
    net = tower(14).configure(seed=0, inference_rate=0.02, learning_rate=1e-4)
    sizes = moves(net, lambda: net.apply_gradients(dict(net.gradients(X, Y, 16))))
    np.testing.assert_allclose(list(sizes.values()), 1e-4, rtol=0.01)
    sizes = moves(net, lambda: net.apply_gradients(net.gradients(X, Y, rule="backprop")))
    np.testing.assert_allclose(list(sizes.values()), 1e-4, rtol=0.3)


def test_moments_from_shallow_settling_are_converted_and_saved(tmp_path):
    net = tower(3).configure(seed=0, inference_rate=0.1, learning_rate=1e-4)
    for steps in (100, 100, 3):
        sizes = moves(net, lambda: net.train_step(X, Y, steps))  # noqa: B023
        assert all(0.5e-4 < size < 1.1e-4 for size in sizes.values())
    net.save(tmp_path / "net")
    loaded = dp.load(tmp_path / "net")
    assert net.train_step(X, Y, 100) == loaded.train_step(X, Y, 100)
    assert_identical(loaded.state_dict(), net.state_dict())


def test_incremental_pc_takes_over_moments_that_are_in_units():
    def moments(net):
        found = net._snapshot().progress.variables
        return found["optimizer/mean/0.weight"] * found["optimizer/scale/0.weight"]

    net = tower(6, dtype="float64").configure(seed=0, inference_rate=0.02)
    net.train_step(X, Y, 8)
    before = moments(net)
    net.set_use_ipc()
    net.set_learning_rate(1e-300)  # so that no error arises in the first layer
    with pytest.warns(UserWarning, match="no error reaches"):
        net.train_step(X, Y, 2)
    np.testing.assert_allclose(moments(net), 0.9**2 * before, rtol=1e-12)
    assert net._snapshot().progress.variables["optimizer/scale/0.weight"] == 1


def test_an_unfrozen_layer_starts_as_pytorchs_does():
    net = tower(2).configure(seed=0, learning_rate=1e-5)
    net.freeze("input->h1")
    for _ in range(300):
        net.train_step(X, Y)
    net.unfreeze()
    for _ in range(10):
        assert moves(net, lambda: net.train_step(X, Y))["0.weight"] == pytest.approx(1e-5, rel=0.02)


def test_layers_beyond_float32_are_named_once():
    net = tower(24).configure(seed=0, inference_rate=0.002)
    with pytest.warns(UserWarning, match=r"layers, 'input->h1' to 'h\d+->h\d+'.*float64"):
        net.train_step(X, Y, 24)
    net.train_step(X, Y, 24)
    double = tower(24, dtype="float64").configure(seed=0, inference_rate=0.002)
    assert moves(double, lambda: double.train_step(X, Y, 24))["0.weight"] > 5e-4


def test_diagnose_says_how_little_the_states_moved():
    single, double = (
        tower(10, dtype=x).configure(seed=0, inference_rate=0.05) for x in ("float32", "float64")
    )
    report, history = (
        single.diagnose(X, Y, 12),
        double.settle({"input": X, "output": Y}, 12, record=True).history,
    )
    for name in ("h2", "h9"):
        first, *_, last = history[name]
        assert report[name].moved == pytest.approx(
            np.abs(last - first).sum() / np.abs(last).sum(), rel=1e-3
        )
    assert report["h2"].moved < 1e-7
    assert report["h1"].angle < 10
    assert np.isnan(report["output"].moved)
