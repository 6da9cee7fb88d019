"""Layers that act differently in training: BatchNorm, Dropout and random numbers."""

import numpy as np
import pytest
import torch
from torch import nn

import deepity as dp
from tests.support.compare import assert_close, assert_identical
from tests.support.torch_layers import in_turn
from tests.support.torch_reference import UnrolledReference

RNG = np.random.default_rng(0)
IMAGES, Y = RNG.normal(1, 2, size=(6, 2, 5, 3)), RNG.normal(size=(6, 3))


def resnet(**settings):
    layers = dp.models.resnet(3, (3, 5), 1)
    return dp.PCN(layers, input_shape=(2, 5, 3), dtype="float64", **settings)


def twin(net):
    layers = [dp.Sequential() if isinstance(x, dp.Splitter) else x for x in net.wiring.layers]
    theirs = nn.Sequential(*in_turn(layers, IMAGES.shape[1:])).double()
    theirs.load_state_dict({key: torch.tensor(x) for key, x in net.state_dict().items()})
    return theirs


@pytest.mark.parametrize("fuse", [False, True])
def test_a_resnet_trains_and_predicts_as_pytorchs_does(fuse, device):
    net = resnet(fuse=fuse, device=device)
    theirs = twin(net.configure(rule="backprop", optimizer=dp.SGD(), learning_rate=0.1, seed=0))
    optimizer = torch.optim.SGD(theirs.parameters(), 0.1)
    for count in (6, 5):
        net.train_step(IMAGES[:count], Y[:count])
        optimizer.zero_grad()
        errors = theirs(torch.tensor(IMAGES[:count])) - torch.tensor(Y[:count])
        (errors.square().sum(1).mean() / 2).backward()
        optimizer.step()
    assert_close(net.state_dict(), dict(theirs.state_dict()), 1e-10)
    assert_close(net.predict(IMAGES), theirs.eval()(torch.tensor(IMAGES)).detach(), 1e-10)


def test_statistics_are_held_for_the_states_gradients_only(device):
    net = resnet(device=device).configure(seed=0, inference_rate=0.02)
    live, held = twin(net), twin(net).eval()

    def hold(name):
        def hook(_, inputs):
            norm, x = held.get_submodule(name), inputs[0].detach()
            norm.running_var, norm.running_mean = torch.var_mean(x, (0, 2, 3), correction=0)

        return live.get_submodule(name).register_forward_pre_hook(hook)

    def energy(modules, states):
        chain = [torch.tensor(IMAGES), *states, torch.tensor(Y)]
        drives = (modules[part](x) for part, x in zip(parts, chain, strict=False))
        return sum((z - mu).square().sum() / 2 for z, mu in zip(chain[1:], drives, strict=True))

    parts = slice(3), slice(3, 6), slice(6, 9), slice(9, None)
    hooks = [hold(name) for name, x in live.named_modules() if isinstance(x, nn.BatchNorm2d)]
    states = [live[: part.stop](torch.tensor(IMAGES)).detach() for part in parts[:-1]]
    for hook in hooks:
        hook.remove()
    for _ in range(5):
        slopes = torch.autograd.grad(energy(held, [z.requires_grad_() for z in states]), states)
        states = [(z - 0.02 * g).detach() for z, g in zip(states, slopes, strict=True)]
    (energy(live, states) / len(Y)).backward()
    expected = {key: x.grad for key, x in live.named_parameters()}
    assert_close(net.gradients(IMAGES, Y, 5), expected, 1e-7)


def small(*layers, **options):
    net = dp.PCN(
        dp.Sequential(dp.Linear(3, 5, False), *layers), dp.TanH(), dp.Linear(5, 3), dtype="float64"
    )
    return net.configure(seed=0, **options)


RULES = [{}, {"use_ipc": True}, {"use_epc": True}, {"feedback": "direct"}, {"init": "zeros"}]


