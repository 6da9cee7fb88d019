"""Settling that looks after itself: the automatic rate, divergence, warnings and diagnose."""

import math

import numpy as np
import pytest

import deepity as dp
from tests.support.compare import assert_close, assert_identical
from tests.support.graphs import stack

RNG = np.random.default_rng(0)
X, Y = RNG.normal(size=(2, 8, 4))
RUNG = 2**0.25


def chain(*gains, activation=(), options={}, **keywords):  # noqa: B006
    """Each layer multiplies by its gain."""
    layers = [x for _ in gains for x in (*activation, dp.Linear(4, 4, bias=False))]
    net = dp.PCN(*layers, **keywords).configure(**options)
    net.load_state_dict(
        {key: g * np.eye(4) for key, g in zip(net.state_dict(), gains, strict=True)}
    )
    return net


@pytest.mark.parametrize("seed", range(3))
def test_the_rate_is_just_under_one_over_the_hessians_largest_eigenvalue(seed, schedule, device):
    layers = dp.Linear(4, 9), dp.Linear(9, 7), dp.Linear(7, 4)
    net = dp.PCN(*layers, schedule=schedule, device=device)
    net.configure(seed=seed, dist="normal(0,2)")
    W, V = (net.state_dict()[f"{index}.weight"] for index in (1, 2))
    jacobian = np.block([[np.eye(9), np.zeros((9, 7))], [-W, np.eye(7)], [np.zeros((4, 9)), -V]])
    net.train_step(X, Y)
    assert 1 / RUNG < net.inference_rate * np.linalg.norm(jacobian, 2) ** 2 < 1.15


def test_the_rate_is_at_most_a_tenth_whatever_the_kinks(device):
    net = chain(1e-4, 1, 1, activation=[dp.ReLU()], device=device)
    net.train_step(X, 100 * Y)
    assert net.inference_rate == 0.1


def test_the_rate_prevents_an_oscillation_too_small_to_raise_the_energy(device):
    def unsettled(rate):
        options = {"inference_rate": rate}
        net = chain(0.3, 4.4, activation=[dp.TanH()], options=options, device=device)
        return net.diagnose(X, 0 * Y, 200)["h1"].unsettled

    assert unsettled(None) < 1e-3 < 1 < unsettled(0.1)


def test_the_rate_follows_the_weights_as_they_grow(device):
    net = chain(1, 1, options={"learning_rate": 0.05}, device=device)
    for _ in range(400):
        net.train_step(X, 100 * X)
    curvature = 1 + np.linalg.norm(net.state_dict()["1.weight"], 2) ** 2
    assert curvature > 40
    assert 0.5 < net.inference_rate * curvature < 2
    assert net.reinitialize().inference_rate == 0.1


def test_the_curvature_is_measured_seldom(monkeypatch):
    net, keys = chain(1, 1), []
    run = net._executor.run
    monkeypatch.setattr(net._executor, "run", lambda *x: keys.append(x[1][0].__name__) or run(*x))
    for _ in range(5000):
        net.train_step(X, Y)
    assert 0 < keys.count("sharpest_curvature") < 60


def test_a_blow_up_between_measurements_is_retried_and_never_learned_from(device):
    net, twin = (chain(1, 1, options={"optimizer": "SGD"}, device=device) for _ in range(2))
    for each in (net, twin):
        each.train_step(X, Y)
        each.apply_gradients({"1.weight": -1e4 * np.eye(4)})
    net.train_step(X, Y)
    twin.set_inference_rate(net.inference_rate)
    twin.train_step(X, Y)
    assert net.inference_rate < 0.01
    assert_identical(net.state_dict(), twin.state_dict())


@pytest.mark.parametrize(
    "options",
    [{}, {"use_ipc": True}, {"use_epc": True}, {"feedback": "direct"}, {"noise": 1}],
    ids=str,
)
def test_a_chosen_rate_that_diverges_names_the_node_and_a_rate_that_works(options, device):
    net = chain(1, 0.1, 10, options=options | {"inference_rate": 0.1}, device=device)
    before = net.state_dict() | net.feedback_matrices
    with pytest.raises(dp.DivergenceError, match=r"'h2'.*rate=0\.1\. Try (0\.00\d+),") as caught:
        net.train_step(X, Y, 30)
    assert_identical(net.state_dict() | net.feedback_matrices, before)
    net.set_inference_rate(float(str(caught.value).split("Try ")[1].split(",")[0]))
    assert math.isfinite(net.train_step(X, Y, 30))


