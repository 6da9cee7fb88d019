"""What mixed precision costs in accuracy, on a processor with AVX2 or AMX."""

import numpy as np

import deepity as dp

(X, y), test = dp.datasets.mnist()


def network(activation, dtype, **options):
    layers = dp.Linear(784, 512), activation, dp.Linear(512, 512), activation, dp.Linear(512, 10)
    return dp.PCN(*layers, batch_size=250, dtype=dtype).configure(**options)


exact, mixed = (
    network(dp.Sigmoid(), dtype, seed=0, inference_rate=0.05).gradients(X[:250], y[:250], 20)
    for dtype in ("float32", "mixed")
)
worst = max(np.linalg.norm(mixed[key] - g) / np.linalg.norm(g) for key, g in exact.items())
print(f"Headline case: each gradient is within {worst:.2%} of float32's.")

recipe = {"learning_rate": 0.003, "inference_rate": 0.05, "lmbda": 0.05, "use_cross_entropy": True}
for dtype in ("float32", "mixed"):
    accuracies = [
        network(dp.GeLU(), dtype, seed=seed, **recipe).fit(
            X, y, 6, 4, lr_schedule="cosine", validation=test, progress=False
        )["val_accuracy"][-1]
        for seed in range(3)
    ]
    print(dtype, *(f"{x:.2%}" for x in accuracies), f"mean {np.mean(accuracies):.2%}")
