"""Reading all of a feedback network's call into one `Data`.

Whatever differs by sample or by timestep is one more array there, and so is shuffled, chunked and
cut into windows with the inputs.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypedDict

import numpy as np

from deepity.backends.base import Array
from deepity.errors import one_of, refuse, refuse_keywords, whole_number
from deepity.graphs.interventions import Intervention
from deepity.graphs.wiring import Wiring
from deepity.rules.arguments import frames_key
from deepity.rules.energies import CrossEntropy
from deepity.rules.recurrent.model import FeedbackModel
from deepity.runtime.inputs import Data
from deepity.runtime.interventions import add_interventions, attach
from deepity.runtime.masks import blanked, require_whole_distributions, target_mask
from deepity.runtime.reader import Reader
from deepity.runtime.sample_weights import add_weights
from deepity.runtime.samples import Form, Frames, Port
from deepity.runtime.sequences import add_state, marked_target
from deepity.runtime.timesteps import Unroller, first_scored

LOSS_AT = ("last", "all")


class Conditions(TypedDict, total=False):
    """The keywords of every call that runs a feedback network."""

    state: Mapping[Any, Any] | None
    interventions: Sequence[Intervention] | Intervention
    closed_loop: bool | Mapping[str, str]


class TrainingConditions(Conditions, total=False):
    mask: Any
    sample_weight: Any


@dataclass(slots=True)
class CallReader:
    model: FeedbackModel
    reader: Reader
    unroller: Unroller

    def query(self, X: Any, steps: int | None, **conditions: Any) -> Data:
        data = self.reader.data(X)
        if conditions:
            self._add_conditions(data, self._steps(data, steps), **conditions)
        return data

    def training(
        self,
        X: Any,
        Y: Any,
        steps: int | None,
        loss_at: str,
        to_learn: bool = True,
        whose: str = "",
        *,
        mask: Any = None,
        sample_weight: Any = None,
        **conditions: Any,
    ) -> Data:
        """X, and Y with any target that changes from step to step read as frames."""
        one_of("loss_at", loss_at, LOSS_AT)
        if Y is None and not self.model.priors:
            raise ValueError("This network learns from targets: give Y, or give a node a prior=.")
        data = self.reader.data(X, None, to_learn, whose)
        given = () if Y is None else self.reader.ports("Y", Y, whose, data)
        targets = [(x, marked_target(x.what, y, x.shape, data, loss_at)) for x, y in given]
        masks = {} if mask is None else _masks_by_node(mask, [port.node for port, _ in targets])
        if masks or conditions:
            steps = self._steps(
                data, steps, *(len(y.values) for _, y in targets if type(y) is Frames)
            )
            self._add_conditions(data, steps, **conditions)
        for port, y in targets:
            if port.node in masks:
                y = self._masked(data, port, y, masks[port.node], steps if loss_at == "all" else 1)
            data.add(port, y)
        return add_weights(data, sample_weight)

    def require_scored(self, data: Data) -> None:
        """For the whole of `fit`'s data, since one batch may rightly have no target."""
        model, arrays = self.model, {port.key: x for port, x, _ in data.arrays}
        empty = set()
        for name in model.wiring.outputs:
            used = arrays.get(f"used/{name}", arrays.get(f"frames/used/{name}"))
            if used is None:
                continue
            first = first_scored(model, name, arrays)
            if not used.any():
                empty.add(name)
            elif used.ndim == 3 and not used[:, first:].any():
                raise ValueError(
                    f"mask leaves nothing of {name!r} to score: it chooses only steps before the "
                    f"input arrives. The latency on the {model.schedule.name} schedule is "
                    f"{first} steps, so choose some from step {first} on, counting from 0."
                )
        if empty == set(model.wiring.outputs):
            raise ValueError("mask leaves nothing to score. Make it True where a target is used.")

    def add_state(self, data: Data, state: Any, what: str = "state") -> Data:
        return add_state(data, self.model.memory, state, what)

    def _steps(self, data: Data, steps: int | None, *lengths: int) -> int:
        """Lengths that disagree are refused when the call runs."""
        if steps is None and (lengths or data.lengths):
            return max([*lengths, *data.lengths])
        return self.unroller.steps(self.model, {}, steps)

    def _add_conditions(
        self,
        data: Data,
        steps: int,
        state: Any = None,
        interventions: Any = (),
        closed_loop: Any = False,
        **unknown: Any,
    ) -> None:
        refuse_keywords(unknown)
        wiring = data.wiring
        if state is not None:
            self.add_state(data, state)
        for name, output in _looped(wiring, closed_loop).items():
            _close_loop(data, wiring.inputs.index(name), output, steps)
        add_interventions(data, interventions, steps)

    def _masked(self, data: Data, port: Port, y: Any, values: Any, steps: Any) -> Any:
        """The target with something harmless wherever it is not to be read."""
        name, shape = port.node, port.shape
        what = "mask" if len(self.model.wiring.outputs) == 1 else f"mask[{name!r}]"
        mask: Array = target_mask(what, values, whole_number("steps", steps), data.count, shape)
        used, filler, axis = mask.any(-1, keepdims=True), 0.0, port.class_axis or 0
        if isinstance(self.model.predictions[name][0].energy, CrossEntropy):
            require_whole_distributions(name, mask.reshape(-1, mask.shape[-1]), shape, axis)
            filler = 1 / shape[axis]
        attach(data, f"used/{name}", what, used)
        if (mask != used).any():
            attach(data, f"mask/{name}", what, mask)
        return blanked(data, port, y, mask, filler)


def _masks_by_node(mask: Any, scored: list[str]) -> Mapping[str, Any]:
    refuse(["mask="] * (not scored), "says which targets are used, and this call has no Y.")
    if isinstance(mask, Mapping):
        return {one_of("output", name, scored): x for name, x in mask.items()}
    return dict.fromkeys(scored, mask)


def _looped(wiring: Wiring, closed_loop: Any) -> Mapping[str, str]:
    """The output that each input is to take."""
    if not isinstance(closed_loop, Mapping):
        if not one_of("value for closed_loop", closed_loop, (True, False)):
            return {}
        if len(wiring.inputs + wiring.outputs) > 2:
            raise ValueError("With several inputs or outputs, give closed_loop={input: output}.")
        closed_loop = {wiring.inputs[0]: wiring.outputs[0]}
    for name, output in closed_loop.items():
        takes = wiring.shapes[one_of("input", name, wiring.inputs)]
        if takes != wiring.shapes[one_of("output", output, wiring.outputs)]:
            raise ValueError(
                f"closed_loop would feed {output!r}, of shape {wiring.shapes[output]}, to "
                f"{name!r}, of shape {takes}. They must be the same."
            )
    return dict(closed_loop)


def _close_loop(data: Data, number: int, output: str, steps: int) -> None:
    """The input's frames, or its held value as one, are padded to the length of the call."""
    port, array, form = data.arrays[number]
    form = form or Form()
    frames: Array = array if form.has_frames else array[:, None]
    given = frames.shape[1]
    if given >= steps:
        raise ValueError(
            f"closed_loop starts once {port.what} ends, after {given} of this call's {steps} "
            "steps, so it would never start. Give more steps=."
        )
    padded = frames[:, np.minimum(np.arange(steps), given - 1)]
    data.arrays[number] = (
        replace(port, key=frames_key(f"clamp/{port.node}")),
        padded,
        form._replace(has_frames=True),
    )
    attach(
        data, f"loop/{number}/{output}", "closed_loop", np.arange(steps).reshape(-1, 1, 1) >= given
    )
