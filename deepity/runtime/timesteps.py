"""Running a feedback network through time: how many steps a call takes, and in which windows."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping
from itertools import pairwise
from typing import Any, NoReturn

from deepity.backends.base import Array
from deepity.errors import DivergenceError, whole_number
from deepity.rules.arguments import TRAINING, frames_key, is_carried
from deepity.rules.recurrent import programs
from deepity.rules.recurrent.model import EVERY_STEP, FeedbackModel
from deepity.runtime.executor import Executor, Recipe
from deepity.runtime.gradients import Gradients
from deepity.runtime.inputs import Batch, require_finite, sample_count
from deepity.runtime.ranks import TrainingStep
from deepity.runtime.sequences import steps_of, window
from deepity.runtime.targets import require_usable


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
        if count < model.steps_to_reach_all and not (count and is_carried(batch)):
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
        results = self.run(model, recipe, batch, steps)
        if float(results["invalid"]):
            require_finite(batch, labels or self.labels, self.executor.workspace.dtype)
        return results

    def records(
        self,
        model: FeedbackModel,
        batch: Batch,
        steps: int,
        watched: tuple[str, ...],
        ends: bool,
        labels: Mapping[str, str] = {},
    ) -> dict[str, Array]:
        """Each "record/<watched>"; and with `ends`, every slot after the last step."""
        return self.query(
            model, (programs.records, tuple(batch), watched, ends), batch, steps, labels
        )

    def arrived(self, model: FeedbackModel, batch: Batch, steps: int | None) -> dict[str, Array]:
        """Each "state/<output>" at every step from the input's arrival there."""
        steps, arrivals = self.enough_steps(model, batch, steps), model.steps_to_reach
        results = self.records(model, batch, steps, tuple(arrivals), False)
        return {f"state/{x}": results[f"record/{x}"][n - 1 :] for x, n in arrivals.items()}

    def penalty(self, model: FeedbackModel, batch: Batch, steps: int | None) -> float:
        """The loss of a batch with no targets, without noise."""
        steps = self.enough_steps(model, batch, steps)
        recipe, scoring = (
            (programs.mean_loss, tuple(batch)),
            _scoring(model, batch, steps, "all", None),
        )
        return float(self.run(model, recipe, batch, steps, scoring)["energy"])

    def with_noise(
        self, model: FeedbackModel, batch: Batch, step: TrainingStep | None = None
    ) -> Batch:
        if not model.is_noisy:
            return batch
        return batch | {"keys": self.executor.noise_keys(model, sample_count(batch), step)}

    def _for_training(self, model: FeedbackModel, batch: Batch, step: TrainingStep | None) -> Batch:
        if model.needs_two_samples and (step.share.whole if step else sample_count(batch)) == 1:
            model.require_variance()
        return self.with_noise(model, batch, step) if model.is_noisy else batch

    def attempt(
        self,
        model: FeedbackModel,
        batch: Batch,
        steps: int | None,
        step: TrainingStep | None,
        loss_at: str,
        truncate: int | None,
        ends: bool = False,
    ) -> dict[str, Array]:
        """Queue one update. Its "energy" is the loss; or NaN, if it was refused and not made."""
        steps = self.enough_steps(model, batch, steps)
        if truncate is not None and whole_number("truncate", truncate) < steps:
            results, gradients = self.in_windows(model, batch, steps, loss_at, truncate, step)
            if not math.isnan(results["energy"]):
                self.executor.apply(model, gradients, step)
        else:
            batch = self._for_training(model, batch, step)
            stride = model.stride(batch, steps) if loss_at == "last" else EVERY_STEP
            turns = steps // stride.length
            scoring = _scoring(model, batch, turns, loss_at, step)
            recipe = programs.training_step, tuple(batch), stride, ends
            results = self.run(model, recipe, batch, turns, scoring, step)
        self.trained_steps = steps
        return results

    def update(
        self, model: FeedbackModel, batch: Batch, *args: Any, **scoring: Any
    ) -> dict[str, Array]:
        """As `attempt`, but it raises the reason for a refusal."""
        with self.executor.lock:
            before = self.trained_steps
            results = self.attempt(model, batch, *args, **scoring)
            if math.isnan(results["energy"]):
                self.trained_steps = before
                self.refuse(model, batch)
            self.executor.is_trained = True
        return results

    def in_windows(
        self,
        model: FeedbackModel,
        batch: Batch,
        steps: int,
        loss_at: str,
        truncate: int | None,
        step: TrainingStep | None = None,
    ) -> tuple[dict[str, Array], Gradients]:
        """The last slots with the whole "energy", and its gradients. Only one window's states are
        stored at a time."""
        batch = self._for_training(model, batch, step)
        scoring = _scoring(model, batch, steps, loss_at, step)
        firsts = {key: int(x) for key, x in scoring.items() if key.startswith("first/")}
        length = steps if truncate is None else whole_number("truncate", truncate)
        stops = range(steps, 0 if model.priors else min(firsts.values()), -length)[::-1]
        begin = max(stops[0] - length, 0)
        part = window(batch, 0, begin)
        unscored = programs.records, (*part, TRAINING), (), True
        results = self.query(model, unscored, part, begin) if begin else {}
        loss = 0.0
        gradients = Gradients()
        for start, stop in pairwise([begin, *stops]):
            part = window(batch, start, stop)
            part |= {x.argument: results[x.argument] for x in model.slots if results}
            scalars = scoring | {key: x - start for key, x in firsts.items()} | {"start": start}
            results = self.run(
                model, (programs.window, tuple(part)), part, stop - start, scalars, step
            )
            loss += float(results["energy"])
            slopes = self.executor.gradients_in(results)
            slopes.update({key: slopes[key] + x for key, x in gradients.items()})
            gradients = slopes  # with the last window's statistics
        return results | {"energy": loss}, gradients

    def refuse(self, model: FeedbackModel, batch: Batch) -> NoReturn:
        require_usable(self.executor, model, batch, self.labels)
        raise DivergenceError(
            "The states or their gradients overflowed, so the weights were left as they were. "
            "Lower the learning rate, bound the states with TanH, or use truncate=."
        )

    def run(
        self,
        model: FeedbackModel,
        recipe: Recipe,
        batch: Batch,
        steps: int,
        scalars: Mapping[str, float] = {},
        step: TrainingStep | None = None,
    ) -> dict[str, Array]:
        arguments: Batch = {
            "batch": sample_count(batch),
            "steps": steps,
            "start": 0,
            "last": steps - 1,
        }
        arguments |= batch
        arguments |= scalars
        for name in model.wiring.inputs if model.options.init == "forward" else ():
            if frames_key(f"clamp/{name}") in batch:
                arguments[f"opening/{name}"] = batch[frames_key(f"clamp/{name}")][0]
        return self.executor.run(model, recipe, arguments, step)


