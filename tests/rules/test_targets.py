"""Energies get only what they can score, along the right axis, and samples count as weighted."""

import numpy as np
import pytest
import torch

import deepity as dp
from deepity import ops
from tests.support.compare import assert_close, assert_identical

X = np.random.default_rng(0).normal(size=(6, 4))
LABELS = np.array([0, 1, 2, 2, 1, 0])
KINDS = pytest.mark.parametrize("kind", [dp.PCN, dp.FeedbackChain])


def network(kind, energy, *last, **settings):
    graph = dp.Graph().node("x", 4).node("h", 8).node("y", 3, energy=energy)
    graph.connect("x", "h", dp.Linear(4, 8)).connect("h", "y", dp.TanH(), dp.Linear(8, 3), *last)
    return kind(graph, inputs="x", outputs="y", **settings).configure(seed=0)


@KINDS
@pytest.mark.parametrize(
    ("energy", "row", "repair"),
    [
        ("bernoulli", [1, 2, 1], "from 0 to 1"),
        ("bernoulli", [-1, 1, 1], "from 0 to 1"),
        ("cross_entropy", [0, 0, 0], "sum to 1"),
        ("cross_entropy", [1, 1, 0], "bernoulli"),
        ("cross_entropy", [2, -1, 0], "sum to 1"),
    ],
)
def test_a_target_that_cannot_be_scored_is_refused_by_row(kind, energy, row, repair, device):
    net, Y = network(kind, energy, device=device), np.eye(3)[LABELS] * 0.9 + 0.033
    net.train_step(X, Y)
    Y[4], before = row, net.state_dict()
    for call in (net.train_step, net.gradients):
        with pytest.raises(
            ValueError, match=f"Row 4 of Y does not suit the energy of 'y'.*{repair}"
        ):
            call(X, Y)
    assert_identical(net.state_dict(), before)


def test_what_is_masked_need_not_suit():
    net, Y = network(dp.PCN, "cross_entropy"), np.eye(3)[LABELS]
    Y[4] = 0
    assert np.isfinite(net.settle({"x": X, "y": Y}, 5, mask={"y": np.arange(6) != 4}).energy).all()
    with pytest.raises(ValueError, match=r"Row 4 of clamp\['y'\]"):
        net.settle({"x": X, "y": Y}, 5, mask={"y": np.arange(6) != 3})


def test_a_frame_is_named_by_its_row():
    Y = np.stack([np.eye(3)[LABELS]] * 5)
    Y[3, 2] = 0
    with pytest.raises(ValueError, match="Row 2 of Y"):
        network(dp.FeedbackChain, "cross_entropy").train_step(X, Y, loss_at="all")


@KINDS
@pytest.mark.parametrize(
    ("energy", "last"),
    [
        ("cross_entropy", dp.Softmax()),
        ("cross_entropy", dp.Function(lambda x: ops.exp(x) / ops.sum(ops.exp(x), 1, True))),
        ("bernoulli", dp.Sigmoid()),
    ],
)
def test_a_link_is_not_applied_twice(kind, energy, last):
    with pytest.raises(ValueError, match="applied twice"):
        network(kind, energy, last)
    if energy == "cross_entropy":
        with pytest.raises(ValueError, match="applied twice"):
            network(kind, None, last).set_use_cross_entropy(True)


def test_a_state_with_no_least_energy_is_not_left_free():
    net = network(dp.PCN, lambda z, mu: -z * ops.log_softmax(mu, axis=-1))
    built_in = network(dp.PCN, "cross_entropy")
    assert net.train_step(X, LABELS) == pytest.approx(built_in.train_step(X, LABELS))
    with pytest.raises(ValueError, match=r"'y' cannot settle.*settles = False"):
        net.predict(X)


@KINDS
@pytest.mark.parametrize(("energy", "axis"), [(dp.CrossEntropy(), -1), (dp.CrossEntropy(1), 1)])
def test_classes_lie_along_the_last_weights_axis(kind, energy, axis, device):
    graph = dp.Graph().node("x", (8, 16)).node("y", (8, 5), energy=energy)
    net = kind(graph.connect("x", "y", dp.Linear(16, 5)), inputs="x", outputs="y", device=device)
    x, weights = np.random.default_rng(0).normal(size=(3, 8, 16)), net.state_dict()
    logits = torch.tensor(x @ weights["x->y.0.weight"].T + weights["x->y.0.bias"])
    assert_close(net.predict(x), logits.softmax(axis), 1e-5)
    y = torch.tensor(x[..., :5]).softmax(axis)
    assert net.train_step(x, y) == pytest.approx(
        -float((y * logits.log_softmax(axis)).sum()) / 3, 1e-5
    )


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"rule": "backprop"},
        {"feedback": "direct"},
        {"precision_rate": 0.5},
        {"use_ipc": True},
        {"nudge": 0.3},
    ],
    ids=str,
)
def test_a_weight_of_two_counts_a_sample_twice(options, device):
    counts = np.array([2, 0, 1, 0, 3, 0])
    weighted, repeated = (
        network(dp.PCN, None, dtype="float64", device=device).configure(
            seed=0, inference_rate=0.1, **options
        )
        for _ in range(2)
    )
    for _ in range(3):
        energy = repeated.train_step(X.repeat(counts, 0), LABELS.repeat(counts))
        assert_close(weighted.train_step(X, LABELS, sample_weight=counts), energy)
    assert_close(
        weighted.state_dict() | weighted.precisions, repeated.state_dict() | repeated.precisions
    )


@pytest.mark.parametrize("options", [{"dist": "normal(1,1)"}, {"use_mu_pc_scaling": True}], ids=str)
def test_masked_weights_are_zero_however_they_came(options):
    mask = np.eye(3, 4) == 0
    net = dp.PCN(dp.Linear(4, 3, mask=mask)).configure(seed=0, **options)
    np.testing.assert_array_equal(net.state_dict()["0.weight"] != 0, mask)
    net.load_state_dict({"0.weight": np.ones((3, 4)), "0.bias": np.ones(3)})
    np.testing.assert_array_equal(net.state_dict()["0.weight"], mask)
