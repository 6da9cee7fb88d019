import pytest
import torch
import torch.nn.functional as F
from torch import nn

import deepity as dp
from tests.support.compare import assert_close, assert_identical

B, C, A = 0.5, 0.2, 0.3


@pytest.fixture
def made():
    torch.manual_seed(0)
    module = nn.Sequential(
        nn.Sequential(nn.Conv2d(2, 3, 3, 2, 1), nn.Tanh()),
        nn.Sequential(nn.Flatten(), nn.Linear(36, 5), nn.Tanh()),
        nn.Linear(5, 2),
    ).double()
    x = torch.randn(3, 2, 8, 6).double()
    source = dp.from_torch(module, x, dtype="float64", fuse=False)
    net = dp.models.predify(source, B, C, A, seed=0)
    weights = {k: torch.tensor(w, requires_grad=True) for k, w in net.state_dict().items()}
    first, second = ([weights[f"{n}.decoder.{x}"] for x in ("weight", "bias")] for n in "01")
    decoders = (
        lambda r: F.conv_transpose2d(r, *first, stride=2, padding=1),
        lambda r: F.linear(r, *second).reshape(-1, 3, 4, 3),
    )
    return net, module, x, weights, decoders


def test_its_dynamics_are_the_papers(made, tmp_path):
    net, module, x, _, decoders = made
    r = [x, module[0](x), module[:2](x)]
    for steps in range(1, 5):
        assert_close(net.predict(x, steps), module[2](r[2]).detach())
        new = [x]
        for n, reach in ((1, 2 * 4 * 4), (2, 36)):
            error = (decoders[n - 1](own := r[n].detach().requires_grad_()) - r[n - 1]).square()
            (slope,) = torch.autograd.grad(error.sum(), own)
            above = C * (decoders[1](r[2]) - r[1]) if n == 1 else 0
            new.append(B * module[n - 1](new[-1]) + (1 - B) * r[n] + above - A * slope / reach**0.5)
        r = new
    net.save(tmp_path / "net")
    assert_close(dp.load(tmp_path / "net").predict(x, 3), net.predict(x, 3))


def test_only_the_decoders_learn_and_from_the_forward_pass(made):
    net, module, x, weights, decoders = made
    r = [x, module[0](x), module[:2](x)]
    (sum((decoders[n](r[n + 1]) - r[n]).square().sum() for n in (0, 1)) / (2 * len(x))).backward()
    gradients = net.gradients(x, steps=1)
    for key in (key for key in weights if "decoder" in key):
        assert_close(gradients[key], weights[key].grad, key=key)
    net.train_step(x, steps=1)
    stages = {key: w for key, w in net.state_dict().items() if "decoder" not in key}
    assert_identical(stages, dict(module.state_dict()))


def test_a_network_with_no_hidden_state_is_refused():
    with pytest.raises(ValueError, match="a hidden state or more"):
        dp.models.predify(dp.PCN(dp.Linear(2, 2)))
