"""A digit is flashed, and noise follows. How soon must it come to spoil recognition?"""

import matplotlib.pyplot as plt
import numpy as np

import deepity as dp

STEPS = 10
graph = dp.Graph().node("x", 784).node("y", 10, energy="cross_entropy")
graph.node("low", 64, activation=dp.TanH(), tau=2).node("high", 64, activation=dp.TanH(), tau=2)
graph.connect("x", "low", dp.Linear(784, 64)).connect("low", "high", dp.Linear(64, 64))
graph.connect("high", "low", dp.Linear(64, 64), feedback=True)
graph.connect("high", "y", dp.Linear(64, 10))

(X, y), (X_test, y_test) = dp.datasets.mnist()
flash = dp.Clamp("x", 0, at=slice(1, None))
noise = 2 * np.random.default_rng(0).permuted(X_test, axis=1)
figure, ax = plt.subplots(figsize=(4.5, 3), layout="constrained")
curves = {}
for schedule in ("chain", "tree"):
    net = dp.FeedbackNet(graph, inputs="x", outputs="y", schedule=schedule)
    net.configure(learning_rate=0.003, seed=0)
    net.fit(X[:20000], y[:20000], epochs=2, steps=STEPS, interventions=[flash])
    masked = ([flash, dp.Clamp("x", noise, at=onset)] for onset in range(1, STEPS))
    curves[schedule] = [
        np.mean(net.predict(X_test, interventions=each).argmax(1) == y_test) for each in masked
    ]
    print(schedule, *(f"{accuracy:.1%}" for accuracy in curves[schedule]))
    ax.plot(range(1, STEPS), curves[schedule], marker=".", label=schedule)
ax.set(xlabel="timesteps from the digit to the mask", ylabel="accuracy")
ax.legend(frameon=False)
figure.savefig("backward_masking.png", dpi=100)
