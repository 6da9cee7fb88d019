"""Train a Hopfield network on MNIST by equilibrium propagation (Scellier and Bengio, 2017)."""

import argparse

import deepity as dp

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--epochs", type=int, default=10)
parser.add_argument("--sample", action="store_true", help="use the bundled 5,000 images")
arguments = parser.parse_args()
(X, y), test = (dp.datasets.mnist_sample if arguments.sample else dp.datasets.mnist)()


def hopfield(state, drive):
    """Each weight couples its two ends alike, so the output drives the hidden units too."""
    return state * (state / 2 - drive)


graph = dp.Graph().node("pixels", 784)
graph.node("hidden", 512, energy=hopfield, prox=lambda state, rate: dp.ops.clip(state, 0, 1))
graph.node("label", 10, energy=hopfield)
graph.connect("pixels", "hidden", dp.Linear(784, 512)).connect(
    "hidden", "label", dp.Linear(512, 10)
)

net = dp.PCN(graph, inputs="pixels", outputs="label", batch_size=64)
# The readout starts small and learns slowly: past a norm of 1 the energy has several minima.
net.configure(
    seed=0,
    rule=dp.EquilibriumPropagation(beta=0.2),
    inference_rate=0.5,
    dist="normal(0,0.02)",
    learning_rate=0.002,
    rate_scales={"hidden->label": 0.05},
)
history = net.fit(X, y, arguments.epochs, 20, lr_schedule="cosine", validation=test, progress=False)
print("Accuracy by epoch:", *(f"{accuracy:.2%}" for accuracy in history["val_accuracy"]))
