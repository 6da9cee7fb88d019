"""Which timesteps of feedback matter? Silence it for one at a time, as a digit is scanned."""

import matplotlib.pyplot as plt
import numpy as np

import deepity as dp

layers = [
    *(dp.Linear(112, 64), dp.Merger("high", dp.Linear(64, 64)), dp.TanH(), dp.Splitter("low")),
    *(dp.Linear(64, 64), dp.TanH(), dp.Splitter("high"), dp.Linear(64, 10)),
]
(X, y), (X_test, y_test) = dp.datasets.mnist()
strips, test_strips = (x.reshape(-1, 7, 112).swapaxes(0, 1) for x in (X, X_test))  # of four rows

net = dp.FeedbackChain(layers).configure(use_cross_entropy=True, learning_rate=0.003, seed=0)
net.fit(sequence=strips, Y=y, epochs=2, lr_schedule="cosine")


def accuracy(*interventions):
    guesses = net.predict(sequence=test_strips, interventions=interventions).argmax(1)
    return np.mean(guesses == y_test)


intact, lesioned = accuracy(), [accuracy(dp.Scale("high->low", 0, at=t)) for t in range(7)]
print(f"Intact {intact:.1%}; without feedback at each step", *(f"{x:.1%}" for x in lesioned))
figure, ax = plt.subplots(figsize=(4.5, 3), layout="constrained")
ax.bar(range(7), lesioned)
ax.axhline(intact, color="k", linestyle=":")
ax.set(xlabel="timestep without feedback", ylabel="accuracy", ylim=(0, 1))
figure.savefig("timed_lesions.png", dpi=100)
