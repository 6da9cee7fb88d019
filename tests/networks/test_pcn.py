import numpy as np
import pytest

import deepity as dp
from tests.support.compare import assert_close, assert_identical

XOR_X = np.array([[-1, -1], [-1, 1], [1, -1], [1, 1]], np.float32)
XOR_Y = np.array([[-1], [1], [1], [-1]], np.float32)
LAYERS = dp.Linear(2, 8), dp.TanH(), dp.Linear(8, 1)
DESIGNED = {
    "learning_rate": 0.1,
    "inference_rate": 0.15,
    "optimizer": "SGD",
    "dist": "uniform(-0.3,0.3)",
}


@pytest.fixture
def net(device):
    return dp.SimplePCN(*LAYERS, device=device).configure(seed=0)


@pytest.mark.parametrize(("options", "steps"), [(DESIGNED, 30), ({}, None)])
def test_xor(options, steps, device):
    net = dp.SimplePCN(*LAYERS, batch_size=4, device=device).configure(seed=42, **options)
    for _ in range(12_000):
        net.train_step(XOR_X, XOR_Y, steps)
    np.testing.assert_allclose(net.predict(XOR_X, steps), XOR_Y, atol=0.05)


def test_an_unconfigured_network_takes_the_defaults():
    net = dp.SimplePCN(*LAYERS)
    energies = [net.train_step(XOR_X, XOR_Y) for _ in range(300)]
    assert energies[-1] < energies[0]


def test_weights_start_as_documented():
    weights = dp.PCN(dp.Linear(400, 100)).configure(seed=0).state_dict()
    assert weights["0.weight"].std() == pytest.approx((2 / 500) ** 0.5, rel=0.02)
    assert np.abs(weights["0.bias"]).max() == pytest.approx(1 / 20, rel=0.05)
    weights = dp.PCN(dp.Linear(400, 100)).configure(dist=" Normal(3, 1e-1)").state_dict()
    assert weights["0.weight"].mean() == pytest.approx(3, abs=0.01)


def test_train_step_is_gradients_then_apply_gradients(net):
    twin = net.with_schedule("tree")
    net.train_step(XOR_X, XOR_Y, inference_steps=7)
    twin.apply_gradients(twin.gradients(XOR_X, XOR_Y, 7))
    assert_close(twin.state_dict(), net.state_dict(), 1e-6)


def test_with_schedule_copies_the_weights(net):
    before, chain = net.state_dict(), net.with_schedule("chain")
    assert_identical(chain.state_dict(), before)
    chain.train_step(XOR_X, XOR_Y)
    assert_identical(net.state_dict(), before)
    assert (net.schedule.name, chain.schedule.name) == ("tree", "chain")


def test_results_belong_to_the_caller(net):
    first = net.predict(XOR_X)
    kept = first.copy()
    net.predict(-2 * XOR_X)
    net.state_dict()["0.weight"][:] = 0
    np.testing.assert_array_equal(first, kept)
    np.testing.assert_array_equal(net.predict(XOR_X), kept)


def test_a_long_predict_equals_its_parts(net):
    X = np.random.default_rng(0).normal(size=(9001, 2))
    assert_close(net.predict(X)[[0, 4096, 9000]], net.predict(X[[0, 4096, 9000]]), 1e-6)


def test_the_automatic_rate_backs_off(device):
    net = dp.PCN(dp.Linear(1, 1, bias=False), dp.Linear(1, 1, bias=False), device=device)
    net.load_state_dict({"0.weight": [[2]], "1.weight": [[10]]})
    assert net.train_step([[1]], [[1]], 200) == pytest.approx(19**2 / 101 / 2, rel=1e-4)
    assert net.inference_rate < 2 / 101


def test_a_user_defined_layer_learns(device):
    class Gain(dp.Layer):
        def parameters(self, shape):
            return {"gain": dp.Parameter(shape, lambda rng, shape: np.ones(shape))}

        def forward(self, x, gain):
            return x * gain

    net = dp.PCN(dp.Function(lambda x: x + 1), Gain(), input_shape=2, device=device)
    net.configure(optimizer="SGD", learning_rate=0.3)
    for _ in range(30):
        net.train_step(XOR_X, (XOR_X + 1) * [3, -2])
    assert_close(net.state_dict(), {"1.gain": np.array([3, -2])}, 1e-6)


