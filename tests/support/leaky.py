"""A small recurrent network, and the same one as a loop in PyTorch."""

import numpy as np
import torch

import deepity as dp

XS, YS = (np.random.default_rng(0).normal(size=(6, 4, width)) for width in (3, 2))


def leaky(schedule="chain", device="cpu", init="zeros", fuse=True, **node):
    graph = dp.Graph().node("x", 3).node("h", 5, activation=dp.TanH(), **node).node("y", 2)
    graph.connect("x", "h", dp.Linear(3, 5)).connect("h", "h", dp.Linear(5, 5))
    graph.connect("h", "y", dp.Linear(5, 2))
    built = {"schedule": schedule, "dtype": "float64", "device": device, "fuse": fuse}
    net = dp.FeedbackNet(graph, inputs="x", outputs="y", **built).configure(init=init, seed=0)
    rng = np.random.default_rng(0)
    net.load_state_dict({k: rng.normal(0, 0.5, w.shape) for k, w in net.state_dict().items()})
    return net


class Leaky:
    def __init__(self, net):
        self.net = net
        self.w = {key: torch.tensor(x, requires_grad=True) for key, x in net.state_dict().items()}

    def edge(self, name, x):
        return x @ self.w[f"{name}.0.weight"].T + self.w[f"{name}.0.bias"]

    def run(self, frames, change=lambda name, t, x: x, h=None):
        """h and y at each step. `change` gives each new value as its readers are to see it."""
        frames, tau = torch.as_tensor(frames), self.net.graph.nodes["h"].tau
        rate = (
            self.w["h.rate_logit"].sigmoid()
            if isinstance(tau, str)
            else 1 / torch.tensor(np.array(tau))
        )
        if h is None:
            h = torch.zeros(frames.shape[1], 5).double() + self.w.get("h.initial", 0)
            if self.net.options.init == "forward":
                h = torch.tanh(self.edge("x->h", frames[0]) + self.edge("h->h", h))
        hs, ys = [], []
        for t, x in enumerate(frames):
            up = change("x->h", t, self.edge("x->h", change("x", t, x)))
            drive = torch.tanh(up + change("h->h", t, self.edge("h->h", h)))
            before, h = h, change("h", t, h + rate * (drive - h))
            hs.append(h)
            ys.append(
                change("y", t, self.edge("h->y", before if self.net.schedule == "tree" else h))
            )
        return torch.stack(hs), torch.stack(ys)


def slopes(loss, weights):
    found = torch.autograd.grad(loss, list(weights.values()), materialize_grads=True)
    return dict(zip(weights, found, strict=True))
