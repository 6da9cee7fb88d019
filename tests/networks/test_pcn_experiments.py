"""Interventions, recordings and input gradients in settling, against a loop in PyTorch."""

import numpy as np
import pytest
import torch

import deepity as dp
from tests.support.compare import assert_close
from tests.support.graphs import stack
from tests.support.leaky import slopes

RNG = np.random.default_rng(0)
X, Y, PULSES = RNG.normal(size=(5, 3)), RNG.normal(size=(5, 2)), RNG.normal(size=(6, 5, 1))
SOURCES, RATE = {"a": "x", "b": "a", "y": "b"}, 0.2
INTERVENTIONS = [
    dp.Scale("a->b", 0.5),
    dp.Clamp("a", 0.3, units=1),
    dp.Add("b", PULSES, units=[2]),
    dp.Scale("b->y", 0, at=[1, 2]),
    dp.Clamp("x", 0, at=slice(4, None)),
]


def intervened(name, t, x):
    """`t` is None before and after settling."""
    x = x.clone()
    if name == "a":
        x[:, 1] = 0.3
    if name == "b" and t is not None:
        x[:, 2:3] += torch.tensor(PULSES[t])
    is_off = (name == "b->y" and t in (1, 2)) or (name == "x" and t in (4, 5))
    return x * (0.5 if name == "a->b" else not is_off)


def network(**built):
    graph = dp.Graph().node("x", 3).node("a", 4).node("b", 4).node("y", 2)
    for name, source in SOURCES.items():
        sizes = (graph.nodes[x].shape[0] for x in (source, name))
        graph.connect(source, name, dp.TanH(), dp.Linear(*sizes))
    net = dp.PCN(graph, inputs="x", outputs="y", dtype="float64", **built)
    return net.configure(seed=0, inference_rate=RATE)


def by_hand(net, clamp):
    """The states after six steps, their energy, and the weights."""
    w = {key: torch.tensor(x, requires_grad=True) for key, x in net.state_dict().items()}

    def drive(z, name, t):
        edge = f"{SOURCES[name]}->{name}"
        x = z[SOURCES[name]].tanh() @ w[f"{edge}.1.weight"].T + w[f"{edge}.1.bias"]
        return intervened(edge, t, x)

    def energy(z, t=None):
        return sum((z[name] - drive(z, name, t)).square().sum() / 2 for name in SOURCES)

    z, free = dict(clamp), [name for name in SOURCES if name not in clamp]
    for name in free:
        z[name] = intervened(name, None, drive(z, name, None))
    for t in range(6):
        for group in [[name] for name in free] if net.schedule == "chain" else [free]:
            own = {name: z[name].clone() for name in free}  # so that the gradients are partial
            seen = z | own | {"x": intervened("x", t, z["x"])}
            pulls = torch.autograd.grad(energy(seen, t), [own[x] for x in group], create_graph=True)
            z |= {x: intervened(x, t, z[x] - RATE * g) for x, g in zip(group, pulls, strict=True)}
    z_held = {name: x.detach() for name, x in z.items()}
    return z, energy(z_held) / len(X), w


def test_settling_and_learning_equal_a_loop_by_hand(schedule, device):
    net = network(schedule=schedule, device=device)
    z, energy, w = by_hand(net, {"x": torch.tensor(X), "y": torch.tensor(Y)})
    settled = net.settle({"x": X, "y": Y}, 6, interventions=INTERVENTIONS)
    assert_close(settled.states, {name: x.detach() for name, x in z.items()})
    assert_close(dict(net.gradients(X, Y, 6, interventions=INTERVENTIONS)), slopes(energy, w))
    twin = net.with_schedule(schedule)
    assert net.train_step(X, Y, 6, interventions=INTERVENTIONS) == pytest.approx(energy.item())
    twin.fit(X, Y, 1, 6, interventions=INTERVENTIONS, validation=(X[:2], Y[:2]), progress=False)
    assert_close(twin.state_dict(), net.state_dict(), 1e-9)


def test_predictions_and_their_input_gradients_equal_a_loop_by_hand(schedule, device):
    net, x = network(schedule=schedule, device=device), torch.tensor(X, requires_grad=True)
    y = by_hand(net, {"x": x})[0]["y"]
    net._reader.chunk_size = 3
    assert_close(net.predict(X, 6, interventions=INTERVENTIONS), y.detach())
    found = net.input_gradients(X, 6, of=dp.ops.sin, units=1, interventions=INTERVENTIONS)
    assert_close(found, torch.autograd.grad(y[:, 1].sin().sum(), x)[0])


@pytest.mark.parametrize("feedback", [[], [dp.Merger("s", dp.ConvolutionTranspose(1, 2, 2))]])
def test_input_gradients_of_an_image_equal_differences(feedback, device):
    layers = dp.Convolution(2, 2, 2), dp.TanH(), dp.Splitter("s"), dp.AvgPool(2), dp.Flatten()
    net = dp.PCN(*feedback, *layers, input_shape=(1, 3, 3), dtype="float64", device=device)
    images, step = RNG.normal(size=(2, 2, 1, 3, 3))
    ends = [net.configure(seed=0).predict(images + 1e-6 * side * step, 8) for side in (1, -1)]
    along = (net.input_gradients(images, 8) * step).sum((1, 2, 3))
    assert_close(along, (ends[0] - ends[1]).sum(1) / 2e-6, 1e-6)
    assert_close(net.input_gradients(images), net.input_gradients(images, 500), 1e-2)


