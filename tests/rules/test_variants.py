"""Each variant, and each pair of them, against the equations written out in NumPy."""

from itertools import combinations

import numpy as np
import pytest

import deepity as dp
from tests.support.compare import assert_close, assert_identical
from tests.support.graphs import stack
from tests.support.pc_reference import ChainReference

LAYERS = dp.Linear(5, 6), *stack(2, 6, dp.TanH()), dp.TanH(), dp.Linear(6, 3)
X = np.random.default_rng(0).normal(size=(7, 5))
Y = np.eye(3)[[0, 1, 2, 2, 1, 0, 1]]

VARIANTS = {
    "random": {"feedback": "random"},
    "direct": {"feedback": "direct"},
    "precisions": {"precision_rate": 0.7},
    "mupc": {"use_mu_pc_scaling": True},
    "residual": {"use_residual_connections": True},
    "ipc": {"use_ipc": True},
    "epc": {"use_epc": True},
    "momentum": {"use_momentum": True, "momentum_beta": 0.6},
    "cross_entropy": {"use_cross_entropy": True},
    "nudge": {"nudge": -0.3},
    "backprop": {"rule": "backprop"},
}
SUIT_BACKPROP = ("mupc", "residual", "cross_entropy")
PAIRS = [pair for pair in combinations(VARIANTS, 2) if pair != ("random", "direct")]


def configured(*variants, preset=dp.PCN, more={}, **keywords):  # noqa: B006
    options = {"seed": 3, "learning_rate": 0.01, "inference_rate": 0.1}
    for name in variants:
        options |= VARIANTS[name]
    return preset(*LAYERS, dtype="float64", **keywords).configure(**options | more)


def assert_follows(net, reference, batches=3):
    for _ in range(batches):
        assert_close(net.train_step(X, Y, 4), reference.train_step(X, Y, 4), 1e-9)
    assert_close(net.state_dict(), reference.weights, 1e-9)
    if reference.feedback:
        assert_close(net.feedback_matrices, reference.feedback, 1e-9)
    for k, precision in enumerate(net.precisions.values(), 1):
        assert_close(precision, np.exp(reference.s[k]))


@pytest.mark.parametrize("variant", VARIANTS)
def test_each_variant_on_the_fused_path(variant, schedule, device):
    net = configured(variant, schedule=schedule, device=device)
    assert_follows(net, ChainReference(net))


@pytest.mark.parametrize("pair", PAIRS, ids="+".join)
def test_each_pair_follows_the_equations_or_is_refused_by_name(pair):
    if pair[1] == "backprop" and pair[0] not in SUIT_BACKPROP:
        with pytest.raises(ValueError, match=f"{next(iter(VARIANTS[pair[0]]))}=.*rule='backprop'"):
            configured(*pair)
    else:
        net = configured(*pair, schedule=("tree", "chain")[PAIRS.index(pair) % 2], fuse=False)
        assert_follows(net, ChainReference(net))


@pytest.mark.parametrize("feedback", ["random", "direct"])
def test_everything_at_once(feedback, schedule, device):
    variants = set(VARIANTS) - {"random", "direct", "backprop"}
    net = configured(feedback, *variants, schedule=schedule, device=device)
    assert_follows(net, ChainReference(net))


@pytest.mark.parametrize("variant", [name for name in VARIANTS if name != "backprop"])
@pytest.mark.parametrize("other", [{"noise": 0.01}, {"init": "zeros"}, {"init": "random"}], ids=str)
def test_noise_and_other_starts_train_with_every_variant(variant, other):
    nudge = {"nudge": 0.3} if variant == "nudge" and "init" in other else {}
    rates = {"inference_rate": None, "learning_rate": 0.025}
    net = configured(variant, more=other | nudge | rates, fuse=False)
    before = net.state_dict()
    energies = [net.train_step(X, Y, 8) for _ in range(18)]
    assert all((w != before[key]).any() for key, w in net.state_dict().items())
    assert np.mean(energies[-5:]) < 0.9 * np.mean(energies[:5])


def test_a_negative_nudge_needs_the_forward_start():
    with pytest.raises(ValueError, match="init='zeros' cannot be used with a negative nudge"):
        configured("nudge", more={"init": "zeros"})