def test_queries_never_return_states_that_blew_up(device):
    net = chain(2, 10, options={"init": "zeros"}, dtype="float64", device=device)
    assert_close(net.settle({"input": X, "output": Y}, 50).states["h1"], (2 * X + 10 * Y) / 101)
    assert np.abs(net.predict(X)).max() < 20 * np.abs(X).max()
    assert net.inference_rate == 0.1
    net.set_inference_rate(0.1)
    for query in (lambda: net.predict(X), lambda: net.settle({"input": X, "output": Y}, 5)):
        with pytest.raises(dp.DivergenceError, match="'h1'"):
            query()


def test_a_short_query_measures_the_curvature_only_if_a_step_overshot(schedule, monkeypatch):
    def settled(net, clamp, steps):
        keys, run = [], net._executor.run
        spy = lambda *x: keys.append(x[1][0].__name__) or run(*x)  # noqa: E731
        monkeypatch.setattr(net._executor, "run", spy)
        return net.settle(clamp, steps).states["h1"], "sharpest_curvature" in keys

    def linear(*gains):
        return chain(*gains, dtype="float64", schedule=schedule, fuse=False)

    clamp = {"input": X, "output": Y}
    states, measured = settled(linear(1, 2), clamp, 10)
    assert not measured
    assert_close(states, (X + 2 * Y) / 5 + 0.5**10 * (X - (X + 2 * Y) / 5))
    # At 0.1 the one stiff unit would swing ever wider, though too little to raise the energy.
    for steps in (1, 5, 40):
        net, nearly = linear(1, 1), np.hstack([4.6 * X[:, :1] + 0.2, Y[:, 1:] / 3 + X[:, 1:]])
        net.load_state_dict({"0.weight": np.eye(4), "1.weight": np.diag([4.6, 1, 1, 1])})
        states, measured = settled(net, clamp | {"output": nearly}, steps)
        assert measured
        assert np.all(states[:, 0] > X[:, 0])
        assert np.all(states[:, 0] - X[:, 0] < 1.01 * 0.2 * 4.6 / (1 + 4.6**2))


def test_an_overflow_is_not_blamed_on_the_rate(device):
    net = chain(1e30, 1e30, device=device)
    for call in (lambda: net.predict(X), lambda: net.train_step(X, Y)):
        with pytest.raises(dp.DivergenceError, match="at any inference_rate"):
            call()
    assert net.inference_rate == 0.1


@pytest.mark.parametrize("rule", ["pc", "backprop"])
def test_data_that_would_overflow_adams_squares_is_refused(rule, device):
    net = chain(1, 1, options={"rule": rule}, device=device)
    with pytest.raises(dp.DivergenceError, match="Scale the data"):
        net.train_step(1e12 * X, 1e12 * Y)
    net.train_step(1e8 * X, 1e8 * Y)
    assert np.allclose(np.abs(net.state_dict()["1.weight"] - np.eye(4)), 1e-3, rtol=1e-3)
    for options, dtype in (({"optimizer": "SGD"}, "float32"), ({}, "float64")):
        options |= {"rule": rule, "learning_rate": 1e-30}
        assert chain(1, 1, options=options, dtype=dtype).train_step(1e12 * X, 1e12 * Y) > 1e23


@pytest.mark.parametrize(
    ("options", "needed"), [({}, 3), ({"use_ipc": True}, 4), ({"use_epc": True}, 1)], ids=str
)
def test_too_few_steps_warn_exactly_when_a_layer_stays_idle(options, needed, schedule):
    net = chain(1, 1, 1, 1, options=options, schedule=schedule, fuse=False)
    with pytest.warns(UserWarning, match=rf"'input->h1' \('0.weight'\).*steps={needed} or more"):
        net.train_step(X, Y, needed - 1)
    assert np.array_equal(net.state_dict()["0.weight"], np.eye(4))
    net.train_step(X, Y, needed)
    assert not np.array_equal(net.state_dict()["0.weight"], np.eye(4))


