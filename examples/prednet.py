"""PredNet learns to predict moving digits, with no labels, and then runs free."""

import numpy as np

import deepity as dp

STEPS, SIDE = 10, 16
rng = np.random.default_rng(0)


def moving(digits):
    """Clips of (steps, digits, 1, side, side), in which each drifts and wraps round the edges."""
    small = digits.reshape(-1, 14, 2, 14, 2).mean((2, 4))
    images = np.pad(small, [(0, 0), (0, SIDE - 14), (0, SIDE - 14)])
    starts, speeds = (
        rng.integers(SIDE, size=(len(images), 2)),
        rng.choice([-1, 1], (len(images), 2)),
    )
    paths = [zip(images, starts + t * speeds, strict=True) for t in range(STEPS)]
    return np.array([[np.roll(x, place, (0, 1)) for x, place in path] for path in paths])[
        :, :, None
    ]


(X, _), (X_test, _) = dp.datasets.mnist()
clips, held_out = moving(X[:12000]), moving(X_test[:500])

net = dp.models.prednet((1, SIDE, SIDE), channels=(8,), batch_size=4)
net.configure(learning_rate=0.01, seed=0)
# The rate rises slowly, since a few large steps on black frames would silence the output's ReLU.
net.fit(sequence=clips, lr_schedule=lambda done: min(done / 0.3, (1 - done) / 0.7))

predicted = net.run(sequence=held_out)
free = net.run(sequence=held_out, interventions=[dp.Clamp("E0", 0, at=slice(7, None))])
errors = {
    "PredNet": np.mean((predicted - held_out)[1:] ** 2),
    "copying the last frame": np.mean((held_out[:-1] - held_out[1:]) ** 2),
    "three frames ahead, running free": np.mean((free - held_out)[9] ** 2),
    "three frames ahead, copying": np.mean((held_out[6] - held_out[9]) ** 2),
}
for name, error in errors.items():
    print(f"{name}: mean squared error {error:.4f}")
rows = np.concatenate([x[:, clip] for clip in (0, 1) for x in (held_out, predicted, free)])
dp.plot.images(rows, columns=STEPS, limits=(0, 1)).figure.savefig("prednet.png", dpi=100)
