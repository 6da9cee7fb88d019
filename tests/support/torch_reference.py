"""Predictive coding by PyTorch's autograd on the energy, in float64, from the declared graph."""

import math

import torch
import torch.nn.functional as F

import deepity as dp
from tests.support.torch_layers import torch_layer

PLAIN = {
    dp.TanH: torch.tanh,
    dp.Sigmoid: torch.sigmoid,
    dp.ReLU: F.relu,
    dp.LeakyReLU: F.leaky_relu,
    dp.HardTanH: F.hardtanh,
    dp.GeLU: F.gelu,
}


class Reference:
    """Nodes must be declared in topological order."""

    def __init__(self, net):
        self.graph = net.graph
        self.weights = {
            k: torch.tensor(w, dtype=torch.float64, requires_grad=True)
            for k, w in net.state_dict().items()
            if k not in net.wiring.buffers
        }
        self.states = [name for name, node in self.graph.nodes.items() if node.state]

    def layer(self, key, layer, x):
        if isinstance(layer, dp.Linear):
            return F.linear(x, self.weights[f"{key}.weight"], self.weights.get(f"{key}.bias"))
        if type(layer) in PLAIN:
            return PLAIN[type(layer)](x)
        module = torch_layer(layer, x.shape[1:]).double()
        weights = {name: self.weights[f"{key}.{name}"] for name, _ in module.named_parameters()}
        return torch.func.functional_call(module, weights, x)

    def incoming(self, name):
        return [edge for edge in self.graph.edges.values() if edge.target == name]

    def drive(self, name, read):
        node, parts = self.graph.nodes[name], []
        for edge in self.incoming(name):
            x = read(edge) if edge.source in self.states else self.drive(edge.source, read)
            for key, layer in edge.layers:
                x = self.layer(key, layer, x)
            parts.append(x)
        total = {"add": sum, "mul": math.prod, "concat": lambda xs: torch.cat(xs, 1)}[node.merge](
            parts
        )
        return self.layer(None, node.activation, total) if node.activation else total

    def energy(self, states, categorical=()):
        total = 0
        for name in filter(self.incoming, self.states):
            mu = self.drive(name, lambda edge: states[edge.source])
            if name in categorical:
                total = total + F.cross_entropy(mu, states[name], reduction="none")
            else:
                total = total + ((states[name] - mu) ** 2).flatten(1).sum(1) / 2
        return total

    def forward(self, clamp):
        rows = len(next(iter(clamp.values())))
        given = {
            name: torch.zeros(rows, *self.graph.nodes[name].shape).double() for name in self.states
        }
        given |= {name: torch.tensor(x, dtype=torch.float64) for name, x in clamp.items()}
        states = dict(given)
        for name in self.states:
            if name not in clamp and self.incoming(name):
                states[name] = self.drive(
                    name, lambda e: (given if e.feedback else states)[e.source]
                ).detach()
        return states

    def settle(self, clamp, steps, rate, schedule, categorical=()):
        states = self.forward(clamp)
        free = [name for name in self.states if name not in clamp]
        for _ in range(steps):
            for group in [[name] for name in free] if schedule == "chain" else [free]:
                moving = [states[name].requires_grad_() for name in group]
                slopes = torch.autograd.grad(self.energy(states, categorical).sum(), moving)
                states |= {
                    n: (z - rate * g).detach()
                    for n, z, g in zip(group, moving, slopes, strict=True)
                }
        return states

    def gradients(self, states, categorical=()):
        slopes = torch.autograd.grad(
            self.energy(states, categorical).mean(), list(self.weights.values())
        )
        return {key: g.numpy() for key, g in zip(self.weights, slopes, strict=True)}


class UnrolledReference(Reference):
    """A feedback network from "x" to "y", unrolled by hand from the table of schedules."""

    def __init__(self, net):
        super().__init__(net)
        self.is_tree = net.schedule == "tree"

    def unrolled(self, frames, cuts=()):
        """Every state after each step. No gradient passes into the steps in `cuts`."""
        shapes = {name: self.graph.nodes[name].shape for name in self.states}
        zeros = {name: torch.zeros(frames.shape[1], *s).double() for name, s in shapes.items()}
        history = []

        def read(edge):
            lagging = edge.source != "x" and (edge.feedback or self.is_tree)
            then = len(history) - 1 - (edge.delay or lagging)
            value = (history[then] if then >= 0 else zeros)[edge.source]
            return value.detach() if any(then < cut < len(history) for cut in cuts) else value

        for frame in torch.tensor(frames, dtype=torch.float64):
            history.append({"x": frame})
            for name in self.states[1:]:
                history[-1][name] = self.drive(name, read)
        return history

    def loss_and_gradients(self, frames, targets, first, cuts=()):
        """Of the mean squared error from step `first` on."""
        outputs = torch.stack([states["y"] for states in self.unrolled(frames, cuts)])
        loss = ((outputs - torch.tensor(targets))[first:] ** 2).flatten(2).sum(2).mean() / 2
        weights = list(self.weights.values())
        slopes = torch.autograd.grad(loss, weights, materialize_grads=True)
        return loss.item(), {key: g.numpy() for key, g in zip(self.weights, slopes, strict=True)}