def test_clamped_units_settle_as_masked_ones_do(device):
    net, mask = network(device=device), np.arange(4) == 1
    masked = net.settle({"x": X, "a": np.full((5, 4), 0.3)}, mask={"a": mask})
    clamped = net.settle({"x": X}, interventions=[INTERVENTIONS[1]])
    assert clamped.converged.all()
    assert clamped.steps == masked.steps
    assert_close(clamped.states, masked.states)
    silent = net.predict(X, interventions=[dp.Clamp("b", 0)])
    assert_close(silent, [net.state_dict()["b->y.1.bias"]] * 5)


def test_a_sweep_compiles_once_and_respects_latency(schedule):
    net = dp.PCN(*stack(4, 3), schedule=schedule, dtype="float64", fuse=False)
    net.configure(seed=0, inference_rate=0.1)
    for t in range(5):
        pulse = dp.Add("output", 1, at=t)
        h1 = net.settle({"input": X}, 9, record=True, interventions=pulse).history["h1"]
        assert (h1 != h1[0]).any((1, 2)).argmax() == t + 1 + net.schedule.latency("output", "h1")
    assert [len(x) for _, x in net._executor.programs.values()] == [1]


def test_small_errors_are_kept_under_an_intervention():
    def first_gradient(dtype):
        net = dp.PCN(*stack(10, 3, dp.TanH()), dtype=dtype).configure(seed=0, inference_rate=0.02)
        return net.gradients(X, X, 12, interventions=[dp.Scale("h4->h5", 0.5)])["1.weight"]

    assert_close(first_gradient("float32"), first_gradient("float64"), 1e-4)


def test_edges_and_errors_are_recorded():
    pytest.importorskip("xarray")
    net = network(fuse=False)
    seen = net.record({"x": X, "y": Y}, 6, interventions=INTERVENTIONS)
    assert seen["b->y"].dims == seen["y.error"].dims == ("step", "sample", "y_unit")
    assert_close(seen["b"] - seen["a->b"], seen["b.error"])
    assert [bool(x.any()) for x in seen["b->y"][:4]] == [True, False, False, True]
    assert list(net.record(X, 2, nodes="a")) == ["a"]


@pytest.mark.parametrize(
    ("options", "call", "message"),
    [
        ({}, {"interventions": dp.Add("a", 1, at=2)}, "needs steps="),
        ({}, {"interventions": dp.Scale("a->b", 9, at=2), "steps": 5}, "Choose an inference_rate"),
        ({"use_epc": True}, {"interventions": dp.Clamp("a", 1)}, "use_epc=True cannot take"),
        (
            {},
            {"interventions": dp.Add("x", 1, at=2), "steps": 5, "mask": {"x": [1, 0, 1]}},
            "which has a mask",
        ),
    ],
)
def test_what_settling_could_not_honour_is_refused(options, call, message):
    with pytest.raises(ValueError, match=message):
        network(fuse=False).configure(**options).settle({"x": X}, **call)


def two_layers():
    net = dp.PCN(dp.Linear(3, 4), dp.TanH(), dp.Linear(4, 2), fuse=False)
    return net.configure(seed=0, inference_rate=RATE)


def test_a_timed_change_shows_on_an_edge_a_step_before_a_state():
    net = two_layers()
    shown = {"h1->output": [2], "h1": [3]}
    seen = net.record(X, 6, interventions=[dp.Clamp(name, 9, at=2) for name in shown])
    assert {x: np.flatnonzero(seen[x][:, 0, 0] == 9).tolist() for x in shown} == shown


@pytest.mark.parametrize(("name", "shift"), [("h1", 1 / RATE), ("input->h1", 1)])
def test_what_is_added_builds_up_on_a_state_and_not_on_an_edge(name, shift):
    net = two_layers()
    plain, moved = (net.record(X, 500, interventions=x)["h1"][-1] for x in ([], dp.Add(name, 1)))
    np.testing.assert_allclose(moved - plain, shift, rtol=1e-4)


def test_an_intervention_that_is_changed_between_calls_acts_as_it_now_is():
    net = dp.PCN(dp.Linear(3, 4)).configure(seed=0)
    X, clamp = np.ones((2, 3)), dp.Clamp("output", 1.0)
    for value, unit, rows in [(1.0, 0, 2), (1.0, 0, 2), (2.0, 0, 2), (2.0, 3, 2), (2.0, 3, 1)]:
        clamp.value, clamp.units, expected = value, unit, net.predict(X[:rows])
        expected[:, unit] = value
        found = net.predict(X[:rows], interventions=[clamp])
        np.testing.assert_allclose(found, expected, rtol=1e-5)
