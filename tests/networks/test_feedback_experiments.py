"""Interventions, recordings, sensitivities, and what a loss can be asked to cover."""

import copy

import numpy as np
import pytest
import torch

import deepity as dp
from tests.support.compare import assert_close, assert_identical
from tests.support.graphs import ladder
from tests.support.leaky import XS, YS, Leaky, leaky, slopes

RNG = np.random.default_rng(1)
PULSES = RNG.normal(size=(6, 4, 2))
INTERVENTIONS = [
    dp.Clamp("h", [0.5, -1], units=[3, 0], at=range(1, 3)),
    dp.Add("h", PULSES, units=slice(2)),
    dp.Scale("h->h", 0.25, at=[0, 4]),
    dp.Clamp("x", XS[0, :, 0], units=1, at=-2),
    dp.Scale(("x", "h"), -1, units=np.arange(5) > 2, at=slice(3, 100)),
    dp.Add("y", 2, at=np.arange(6) == 3),
]


def intervened(name, t, x):
    x = x.clone()
    if name == "h" and t in (1, 2):
        x[:, 3], x[:, 0] = 0.5, -1
    if name == "h":
        x[:, :2] += torch.tensor(PULSES[t])
    if name == "x" and t == 4:
        x[:, 1] = torch.tensor(XS[0, :, 0])
    if name == "x->h" and t >= 3:
        x[:, 3:] *= -1
    return x / 4 if name == "h->h" and t in (0, 4) else x + 2 * (name == "y" and t == 3)


def test_interventions_equal_a_loop_by_hand(schedule, device):
    net = leaky(schedule, device, tau=2)
    by_hand, call = Leaky(net), {"sequence": XS, "interventions": INTERVENTIONS}
    h, y = by_hand.run(XS, intervened)
    assert_close(net.run(**call, nodes=["h", "y"]), {"h": h.detach(), "y": y.detach()})
    net._reader.chunk_size = 3
    assert_close(net.predict(**call), y[-1].detach())
    loss = (y - torch.tensor(YS))[int(schedule == "tree") :].square().sum(2).mean() / 2
    assert_close(net.gradients(**call, Y=YS, loss_at="all"), slopes(loss, by_hand.w))


def test_the_gpus_kernels_run_an_experiment(gpu):
    call = {"sequence": XS, "Y": YS, "loss_at": "all", "mask": YS > 0}
    nets = (
        leaky(device=gpu, tau="learned", noise_std=0.1),
        leaky(fuse=False, tau="learned", noise_std=0.1),
    )
    assert_close(*(net.gradients(**call, interventions=INTERVENTIONS[:3]) for net in nets), 1e-9)


def test_a_sweep_compiles_once_and_respects_latency(schedule, device):
    net = dp.FeedbackNet(ladder(3), inputs="x", outputs="h3", schedule=schedule, device=device)
    X, runners = RNG.normal(size=(2, 4)), set()
    calm = net.configure(seed=0).run(X, 104, nodes="h1", interventions=dp.Add("h3", 0))
    for t in range(100):
        pulse = dp.Add("h3", 1 + t, units=[t % 4], at=range(t, t + 1 + t % 3))
        moved = (net.run(X, 104, nodes="h1", interventions=[pulse]) != calm).any((1, 2))
        assert moved.argmax() == t + net.schedule.latency("h3", "h1")
        runners.update(*(x.values() for _, x in net._executor.programs.values()))
    assert len(runners) == 1


def test_silencing_the_only_path_leaves_nothing_of_the_input(schedule):
    net = leaky(schedule, fuse=False)
    bias = np.tile(net.state_dict()["h->y.0.bias"], (4, 1))
    assert_close(net.predict(sequence=XS, interventions=[dp.Clamp("h", 0)]), bias)
    with net.lesion("h"):
        assert_close(net.run(sequence=XS, state={"h": np.ones((4, 5))}), [bias] * 6)
        assert not net.run(sequence=XS, nodes="h").any()


@pytest.mark.parametrize(
    ("intervention", "message"),
    [
        (dp.Clamp("hh", 0), "Unknown node or edge 'hh'"),
        (dp.Clamp("h", [1, 2]), r"does not broadcast to \(6, 4, 5\)"),
        (dp.Add("h", np.nan), "has a NaN"),
        (dp.Add("h", 1, units=5), "units= must index"),
        (dp.Add("h", 1, at=6), "timesteps are 0 to 5"),
        (dp.Add("h", 1, at=slice(6, None)), "timesteps are 0 to 5"),
        (dp.Add("h", 1, at=(1, 3)), r"Write range\(1, 3\), or \[1, 3\]"),
        (dp.Add("h", 1, at=0.5), "must be timesteps"),
    ],
)
def test_a_bad_intervention_names_its_fault(intervention, message):
    with pytest.raises(ValueError, match=message):
        leaky(fuse=False).run(sequence=XS, interventions=[intervention])


