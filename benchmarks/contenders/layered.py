"""Any list of layers by hand, on the tree schedule, once for JAX and PyTorch alike.

The layers between two states are a block, and the way back through it is the library's own. The
first block's prediction is hoisted, and a step goes once each way through each of the others.
"""

from functools import partial
from itertools import groupby

import numpy as np

import deepity as dp
from benchmarks import cases, layered_cases
from benchmarks.contenders import layers, ours

RATES = cases.LEARNING_RATE, cases.WEIGHT_DECAY
BUFFERS = ("running_mean", "running_var", "num_batches_tracked")


class Blocks:
    def __init__(self, case, library, keys, rate):
        self.case, self.lib, self.keys, self.rate = case, library, keys, rate
        runs = groupby(enumerate(case.layers()), lambda item: isinstance(item[1], dp.Splitter))
        self.blocks = [list(run) for is_state, run in runs if not is_state]
        self.top = len(self.blocks) - 1
        if case.intervened:
            units = np.arange(case.sizes["widths"][0])
            self.spared = library.array(units % layered_cases.SILENCED > 0)

    # One block

    def predicted(self, block, weights, x, statistics=None):
        statistics = {} if statistics is None else statistics
        y = layers.applied(self.lib, self.blocks[block], weights, x, statistics)
        return y * layered_cases.WEAKENED if self.case.intervened and block == self.top else y

    def held(self, block, z):
        return z * self.spared if self.case.intervened and block == 0 else z

    def linearised(self, block, weights, x):
        """Its prediction, and the way back to x."""
        y, back = self.lib.vjp(partial(self.predicted, block, weights), x)
        return y, lambda v: back(v)[0]

    def learning(self, block, weights, x):
        """Its prediction, and the way back to its weights."""
        places = tuple(f"{place}." for place, _ in self.blocks[block])
        keys = [key for key in self.keys if key.startswith(places)]
        return self.lib.vjp(
            lambda *own: self.predicted(block, dict(zip(keys, own, strict=True)), x),
            *(weights[key] for key in keys),
        )

    # The whole network. Its states z are those that the blocks predict

    def forward(self, weights, X, statistics=None):
        """Each block's prediction."""
        predictions, z = [], X
        for block in range(self.top + 1):
            predictions.append(self.predicted(block, weights, z, statistics))
            z = self.held(block, predictions[-1])
        return predictions

    def error(self, block, z, mu):
        return z - (self.lib.softmax(mu) if self.case.reads_tokens and block == self.top else mu)

    def energy(self, z, predictions):
        parts = [((x - mu) ** 2).sum() / 2 for x, mu in zip(z[:-1], predictions, strict=False)]
        if self.case.reads_tokens:
            loss = -(z[-1] * self.lib.log_softmax(predictions[-1])).sum()
        else:
            loss = ((z[-1] - predictions[-1]) ** 2).sum() / 2
        return sum(parts, loss) / len(z[0])

    def settled_energy(self, weights, first, z):
        above = (self.predicted(block, weights, x) for block, x in enumerate(z[:-1], 1))
        return self.energy(z, [first, *above])

    def gradients(self, weights, X, z, errors=None):
        """From the errors at these states, unless others are given; and the predictions."""
        gradients, predictions = [], []
        for block, x in enumerate([X, *z[:-1]]):
            mu, back = self.learning(block, weights, x)
            error = errors[block] if errors else self.error(block, z[block], mu)
            gradients += [x / -len(X) for x in back(error)]
            predictions.append(mu)
        return gradients, predictions

    def moved(self, number, z, pull, memory):
        """A solver's step: the new state, and what it remembers."""
        if self.case.solver == "nesterov":
            velocity = self.lib.add_scaled(cases.MOMENTUM * memory[0], pull, self.rate)
            return z + velocity, [velocity]
        if self.case.solver == "adam":
            mean, square = 0.9 * memory[0] + 0.1 * pull, 0.999 * memory[1] + 0.001 * pull * pull
            size = (square / (1 - 0.999**number)) ** 0.5 + cases.SOLVER_EPS
            return z + self.rate / (1 - 0.9**number) * mean / size, [mean, square]
        return self.lib.add_scaled(z, pull, self.rate), []

    def settled(self, weights, forward, Y, nudge=None):
        """With a `nudge` the output is free, and that much of the loss is added to the energy."""

        def step(number, moving, lowest=1):
            z, memories = map(list, moving)
            seen = [*z, Y]
            if self.case.solver == "nesterov":
                seen[:-1] = (x + cases.MOMENTUM * v for x, (v,) in zip(z, memories, strict=True))
            pulls, below = {}, seen[0] - forward[0] if lowest == 1 else 0
            for block in range(lowest, self.top + 1):
                mu, back = self.linearised(block, weights, seen[block - 1])
                error = self.error(block, seen[block], mu)
                pulls[block - 1], below = back(error) - below, error
            if nudge:
                pulls[self.top] = nudge * (Y - seen[self.top]) - below
            for block, pull in pulls.items():
                new, memories[block] = self.moved(number + 2, z[block], pull, memories[block])
                z[block] = self.held(block, new)
            return z, memories

        z = [self.held(*x) for x in enumerate(forward if nudge else forward[:-1])]
        slots = {"gradient": 0, "nesterov": 1, "adam": 2}[self.case.solver]
        # The forward pass has just predicted every state, so only the output has an error at first.
        moving = step(-1, (z, [[x * 0 for _ in range(slots)] for x in z]), self.top)
        z, _ = self.lib.repeat(self.case.steps - 1, step, moving)
        return z if nudge else [*z, Y]

    # The rules. Each gives the gradients and the energy

    def pc(self, weights, X, Y):
        statistics = {}
        forward = self.forward(weights, X, statistics)
        fixed = layers.folded(weights, statistics)
        z = self.settled(fixed, forward, Y)
        gradients, predictions = self.gradients(weights, X, z)
        if statistics:  # the gradients go through new statistics, but the energy keeps the old
            return gradients, self.settled_energy(fixed, forward[0], z)
        return gradients, self.energy(z, predictions)

    def forward_update(self, weights, X, Y):
        forward = self.forward(weights, X)
        z = self.settled(weights, forward, Y)
        changes = [x - mu for x, mu in zip(z, forward, strict=True)]
        return self.gradients(weights, X, forward, changes)[0], self.settled_energy(
            weights, forward[0], z
        )

    def fixed_prediction(self, weights, X, Y):
        forward, backs = [self.predicted(0, weights, X)], []
        for block in range(1, self.top + 1):
            mu, back = self.linearised(block, weights, forward[-1])
            forward, backs = [*forward, mu], [*backs, back]
        changes = [backs[-1](Y - forward[-1])]

        def step(_, now):
            pulls = [*(back(x) for back, x in zip(backs, now[1:], strict=False)), changes[-1]]
            return [
                self.lib.add_scaled(x, d - x, self.rate) for x, d in zip(now, pulls, strict=True)
            ]

        if self.case.rule == "z_il":  # each state moves once, so this is one pass back
            for back in reversed(backs[:-1]):
                changes.insert(0, back(changes[0]))
        else:
            changes = self.lib.repeat(self.case.steps, step, [x * 0 for x in forward[:-1]])
        z = [*(mu + x for mu, x in zip(forward, changes, strict=False)), Y]
        gradients, _ = self.gradients(weights, X, forward, [*changes, Y - forward[-1]])
        return gradients, self.settled_energy(weights, forward[0], z)

    z_il = fixed_prediction

    def ep(self, weights, X, Y):
        forward, beta = self.forward(weights, X), dp.EquilibriumPropagation.beta
        low, high = (
            self.gradients(weights, X, self.settled(weights, forward, Y, nudge))[0]
            for nudge in (-beta, beta)
        )
        gradients = [(b - a) / (2 * beta) for a, b in zip(low, high, strict=True)]
        return gradients, self.energy([Y], forward[-1:])

    def through_time(self, weights, X, Y):
        output, back = self.lib.vjp(
            lambda *each: self.forward(dict(zip(self.keys, each, strict=True)), X)[-1],
            *weights.values(),
        )
        return list(back((output - Y) / len(Y))), self.energy([Y], [output])

    # The calls

    def train_step(self, state, X, Y):
        if self.case.reads_tokens or self.case.has_raw_data:
            Y = self.lib.one_hot(Y, self.case.sizes["classes"])
        weights = dict(zip(self.keys, state[0], strict=True))
        gradients, energy = getattr(self, self.case.rule)(weights, X, Y)
        return self.lib.optimize(state, gradients, *RATES), energy

    def predict(self, weights, X):
        return self.forward(weights, X)[-1]

    def input_gradients(self, weights, X):
        output, back = self.lib.vjp(partial(self.predict, weights), X)
        return back(output * 0 + 1)[0]


