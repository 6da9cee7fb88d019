"""Temporal PC tracks a noisy sequence: the last frame's settled state predicts this frame's.

Nothing is propagated back through time. Each frame is settled, and learnt from, on its own.
"""

import numpy as np

import deepity as dp

rng = np.random.default_rng(0)
sensors = rng.normal(size=(2, 6))


def orbits(frames, rows):
    """Points going round a circle, as six sensors see them: without noise, and with it."""
    angles = rng.uniform(0, 2 * np.pi, rows) + 0.5 * np.arange(frames)[:, None]
    clean = np.stack([np.cos(angles), np.sin(angles)], axis=-1) @ sensors
    return clean, clean + rng.normal(0, 0.3, clean.shape)


graph = dp.Graph().node("now", 8).node("seen", 6)
graph.connect("now", "now", dp.Linear(8, 8), feedback=True).connect("now", "seen", dp.Linear(8, 6))
net = dp.PCN(graph, inputs="seen").configure(seed=0, learning_rate=0.003)
net.fit(sequence=orbits(50, 1280)[1], steps=20, progress=False)

clean, noisy = orbits(50, 200)
states = net.run(sequence=noisy, steps=20, nodes="now")
# From each of those states, go on for one frame with nothing held.
before = {"now": states[9:-1].reshape(-1, 8)}
forecasts = net.run(sequence=np.zeros((1, 40 * 200, 6)), state=before, mask=False)
guesses = {
    "forecast by temporal PC": forecasts.reshape(40, 200, 6),
    "the frame before": noisy[9:-1],
    "the noisy frame itself": noisy[10:],
}
for name, guess in guesses.items():
    print(f"Squared error of {name}: {((guess - clean[10:]) ** 2).mean():.3f}")
