"""The metrics that `fit` reports on held-out data."""

from __future__ import annotations

import inspect
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping
from contextlib import closing, suppress
from typing import Any

import numpy as np

from deepity.backends.base import Array
from deepity.rules.energies import Bernoulli, CrossEntropy, Energy
from deepity.rules.terms import leading_terms
from deepity.runtime.inputs import Batch, Data, sample_count
from deepity.runtime.ranks import Ranks
from deepity.training.batches import adapted, is_pair
from deepity.training.classes import Names, Renumbering, class_names
from deepity.training.feeds import feed_of
from deepity.training.predicting import concatenated
from deepity.training.trainee import Trainee

Metric = Callable[[Any, Any], Any]
Pairs = dict[str, tuple[Array, Array]]  # by output: its values, and their targets

NEEDS_TARGETS = "validation must be (X, Y), a source, or batches of (X, Y), since {} targets."
TARGET_PARAMETERS = ("y_true", "labels_true", "targets", "target")


class Validation:
    """`held_out` is (X, Y), X alone, or anything that `fit` takes as batches."""

    def __init__(
        self,
        net: Trainee,
        held_out: Any,
        metrics: Mapping[str, Metric],
        classes: Names,
        ranks: Ranks,
    ) -> None:
        self.net, self.metrics, self.ranks = net, metrics, ranks
        self._needs_targets = "metrics= compares outputs with" if metrics else None
        self._lacks_targets = False
        is_arrays = isinstance(held_out, tuple | list) and len(held_out) == 2
        is_arrays = is_arrays and not (isinstance(held_out, list) and is_pair(held_out[0]))
        X, Y = held_out if is_arrays else (held_out, None)
        _require_numbered(net, X, classes)
        read = adapted(self._read, net, X, classes, "validation")
        self.feed = feed_of(read, X, Y, net.chunk_size, False, ranks)

    def note_training_batch(self, batch: Batch) -> None:
        if self._targets(batch):
            self._needs_targets = "training has"
        self._check()

    def scores(self, steps: int | None) -> dict[str, float]:
        """`steps` are those of training."""
        tallies, kept = defaultdict[str, Counter[str]](Counter), list[Pairs]()
        terms = leading_terms(self.net.model().terms)
        with closing(self.feed.epoch()) as shares:
            for batch, _ in (item for item in shares if item[1].size):
                pairs = self._pairs(batch)
                if not pairs:
                    tallies[""].update(self._energy(batch, steps))
                for name, pair in pairs.items():
                    tallies[name].update(
                        _tally(*pair, terms[name].energy if name in terms else None)
                    )
                if self.metrics:
                    kept.append(pairs)
        totals = defaultdict[str, Counter[str]](Counter)
        for part in self.ranks.gather(dict(tallies)):
            for name, tally in part.items():
                totals[name].update(tally)
        scores = {
            f"val_{metric}" + f"/{name}" * (len(totals) > 1): value
            for name, total in totals.items()
            for metric, value in _means(total).items()
        }
        return scores | self._own_scores(kept) if self.metrics else scores

    def _read(self, X: Any, Y: Any) -> Data:
        data = self.net.read(X, Y, whose="validation ")
        self._lacks_targets = Y is None
        self._check()
        try:
            data.require_finite()
        except ValueError as error:
            raise ValueError(
                f"{error} Validation scores every value, and no mask= applies to it. Leave such "
                "rows out of validation=, or compute a masked score in one of callbacks=."
            ) from error
        return data

    def _check(self) -> None:
        if self._needs_targets and self._lacks_targets:
            raise ValueError(NEEDS_TARGETS.format(self._needs_targets))

    def _targets(self, batch: Batch) -> Batch:
        wiring = self.net.network.wiring
        keys = ((f"{role}/{x}", x) for x in wiring.outputs for role in ("clamp", "frames"))
        return {
            name: batch[key] for key, name in keys if key in batch and name not in wiring.inputs
        }

    def _pairs(self, batch: Batch) -> Pairs:
        """Each step that is scored counts as a sample."""
        targets, wiring = self._targets(batch), self.net.wiring_for(batch)
        if not targets:
            return {}
        steps = next((len(y) for y in targets.values() if y.ndim == 3), None)
        inputs = {key: x for key, x in batch.items() if key.partition("/")[2] not in targets}
        outputs, pairs = self.net.outputs(inputs, steps), {}
        for name, target in targets.items():
            output, target = map(self._on_host, (outputs[f"state/{name}"], target))
            output = output.reshape(-1, *target.shape[-2:])
            target = target[-len(output) :] if target.ndim == 3 else target
            shape = (len(output) * output.shape[1], -1, *wiring.nodes[name].shape[1:])
            pairs[name] = (
                output.reshape(shape),
                np.broadcast_to(target, output.shape).reshape(shape),
            )
        return pairs

    def _energy(self, batch: Batch, steps: int | None) -> dict[str, float]:
        """That of the inputs alone, settled as training settles them."""
        rows = sample_count(batch)
        return {"rows": rows, "energy": rows * self.net.energy(batch, steps)}

    def _own_scores(self, kept: list[Pairs]) -> dict[str, float]:
        """Each of the user's metrics sees the whole set, since many are not means of batches."""
        parts = [pairs for part in self.ranks.gather(kept) for pairs in part]
        sides = [
            {name: concatenated([pairs[name][side] for pairs in parts]) for name in parts[0]}
            for side in (0, 1)
        ]
        arguments = [side if len(side) > 1 else next(iter(side.values())) for side in sides]
        return {f"val_{name}": _number(name, f(*arguments)) for name, f in self.metrics.items()}

    def _on_host(self, x: Array) -> Array:
        return x if isinstance(x, np.ndarray) else self.net.executor.workspace.to_numpy(x)


