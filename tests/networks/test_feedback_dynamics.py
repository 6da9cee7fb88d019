"""Time constants, noise, starting states, priors and cells, against PyTorch."""

import copy

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import deepity as dp
from tests.support.compare import assert_close
from tests.support.leaky import XS, YS, Leaky, leaky, slopes


@pytest.mark.parametrize(
    ("node", "init"),
    [
        ({"tau": 3}, "zeros"),
        ({"tau": np.arange(1, 6), "prior": "gaussian"}, "forward"),
        ({"tau": "learned", "initial": "learned"}, "zeros"),
        ({"initial": "learned"}, "forward"),
    ],
)
def test_states_and_gradients_equal_a_loop_by_hand(node, init, schedule, device, tmp_path):
    leaky(schedule, "cpu", init, **node).save(tmp_path / "net")
    net = dp.load(tmp_path / "net", device)
    by_hand = Leaky(net)
    h, y = by_hand.run(XS)
    assert_close(net.run(sequence=XS, nodes=["h", "y"]), {"h": h.detach(), "y": y.detach()})
    first = int(schedule == "tree" and init == "zeros")
    loss = (y - torch.tensor(YS))[first:].square().sum(2).mean() / 2
    loss = loss + ("prior" in node) * h.square().sum(2).mean() / 2
    assert_close(net.gradients(sequence=XS, Y=YS, loss_at="all"), slopes(loss, by_hand.w))
    assert_close(net.predict(XS[0], 5), by_hand.run(XS[[0] * 5])[1][-1].detach())
    start = net.initial_state(4) if init == "zeros" else None
    assert_close(net.step(start, XS[0])[0], {"h": h[0].detach()})


def test_an_output_with_a_time_constant_is_scored_by_its_state_and_remembered():
    graph = dp.Graph().node("x", 3).node("y", 3, tau=2).connect("x", "y")
    net = dp.FeedbackNet(graph, inputs="x", outputs="y", dtype="float64", fuse=False)
    assert net.train_step(XS[0], XS[0], 3) == pytest.approx(np.sum((XS[0] / 8) ** 2) / 8)
    assert list(net.initial_state()) == ["y"]


def test_a_nodes_own_parameters_freeze_with_its_edges():
    net = leaky(fuse=False, tau="learned")
    for edges, moves in (("x->h",), True), ((), False):
        before = net.state_dict()["h.rate_logit"]
        net.freeze(*edges)
        net.train_step(sequence=XS, Y=YS[-1])
        assert (net.state_dict()["h.rate_logit"] != before).any() == moves


def test_noise_is_private_and_spares_predict(device):
    graph = dp.Graph().node("x", 2).node("h", 2, noise_std=0.5).node("y", 2, noise_std=2)
    net = dp.FeedbackChain(
        graph.connect("x", "h").connect("h", "y"), inputs="x", outputs="y", device=device
    )
    X = np.zeros((4000, 2))
    runs = [net.configure(seed=0).run(X, 2, nodes=["h", "y"]) for _ in range(2)]
    assert_close(*runs, 0)
    assert not np.array_equal(net.run(X, 2), runs[0]["y"])
    h, y = runs[0].values()
    draws = np.hstack([*h / 0.5, *(y - h) / 2])
    np.testing.assert_allclose(np.cov(draws.T), np.eye(8), atol=0.07)
    assert not net.predict(X, 2).any()
    assert net.train_step(X, X, 2) == pytest.approx(0.25 + 4, rel=0.05)


def test_windows_see_the_noise_that_the_whole_sequence_does():
    net = leaky(fuse=False, noise_std=0.5, tau=2)
    options = {"sequence": XS, "Y": YS, "loss_at": "all"}
    losses = [copy.deepcopy(net).train_step(**options, truncate=k) for k in (None, 2)]
    assert losses[0] == pytest.approx(losses[1], rel=1e-12)


