"""Weights that several layers share, and layers used twice by mistake."""

import copy
import pickle
from dataclasses import replace

import numpy as np
import pytest
import torch

import deepity as dp
from deepity.networks.network import _assembled
from tests.support.compare import assert_close

X = np.random.default_rng(0).normal(size=(6, 4))


def tied(kind, **keywords):
    square = dp.Shared("u", dp.Linear(3, 3))
    back = dp.Shared("w", dp.Linear(3, 4), transpose=True)
    layers = dp.Shared("w", dp.Linear(4, 3)), dp.TanH(), square, dp.TanH(), square, back
    return kind(*layers, dtype="float64", **keywords)


@pytest.mark.parametrize(("kind", "rule"), [(dp.FeedbackNet, {}), (dp.PCN, {"rule": "backprop"})])
def test_tied_gradients_equal_autograds(kind, rule, device):
    net = tied(kind, device=device).configure(seed=0, **rule)
    w = {key: torch.tensor(x, requires_grad=True) for key, x in net.state_dict().items()}
    assert list(w) == ["w.weight", "w.bias", "u.weight", "u.bias", "w.T.bias"]
    h = torch.tensor(X) @ w["w.weight"].T + w["w.bias"]
    for _ in range(2):
        h = h.tanh() @ w["u.weight"].T + w["u.bias"]
    (h @ w["w.weight"] + w["w.T.bias"] - torch.tensor(X)).square().sum().div(12).backward()
    assert_close(dict(net.gradients(X, X)), {key: x.grad for key, x in w.items()})
    assert "31 parameters" in net.summary()


def test_a_slice_keeps_the_shared_weights():
    net = tied(dp.FeedbackNet, fuse=False).configure(seed=0)
    assert_close(net[3:].predict(net[:3].predict(X)), net.predict(X))


def test_shared_weights_learn_through_the_edge_that_is_not_lesioned():
    layer, graph = dp.Shared("w", dp.Linear(4, 4)), dp.Graph().node("x", 4).node("y", 4)
    graph.connect("x", "y", layer).connect("y", "y", layer)
    net = dp.FeedbackNet(graph, inputs="x", outputs="y", fuse=False).configure(seed=0)
    before = net.state_dict()["w.weight"]
    with net.lesion("y->y"):
        net.train_step(X, X)
    assert (net.state_dict()["w.weight"] != before).all()


@pytest.mark.parametrize(
    ("layers", "message"),
    [
        ([dp.TanH(), dp.Linear(4, 4)] * 2, r"used twice, in layers 1 and 3.*Shared.*new object"),
        ([*[dp.Merger("s", dp.Linear(4, 4))] * 2, dp.Splitter("s")], "used twice"),
        ([dp.Shared("w", dp.Linear(4, 3)), dp.Shared("w", dp.Linear(3, 4))], "transpose=True"),
        ([dp.Linear(4, 4), dp.Shared("0", dp.Linear(4, 4))], r"the key '0\.weight'"),
        ([dp.Shared("w", dp.TanH())], "no weights to share"),
    ],
)
def test_what_is_ambiguous_is_refused(layers, message):
    with pytest.raises(ValueError, match=message):
        dp.PCN(*layers, input_shape=4)


def test_an_old_network_with_one_layer_twice_still_copies():
    net = dp.PCN(dp.Linear(4, 4), dp.Linear(4, 4), fuse=False).configure(seed=0)
    snapshot = net._snapshot()
    edges = snapshot.design.graph.edges
    edges["h1->output"] = replace(edges["h1->output"], layers=(("1", net.wiring.layers[0]),))
    old = _assembled(snapshot, "cpu")
    for twin in (copy.deepcopy(old), pickle.loads(pickle.dumps(old))):
        assert_close(twin.predict(X), net.predict(X), 0)