def test_everything_is_recorded_with_named_axes(schedule, device):
    layers = dp.Linear(3, 4), dp.Merger("h", dp.Linear(2, 4)), dp.LSTM(2), dp.Splitter("h")
    net = dp.FeedbackNet(*layers, schedule=schedule, dtype="float64", device=device)
    seen, w = net.run(sequence=XS, nodes="all"), net.state_dict()
    assert list(seen) == [*net.graph.nodes, "h.c", *net.graph.edges]
    assert_close(seen["input->merger1"], XS @ w["0.weight"].T + w["0.bias"])
    assert_close(seen["h->merger1"][1:], seen["h"][:-1] @ w["1.0.weight"].T + w["1.0.bias"])
    assert_close(seen["merger1"], seen["input->merger1"] + seen["h->merger1"])
    pytest.importorskip("xarray")
    recorded = net.record(sequence=XS)
    assert_identical({name: x.values for name, x in recorded.items()}, seen)
    assert recorded["h->merger1"].dims == ("step", "sample", "merger1_unit")
    assert net.record(sequence=XS[:, 0], nodes="h->h")["h->h"].dims == ("step", "merger1_unit")


@pytest.mark.parametrize("init", ["zeros", "forward"])
def test_input_gradients_equal_autograds(init, schedule, device):
    net = leaky(schedule, device, init, tau=2)
    frames, held = torch.tensor(XS, requires_grad=True), torch.tensor(XS[0], requires_grad=True)
    (h, _), (_, steady) = Leaky(net).run(frames, intervened), Leaky(net).run(held.expand(3, 4, 3))
    call, own = {"sequence": XS, "interventions": INTERVENTIONS}, np.eye(2)[[0, 1, 1, 0]]
    assert_close(
        net.input_gradients(**call, of="h", units=[1, 4]),
        torch.autograd.grad(h[-1, :, [1, 4]].sum(), frames)[0],
    )
    assert_close(
        net.input_gradients(XS[0], 3, of=dp.ops.log_softmax, units=own),
        torch.autograd.grad((steady[-1].log_softmax(1) * torch.tensor(own)).sum(), held)[0],
    )


def test_a_jacobian_equals_autograds(device):
    net = dp.FeedbackNet(dp.LSTM(2), input_shape=3, dtype="float64", device=device)
    module, z = torch.nn.LSTM(3, 2).double(), RNG.normal(size=(4, 4))
    net.load_state_dict({f"0.{key}": x for key, x in module.state_dict().items()})

    def following(z):
        _, (h, c) = module(torch.tensor(XS[:1]), (z[None, :, :2], z[None, :, 2:]))
        return torch.cat([h[0], c[0]], 1).sum(0)

    expected = torch.autograd.functional.jacobian(following, torch.tensor(z)).transpose(0, 1)
    net._reader.chunk_size = 5
    assert_close(net.jacobian({"output": z[:, :2], "output.c": z[:, 2:]}, XS[0]), expected)


def test_fixed_points_of_two_bistable_units(device):
    graph = dp.Graph().node("x", 2).node("h", 2, activation=dp.TanH(), tau=4).connect("x", "h")
    graph.connect("h", "h", dp.Function(lambda h: 2 * h))
    net = dp.FeedbackNet(graph, inputs="x", outputs="h", device=device)
    found = net.fixed_points(np.zeros(2), RNG.uniform(-1, 1, (200, 2)))
    h = found.state["h"]
    assert (len(found), found.is_stable.sum()) == (9, 4)
    np.testing.assert_allclose(h, np.tanh(2 * h), atol=1e-11)
    assert_close(found.eigenvalues.real, np.sort(0.75 + 0.5 * (1 - h * h))[:, ::-1], 1e-9)
    assert not net.fixed_points(np.zeros(2), [0.5, 0.5], iterations=1)