def test_switches_work_in_mid_training(device):
    net = configured(preset=dp.FullPCN, device=device)
    reference = ChainReference(net)
    for switch, use in [("ipc", True), ("momentum", True), ("ipc", False), ("epc", True)]:
        getattr(net, f"set_use_{switch}")(use)
        assert getattr(net.options, f"use_{switch}") is use
        reference.o = net.options
        assert_follows(net, reference, batches=1)


def test_a_plain_full_pcn_is_dkp_bit_for_bit(device):
    nets = [preset(*LAYERS, device=device).configure(seed=0) for preset in (dp.FullPCN, dp.DKPPCN)]
    for net in nets * 5:
        net.train_step(X, Y)
    assert_identical(*(net.state_dict() | net.feedback_matrices for net in nets))


def test_changing_a_rate_compiles_nothing(device):
    net = configured("direct", device=device)
    reference = ChainReference(net)
    assert_follows(net, reference, batches=1)
    compiled = {model: (x[0], dict(x[1])) for model, x in net._executor.programs.items()}
    net.set_feedback_rate(0.3)
    net.set_inference_rate(0.05)
    reference.o, reference.psi_optimizer.rate = net.options, 0.3
    assert_follows(net, reference, batches=1)
    assert net._executor.programs == compiled


def test_random_feedback_has_the_usual_scale_and_shrinks_only_the_readout():
    layers = dp.Linear(300, 200), dp.Linear(200, 100)
    plain, random = (preset(*layers).configure(seed=0) for preset in (dp.PCN, dp.GaussSeidelPCN))
    E, W = random.feedback_matrices["1.weight"], plain.state_dict()["1.weight"]
    assert_close(random.state_dict(), plain.state_dict() | {"1.weight": W / 100}, 1e-6)
    assert E.std() == pytest.approx(W.std(), rel=0.03)
    assert abs(np.corrcoef(E.ravel(), W.ravel())[0, 1]) < 0.03


@pytest.mark.parametrize("preset", [dp.GaussSeidelPCN, dp.DKPPCN])
def test_relus_learn_by_feedback_with_every_default(preset):
    train, test = dp.datasets.mnist_sample()
    hidden = [x for m in (784, 48, 48) for x in (dp.Linear(m, 48), dp.ReLU())]
    net = preset(*hidden, dp.Linear(48, 10)).configure(seed=0)
    assert net.fit(*train, validation=test, progress=False)["val_accuracy"][-1] > 0.75


def test_mu_pc_weights_start_standard_normal():
    net = dp.PCN(dp.Linear(300, 200)).configure(seed=0, use_mu_pc_scaling=True)
    assert net.state_dict()["0.weight"].std() == pytest.approx(1, rel=0.02)


def test_precisions_are_clipped():
    net = configured(more={"precision_rate": 30.0}, fuse=False)
    net.train_step(X, 100 * Y)
    assert_close(np.log(net.precisions["h1"]), np.full(6, 5))
    assert_close(np.log(net.precisions["output"]), np.full(3, -5))


def test_one_error_based_step_is_backprop_however_small_the_rate(device):
    net = dp.PCN(*LAYERS, device=device).configure(seed=0, use_epc=True, inference_rate=1e-9)
    ours, backprop = net.gradients(X, Y, 1), net.gradients(X, Y, rule="backprop")
    assert_close(ours["0.weight"], 1e-9 * backprop["0.weight"], 1e-5)


def test_error_based_pc_has_the_fixed_point_of_plain_pc(device):
    clamp, mask = {"input": X, "output": Y, "h2": np.ones((7, 6))}, {"h2": [1, 0, 0, 1, 0, 0]}
    plain, errors = (
        configured(*variant, device=device).settle(clamp, mask=mask, tol=1e-10)
        for variant in ((), ("epc",))
    )
    assert plain.converged.all()
    assert_close(errors.states, plain.states, 1e-8)


