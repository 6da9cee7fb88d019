import copy

import numpy as np
import pytest
import torch

import deepity as dp
from tests.support.compare import assert_close

RNG = np.random.default_rng(0)


def dense(*more):
    return (
        dp.Linear(3, 5),
        *more,
        dp.ReLU(),
        dp.Splitter("a"),
        dp.Linear(5, 5),
        dp.GeLU(),
        dp.Splitter("b"),
        dp.Linear(5, 2),
    )


def images():
    depthwise = dp.Convolution(3, 3, 2, 2, 1, 1, 0, dilation=(1, 2), groups=3)
    first = dp.Convolution(3, 2, 3), dp.BatchNorm(), dp.MaxPool(2, 1), depthwise
    return *first, dp.ConvolutionTranspose(2, 2, 2), dp.Flatten(), dp.Linear(18, 2)


def looped():
    return dense(dp.Merger("b", dp.Linear(5, 5, False)))


NETWORKS = {
    "muPC": (
        dp.PCN,
        dense,
        (3,),
        {"use_mu_pc_scaling": True, "use_residual_connections": True},
        None,
    ),
    "masks": (
        dp.PCN,
        lambda: [dp.Linear(3, 3, mask=np.eye(3))],
        (3,),
        {"use_cross_entropy": True},
        None,
    ),
    "images": (dp.PCN, images, (2, 5, 7), {}, None),
    "tokens": (dp.PCN, lambda: dp.models.transformer(3, 4, 2, 1, True), (5,), {}, None),
    "settling": (dp.PCN, looped, (3,), {"precision_rate": 0.1, "inference_rate": 0.1}, 5),
    "until settled": (dp.PCN, looped, (3,), {}, None),
    "tree": (dp.FeedbackTree, looped, (3,), {}, 6),
    "chain": (dp.FeedbackChain, looped, (3,), {}, 3),
}


def trained(name, dtype="float64"):
    kind, layers, shape, options, steps = NETWORKS[name]
    net = kind(*layers(), input_shape=shape, dtype=dtype, fuse=False).configure(seed=0, **options)
    x = RNG.integers(3, size=(4, *shape)) if name == "tokens" else RNG.normal(size=(4, *shape))
    net.train_step(x, net.predict(x, steps)[::-1], steps)
    return net, x.astype(dtype), steps


@pytest.mark.parametrize("name", NETWORKS)
def test_it_computes_predict_and_its_gradient(name):
    net, x, steps = trained(name)
    module, weights = copy.deepcopy(net.to_torch(steps)), net.state_dict()
    assert module.state_dict().keys() == weights.keys()
    y = module(torch.tensor(x))
    assert_close(y.detach(), net.predict(x, steps), 1e-10)

    y.sin().sum().backward()
    slopes = {key: p.grad.numpy() for key, p in module.named_parameters()}
    size = sum((g**2).sum() for g in slopes.values())

    def loss(shift):
        net.load_state_dict({key: w + shift * slopes.get(key, 0) for key, w in weights.items()})
        return np.sin(net.predict(x, steps)).sum()

    assert_close((loss(1e-7) - loss(-1e-7)) / 2e-7, size, 1e-5)


@pytest.mark.parametrize("preset", dp.networks.presets.__all__)
def test_every_preset(preset):
    kind, x = getattr(dp, preset), RNG.normal(size=(4, 3))
    net = kind(*dense(), batch_size=4, input_shape=3, fuse=False).configure(seed=0)
    assert_close(net.to_torch()(torch.tensor(x)).detach(), net.predict(x), 1e-5)


@pytest.mark.filterwarnings("ignore")
def test_onnx_runtime_gives_the_same_at_another_batch_size(tmp_path):
    runtime = pytest.importorskip("onnxruntime")
    net, x, steps = trained("images", "float32")
    path, any_batch = tmp_path / "net.onnx", {"inputs": ({0: "batch"},)}
    torch.onnx.export(net.to_torch(steps), (torch.tensor(x),), path, dynamic_shapes=any_batch)
    session = runtime.InferenceSession(path)
    (y,) = session.run(None, {session.get_inputs()[0].name: x[:3]})
    assert_close(y, net.predict(x[:3], steps), 1e-5)


def test_a_network_that_chooses_its_rate_or_steps_cannot_be_exported():
    net, x, _ = trained("until settled")
    with pytest.raises(ValueError, match="cannot choose its own rate"):
        torch.export.export(net.to_torch(), (torch.tensor(x),))