@pytest.mark.parametrize("options", RULES, ids=str)
def test_each_rule_tracks_the_forward_pass_once_a_step(options):
    net = small(dp.BatchNorm(momentum=0.25), dp.Dropout(0.1), learning_rate=1e-9, **options)
    drive = Y @ net.state_dict()["0.0.weight"].T
    net.train_step(Y, Y)
    tracked = net.state_dict()
    assert_close(tracked["0.1.running_mean"], 0.25 * drive.mean(0), 1e-6)
    assert_close(tracked["0.1.running_var"], 0.75 + 0.25 * drive.var(0, ddof=1), 1e-6)
    assert tracked["0.1.num_batches_tracked"] == 1


def test_only_a_step_moves_the_buffers_and_its_halves_do_too(tmp_path):
    whole, halves = (small(dp.BatchNorm(), dp.Dropout(0.3), inference_rate=0.1) for _ in range(2))
    before = halves.state_dict()
    gradients = halves.gradients(Y, Y)
    halves.predict(Y)
    assert_identical(halves.state_dict(), before)
    halves.apply_gradients(gradients)
    whole.train_step(Y, Y)
    assert_close(halves.state_dict(), whole.state_dict())

    whole.save(tmp_path / "net.npz")
    loaded = dp.load(tmp_path / "net.npz")
    assert loaded.train_step(Y, Y) == whole.train_step(Y, Y)
    before = whole.state_dict()
    whole.freeze("input->h1")
    whole.train_step(Y, Y)
    assert_identical(
        *({k: x for k, x in d.items() if k < "1"} for d in (whole.state_dict(), before))
    )


@pytest.mark.parametrize("fuse", [False, True])
def test_batch_statistics_through_time_are_pytorchs(fuse, schedule, device):
    graph = dp.Graph().node("x", 3).node("h", 5, activation=dp.TanH()).node("y", 3)
    graph.connect("x", "h", dp.Linear(3, 5, False), dp.BatchNorm()).connect(
        "h", "y", dp.Linear(5, 3)
    )
    graph.connect("h", "h", dp.Linear(5, 5, False), dp.BatchNorm(0.1), feedback=True)
    ends = {"inputs": "x", "outputs": "y", "schedule": schedule}
    net = dp.FeedbackNet(graph, **ends, dtype="float64", fuse=fuse, device=device).configure(seed=0)
    frames, reference = RNG.normal(size=(4, 6, 3)), UnrolledReference(net)
    assert_close(
        net.gradients(sequence=frames, Y=Y), reference.loss_and_gradients(frames, Y, 3)[1], 1e-9
    )

    means = (frames @ net.state_dict()["x->h.0.weight"].T).mean(1)
    net.train_step(sequence=frames, Y=Y)
    assert_close(net.state_dict()["x->h.1.running_mean"], 0.1 * 0.9 ** np.arange(4)[::-1] @ means)


def drawn(layer, width=400, **settings):
    """What two such layers in a row make of ones, in a step of training and in `predict`."""
    layers = layer, dp.Splitter("a"), layer, dp.Splitter("b"), dp.Linear(width, 1)
    net, ones = (
        dp.PCN(*layers, input_shape=width, **settings).configure(seed=0),
        np.ones((50, width)),
    )
    clamp = {"input": ones}
    return [net.settle(clamp, 3, learn=learn).states for learn in (True, True, False)]


def test_dropout_drops_its_share_afresh_for_each_layer_sample_and_step(device):
    first, second, predicted = drawn(dp.Dropout(0.25), device=device)
    np.testing.assert_allclose(np.unique(first["a"]), [0, 4 / 3], rtol=1e-6)
    kept = first["a"] > 0
    shares = [
        x.mean() for x in (kept, first["b"] > 0, kept & (second["a"] > 0), kept[1:] & kept[:-1])
    ]
    np.testing.assert_allclose(shares, [0.75, *[0.75**2] * 3], atol=0.015)
    assert (predicted["b"] == 1).all()
    assert_close(drawn(dp.Dropout(0.25), fuse=False)[0], first, 1e-6)