def named_metrics(metrics: Any) -> dict[str, Metric]:
    """From a dict of functions, or a list of them that have names of their own."""
    is_list = isinstance(metrics, list | tuple)
    named = {_name_of(f): f for f in metrics} if is_list else metrics
    if (
        not isinstance(named, Mapping)
        or len(named) != len(metrics)
        or not all(map(callable, named.values()))
    ):
        raise TypeError(
            "metrics must be a dict from names to functions of (outputs, targets), or a list of "
            f"such functions with different names, not {metrics!r}."
        )
    return {name: _outputs_first(f) for name, f in named.items()}


def _name_of(metric: Any) -> str:
    function = getattr(metric, "func", metric)  # within a partial
    return str(getattr(function, "__name__", type(function).__name__)).strip("<>")


def _outputs_first(metric: Metric) -> Metric:
    """scikit-learn's take the targets first, and their parameters' names say so."""
    with suppress(TypeError, ValueError):  # a compiled function may have no signature
        if next(iter(inspect.signature(metric).parameters), None) in TARGET_PARAMETERS:
            return lambda outputs, targets: metric(targets, outputs)
    return metric


def _require_numbered(net: Trainee, X: Any, classes: Names) -> None:
    """Held-out data that lacks a class numbers the later ones wrongly, unless names can tell."""
    Renumbering(X, classes, "validation").require_known()
    names, wiring = class_names(X), net.network.wiring
    shapes = [wiring.nodes[name].shape for name in wiring.outputs]
    if names and not classes and len(shapes) == 1 and len(names) < shapes[0][-1]:
        raise ValueError(
            f"validation has {len(names)} classes and the network {shapes[0][-1]} outputs, and "
            "nothing says which is which. Name the outputs in order: net.classes = [...]."
        )


def _number(name: str, value: Any) -> float:
    if np.ndim(value) or not hasattr(value, "__float__"):
        raise TypeError(f"The metric {name!r} must give one number, not {value!r}.")
    return float(value)


def _tally(output: Array, target: Array, energy: Energy | None) -> dict[str, float]:
    """Sums over the rows, and how many of those have classes for targets."""
    rows = len(target)
    tally = {"rows": rows, "mse": rows * np.square(output - target, dtype=np.float64).mean()}
    if isinstance(energy, Bernoulli):
        right = (output > 0.5) == (target > 0.5)
    elif isinstance(energy, CrossEntropy):
        axis = energy.axis or 1
        right = output.argmax(axis) == target.argmax(axis)
        logs = np.log(np.maximum(output, np.finfo(output.dtype).tiny), dtype=np.float64)
        tally["perplexity"] = -rows * (target * logs).sum(axis).mean()
    else:
        output, target = output.reshape(rows, -1), target.reshape(rows, -1)
        if target.shape[1] == 1 or target.min() < 0 or not np.allclose(target.sum(axis=1), 1):
            return tally
        right = output.argmax(1) == target.argmax(1)
    return tally | {"accuracy": rows * int(right.sum()) / right.size, "classed": rows}


def _means(total: Counter[str]) -> dict[str, float]:
    rows, classed = total.pop("rows"), total.pop("classed", 0)
    means = {name: float(x / rows) for name, x in total.items()}
    if classed < rows:
        means.pop("accuracy", None)
    if "perplexity" in means:  # what was summed is its logarithm
        means["perplexity"] = math.exp(means["perplexity"])
    return means
