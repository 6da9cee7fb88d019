"""Every image layer in one network, under each rule and schedule."""

import numpy as np
import pytest

import deepity as dp
from tests.support.compare import assert_close
from tests.support.torch_reference import Reference

SHAPE = (2, 7, 6)
LAYERS = [
    *(dp.Convolution(5, 3, 2, 2, 1, 1, 0), dp.TanH(), dp.LocalResponseNorm(3, alpha=1.0)),
    *(dp.ConvolutionTranspose(3, 3, 2, 2, 1, 1, 0, output_padding=(1, 0)), dp.MaxPool(3, 2, 1)),
    *(dp.Flatten(), dp.Linear(36, 24), dp.TanH(), dp.Reshape(2, 3, 4), dp.AvgPool(2, 1)),
    *(dp.Convolution(3, 1, 2), dp.GlobalMaxPool()),
]
Y = np.eye(3)[[0, 1, 2, 2, 1, 0]]
X = np.random.default_rng(0).normal(size=(6, *SHAPE))

RULES = {
    "plain": {},
    "random": {"feedback": "random"},
    "direct": {"feedback": "direct"},
    "precisions": {"precision_rate": 0.1},
    "mupc": {"use_mu_pc_scaling": True},
    "ipc": {"use_ipc": True},
    "epc": {"use_epc": True},
    "momentum, nudged": {"use_momentum": True, "use_cross_entropy": True, "nudge": 0.5},
    "noise": {"noise": 0.001},
    "backprop": {"rule": "backprop"},
}


def configured(options, layers=LAYERS, **keywords):
    net = dp.PCN(layers, input_shape=SHAPE, dtype="float64", **keywords)
    return net.configure(seed=0, learning_rate=0.02, inference_rate=0.1, **options)


def assert_settles_as_pytorch_does(net, schedule):
    reference, clamp = Reference(net), {"input": X, "output": Y}
    states = reference.settle(clamp, 5, 0.1, schedule)
    assert_close(net.settle(clamp, 5).states, states)
    assert_close(net.gradients(X, Y, 5), reference.gradients(states))


def test_states_and_gradients_are_pytorchs(schedule, device):
    assert_settles_as_pytorch_does(configured({}, schedule=schedule, device=device), schedule)


def test_with_lateral_and_top_down_convolutions_too(schedule, device):
    layers = dp.models.spoerer("BLT", classes=3, size=SHAPE[1:])
    net = configured({}, layers, schedule=schedule, device=device)
    assert_settles_as_pytorch_does(net, schedule)


@pytest.mark.parametrize("rule", RULES.values(), ids=RULES)
def test_each_rule_learns_and_its_kernels_follow_the_interpreter(rule, schedule, device):
    fused = configured(rule, schedule=schedule, device=device)
    plain = configured(rule, schedule=schedule, fuse=False)
    for _ in range(2):
        assert_close(fused.train_step(X, Y, 6), plain.train_step(X, Y, 6), 1e-9)
    assert_close(fused.state_dict(), plain.state_dict(), 1e-7)
    fused.set_inference_rate(None)
    for _ in range(100):
        fused.train_step(X, Y, 6)
    assert fused.predict(X).argmax(1).tolist() == Y.argmax(1).tolist()


def test_residual_connections_add_each_image_to_the_next(schedule, device):
    first, second = (dp.Convolution(2, 3, 3, pad_h=1, pad_w=1) for _ in range(2))
    layers = [first, dp.TanH(), second, dp.TanH(), dp.Convolution(3, 1, 1), dp.GlobalMaxPool()]
    net = configured({"use_residual_connections": True}, layers, schedule=schedule, device=device)
    with_skips, without = (
        x.settle({"input": X}, 0).states for x in (net, configured({}, layers, fuse=False))
    )
    assert_close(with_skips["h2"], without["h2"] + without["h1"])


def test_a_convolutional_pcn_may_end_in_an_image(device):
    net = dp.ConvolutionalPCN(
        dp.Convolution(out_channels=32, kernel_h=3, kernel_w=3, pad_h=1, pad_w=1),
        dp.ReLU(),
        input_shape=(3, 64, 64),
        batch_size=128,
        device=device,
    ).configure(seed=0, learning_rate=0.01)
    images = np.random.default_rng(0).random((4, 3, 64, 64))
    targets = np.repeat(images[:, :1], 32, axis=1)
    before = np.mean((net.predict(images) - targets) ** 2)
    net.fit(images, targets, epochs=20, progress=False)
    assert np.mean((net.predict(images) - targets) ** 2) < before / 2


@pytest.mark.parametrize("fuse", [False, True])
def test_a_large_image_may_be_flattened(fuse, device):
    shape, rng = (2, 300, 400), np.random.default_rng(0)
    layers = dp.Convolution(2, 1, 1), dp.Flatten(), dp.Linear(240_000, 3)
    net = dp.PCN(*layers, input_shape=shape, dtype="float64", fuse=fuse, device=device)
    net.configure(seed=0, inference_rate=0.1)
    weights, clamp = net.state_dict(), {"input": rng.normal(size=(1, *shape)), "output": Y[:1]}
    before, after = (net.settle(clamp, steps).states["h1"].reshape(1, -1) for steps in (0, 1))
    error = Y[:1] - before @ weights["2.weight"].T - weights["2.bias"]
    assert_close(after - before, 0.1 * error @ weights["2.weight"], 1e-9)


def test_an_optimisers_slots_are_saved_in_the_order_of_their_weights(device):
    net = configured({}, device=device)
    gradients = net.gradients(X, Y, 6)
    net.train_step(X, Y, 6)
    saved = net._snapshot().progress.variables
    means = {
        k: saved[f"optimizer/mean/{k}"] * saved.get(f"optimizer/scale/{k}", 1) for k in gradients
    }
    assert_close({key: 10 * mean for key, mean in means.items()}, gradients)