@pytest.mark.parametrize("truncate", [None, 4])
@pytest.mark.parametrize("axes", [(0,), (1,), (2,), (0, 1), (1, 2), (0, 1, 2)])
def test_a_masked_target_is_never_read(axes, truncate, schedule):
    net = leaky(schedule, fuse=False)
    shape = [n if axis in axes else 1 for axis, n in enumerate(YS.shape)]
    mask = np.arange(np.prod(shape)).reshape(shape) % 3 == 1
    whole, weights = np.broadcast_to(mask, YS.shape), np.array([1, 2, 0, 0.5])
    first, y = int(schedule == "tree"), Leaky(net).run(XS)[1].detach().numpy()
    errors = (whole * (y - YS) ** 2).sum(2)[first:] / 2
    expected = np.average(errors * weights, weights=whole.any(2)[first:])
    call = {"mask": mask.squeeze(), "sample_weight": weights, "truncate": truncate}
    loss = net.train_step(sequence=XS, Y=np.where(whole, YS, np.nan), loss_at="all", **call)
    assert loss == pytest.approx(expected, rel=1e-12)


def test_masks_and_weights_equal_leaving_out_and_repeating_rows(device):
    net = leaky(device=device)
    net.set_use_cross_entropy()
    labels, rows = np.array([1, -100, 0, 1]), [0, 2, 2, 2, 3]
    assert_close(
        net.gradients(XS[0], labels, 3, mask=labels >= 0, sample_weight=[0.6, 5, 1.8, 0.6]),
        net.gradients(XS[0, rows], labels[rows], 3),
    )


def test_fit_shuffles_conditions_with_their_rows():
    by_fit, by_step = leaky(fuse=False), leaky(fuse=False)
    call = {"sequence": XS, "Y": np.where(YS > 0, YS, np.nan), "loss_at": "all", "mask": YS > 0}
    call |= {"sample_weight": [1, 2, 3, 4], "state": {"h": RNG.normal(size=(4, 5))}}
    by_fit.fit(
        **call, interventions=INTERVENTIONS, validation=(XS[:, :2], YS[:, :2]), progress=False
    )
    by_step.train_step(**call, interventions=INTERVENTIONS)
    assert_close(by_fit.state_dict(), by_step.state_dict())


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        ({"mask": np.ones(6)}, ValueError, 'needs loss_at="all"'),
        ({"mask": [1, 0, 1, 1], "steps": 4, "loss_at": "all"}, ValueError, "could run over more"),
        ({"mask": [2, 0]}, ValueError, "must be True or 1"),
        ({"sample_weight": [1, 1, -1, 1]}, ValueError, "at least 0"),
        ({"closed_loop": True}, ValueError, "They must be the same"),
        ({"masks": 1}, TypeError, "takes no masks="),
    ],
)
def test_a_bad_condition_names_its_fault(call, error, message):
    with pytest.raises(error, match=message):
        leaky(fuse=False).train_step(XS[0], YS[0], **call)


def test_two_halves_with_the_state_carried_add_up_to_the_whole(schedule, device):
    net, first = leaky(schedule, device, tau=2, initial="learned"), int(schedule == "tree")
    _, state = net.run(sequence=XS[:3], return_state=True)
    early = net.gradients(sequence=XS[:3], Y=YS[:3], loss_at="all")
    late = net.gradients(sequence=XS[3:], Y=YS[3:], loss_at="all", state=state)
    assert_close(
        net.gradients(sequence=XS, Y=YS, loss_at="all", truncate=3),
        {key: ((3 - first) * early[key] + 3 * late[key]) / (6 - first) for key in early},
    )
    for truncate in (None, 2):
        call = {"sequence": XS[:3], "Y": YS[0], "truncate": truncate, "return_state": True}
        assert_close(copy.deepcopy(net).train_step(**call)[1], state)


def test_priors_alone_give_a_loss(schedule):
    net = leaky(schedule, fuse=False, prior=dp.Gaussian(2))
    by_hand = Leaky(net)
    loss = by_hand.run(XS)[0].square().sum(2).mean() / 4
    assert_close(net.gradients(sequence=XS), slopes(loss, by_hand.w))
    assert copy.deepcopy(net).train_step(sequence=XS, truncate=2) == pytest.approx(loss.item())
    history = net.fit(sequence=XS, validation=XS[:, :2], progress=False)
    assert history["energy"] == pytest.approx([loss.item()])
    assert history["val_energy"] == pytest.approx([net.train_step(sequence=XS[:, :2])])