def test_a_frozen_layer_stays_as_it_is_and_needs_no_steps():
    net = chain(1, 1, 1, options={"use_ipc": True, "lmbda": 0.1})
    net.freeze("input->h1")
    net.train_step(X, Y, 2)
    changed = [not np.array_equal(w, np.eye(4)) for w in net.state_dict().values()]
    assert changed == [False, True, True]


@pytest.mark.parametrize(
    ("preset", "hidden", "steps"), [(dp.PCN, 1, 10), (dp.PCN, 4, 16), (dp.DKPPCN, 4, 1)]
)
def test_the_default_steps(preset, hidden, steps):
    net = preset(*stack(hidden + 1, 4), fuse=False).configure(seed=0)
    assert net.with_schedule("tree").train_step(X, Y) == net.train_step(X, Y, steps)


def test_diagnose(device):
    layers = dp.Linear(4, 5), dp.ReLU(), dp.Linear(5, 6), dp.TanH(), dp.Linear(6, 4)
    net = dp.PCN(*layers, dtype="float64", device=device).configure(seed=0)
    net.load_state_dict(net.state_dict() | {"0.bias": [-99, 3, -99, 3, 3]})
    report, clamp = net.diagnose(X, Y, 2), {"input": X, "output": Y}
    settled, later = net.settle(clamp, 2), net.settle(clamp, 3)
    ours, theirs = (
        np.concatenate([g["2.weight"].ravel(), g["2.bias"]])
        for g in (net.gradients(X, Y, 2), net.gradients(X, Y, rule="backprop"))
    )
    cosine = ours @ theirs / np.linalg.norm(ours) / np.linalg.norm(theirs)
    moved = np.linalg.norm(later.states["h2"] - settled.states["h2"], axis=1)
    assert_close(report["h2"].energy, settled.energies["h2"].mean())
    assert_close(report["h2"].gradient, np.linalg.norm(ours))
    assert_close(report["h2"].angle, np.degrees(np.arccos(cosine)), 1e-8)
    assert_close(report["h2"].unsettled, moved.mean() / 0.1)
    assert (report["h1"].dead, report["h2"].dead) == (0.4, 0)
    assert report["h1"].angle < 1e-4  # the front of the wave points along backprop
    header, first, _, last = str(report).splitlines()
    assert header.split()[:3] == ["layer", "energy", "gradient"]
    assert (first.split()[3], last.split()[3:5]) == ("40%", ["-", "-"])


@pytest.mark.parametrize(
    "options", [{"use_ipc": True, "noise": 0.1}, {"feedback": "direct"}, {"rule": "backprop"}]
)
def test_diagnose_changes_nothing(options):
    net = chain(1, 5, options=options, fuse=False)
    twin = net.with_schedule("tree")
    assert net.diagnose(X, Y)["h1"].gradient > 0
    assert net.train_step(X, Y) == twin.train_step(X, Y)


def test_diagnose_where_backprop_does_not_apply():
    report = dp.PCN([4, 3, 2], fuse=False).diagnose(X)
    assert all(layer.gradient > 0 and math.isnan(layer.angle) for layer in report.values())


@pytest.mark.parametrize("options", [{}, {"rule": "backprop"}, {"inference_rate": 0.1}])
@pytest.mark.parametrize(
    "f", [lambda x: dp.ops.sqrt(abs(x)), lambda x: dp.ops.where(x > 0, dp.ops.log(x), 0)]
)
def test_a_gradient_that_is_not_finite_never_reaches_the_weights(f, options, device):
    layers = dp.Linear(4, 4, bias=False), dp.Function(f), dp.Splitter("h"), dp.Linear(4, 4)
    net = dp.PCN(*layers, device=device).configure(seed=0, **options)
    before, with_a_zero_row = net.state_dict(), np.vstack([X[1:], np.zeros(4)])
    with pytest.raises(dp.DivergenceError, match="gradient is not finite"):
        net.train_step(with_a_zero_row, Y)
    assert_identical(net.state_dict(), before)
    net.train_step(X, Y)
    assert not np.array_equal(net.state_dict()["0.weight"], before["0.weight"])
    net.freeze("input->h")
    assert math.isfinite(net.train_step(with_a_zero_row, Y))
