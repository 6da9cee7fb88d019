"""Learn edge filters from whitened photographs by sparse coding (Olshausen and Field, 1996)."""

import argparse

import matplotlib.pyplot as plt
import numpy as np
from sklearn.datasets import load_sample_images
from sklearn.feature_extraction.image import extract_patches_2d

import deepity as dp

SIDE, GRID = 12, 10

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--epochs", type=int, default=5)
parser.add_argument("--plot", default="sparse_coding.png")
arguments = parser.parse_args()


def whitened(image):
    """Flatten the spectrum, but for the highest frequencies, which are mostly noise."""
    f = np.hypot(*np.meshgrid(*map(np.fft.fftfreq, image.shape), indexing="ij"))
    white = np.fft.ifft2(np.fft.fft2(image) * f * np.exp(-((f / 0.4) ** 4))).real
    return white / white.std()


photographs = [whitened(image.mean(2)) for image in load_sample_images().images]
patches = [
    extract_patches_2d(x, (SIDE, SIDE), max_patches=10_000, random_state=0) for x in photographs
]
X = np.concatenate(patches).reshape(-1, SIDE**2)

graph = dp.Graph().node("patch", SIDE**2).node("code", GRID**2, prox=dp.L1(1.5))
graph.connect("code", "patch", dp.Linear(GRID**2, SIDE**2, bias=False, constraint="unit_columns"))
net = dp.PCN(graph, inputs="patch", batch_size=100)
net.configure(seed=0, solver="nesterov", learning_rate=0.01)
net.fit(X, epochs=arguments.epochs, steps=40, lr_schedule="cosine", progress=False)

settled = net.settle({"patch": X[::20]}, 200)
explained = 1 - settled.errors["patch"].var() / X[::20].var()
print(f"{(settled.states['code'] != 0).mean():.1%} of the code explains {explained:.1%} of a patch")

(filters,) = net.state_dict().values()
figure, axes = plt.subplots(GRID, GRID, figsize=(5, 5), gridspec_kw={"wspace": 0.1, "hspace": 0.1})
for ax, atom in zip(axes.flat, filters.T, strict=True):
    ax.imshow(atom.reshape(SIDE, SIDE), cmap="gray", vmin=-abs(atom).max(), vmax=abs(atom).max())
    ax.axis("off")
figure.savefig(arguments.plot, dpi=80, bbox_inches="tight")
