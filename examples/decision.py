"""A circuit that obeys Dale's law weighs noisy evidence, and holds its choice in an attractor."""

import matplotlib.pyplot as plt
import numpy as np

import deepity as dp

SIGNS = np.repeat([1, -1], [32, 8])  # of each unit's outgoing weights
STEPS, STIMULUS = 80, 20
rng = np.random.default_rng(0)


class Dale(dp.Layer):
    def parameters(self, shape):
        scales = np.where(SIGNS > 0, 0.05, 0.2)  # so that inhibition balances excitation
        return {"weight": dp.Parameter(shape * 2, lambda rng, size: scales * rng.random(size))}

    def forward(self, x, weight):
        return x @ (abs(weight) * SIGNS).T


def trials(count):
    """Evidence for one side or the other, and then a delay with no input."""
    choices, evidence = rng.integers(2, size=count), np.zeros((STEPS, count, 1))
    coherence = (2 * choices - 1) * rng.uniform(0.1, 0.6, count)
    evidence[:STIMULUS, :, 0] = coherence + rng.normal(0, 0.5, (STIMULUS, count))
    return evidence, choices


def rate(drive):
    return dp.ops.tanh(dp.ops.softplus(drive))


graph = dp.Graph().node("x", 1).node("y", 2, energy="cross_entropy")
graph.node("h", 40, activation=rate, tau=4, noise_std=0.02, prior=dp.Gaussian(variance=200))
graph.connect("x", "h", dp.Linear(1, 40)).connect("h", "h", Dale())
graph.connect("h", "y", dp.Linear(40, 2))
net = dp.FeedbackChain(graph, inputs="x", outputs="y").configure(learning_rate=0.01, seed=0)

evidence, choices = trials(4000)
is_asked = np.arange(STEPS) >= STIMULUS + 5
net.fit(sequence=evidence, Y=choices, loss_at="all", mask=is_asked, epochs=8, lr_schedule="cosine")

evidence, choices = trials(1000)
accuracy = np.mean(net.predict(sequence=evidence).argmax(1) == choices)
h = net.run(sequence=evidence[:, :40], nodes="h")
points = net.fixed_points([0.0], h[5::5].reshape(-1, 40))
print(f"Accuracy {accuracy:.1%}; {len(points)} fixed points, {points.is_stable.sum()} stable")

plane = np.linalg.svd(h.reshape(-1, 40) - h.mean((0, 1)), full_matrices=False).Vh[:2].T
figure, ax = plt.subplots(figsize=(5, 3.4), layout="constrained")
for path, choice in zip((h @ plane).swapaxes(0, 1), choices, strict=False):
    ax.plot(*path.T, color=f"C{choice}", linewidth=0.6, alpha=0.6, marker=".", markevery=[-1])
for chosen, label, fill in (
    (points.is_stable, "stable", "k"),
    (~points.is_stable, "unstable", "w"),
):
    ax.plot(*(points.state["h"][chosen] @ plane).T, "ko", markerfacecolor=fill, label=label)
ax.set(xlabel="first principal component", ylabel="second")
ax.legend(frameon=False)
figure.savefig("decision.png", dpi=100)
