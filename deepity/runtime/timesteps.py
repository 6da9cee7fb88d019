"""Running a feedback network through time: how many steps a call takes, and in which windows."""

from __future__ import annotations

import math
from collections.abc import Mapping
from itertools import pairwise
from typing import NoReturn

from deepity.backends.base import Array
from deepity.errors import DivergenceError, whole_number
from deepity.rules.recurrent import programs
from deepity.rules.recurrent.model import EVERY_STEP, FeedbackModel
from deepity.runtime.executor import Executor, Recipe, Variables
from deepity.runtime.inputs import Batch, require_finite, sample_count
from deepity.runtime.ranks import TrainingStep
from deepity.runtime.sequences import steps_of, window


class Unroller:
    """`trained_steps` is the length of the last training step, which other calls default to."""

    def __init__(
        self, executor: Executor, labels: Mapping[str, str], trained_steps: int = 0
    ) -> None:
        self.executor, self.labels, self.trained_steps = executor, labels, trained_steps

    def steps(self, model: FeedbackModel, batch: Batch, steps: int | None) -> int:
        count = steps_of(batch, steps, self.labels)
        if count is not None:
            return count
        if self.trained_steps:
            return max(self.trained_steps, *model.steps_to_reach.values())
        return int(max((n for n in model.steps_to_use.values() if n < math.inf), default=1))

    def enough_steps(self, model: FeedbackModel, batch: Batch, steps: int | None) -> int:
        count, needed = self.steps(model, batch, steps), model.steps_to_reach
        if count < max(needed.values()):
            output = max(needed, key=needed.__getitem__)
            raise ValueError(
                f"The input needs {needed[output]} steps to reach {output!r} on the "
                f"{model.schedule.name} schedule, but this call takes {count}. Give it at least "
                f"{needed[output]}."
            )
        return count

    def query(
        self,
        model: FeedbackModel,
        recipe: Recipe,
        batch: Batch,
        steps: int,
        labels: Mapping[str, str] = {},
    ) -> dict[str, Array]:
        results = self._run(model, recipe, batch, steps)
        if float(results["invalid"]):
            require_finite(batch, labels or self.labels)
        return results

    def attempt(
        self,
        model: FeedbackModel,
        batch: Batch,
        steps: int | None,
        step: TrainingStep | None,
        loss_at: str,
        truncate: int | None,
    ) -> Array:
        """Queue one update. The result is its loss; or NaN, if it was refused and not made."""
        steps = self.enough_steps(model, batch, steps)
        if truncate is not None and whole_number("truncate", truncate) < steps:
            loss, gradients = self.in_windows(model, batch, steps, loss_at, truncate, step)
            if not math.isnan(loss):
                self.executor.apply(model, gradients, step)
        else:
            stride = model.stride(batch, steps) if loss_at == "last" else EVERY_STEP
            turns = steps // stride.length
            scoring = _scoring(model, turns, loss_at)
            recipe = programs.training_step, tuple(batch), stride
            loss = self._run(model, recipe, batch, turns, scoring, step)["energy"]
        self.trained_steps = steps
        return loss

    def in_windows(
        self,
        model: FeedbackModel,
        batch: Batch,
        steps: int,
        loss_at: str,
        truncate: int | None,
        step: TrainingStep | None = None,
    ) -> tuple[float, Variables]:
        """The loss and its gradients. Only one window's states are stored at a time."""
        first = min(model.steps_to_reach.values()) if loss_at == "all" else steps
        length = steps if truncate is None else whole_number("truncate", truncate)
        stops = range(steps, first - 1, -length)[::-1]
        begin = max(stops[0] - length, 0)
        results = {}
        if begin:
            results = self.query(
                model, (programs.last_slots, tuple(batch)), window(batch, 0, begin), begin
            )
        loss = 0.0
        gradients: Variables = {}
        for start, stop in pairwise([begin, *stops]):
            part = window(batch, start, stop)
            part |= {x.argument: results[x.argument] for x in model.memory if results}
            recipe, scoring = (programs.window, tuple(part)), _scoring(model, steps, loss_at, start)
            results = self._run(model, recipe, part, stop - start, scoring, step)
            loss += float(results["energy"])
            slopes = self.executor.gradients_in(results)
            gradients = {key: x + gradients.get(key, 0) for key, x in slopes.items()}
        return loss, gradients

    def refuse(self, batch: Batch) -> NoReturn:
        require_finite(batch, self.labels)
        raise DivergenceError(
            "The states or their gradients overflowed, so the weights were left as they were. "
            "Lower the learning rate, bound the states with TanH, or use truncate=."
        )

    def _run(
        self,
        model: FeedbackModel,
        recipe: Recipe,
        batch: Batch,
        steps: int,
        scalars: Mapping[str, float] = {},
        step: TrainingStep | None = None,
    ) -> dict[str, Array]:
        arguments = {**batch, **scalars, "batch": sample_count(batch), "steps": steps}
        return self.executor.run(model, recipe, arguments, step)


def _scoring(model: FeedbackModel, steps: int, loss_at: str, start: int = 0) -> dict[str, float]:
    """The arguments that make the loss a mean over the scored steps, for a window from `start`."""
    scoring: dict[str, float] = {}
    for name, arrival in model.steps_to_reach.items():
        first = (arrival if loss_at == "all" else steps) - 1
        scoring["scale/" + name], scoring["first/" + name] = 1 / (steps - first), first - start
    return scoring
