"""The metrics that `fit` reports on held-out data."""

from __future__ import annotations

from collections import Counter
from contextlib import closing
from typing import Any

import numpy as np

from deepity.backends.base import Array
from deepity.runtime.inputs import Batch
from deepity.runtime.ranks import Ranks
from deepity.training.feeds import Feed, feed_of, is_pair
from deepity.training.trainee import Trainee


def validation_feed(net: Trainee, validation: Any, ranks: Ranks) -> Feed:
    """`validation` is (X, Y), a source, or an iterable of batches."""

    def read(X: Any, Y: Any) -> Any:
        if Y is None:
            raise ValueError("validation must be (X, Y), a source, or batches of (X, Y).")
        return net.read(X, Y, whose="validation ")

    is_arrays = isinstance(validation, tuple | list) and len(validation) == 2
    is_arrays = is_arrays and not (isinstance(validation, list) and is_pair(validation[0]))
    X, Y = validation if is_arrays else (validation, None)
    return feed_of(read, X, Y, net.chunk_size, False, ranks)


def validated(net: Trainee, feed: Feed, ranks: Ranks) -> dict[str, float]:
    """Mean squared error, and accuracy where the targets are classes."""
    sums: dict[str, Counter[str]] = {name: Counter() for name in net.network.wiring.outputs}
    inputs = net.network.wiring.inputs
    with closing(feed.epoch()) as shares:
        for batch, share in shares:
            outputs = net.outputs(
                {key: x for key, x in batch.items() if key.split("/", 1)[1] in inputs}
            )
            for name in sums if share.size else ():
                output, target = outputs[f"state/{name}"], _values(batch, name)
                sums[name].update(_tally(_on_host(net, output), _on_host(net, target)))
    metrics = {}
    for name, own in sums.items():
        total: Counter[str] = Counter()
        for part in ranks.gather(own):
            total.update(part)
        suffix = f"/{name}" if len(sums) > 1 else ""
        metrics[f"val_mse{suffix}"] = total["squared error"] / total["rows"]
        if total["classed"] == total["rows"]:
            metrics[f"val_accuracy{suffix}"] = total["right"] / total["rows"]
    return metrics


def _values(batch: Batch, node: str) -> Array:
    return batch.get(f"clamp/{node}", batch.get(f"frames/{node}"))


def _on_host(net: Trainee, x: Array) -> Array:
    return x if isinstance(x, np.ndarray) else net.executor.workspace.to_numpy(x)


def _tally(output: Array, target: Array) -> dict[str, Any]:
    """A sequence of targets is scored by its last."""
    target = target[-1] if target.ndim == 3 else target
    output, width = output.reshape(target.shape), target.shape[1]
    are_classes = width > 1 and np.allclose(target.sum(axis=1), 1) and target.min() >= 0
    return {
        "rows": len(target),
        "classed": len(target) if are_classes else 0,
        "right": int((output.argmax(axis=1) == target.argmax(axis=1)).sum()),
        "squared error": float(np.square(output - target, dtype=np.float64).sum()) / width,
    }
