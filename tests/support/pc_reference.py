"""Every rule on a tanh chain, by its equations in NumPy. No gradient here is automatic."""

import numpy as np


class Adam:
    def __init__(self, rate):
        self.rate, self.t, self.m, self.v = rate, 0, {}, {}

    def step(self, values, gradients, units=None):
        self.t += 1
        for key, g in gradients.items():
            m = self.m[key] = 0.9 * self.m.get(key, 0) + 0.1 * g
            v = self.v[key] = 0.999 * self.v.get(key, 0) + 0.001 * g * g
            size = np.sqrt(v / (1 - 0.999**self.t)) + 1e-8 * (units[key] if units else 1)
            values[key] = values[key] - self.rate * m / (1 - 0.9**self.t) / size


class ChainReference:
    """Follows a configured network of Linear, TanH, Linear, ... Layer l predicts z[l]."""

    def __init__(self, net):
        self.o, self.is_chain = net.options, net.schedule.name == "chain"
        self.weights, self.feedback = net.state_dict(), net.feedback_matrices
        self.L = len(self.weights) // 2
        self.layers = range(1, self.L + 1)
        self.s = {k: np.zeros(len(self.W(k))) for k in self.layers}
        self.optimizer, self.psi_optimizer = Adam(self.o.learning_rate), Adam(self.o.feedback_rate)

    def W(self, k):  # noqa: N802
        return self.weights[f"{2 * k - 2}.weight"]

    def scale(self, k):
        N = self.W(k).shape[1]
        middle = (N * (self.L if self.o.use_residual_connections else 1)) ** -0.5
        return {1: N**-0.5, self.L: 1 / N}.get(k, middle) if self.o.use_mu_pc_scaling else 1

    def skip(self, k):
        return self.o.use_residual_connections and 1 < k < self.L

    def is_softmax(self, k):
        return self.o.use_cross_entropy and k == self.L

    def activity(self, z, k):
        return np.tanh(z[k]) if k else z[k]

    def prediction(self, z, k):
        mu = self.scale(k) * self.activity(z, k - 1) @ self.W(k).T
        mu = mu + self.weights[f"{2 * k - 2}.bias"] + (z[k - 1] if self.skip(k) else 0)
        return np.exp(mu) / np.exp(mu).sum(1, keepdims=True) if self.is_softmax(k) else mu

    def error(self, z, k):
        return z[k] - self.prediction(z, k)

    def weighted(self, z, k):
        return np.exp(self.s[k]) * self.error(z, k)

    def back(self, z, k, v):
        W = self.feedback[f"{2 * k - 2}.weight"] if self.o.feedback == "random" else self.W(k)
        return self.scale(k) * (v @ W) * (1 - np.tanh(z[k - 1]) ** 2) + (v if self.skip(k) else 0)

    def learn(self, z, errors):
        gradients = {}
        for k, e in errors.items():
            e = e / len(e) / self.o.nudge
            gradients[f"{2 * k - 2}.weight"] = -self.scale(k) * e.T @ self.activity(z, k - 1)
            gradients[f"{2 * k - 2}.bias"] = -e.sum(0)
        # Where it settles and then takes one step, eps is relative to the output's error.
        *hidden, output = (np.abs(errors[k]).sum() for k in sorted(errors))
        sizes = {k: np.abs(e).sum() / (output + sum(hidden) / 1e4) for k, e in errors.items()}
        units = {key: sizes[int(key.split(".")[0]) // 2 + 1] for key in gradients}
        o = self.o
        is_plain = o.rule == "backprop" or o.use_ipc or o.feedback == "direct" or o.use_epc
        self.optimizer.step(self.weights, gradients, None if is_plain else units)

    def backpropagated(self, z):
        g = {self.L: self.weighted(z, self.L)}
        for k in range(self.L - 1, 0, -1):
            g[k] = self.back(z, k + 1, g[k + 1])
        return g

    def energy(self, z):
        def term(k):
            if self.is_softmax(k):
                return -z[k] * np.log(self.prediction(z, k))
            return (self.weighted(z, k) * self.error(z, k) - self.s[k]) / 2

        return sum(term(k).sum(1).mean() for k in self.layers)

    def settle(self, z, steps):
        o, hidden = self.o, range(1, self.L)
        beta, v = o.momentum_beta * o.use_momentum, dict.fromkeys(hidden, 0)
        for _ in range(steps):
            before, g = dict(z), self.backpropagated(z)
            moved_errors = {}
            for k in hidden:
                seen = z if self.is_chain and not o.use_epc else before
                pull = g[k] if o.use_epc else self.back(seen, k + 1, self.weighted(seen, k + 1))
                d = (pull - self.weighted(seen, k)) / np.maximum(np.exp(self.s[k]), 1)
                v[k] = beta * v[k] + (1 - beta) * d
                moved_errors[k] = self.error(before, k) + o.inference_rate * v[k]
                z[k] = z[k] + o.inference_rate * v[k]
            if o.use_ipc:
                self.learn(before, {k: self.weighted(before, k) for k in self.layers})
            for k in hidden if o.use_epc else ():
                z[k] = self.prediction(z, k) + moved_errors[k]

    def train_step(self, X, Y, steps):
        o, L, z = self.o, self.L, {0: X}
        for k in self.layers:
            z[k] = self.prediction(z, k)
        z[L] = z[L] + o.nudge * (Y - z[L])
        if o.rule == "backprop":
            energy = self.energy(z)
            self.learn(z, self.backpropagated(z))
            return energy
        if o.feedback == "direct":
            e = self.weighted(z, L)
            q = {k: e @ self.feedback[f"h{k}"].T / np.cosh(z[k]) ** 2 for k in range(1, L)}
            self.learn(z, q | {L: e})
        self.settle(z, steps)
        energy, errors = self.energy(z), {k: self.error(z, k) for k in self.layers}
        weighted = {k: self.weighted(z, k) for k in self.layers}
        if not o.use_ipc:
            self.learn(z, weighted)
        if o.feedback == "direct":
            e = weighted[L] / len(X) / o.nudge
            slopes = {f"h{k}": -self.activity(z, k).T @ e for k in range(1, L)}
            self.psi_optimizer.step(self.feedback, slopes)
        for k in self.layers:
            slope = (np.exp(self.s[k]) * np.mean(errors[k] ** 2, axis=0) - 1) / 2
            self.s[k] = np.clip(
                self.s[k] - o.precision_rate * slope * (1 - self.is_softmax(k)), -5, 5
            )
        return energy
