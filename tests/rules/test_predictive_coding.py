"""Plain predictive coding against PyTorch's autograd and against closed forms."""

import numpy as np
import pytest
import torch

import deepity as dp
from tests.support.compare import assert_close
from tests.support.graphs import random_batch, random_graph, stack
from tests.support.torch_reference import Reference


def numpy(tensors):
    return {key: x.detach().numpy() for key, x in tensors.items()}


@pytest.fixture(params=[False, True], ids=["interpreted", "fused"])
def exact(request, device, schedule):
    return {"fuse": request.param, "device": device, "schedule": schedule, "dtype": "float64"}


@pytest.mark.parametrize("seed", range(20, 26))
def test_settling_and_learning_on_random_graphs(seed, exact):
    graph = random_graph(seed)
    net = dp.PCN(graph, inputs="x", outputs="y", **exact)
    net.configure(seed=seed, inference_rate=0.03, optimizer="SGD", learning_rate=1.0)
    reference, before = Reference(net), net.state_dict()
    clamp = dict(zip("xy", random_batch(graph, 5), strict=True))
    states = reference.settle(clamp, 6, 0.03, exact["schedule"])
    settled = net.settle(clamp, 6, learn=True)
    assert_close(settled.states, numpy(states))
    assert_close(settled.energy, reference.energy(states).detach())
    assert_close(
        {key: before[key] - w for key, w in net.state_dict().items()}, reference.gradients(states)
    )


def test_cross_entropy(exact):
    net = dp.PCN(dp.Linear(6, 9), dp.ReLU(), dp.Linear(9, 7), dp.TanH(), dp.Linear(7, 4), **exact)
    net.configure(seed=0, inference_rate=0.1, use_cross_entropy=True)
    reference, X, labels = (
        Reference(net),
        np.random.default_rng(0).normal(size=(5, 6)),
        [3, 0, 1, 1, 2],
    )
    logits = reference.forward({"input": X})["output"]
    assert_close(net.predict(X), logits.softmax(1))
    states = reference.settle(
        {"input": X, "output": np.eye(4)[labels]}, 7, 0.1, exact["schedule"], ["output"]
    )
    assert_close(net.gradients(X, labels, 7), reference.gradients(states, ["output"]))
    assert_close(net.train_step(X, labels, 7), reference.energy(states, ["output"]).mean().item())


def scalar_chain(weights, rate, exact):
    net = dp.PCN(*stack(len(weights), 1, bias=False), **exact).configure(inference_rate=rate)
    net.load_state_dict({f"{index}.weight": [[w]] for index, w in enumerate(weights)})
    return net


@pytest.mark.parametrize(
    ("weights", "y", "steps", "states", "errors", "energy", "gradients"),
    [
        ((2, 3), 1, 1, [0.5], [-1.5, -0.5], 1.25, [1.5, 0.25]),
        ((1, 2, 3), 52, 200, [7, 17], [6, 3, 1], 23, [-6, -21, -17]),
    ],
)
def test_scalar_chains(weights, y, steps, states, errors, energy, gradients, exact):
    net = scalar_chain(weights, 0.1, exact)
    settled = net.settle({"input": [[1]], "output": [[y]]}, steps)
    assert_close(np.ravel(list(settled.states.values())), [1, *states, y])
    assert_close(np.ravel(list(settled.errors.values())), errors)
    assert_close(settled.energy, [energy])
    assert_close(np.ravel(list(net.gradients([[1]], [[y]], steps).values())), gradients)


def test_a_rate_that_diverges_is_reported_and_changes_nothing(exact):
    net = scalar_chain((2, 3), 0.21, exact)
    with pytest.raises(dp.DivergenceError, match=r"0\.21"):
        net.train_step([[1]], [[1]], 30)
    assert [w.item() for w in net.state_dict().values()] == [2, 3]


def test_a_linear_network_reaches_its_closed_form(exact):
    net = dp.PCN(dp.Linear(4, 6), dp.Linear(6, 5), dp.Linear(5, 3), **exact).configure(
        seed=1, inference_rate=0.2
    )
    X, Y = (np.random.default_rng(0).normal(size=(4, width)) for width in (4, 3))
    A = [net.state_dict()[f"{index}.weight"].T for index in range(3)]
    P = [A[1] @ A[2], A[2], np.eye(3)]
    residual = Y - net.predict(X)
    weighted = residual @ np.linalg.inv(sum(p.T @ p for p in P))
    settled = net.settle({"input": X, "output": Y}, tol=1e-13)
    assert settled.converged.all()
    assert_close(settled.energy, (weighted * residual).sum(1) / 2)
    assert_close(np.hstack(list(settled.errors.values())), np.hstack([weighted @ p.T for p in P]))


@pytest.mark.parametrize("steps", [1, 2, 3])
def test_the_wavefront_carries_backprops_gradient(steps, device):
    layers = [dp.Linear(5, 5), *stack(4, 5, dp.TanH())]
    net = dp.PCN(*layers, dtype="float64", device=device).configure(seed=0, inference_rate=0.1)
    X, Y = np.random.default_rng(0).normal(size=(2, 3, 5))
    model = torch.nn.Sequential(
        torch.nn.Linear(5, 5),
        *(m for _ in range(4) for m in (torch.nn.Tanh(), torch.nn.Linear(5, 5))),
    ).double()
    model.load_state_dict({key: torch.tensor(w) for key, w in net.state_dict().items()})
    ((model(torch.tensor(X)) - torch.tensor(Y)).square().sum() / 6).backward()
    gradients, front = net.gradients(X, Y, steps), 8 - 2 * steps
    assert_close(gradients[f"{front}.weight"], 0.1**steps * model[front].weight.grad)
    assert not any(gradients[f"{index}.weight"].any() for index in range(0, front, 2))


def test_a_sample_settles_the_same_alone_or_in_a_batch(schedule, device):
    graph = random_graph(3)
    net = dp.PCN(graph, inputs="x", outputs="y", schedule=schedule, device=device)
    net.configure(seed=0, inference_rate=0.05)
    X, Y = random_batch(graph, 40)
    together, alone = (
        net.settle({"x": X[part], "y": Y[part]}, tol=1e-2) for part in (slice(None), slice(7, 8))
    )
    assert_close(alone.states, {name: z[7:8] for name, z in together.states.items()}, 1e-6)