def first_scored(model: FeedbackModel, output: str, given: Collection[str]) -> int:
    """The step from which loss_at="all" scores an output, in a call with these arguments."""
    return 0 if is_carried(given) else model.steps_to_reach[output] - 1


def _scoring(
    model: FeedbackModel, batch: Batch, steps: int, loss_at: str, step: TrainingStep | None
) -> dict[str, float]:
    """The arguments that make the loss a mean over the samples and steps that it scores."""
    scoring = {"prior_scale": 1 / steps}
    for name in model.steps_to_reach:
        first = steps - 1 if loss_at == "last" else first_scored(model, name, batch)
        used = batch.get(f"used/{name}", batch.get(f"frames/used/{name}"))
        per_sample = steps - first if used is None else _mean_count(used, first, steps, step)
        scoring[f"scale/{name}"] = 1 / per_sample if per_sample else 0.0
        scoring[f"first/{name}"] = first
    return scoring


def _mean_count(used: Array, first: int, steps: int, step: TrainingStep | None) -> float:
    """How many scored steps have a target, on average over the samples of every rank."""
    own = float(used[first:].sum() if used.ndim == 3 else used.sum() * (steps - first))
    if step is None:
        return own / int(used.shape[-2])
    return sum(step.ranks.gather(own if step.share.size else 0.0)) / step.share.whole