@pytest.mark.parametrize(("cell", "module"), [(dp.GRU, torch.nn.GRU), (dp.LSTM, torch.nn.LSTM)])
def test_cells_equal_pytorchs(cell, module, schedule, device):
    net = dp.FeedbackNet(
        cell(5), cell(2), input_shape=3, schedule=schedule, dtype="float64", device=device
    )
    modules = torch.nn.ModuleList([module(3, 5), module(5, 2)]).double()
    net.load_state_dict(modules.state_dict())
    lag = int(schedule == "tree")
    h = modules[0](torch.tensor(XS))[0]
    y = modules[1](torch.cat([0 * h[:lag], h])[: len(XS)])[0]
    assert_close(net.run(sequence=XS), y.detach())
    loss = (y - torch.tensor(YS))[lag:].square().sum(2).mean() / 2
    expected = slopes(loss, dict(modules.named_parameters()))
    assert_close(net.gradients(sequence=XS, Y=YS, loss_at="all"), expected)
    _, state = net.run(sequence=XS[:2], return_state=True)
    assert_close(net.run(sequence=XS[2:], state=state), y[2:].detach())


def test_a_conv_lstm_equals_its_equations(schedule, device):
    layers = dp.ConvLSTM(2, 3), dp.Splitter("h"), dp.GlobalMaxPool()
    net = dp.FeedbackNet(
        *layers, input_shape=(3, 4, 5), schedule=schedule, dtype="float64", device=device
    )
    w = {
        k: torch.tensor(x, requires_grad=True)
        for k, x in net.configure(seed=0).state_dict().items()
    }
    frames = np.random.default_rng(0).normal(size=(3, 4, 3, 4, 5))
    h = c = torch.zeros(4, 2, 4, 5).double()
    for x in torch.tensor(frames):
        before, gates = h, F.conv2d(x, w["0.weight_ih"], w["0.bias"], padding=1)
        i, f, g, o = (gates + F.conv2d(h, w["0.weight_hh"], padding=1)).chunk(4, 1)
        c = f.sigmoid() * c + i.sigmoid() * g.tanh()
        h = o.sigmoid() * c.tanh()
    assert_close(net.run(sequence=frames, nodes="h.c")[-1], c.detach())
    y = (before if schedule == "tree" else h).amax((2, 3))
    loss = (y - torch.tensor(YS[0])).square().sum(1).mean() / 2
    assert_close(net.gradients(sequence=frames, Y=YS[0]), slopes(loss, w))


def network(kind=dp.FeedbackNet, x=(), y=(), layers=()):
    graph = dp.Graph().node("x", 2, **dict(x)).node("y", 2, **dict(y))
    return kind(graph.connect("x", "y", *layers), inputs="x", outputs="y")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"kind": dp.PCN, "y": {"tau": 2}}, "tau= on 'y' can be used only in a FeedbackNet"),
        ({"kind": dp.PCN, "y": {"noise_std": 1}}, "noise_std= on 'y' can be used only"),
        ({"kind": dp.PCN, "y": {"initial": "learned"}}, "initial= on 'y' can be used only"),
        ({"kind": dp.PCN, "layers": [dp.GRU(2)]}, r"GRU\(2\) can be used only"),
        ({"y": {"tau": 0.5}}, "at least 1"),
        ({"y": {"tau": [2, 2, 2]}}, r"broadcasts to \(2,\)"),
        ({"y": {"tau": 2, "state": False}}, "tau= needs a state"),
        ({"x": {"tau": 2}}, "tau= would do nothing on 'x'"),
        ({"x": {"prior": "sparse"}}, "prior= would do nothing on 'x'"),
        ({"y": {"tau": 2, "energy": "bernoulli"}}, "tau= cannot act on 'y'"),
        ({"y": {"energy": "bernoulli"}, "layers": [dp.GRU(2)]}, r"GRU\(2\) cannot act on 'y'"),
        ({"layers": [dp.GRU(2), dp.TanH()]}, "must give 'y' its whole state"),
    ],
)
def test_what_could_not_act_is_refused(options, message):
    with pytest.raises(ValueError, match=message):
        network(**options).predict([1.0, 1.0])


def test_a_layer_after_a_cell_does_not_fix_the_input():
    with pytest.raises(ValueError, match="give input_shape="):
        dp.FeedbackNet(dp.GRU(4), dp.Linear(4, 2))
