"""What only graphs have: their own energies and priors, delays, and feedback from the label."""

import numpy as np
import pytest
import torch

import deepity as dp
from tests.support.compare import assert_close, assert_identical

RNG = np.random.default_rng(0)
X, Y = RNG.normal(size=(5, 3)), RNG.dirichlet(np.ones(3), 5)


def network(graph, device="cpu", schedule="tree", **options):
    net = dp.PCN(graph, inputs="x", outputs="y", dtype="float64", device=device, schedule=schedule)
    return net.configure(seed=0, inference_rate=0.1, **options)


def line(h={}, y={}, delay=None):  # noqa: B006
    graph = dp.Graph().node("x", 3).node("h", 3, **h).node("y", 3, **y)
    graph.connect("x", "h", dp.Linear(3, 3, bias=False))
    return graph.connect("h", "y", dp.Linear(3, 3, bias=False), delay=delay)


def matrices(net):
    return [w.T for w in net.state_dict().values()]


def squared(z, mu):
    return (z - mu) ** 2 / 2


def bernoulli(z, mu):
    return torch.nn.functional.binary_cross_entropy_with_logits(mu, z, reduction="none")


@pytest.mark.parametrize(
    ("energy", "prior", "output_formula", "prior_formula"),
    [
        ("bernoulli", "gaussian", bernoulli, squared),
        (
            dp.Gaussian(variance=4),
            dp.Sparse(0.5, 0.2),
            lambda z, mu: squared(z, mu) / 4,
            lambda z, mu: 0.5 * ((z**2 + 0.04).sqrt() - 0.2),
        ),
        (
            "Cross-Entropy",
            lambda z, mu: z**4 / 9,
            lambda z, mu: -z * mu.log_softmax(1),
            lambda z, mu: z**4 / 9,
        ),
    ],
)
def test_energies_and_priors(energy, prior, output_formula, prior_formula, device):
    net = network(line({"prior": prior}, {"energy": energy}), device)
    x, y, A, B = map(torch.tensor, (X, Y, *matrices(net)))

    def total(h):
        return (squared(h, x @ A) + prior_formula(h, 0) + output_formula(y, h @ B)).sum(1)

    h = x @ A
    for _ in range(4):
        h = h - 0.1 * torch.func.grad(lambda h: total(h).sum())(h)
    settled = net.settle({"x": X, "y": Y}, 4)
    assert_close(settled.states["h"], h)
    assert_close(settled.energy, total(h))
    assert set(settled.energies) == {"h", ("h", "prior"), "y"}


def test_a_free_bernoulli_output_is_its_probability(device):
    net = network(line(y={"energy": dp.Bernoulli()}), device)
    A, B = matrices(net)
    assert_close(net.predict(X), 1 / (1 + np.exp(-X @ A @ B)))


@pytest.mark.parametrize(
    ("graph", "options", "message"),
    [
        (line(y={"energy": "bernouli"}), {}, "Did you mean 'bernoulli'"),
        (line(y={"energy": dp.Sparse}), {}, r"Write Sparse\(\)"),
        (line({"prior": "bernoulli"}), {}, "prior of 'h'"),
        (line().node("w", 2, energy="sparse"), {}, "Nothing predicts 'w'.*prior="),
        (line(y={"energy": "sparse"}), {"use_cross_entropy": True}, "would replace"),
        (line(delay=2), {"use_epc": True}, "use_epc=True .* edge 'h->y'"),
    ],
)
def test_mistakes_are_named(graph, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        network(graph, **options)


@pytest.mark.parametrize("delay", [1, 2, 4])
def test_a_delayed_edge_reads_an_earlier_state_as_a_constant(delay, schedule, device):
    net = network(line(delay=delay), device, schedule)
    A, B = matrices(net)
    h, y = [Y], [Y @ B]
    for t in range(6):
        y.append(y[t] - 0.1 * (y[t] - h[max(t + 1 - delay, 0)] @ B))
        h.append(h[t] - 0.1 * (h[t] - X @ A))
    settled = net.settle({"x": X}, 6, start={"h": Y}, record=True)
    assert_close(settled.history["h"], h)
    assert_close(settled.history["y"], y)
    assert_close(settled.errors["y"], y[6] - h[7 - delay] @ B)
    assert (net.schedule.latency("h", "y"), net.schedule.latency("y", "h")) == (delay, np.inf)


def top_down(**keywords):
    return line().connect("y", "h", dp.Linear(3, 3, bias=False), feedback=True, **keywords)


def test_merged_feedback_reads_the_label_free_output(schedule, device):
    net = network(top_down(), device, schedule)
    A, B, C = matrices(net)
    guess = net.settle({"x": X}, 5).states["y"]
    h = mu = X @ A + guess @ C
    for _ in range(5):
        h = h + 0.1 * (mu - h + (Y - h @ B) @ B.T)
    expected = [(mu - h).T @ X, (h @ B - Y).T @ h, (mu - h).T @ guess]
    assert_close(5 * np.stack(list(net.gradients(X, Y, 5).values())), np.stack(expected))


def test_feedback_with_its_own_error_reads_the_label():
    net = network(top_down(error="down"))
    twin = net.with_schedule("tree")
    net.train_step(X, Y, 5)
    twin.settle({"x": X, "y": Y}, 5, learn=True)
    assert_identical(net.state_dict(), twin.state_dict())


@pytest.mark.parametrize("ending", [[], [dp.TanH()]])
def test_a_merger_of_the_last_splitter_reads_its_label_free_value(ending):
    layers = dp.Linear(3, 3), dp.Merger("top", dp.Linear(3, 3)), dp.Splitter("h"), dp.Linear(3, 3)
    net = dp.PCN(*layers, dp.Splitter("top"), *ending, dtype="float64").configure(seed=0)
    guess, gradients = net.settle({"input": X[:1]}, 5).states["top"], net.gradients(X[:1], Y[:1], 5)
    assert_close(gradients["1.0.weight"], gradients["1.0.bias"][:, None] * guess)