def test_a_closed_loop_feeds_each_output_to_the_next_step(schedule, device):
    layers = dp.Linear(2, 3), dp.TanH(), dp.Splitter("h"), dp.Linear(3, 2)
    net = dp.FeedbackNet(*layers, schedule=schedule, dtype="float64", device=device)
    w = {key: torch.tensor(x, requires_grad=True) for key, x in net.state_dict().items()}
    h, ys = torch.zeros(4, 3).double(), []
    for t in range(6):
        x = torch.tensor(YS[t]) if t < 2 else ys[-1]
        before, h = h, torch.tanh(x @ w["0.weight"].T + w["0.bias"])
        ys.append((before if schedule == "tree" else h) @ w["3.weight"].T + w["3.bias"])
    y = torch.stack(ys)
    assert_close(net.run(sequence=YS[:2], steps=6, closed_loop=True), y.detach())
    assert_close(
        net.run(YS[0, 0], 3, closed_loop=True),
        net.run(sequence=YS[:1], steps=3, closed_loop=True)[:, 0],
    )
    loss = (y - torch.tensor(YS))[int(schedule == "tree") :].square().sum(2).mean() / 2
    call = {"sequence": YS[:2], "Y": YS, "loss_at": "all", "closed_loop": True}
    assert_close(net.gradients(**call), slopes(loss, w))
    assert net.train_step(**call, truncate=2) == pytest.approx(loss.item())
    history = net.fit(**call, validation=(YS[:2], YS), progress=False)
    errors = net.run(sequence=YS[:2], steps=6, closed_loop=True) - YS
    assert history["val_mse"] == pytest.approx([np.mean(errors[int(schedule == "tree") :] ** 2)])


def test_a_loader_may_be_predicted_under_interventions():
    net, changes = leaky(fuse=False), INTERVENTIONS[:1]
    loader = torch.utils.data.DataLoader(XS[0], batch_size=3)
    assert_close(*(net.predict(X, 4, interventions=changes) for X in (loader, XS[0])))


def test_a_value_for_one_sample_needs_no_batch_axis():
    net, pulses = leaky(fuse=False), PULSES[:, :1]
    alone = net.run(sequence=XS[:, 0], interventions=[dp.Add("y", pulses[:, 0])])
    assert_close(alone, (net.run(sequence=XS[:, :1]) + pulses)[:, 0])


def test_the_sum_of_all_probabilities_is_refused():
    net = leaky(fuse=False)
    net.set_use_cross_entropy()
    with pytest.raises(ValueError, match="always sum to 1"):
        net.input_gradients(XS[0])


def test_tokens_have_no_gradient():
    net = dp.FeedbackChain(dp.Embedding(7, 4), dp.Flatten(), input_shape=1, fuse=False)
    with pytest.raises(ValueError, match="X holds tokens"):
        net.input_gradients([[3]])


@pytest.mark.parametrize("option", ["units", "at"])
def test_a_mask_of_integers_is_not_taken_for_indices(option):
    net, mask = dp.FeedbackChain(dp.Linear(3, 5), fuse=False), np.array([0, 0, 0, 1, 1])

    def clamped(chosen):
        seen = net.run(np.zeros(3), 5, interventions=dp.Clamp("output", 9, **{option: chosen}))
        return (seen == 9).all(0 if option == "units" else 1)

    with pytest.raises(ValueError, match=f"{option}= .* repeats an index.*booleans"):
        clamped(mask)
    assert clamped(mask == 1).tolist() == clamped([4, 3]).tolist() == mask.tolist()


def test_an_unknown_name_lists_each_edge_once():
    with pytest.raises(ValueError, match="Unknown node or edge") as caught:
        leaky("chain", "cpu").predict(XS[0], interventions=dp.Clamp("zz", 0))
    assert str(caught.value).count("'x->h'") == 1


def test_fit_refuses_a_mask_that_leaves_nothing_to_score():
    layers = dp.Linear(3, 4), dp.Splitter("a"), dp.Linear(4, 4), dp.Splitter("b"), dp.Linear(4, 2)
    net, steps = dp.FeedbackTree(*layers, fuse=False).configure(seed=0), np.arange(6)
    call = {"sequence": np.ones((6, 5, 3)), "Y": np.ones((6, 5, 2)), "loss_at": "all"}

    def energy(mask, **options):
        return net.fit(**call, mask=mask, progress=False, **options)["energy"][0]

    for truncate in (None, 2):
        with pytest.raises(ValueError, match="latency on the tree schedule is 2 steps"):
            energy(steps < 2, truncate=truncate)
    with pytest.raises(ValueError, match="nothing to score"):
        energy(np.zeros(5, bool))
    assert energy(steps < 3) > 0
    assert energy(steps < 2, state=net.initial_state(5)) > 0
    assert energy(np.arange(5) == 4, batch_size=2, shuffle=False) > 0  # two batches are empty
