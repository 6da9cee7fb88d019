"""What is alike in a large graph is traced, bound and compiled once."""

from itertools import permutations

import numpy as np
import pytest

import deepity as dp
from deepity.backends.cpu.kernels import KernelBinder
from deepity.backends.cpu.workspace import CPUWorkspace
from tests.support.compare import assert_close
from tests.support.graphs import stack

X = np.random.default_rng(0).normal(size=(6, 3))


def calls_of(monkeypatch, owner, name):
    """The last argument of each."""
    calls, method = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *args: calls.append(args[-1]) or method(*args))
    return calls


def all_joined(count, **settings):
    graph = dp.Graph()
    for node in range(count):
        graph.node(str(node), 3, activation=dp.TanH() if node else None)
    for a, b in permutations(range(count), 2):
        if b > 0 and a < count - 1:
            graph.connect(str(a), str(b), dp.Linear(3, 3), feedback=a > b)
    return dp.PCN(graph, inputs="0", outputs=str(count - 1), dtype="float64", **settings)


def test_like_kernels_are_bound_once_and_each_reads_its_own_buffers(monkeypatch):
    bound = calls_of(monkeypatch, KernelBinder, "command")
    fused, plain = (all_joined(12, fuse=x).configure(seed=0, lmbda=0.1) for x in (True, False))
    for _ in range(2):
        assert fused.train_step(X, X, 3) == pytest.approx(plain.train_step(X, X, 3), rel=1e-12)
    assert_close(fused.state_dict(), plain.state_dict(), 1e-9)
    assert len(bound) < 200  # of over 1,500


def test_the_optimiser_adds_few_nodes_for_each_weight(monkeypatch):
    programs = calls_of(monkeypatch, CPUWorkspace, "runner")
    net = dp.PCN(*stack(8, 3, dp.TanH())).configure(rule="backprop")
    net.gradients(X, X)
    net.train_step(X, X)
    without, whole = (sum(bool(node.args) for node in x.nodes) for x in programs)
    assert whole - without <= 10 * len(net.state_dict())


@pytest.mark.parametrize("is_elementwise", [True, False])
def test_an_optimiser_of_ones_own_treats_each_weight_apart(is_elementwise, device):
    def size(xp, gradient):
        return abs(gradient) + 1 if is_elementwise else xp.sqrt(xp.sum(gradient * gradient))

    class Normalised(dp.Optimizer):
        slots, counters = ("sum",), ("steps",)

        def advance(self, counters):
            return {"steps": counters["steps"] + 1}

        def update(self, weight, gradient, state, rate, decay):
            total = state["sum"] + gradient / size(dp.ops, gradient)
            return weight - rate / state["steps"] * total, {"sum": total}

    net = dp.PCN(*stack(3, 3, dp.TanH()), dtype="float64", device=device)
    net.configure(seed=0, optimizer=Normalised(), learning_rate=0.1, inference_rate=0.1)
    expected = net.state_dict()
    sums = dict.fromkeys(expected, 0.0)
    for steps in (1, 2):
        for key, gradient in net.gradients(X, X).items():
            sums[key] += gradient / size(np, gradient)
            expected[key] -= 0.1 / steps * sums[key]
        net.train_step(X, X)
    assert_close(net.state_dict(), expected)