def test_a_lone_unit_with_noise_has_the_known_variance(schedule, device):
    graph = dp.Graph().node("x", 1).node("z", 4).connect("x", "z", dp.Linear(1, 4, bias=False))
    net = dp.PCN(graph, inputs="x", outputs="z", schedule=schedule, device=device)
    net.configure(inference_rate=0.5, noise=2.0)
    first, again, other = (
        net.settle({"x": [[0]]}, 30, batch=5000, seed=seed).states["z"] for seed in (1, 1, 2)
    )
    assert first.var() == pytest.approx(4 / (1 - 0.5 / 2), rel=0.04)
    assert abs(np.corrcoef(first[:, 0], first[:, 1])[0, 1]) < 0.05
    assert np.array_equal(first, again)
    assert not np.array_equal(first, other)
    assert not net.predict([[0]]).any()


def feedback_graph():
    graph = dp.Graph().node("x", 2).node("y", 2)
    return graph.connect("x", "y", dp.Linear(2, 2)).connect("y", "y", dp.Linear(2, 2))


def graph_net(graph):
    return dp.PCN(graph, inputs="x", outputs="y")


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: configured().set_use_mu_pc_scaling(True), "use_mu_pc_scaling cannot change"),
        (lambda: configured("residual").set_use_residual_connections(False), "cannot change"),
        (
            lambda: dp.PCN(dp.Linear(2, 3), dp.Linear(3, 4), dp.Linear(4, 2)).configure(
                use_residual_connections=True
            ),
            r"'h1' to the prediction of 'h2'.*equal widths.*\(3,\) and \(4,\)",
        ),
        (lambda: dp.PCN([4, 3, 2]).set_use_residual_connections(), "no two hidden layers"),
        (lambda: graph_net(feedback_graph()).set_use_epc(), "use_epc=True.*edge 'y->y'"),
        (lambda: graph_net(feedback_graph()).configure(rule="backprop"), "FeedbackNet"),
        (lambda: dp.DKPPCN([4, 3, 2]).configure(), "feedback='direct' works on .* predicted"),
        (lambda: dp.PCN([4, 3, 2]).configure(nudge=0.5), "nudge=0.5 works on"),
        (lambda: dp.PCN([4, 3, 2]).set_use_cross_entropy(), "use_cross_entropy=True works on"),
        (lambda: dp.PCN(dp.Linear(2, 1)).set_use_cross_entropy(), "two classes"),
        (lambda: dp.PCN([5, 3]).configure(rule="backprop").train_step(X), "cannot infer 'output'"),
        (lambda: configured(more={"feedback_rate": 0.1}), "feedback_rate=0.1 needs feedback="),
        (lambda: configured().set_feedback_rate(0.1), "needs feedback='direct'"),
        (lambda: configured(more={"nudge": 0}), "other than 0"),
        (lambda: configured(more={"momentum_beta": 1}), "below 1"),
        (lambda: configured("backprop").set_use_ipc(), "use_ipc=True cannot"),
        (lambda: configured("ipc").gradients(X, Y), "use_ipc=True updates .* mid-batch"),
        (lambda: configured("direct").gradients(X, Y), "feedback='direct' updates"),
        (lambda: configured("nudge").settle({"input": X}, learn=True), "nudge=-0.3 does not"),
        (lambda: configured(more={"noise": 1}).settle({"input": X}, tol=0.1), "tol .* noise"),
    ],
)
def test_what_cannot_work_is_refused_by_name(call, message):
    with pytest.raises((ValueError, RuntimeError), match=message):
        call()


def test_switches_set_before_configure_are_kept():
    net = dp.FullPCN(*LAYERS)
    net.set_use_mu_pc_scaling(True)
    net.set_use_residual_connections(True)
    expected = dp.FullPCN(*LAYERS).configure(seed=0, **VARIANTS["mupc"], **VARIANTS["residual"])
    assert np.array_equal(net.configure(seed=0).predict(X), expected.predict(X))


@pytest.mark.parametrize("preset", [dp.GaussSeidelPCN, dp.DKPPCN])
def test_a_presets_backprop_control_is_plain_backprop(preset):
    expected = configured("backprop", fuse=False).gradients(X, Y)
    assert_identical(configured("backprop", preset=preset, fuse=False).gradients(X, Y), expected)
    net = configured(preset=preset, fuse=False)
    net.load_state_dict(configured(fuse=False).state_dict())
    assert_identical(net.gradients(X, Y, rule="backprop"), expected)