def test_a_layer_of_ones_own_may_draw_random_numbers():
    noisy = dp.Function(lambda x: x + dp.ops.normal(x.shape) - dp.ops.normal(x.shape))
    first, _, predicted = drawn(noisy)
    np.testing.assert_allclose([first["a"].var(), first["b"].var()], [2, 4], rtol=0.05)
    assert (predicted["b"] == 1).all()


def test_dropout_through_time_draws_at_each_step_and_is_differentiated_as_drawn():
    def network():
        layers = dp.Linear(3, 9), dp.Merger("h", dp.Dropout(), dp.Linear(9, 9)), dp.TanH()
        net = dp.FeedbackChain(*layers, dp.Splitter("h"), dp.Linear(9, 3), dtype="float64")
        return net.configure(seed=0)

    def loss(shift):
        net = network()
        net.load_state_dict({key: x + shift * slopes[key] for key, x in net.state_dict().items()})
        return net.train_step(Y, Y, 4)

    slopes = network().gradients(Y, Y, 4)
    assert_close(
        (loss(1e-6) - loss(-1e-6)) / 2e-6, sum((x**2).sum() for x in slopes.values()), 1e-7
    )

    # An input that is dropped at both of two steps leaves nothing of itself in their sum.
    adding = dp.FeedbackChain(
        dp.Dropout(), dp.Merger("h"), dp.Splitter("h"), dp.Linear(4000, 1), input_shape=4000
    )
    reached = adding.configure(seed=0).gradients(np.ones((1, 4000)), [9.0], 2)["3.weight"]
    assert abs((reached == 0).mean() - 0.25) < 0.03


def test_the_gpu_takes_statistics_and_draws_masks_as_the_interpreter_does(gpu):
    def trained(**settings):
        layers = dp.Linear(3, 5, False), dp.Merger("h", dp.Dropout(0.2)), dp.BatchNorm(), dp.TanH()
        net = dp.FeedbackChain(
            *layers, dp.Splitter("h"), dp.Linear(5, 3), dtype="float64", **settings
        )
        net.configure(seed=0, optimizer=dp.SGD()).train_step(Y, Y, 3)
        return net.state_dict()

    assert_close(trained(device=gpu), trained(fuse=False), 1e-9)


ROWS = np.random.default_rng(0).normal(size=(9, 3))


def normalised(kind):
    net = kind(dp.Linear(3, 4), dp.BatchNorm(), dp.Linear(4, 3), batch_size=4, fuse=False)
    return net.configure(seed=0)


@pytest.mark.parametrize("kind", [dp.PCN, dp.FeedbackChain])
def test_one_value_for_each_channel_is_refused_in_training_only(kind):
    net = normalised(kind)
    for call in (net.train_step, net.gradients, lambda *x: net.fit(*x, progress=False)):
        with pytest.raises(ValueError, match="BatchNorm needs more than one value"):
            call(ROWS[:1], ROWS[:1])
    assert net.predict(ROWS[0]).shape == (3,)
    pixels = kind(dp.BatchNorm(), input_shape=(3, 3), fuse=False)
    assert np.isfinite(pixels.train_step(ROWS[None, :3], ROWS[None, 3:6]))


def test_fit_adds_a_last_lone_row_to_the_batch_before_or_says_that_it_cannot():
    net, twin, streamed = (normalised(dp.PCN) for _ in range(3))
    net.fit(ROWS, ROWS, shuffle=False, progress=False)
    for part in (ROWS[:4], ROWS[4:]):
        twin.train_step(part, part)
    assert_close(net.state_dict(), twin.state_dict(), 0)
    batches = [(x, x) for x in (ROWS[:4], ROWS[4:8], ROWS[8:])]
    with pytest.warns(UserWarning, match="last batch has one row"):
        streamed.fit(batches, epochs=2, progress=False)
    assert streamed.state_dict()["1.num_batches_tracked"] == 4
