"""Which pixels of which frames does a decision rest on? A GRU watches a digit through noise."""

import numpy as np

import deepity as dp

STEPS, SHOWN = 8, slice(2, 5)
rng = np.random.default_rng(0)


def clips(digits):
    frames = 0.2 * rng.standard_normal((STEPS, *digits.shape), np.float32)
    frames[SHOWN] += digits
    return frames


(X, y), (X_test, y_test) = dp.datasets.mnist()
net = dp.FeedbackChain(dp.GRU(64), dp.Linear(64, 10), input_shape=784)
net.configure(use_cross_entropy=True, learning_rate=0.002, seed=0)
net.fit(sequence=clips(X[:10000]), Y=y[:10000], epochs=2, lr_schedule="cosine")

frames, labels = clips(X_test[:1000]), y_test[:1000]
# Of the true class's logit, which is what the last edge carries.
saliency = net.input_gradients(sequence=frames, of="cell0->output", units=np.eye(10)[labels])
sizes = np.linalg.norm(saliency, axis=2).mean(1)
print(f"Accuracy {np.mean(net.predict(sequence=frames).argmax(1) == labels):.1%}")
print("Size of the gradient in each frame:", *(f"{size:.2f}" for size in sizes))

maps = 0.5 + 0.5 * saliency / np.abs(saliency).max((0, 2), keepdims=True)
rows = np.concatenate([x[:, clip] for clip in (0, 1) for x in (frames, maps)])
dp.plot.images(rows, columns=STEPS, limits=(0, 1)).figure.savefig("saliency.png", dpi=100)
