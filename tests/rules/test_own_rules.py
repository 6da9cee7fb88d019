"""Rules and solvers written with public names alone are the built-in ones."""

import numpy as np
import pytest

import deepity as dp
from tests.support.compare import assert_close, assert_identical

X, Y = np.random.default_rng(0).normal(size=(6, 4)), np.array([0, 1, 2, 2, 1, 0])


class Multipliers(dp.Rule):
    descends, highest_rate = False, 1.0

    def steps(self, hops):
        return 3 * (hops + 1)

    def start(self, net):
        return {name: dp.ops.zeros_like(net.states[name]) for name in net.hidden}

    def observe(self, net):
        for name in net.hidden:
            net.memory[name] += net.errors[name]

    def energy(self, net, node, energy, error):
        return energy + net.memory[node] * error if node in net.memory else energy


class Centred(dp.Rule):
    def __init__(self, beta):
        self.beta = beta

    def learn(self, net):
        free = net.released()
        low, high = (free.settle(nudge=x).gradients() for x in (-self.beta, self.beta))
        net.report(free.loss())
        return {key: (high[key] - low[key]) / (2 * self.beta) for key in high}


class Adaptive(dp.Solver):
    slots = ("mean", "square")
    descends, rate = False, 0.01

    def displacement(self, move, pull):
        memory, count = move.memory, move.step + 1
        memory["mean"] = 0.9 * memory["mean"] + 0.1 * pull
        memory["square"] = 0.999 * memory["square"] + 0.001 * pull**2
        size = dp.ops.sqrt(memory["square"] * (1 / (1 - 0.999**count))) + 1e-8
        return move.rate / (1 - 0.9**count) * memory["mean"] / size


class Centring(dp.Rule):
    """It learns from the output's error less that error's running mean."""

    def variables(self, graph):
        return {"mean": graph.nodes["output"].shape}

    def learn(self, net):
        settled = net.settle()
        deltas = settled.deltas | {"output": settled.deltas["output"] - net.kept["mean"]}
        net.kept["mean"] = 0.5 * net.kept["mean"] - 0.5 * settled.gradients()["4.bias"]
        return settled.gradients_from(deltas)


PAIRS = {
    "alm": ({"rule": Multipliers()}, {"rule": "alm"}),
    "ep": ({"rule": Centred(0.1)}, {"rule": "ep"}),
    "adam": ({"solver": Adaptive()}, {"solver": "adam"}),
}


def network(options, **settings):
    layers = dp.Linear(4, 5), dp.TanH(), dp.Linear(5, 5), dp.TanH(), dp.Linear(5, 3)
    return dp.PCN(*layers, dtype="float64", **settings).configure(seed=0, **options)


@pytest.mark.parametrize("name", PAIRS)
def test_it_matches_the_built_in_one(name, schedule, device):
    own, built_in = (network(x, schedule=schedule, device=device) for x in PAIRS[name])
    ours, theirs = (net.fit(X, Y, 3, batch_size=4, progress=False) for net in (own, built_in))
    assert_close(ours["energy"], theirs["energy"], 1e-9)
    assert_close(own.state_dict(), built_in.state_dict(), 1e-9)


@pytest.mark.parametrize("name", ["alm", "ep"])
def test_it_runs_on_the_gpu(name, gpu):
    own, built_in = network(PAIRS[name][0], device=gpu), network(PAIRS[name][1], fuse=False)
    assert_close(own.gradients(X, Y), built_in.gradients(X, Y), 1e-9)


@pytest.mark.parametrize(
    "options",
    [{"rule": Centring()}, *PAIRS["ep"], *PAIRS["adam"], {"rule": dp.AugmentedLagrangian(2, 0.5)}],
    ids=["variables", "own ep", "ep", "own adam", "adam", "alm"],
)
def test_a_checkpoint_keeps_it_and_its_variables(options, tmp_path):
    net = network(options)
    net.train_step(X, Y)
    net.save(tmp_path / "net")
    loaded = dp.load(tmp_path / "net", custom=[Centring, Centred, Adaptive])
    loaded.apply_gradients(loaded.gradients(X, Y))
    net.train_step(X, Y)
    assert_close(loaded.state_dict(), net.state_dict(), 1e-14)
    assert loaded.train_step(X, Y) == pytest.approx(net.train_step(X, Y), rel=1e-13)


def test_variables_last_between_batches():
    net, plain = (network(x | {"learning_rate": 0}) for x in ({"rule": Centring()}, {}))
    expected = plain.gradients(X, Y)
    assert_close(net.gradients(X, Y), expected)
    net.train_step(X, Y)
    assert_close(net.gradients(X, Y)["4.bias"], expected["4.bias"] / 2)


@pytest.mark.parametrize(
    ("learn", "message"),
    [
        (lambda self, net: None, "must return a dict"),
        (lambda self, net: {"0.wieght": net.weights["0.weight"]}, "Did you mean '0.weight'"),
        (lambda self, net: {"0.bias": net.errors["h1"]}, r"must have shape \(5,\)"),
        (lambda self, net: net.settle(nudge=0.1), "use released"),
        (lambda self, net: net.normal(), "is_random = True"),
    ],
)
def test_a_mistake_in_a_rule_is_named(learn, message):
    net = network({"rule": type("Mistaken", (dp.Rule,), {"learn": learn})()})
    before = net.state_dict()
    with pytest.raises((TypeError, ValueError), match=message):
        net.train_step(X, Y)
    assert_identical(net.state_dict(), before)


class Scaled(dp.Rule):
    factor = 1.0

    def learn(self, net):
        return {key: self.factor * x for key, x in net.settle().gradients().items()}


def test_a_changed_attribute_of_a_rule_is_followed():
    rule, ones = Scaled(), np.ones((3, 2))
    net = dp.PCN([2, 4, 2]).configure(seed=0, rule=rule, inference_rate=0.1)
    before = net.gradients(ones, ones)
    rule.factor = 2.0
    for key, x in net.gradients(ones, ones).items():
        np.testing.assert_allclose(x, 2 * before[key], rtol=1e-6)


def rule_that(does):
    return type(
        "Own", (dp.Rule,), {"learn": lambda _, net: does(net) or net.settle().gradients()}
    )()


def solver_that(moves):
    return type("Own", (dp.Solver,), {"displacement": lambda _, move, pull: moves(move, pull)})()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"rule": Scaled}, r"not its class: Scaled\(\)"),
        ({"rule": rule_that(lambda net: dp.ops.normal((None, 2)))}, "are for layers"),
        ({"rule": rule_that(lambda net: net.kept.update(x=net.steps))}, "not among the rule's"),
        ({"solver": solver_that(lambda _, x: dp.ops.normal(x.shape))}, "are for layers"),
        ({"solver": solver_that(lambda _, x: x * np.random.default_rng().random())}, "from NumPy"),
        ({"solver": solver_that(lambda move, _: move.memory["v"])}, "no slot 'v'"),
        ({"solver": solver_that(lambda *_: None)}, "must return an array"),
    ],
)
def test_mistakes_in_a_rule_or_a_solver_are_named(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        dp.PCN([2, 4, 2]).configure(**options).train_step(np.ones((3, 2)), np.ones((3, 2)))


def test_adam_settling_refuses_a_sparse_prior():
    graph = dp.Graph().node("c", 3, prox=dp.L1(0.3)).node("x", 2).connect("c", "x", dp.Linear(3, 2))
    with pytest.raises(ValueError, match="would settle to the wrong states"):
        dp.PCN(graph, inputs="x").configure(solver="adam")
