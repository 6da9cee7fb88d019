from functools import partial

import numpy as np
import pytest
from sklearn.metrics import log_loss, r2_score, roc_auc_score

import deepity as dp

RNG = np.random.default_rng(0)
X = RNG.normal(size=(50, 4))
CLASSES, BITS = X[:, :3].argmax(1), X[:, :3] > 0


def with_outputs(**energies):
    graph = dp.Graph().node("x", 4)
    for name, energy in energies.items():
        graph.node(name, 3, energy=energy).connect("x", name, dp.Linear(4, 3))
    net = dp.PCN(graph, inputs="x", outputs=list(energies), fuse=False)
    return net.configure(seed=0, learning_rate=0.1)


def unevenly(Y):
    return [(X[:7], Y[:7]), (X[7:], Y[7:])]


def test_bernoulli_outputs_get_the_share_of_units_that_are_right():
    net = with_outputs(y="bernoulli")
    history = net.fit(X, BITS, validation=unevenly(BITS), progress=False)
    assert history["val_accuracy"] == pytest.approx([np.mean((net.predict(X) > 0.5) == BITS)])
    assert 0.5 < history["val_accuracy"][0] < 1


def test_cross_entropy_outputs_get_a_perplexity():
    net = with_outputs(y="cross_entropy")
    history = net.fit(X, CLASSES, validation=unevenly(CLASSES), progress=False)
    expected = np.exp(log_loss(CLASSES, net.predict(X)))
    assert history["val_perplexity"] == pytest.approx([expected], rel=1e-5)


@pytest.mark.parametrize("energy", ["bernoulli", "cross_entropy"])
def test_targets_that_cannot_be_scored_are_found_before_training(energy, monkeypatch):
    monkeypatch.setattr("deepity.training.batches.CHECKED_AT_ONCE", 50)
    net, spoilt = with_outputs(y=energy), np.eye(3)[CLASSES]
    before, spoilt[42] = net.predict(X), 2
    with pytest.raises(ValueError, match="Row 42 of Y does not suit"):
        net.fit(X, spoilt)
    with pytest.raises(ValueError, match="Row 42 of validation Y does not suit"):
        net.fit(X, CLASSES, validation=(X, spoilt))
    np.testing.assert_array_equal(net.predict(X), before)


def test_a_metric_sees_the_whole_set():
    def auc(outputs, targets):
        return roc_auc_score(targets, outputs)

    net = with_outputs(y="bernoulli")
    history = net.fit(X, BITS, validation=unevenly(BITS), metrics=[auc], progress=False)
    assert history["val_auc"] == pytest.approx([roc_auc_score(BITS, net.predict(X))])
    with pytest.raises(TypeError, match="'errors' must give one number"):
        net.fit(X, BITS, validation=(X, BITS), metrics={"errors": np.subtract}, progress=False)


def test_a_metric_that_names_the_targets_first_gets_them_there():
    net, Y = with_outputs(y="gaussian"), X[:, :3]
    metrics = [r2_score, partial(explained, scale=2), lambda a, b: r2_score(b, a)]
    history = net.fit(X, Y, validation=(X, Y), metrics=metrics, progress=False)
    expected = r2_score(Y, net.predict(X))
    found = [history[f"val_{name}"][0] for name in ("r2_score", "explained", "lambda")]
    assert found == pytest.approx([expected, 2 * expected, expected], rel=1e-5)


def explained(targets, outputs, scale):
    return scale * r2_score(targets, outputs)


def test_several_outputs_are_scored_apart_and_reach_a_metric_as_dicts():
    net, Y = with_outputs(a="cross_entropy", b="gaussian"), {"a": CLASSES, "b": X[:, :3]}
    metrics = {"worst": lambda outputs, targets: abs(outputs["b"] - targets["b"]).max()}
    history = net.fit(X, Y, validation=(X, Y), metrics=metrics, progress=False)
    scores = ["mse/a", "perplexity/a", "accuracy/a", "mse/b", "worst"]
    assert [name[4:] for name in history if name.startswith("val_")] == scores
    assert history["val_worst"] == pytest.approx([abs(net.predict(X)["b"] - X[:, :3]).max()])


@pytest.mark.parametrize("held_out", [X, np.split(X, [7, 20]), (X, None)])
def test_a_network_that_learns_without_labels_is_scored_by_its_energy(held_out):
    net = dp.PCN([4, 5, 2], fuse=False).configure(seed=0, learning_rate=0, inference_rate=0.05)
    history = net.fit(X, validation=held_out, progress=False)
    assert history["val_energy"] == pytest.approx(history["energy"], rel=1e-5)
    assert history["energy"][0] > 0.1
