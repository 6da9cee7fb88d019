"""Temporal PC (Tang et al., 2023): frames settle in turn, and in each the feedback edges read the
states that the one before settled to."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace

from deepity.backends.base import Array
from deepity.errors import DivergenceError
from deepity.rules.arguments import within_frame
from deepity.rules.delays import Slot
from deepity.runtime.executor import Executor
from deepity.runtime.gradients import Gradients
from deepity.runtime.rate import Call, RateController
from deepity.runtime.sequences import steps_of
from deepity.runtime.targets import require_usable

Results = dict[str, Array]


def each_frame(call: Call, run: Callable[[Call], Results]) -> Iterator[Results]:
    """What `run` gives for each, which must include "state/<node>" for those that are carried."""
    batch, previous = call.batch, Results()
    for index in range(steps_of(batch, None, call.labels()) or 0):
        frame = {within_frame(key): x[index] if x.ndim == 3 else x for key, x in batch.items()}
        results = run(replace(call, batch=frame | previous))
        previous = {Slot(x).argument: results[f"state/{x}"] for x in call.query.carried}
        yield results


def learn_frames(rate: RateController, call: Call) -> Results:
    """Update once a frame. Gives the last one's results, with the mean "energy" of them all."""
    executor, energies = rate.executor, list[float]()
    # Bad data in a late frame would otherwise leave the sequence half learned.
    require_usable(executor, call.model, call.batch, call.labels())
    with executor.lock:
        try:
            for results in each_frame(call, rate.train):
                energies.append(float(results["energy"]))
                executor.is_trained = True
        except DivergenceError as error:
            if energies:
                done = len(energies)
                raise DivergenceError(
                    f"In frame {done}, after the updates from the {done} before it: {error}"
                ) from None
            raise
    return results | {"energy": sum(energies) / len(energies)}


def mean_gradients(executor: Executor, call: Call, run: Callable[[Call], Results]) -> Gradients:
    """Over the frames, at the weights as they are, with the last frame's statistics."""
    sums, count = Gradients(), 0
    for results in each_frame(call, run):
        gradients = executor.gradients_in(results)
        gradients.update({key: gradients[key] + x for key, x in sums.items()})
        sums, count = gradients, count + 1
    sums.update({key: x / count for key, x in sums.items()})
    return sums
