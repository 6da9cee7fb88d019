"""Activations, norms, and layers that are made of layers."""

import numpy as np
import pytest

import deepity as dp
from deepity.runtime.devices import backend_for
from tests.support.compare import assert_identical
from tests.support.torch_layers import compare

NESTED = dp.Sequential(
    dp.Residual(
        dp.LayerNorm(),
        dp.Linear(5, 7),
        dp.SiLU(),
        dp.Residual(dp.Linear(7, 7)),
        skip=dp.Linear(5, 7, False),
    ),
    dp.RMSNorm(),
)
CASES = [
    (dp.SiLU(), (19,)),
    (dp.Softplus(), (19,)),
    (dp.GeLU("tanh"), (19,)),
    (dp.Softmax(), (3, 19)),
    (dp.Softmax(1), (5, 3, 2)),
    (dp.LayerNorm(), (19,)),
    (dp.LayerNorm(0.1), (3, 2, 7)),
    (dp.RMSNorm(), (5, 19)),
    (dp.GroupNorm(3), (21, 3, 2)),
    (dp.GroupNorm(1), (3, 5)),
    (dp.GroupNorm(2, 0.1), (10,)),
    (NESTED, (3, 5)),
]


@pytest.mark.parametrize(("fuse", "dtype"), [(False, "float64"), (True, "float32")])
@pytest.mark.parametrize(("layer", "shape"), CASES, ids=[type(x).__name__ for x, _ in CASES])
def test_values_and_gradients_are_pytorchs(layer, shape, fuse, dtype, device):
    x = np.random.default_rng(0).normal(size=(7, *shape))
    compare(layer, x, backend_for(device, fuse), dtype)


def test_a_block_has_one_state_and_survives_a_checkpoint(tmp_path):
    net = dp.PCN(NESTED, dp.GeLU("tanh"), dp.Linear(7, 2), fuse=False).configure(seed=0)
    assert net.wiring.states == ["input", "h1", "output"]
    net.save(tmp_path / "net.npz")
    loaded = dp.load(tmp_path / "net.npz")
    assert loaded.wiring.layers == (NESTED, dp.GeLU("tanh"), net.wiring.layers[2])
    assert_identical(loaded.state_dict(), net.state_dict())


@pytest.mark.parametrize(
    ("layer", "message"),
    [
        (lambda: dp.GeLU("fast"), "Unknown approximation"),
        (lambda: dp.GroupNorm(4), "must divide the 6 channels"),
        (lambda: dp.Residual(dp.Linear(6, 1)), r"give shape \(1,\), but it adds shape \(6,\)"),
        (lambda: dp.Sequential(dp.ReLU(), dp.Linear(5, 1)), r"Its layer 1, Linear\(5, 1\)"),
        (lambda: dp.Sequential(dp.Splitter("h")), "no states inside"),
    ],
)
def test_what_cannot_work_is_refused_with_the_reason(layer, message):
    with pytest.raises((TypeError, ValueError), match=message):
        dp.PCN(layer(), input_shape=6)
