"""CORnet-RT and PredNet, against their equations in PyTorch."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import deepity as dp
from tests.support.compare import assert_close
from tests.support.leaky import slopes

RNG = np.random.default_rng(0)


def weights_of(net):
    """Shaken, so that no bias is zero."""
    weights = net.configure(seed=0).state_dict()
    net.load_state_dict(
        {k: w + (w.ndim == 1) * RNG.uniform(0, 0.2, w.shape) for k, w in weights.items()}
    )
    return {key: torch.tensor(w, requires_grad=True) for key, w in net.state_dict().items()}


def conv(w, key, x, stride=1, bias=None):
    kernel = w[f"{key}.weight"]
    return F.conv2d(x, kernel, w.get(bias or f"{key}.bias"), stride, kernel.shape[-1] // 2)


def test_cornet_rt(monkeypatch, device):
    whole = dp.models.cornet_rt(size=32, fuse=False).wiring.parameters.values()
    assert sum(np.prod(p.shape) for p in whole) == 5_208_936
    monkeypatch.setattr(
        dp.models.recurrent, "CORNET_AREAS", dict.fromkeys(["V1", "V2", "V4", "IT"], 64)
    )
    net = dp.models.cornet_rt(3, (38, 33), dtype="float64", device=device)
    w, X, Y = weights_of(net), RNG.normal(size=(2, 3, 38, 33)), RNG.normal(size=(2, 3))

    def block(edge, x, stride=1):
        norm = w[f"{edge}.1.weight"], w[f"{edge}.1.bias"]
        return F.group_norm(conv(w, f"{edge}.0", x, stride), 32, *norm).relu()

    h = {
        area: torch.zeros(2, *net.graph.nodes[area].shape).double()
        for area in ("V1", "V2", "V4", "IT")
    }
    for t in range(5):
        u = {"V1": block("input->V1.input", torch.tensor(X), 4)}
        for below, area in (("V1", "V2"), ("V2", "V4"), ("V4", "IT")):
            u[area] = block(f"{below}->{area}.input", h[below], 2) if t else 0
        h = {area: block(f"{area}.sum->{area}", u[area] + h[area]) for area in h}
    y = F.linear(h["IT"].mean((2, 3)), w["IT->output.1.weight"], w["IT->output.1.bias"])
    assert_close(net.predict(X), y.detach(), 1e-9)
    assert_close(net.gradients(X, Y), slopes((y - torch.tensor(Y)).square().sum() / 4, w), 1e-8)


def prednet_by_hand(w, frames, widths, free_from):
    sizes = [
        (2, n, *(side >> level for side in frames.shape[-2:])) for level, n in enumerate(widths)
    ]
    R, c = ([torch.zeros(size).double() for size in sizes] for _ in range(2))
    E, predictions, errors = [torch.cat([r, r], 1) for r in R], [], []
    for t, A in enumerate(torch.tensor(frames)):
        for n in reversed(range(len(widths))):
            key, above = (
                f"R{n}.input->R{n}.0",
                [F.interpolate(r, scale_factor=2) for r in R[n + 1 : n + 2]],
            )
            kernel = torch.cat([w[f"{key}.weight_hh"], w[f"{key}.weight_ih"]], 1)
            u = torch.cat([R[n], E[n], *above], 1)
            i, f, g, o = F.conv2d(u, kernel, w[f"{key}.bias"], padding=1).chunk(4, 1)
            i, f, o = ((0.2 * x + 0.5).clamp(0, 1) for x in (i, f, o))
            c[n] = f * c[n] + i * g.tanh()
            R[n] = o * c[n].tanh()
        for n in range(len(widths)):
            P = conv(w, f"R{n}->P{n}.0", R[n], bias=f"R{n}->P{n}.1.bias").relu()
            if n:
                edge = f"E{n - 1}->E{n}"
                A = F.max_pool2d(conv(w, f"{edge}.0", E[n - 1], bias=f"{edge}.1.bias").relu(), 2)
            else:
                predictions.append(P := P.clamp(max=1))
                A = P if t >= free_from else A
            E[n] = torch.cat([P - A, A - P], 1).relu()
        errors.append(E[0].mean())
    return torch.stack(predictions).detach(), sum(errors[1:]) / len(errors)


def test_prednet(device, tmp_path):
    dp.models.prednet((2, 8, 4), (3, 2), dtype="float64").save(tmp_path / "net")
    net, frames = (
        dp.load(tmp_path / "net", device).reinitialize(),
        RNG.uniform(size=(5, 2, 2, 8, 4)),
    )
    w = weights_of(net)
    predictions, loss = prednet_by_hand(w, frames, (2, 3, 2), 5)
    assert_close(net.run(sequence=frames), predictions)
    assert_close(net.gradients(sequence=frames), slopes(loss, w), 1e-8)
    free = net.run(sequence=frames, interventions=[dp.Clamp("E0", 0, at=slice(2, None))])
    assert_close(free, prednet_by_hand(w, frames, (2, 3, 2), 2)[0])
    with pytest.raises(ValueError, match="halved 3 times"):
        dp.models.prednet((1, 28, 28))