def prepare(case, lib):
    net, data = ours.layered_network(case), case.data()
    given, rate = net.state_dict(), case.inference_rate
    if rate is None:  # the peers are spared the search
        net.gradients(*data, case.steps)
        rate = net.inference_rate
    keys = [key for key in given if not key.endswith(BUFFERS)]
    weights = [lib.arranged(given[key], layers.WEIGHT_AXES[given[key].ndim]) for key in keys]
    network = Blocks(case, lib, keys, rate)

    def placed(x):
        if x.dtype.kind == "i":
            return lib.indices(x)
        if x.ndim < 4:
            return lib.array(x)
        images = lib.arranged(x.reshape(-1, *case.shape), (0, 2, 3, 1))
        return images.reshape(*x.shape[:-3], *images.shape[1:])

    X, Y = map(placed, data)
    if case.call != "train_step":
        fixed = layers.folded(dict(zip(keys, weights, strict=True)), _running(given, lib))
        query = lib.compiled(lambda _, *arguments: getattr(network, case.call)(*arguments))
        return lambda: float((lib.to_numpy(query((), fixed, X)) ** 2).mean())

    state, call = lib.trainable(weights, *RATES), lib.compiled(network.train_step)

    def once():
        nonlocal state
        state, energy = call(state, *(map(placed, data) if case.has_raw_data else (X, Y)))
        return float(energy)

    return once


def _running(given, lib):
    """Each batch norm's mean and gain, outside training."""
    norms = [key.removesuffix(BUFFERS[0]) for key in given if key.endswith(BUFFERS[0])]
    gains = {x: (given[x + BUFFERS[1]] + dp.BatchNorm.eps) ** -0.5 for x in norms}
    return {x: (lib.array(given[x + BUFFERS[0]]), lib.array(gains[x])) for x in norms}