def with_value(array, value):
    changed = array.astype(float)
    changed[2, 0] = value
    return changed


@pytest.mark.parametrize(
    ("X", "Y", "message"),
    [
        (np.ones((4, 3)), XOR_Y, r"X must have shape \(rows, 2\), not \(4, 3\)"),
        (XOR_X, XOR_Y[:3], "X has 4, Y has 3"),
        (XOR_X[:0], XOR_Y[:0], "X has no rows"),
        (with_value(XOR_X, np.nan), XOR_Y, "X has a NaN.* row 2"),
        (with_value(XOR_X, 1e300), XOR_Y, "X has .* too large .* row 2"),
        (XOR_X, with_value(XOR_Y, -np.inf), "Y has .* infinity.* row 2"),
        (XOR_X, None, "needs Y"),
    ],
)
def test_bad_input_is_named_and_changes_nothing(net, X, Y, message):
    twin = net.with_schedule("tree")
    with pytest.raises(ValueError, match=message):
        net.train_step(X, Y)
    net.train_step(XOR_X, XOR_Y)
    twin.train_step(XOR_X, XOR_Y)
    assert_identical(net.state_dict(), twin.state_dict())


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda net: net.train_step(XOR_X, XOR_Y, sample_weight=[1e300] * 4), "sample_weight has"),
        (lambda net: net.configure(learning_rat=0.1), "Did you mean 'learning_rate'"),
        (lambda net: net.configure(optimizer="adamm"), "Did you mean 'ADAM'"),
        (lambda net: net.configure(learning_rate=np.nan), "learning_rate must be a finite"),
        (lambda net: net.configure(dist="uniform(1,0)"), "low <= high"),
        (lambda net: net.train_step(XOR_X, XOR_Y, 2.5), "steps must be a whole number"),
        (lambda net: net.with_schedule("chian"), "Did you mean 'chain'"),
        (lambda net: net.settle({"h2": XOR_X}), "Unknown state 'h2'"),
        (lambda net: net.load_state_dict({"0.weight": np.ones((8, 2))}), "lack '0.bias'"),
        (
            lambda net: net.load_state_dict(net.state_dict() | {"2.bias": [1, 2]}),
            r"'2.bias' must have shape \(1,\)",
        ),
        (
            lambda net: dp.PCN(dp.Linear(2, 8), dp.Linear(9, 1)),
            r"Layer 1, Linear.*takes 9 features",
        ),
        (lambda net: dp.PCN(dp.Linear(2, 8), dp.TanH), r"Write TanH\(\)"),
        (lambda net: dp.PCN(*LAYERS, activation=dp.ReLU()), "activation= does not apply"),
    ],
)
def test_mistakes_are_named(net, call, message):
    before = net.state_dict()
    with pytest.raises((ValueError, TypeError), match=message):
        call(net)
    assert_identical(net.state_dict(), before)


def test_configuring_a_trained_network_is_refused(net):
    net.train_step(XOR_X, XOR_Y)
    with pytest.raises(RuntimeError, match="would erase its weights"):
        net.configure()


@pytest.mark.parametrize("init", ["forward", "zeros"])
def test_a_query_names_a_bad_row_that_an_activation_would_hide(init, device):
    net = dp.PCN(dp.HardTanH(), *LAYERS, device=device).configure(seed=0, init=init)
    X = np.ones((5000, 2), np.float32)
    X[4500, 1] = np.inf
    with pytest.raises(ValueError, match=r"X has .* infinity.* row 4500"):
        net.predict(X, 5)


@pytest.mark.parametrize("scale", [1, 1e-3, 1e-8])
def test_the_default_tolerance_follows_small_data(scale, device):
    graph = dp.Graph().node("data", 6).node("code", 2)
    graph.connect("code", "data", dp.Linear(2, 6, bias=False))
    net = dp.PCN(graph, inputs="data", outputs="code", device=device).configure(seed=0)
    X = scale * np.random.default_rng(0).normal(size=(5, 6))
    (weight,) = net.state_dict().values()
    assert_close(net.predict(X), np.linalg.lstsq(weight, X.T)[0].T, 1e-3)


def test_a_layer_that_draws_random_numbers_is_refused():
    rng = np.random.default_rng(0)
    with pytest.raises(ValueError, match="cannot draw random numbers"):
        dp.PCN(dp.Linear(3, 50), dp.Function(lambda x: x * (rng.random(50) > 0.5)))
