"""A learning rule from scratch: each layer keeps a trace of its error, and learns from its sign.

Nothing but -1, 0 or 1 then has to reach a synapse. The rule is traced, so it runs fused.
"""

from dataclasses import dataclass

import deepity as dp


@dataclass(frozen=True)
class TernaryTraces(dp.Rule):
    leak: float = 0.5
    threshold: float = 1.0  # as a multiple of the layer's mean trace

    def start(self, net):
        return {name: dp.ops.zeros_like(error) for name, error in net.errors.items()}

    def observe(self, net):
        for name, delta in net.deltas.items():
            net.memory[name] += self.leak * (delta - net.memory[name])

    def learn(self, net):
        settled, signs = net.settle(), {}
        for name, trace in settled.memory.items():
            typical = dp.ops.mean(abs(trace), axis=1, keepdims=True)
            signs[name] = dp.ops.sign(trace) * (abs(trace) > self.threshold * typical)
        return settled.gradients_from(signs)


(X, y), test = dp.datasets.mnist_sample()
for rule in (TernaryTraces(), "pc"):
    net = dp.PCN(dp.Linear(784, 128), dp.ReLU(), dp.Linear(128, 64), dp.ReLU(), dp.Linear(64, 10))
    net.configure(rule=rule, seed=0)
    history = net.fit(X, y, epochs=5, lr_schedule="cosine", validation=test, progress=False)
    print(f"{rule}: {history['val_accuracy'][-1]:.1%} in {sum(history['seconds']):.1f} s")
