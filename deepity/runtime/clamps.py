"""Reading all of a PCN's call into one `Data`, so that it is shuffled and shared out together."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypedDict

import numpy as np

from deepity.backends.base import Array
from deepity.errors import one_of, refuse, refuse_keywords
from deepity.graphs.interventions import Intervention
from deepity.rules.delays import Slot
from deepity.rules.energies import CrossEntropy
from deepity.rules.pc.model import PCModel
from deepity.runtime.inputs import Data
from deepity.runtime.interventions import add_to_settling, attach
from deepity.runtime.masks import blanked, mask_samples, require_whole_distributions, target_mask
from deepity.runtime.reader import Reader, node_dict
from deepity.runtime.sample_weights import add_weights
from deepity.runtime.samples import Form, Frames, Port, real_array
from deepity.runtime.sequences import add_state, marked_target


class Clamping(TypedDict, total=False):
    """The keywords of the calls that settle on an X and a Y."""

    start: Mapping[str, Any] | None
    mask: Any
    state: Mapping[str, Any] | None
    interventions: Sequence[Intervention] | Intervention


class TrainingClamping(Clamping, total=False):
    sample_weight: Any


@dataclass(slots=True)
class ClampReader:
    """Where the data `is_streamed`, each batch gets the same keywords."""

    model: PCModel
    reader: Reader
    is_streamed: bool = False

    def data(
        self,
        X: Any,
        Y: Any,
        steps: int | None,
        to_learn: bool = False,
        whose: str = "",
        *,
        start: Any = None,
        mask: Any = None,
        state: Any = None,
        interventions: Any = (),
        sample_weight: Any = None,
        **unknown: Any,
    ) -> Data:
        """`steps` is None where samples stop once they have settled."""
        refuse_keywords(unknown)
        if self.is_streamed:
            refuse(
                ["start="] * (start is not None) + ["state="] * (state is not None),
                "has a row for each sample, so needs X to be arrays, and not batches or a source.",
            )
        data = self.reader.data(X, None, to_learn, whose)
        is_temporal = bool(data.lengths)
        masks = {} if mask is None else self._masks_by_node(mask, Y is not None)
        for index, (port, array, form) in enumerate(list(data.arrays)) if masks else ():
            if port.node in masks:
                turned = Frames(array.swapaxes(0, 1)) if form and form.has_frames else array
                array = self._masked(data, port, turned, masks[port.node])
                array = array.values.swapaxes(0, 1) if type(array) is Frames else array
                data.arrays[index] = port, array, form or Form()
        for port, y in () if Y is None else self.reader.ports("Y", Y, whose, data):
            y = marked_target(port.what, y, port.shape, data, "all") if is_temporal else y
            data.add(
                port, self._masked(data, port, y, masks[port.node]) if port.node in masks else y
            )
        for name, values in () if start is None else node_dict("start", start).items():
            data.add(data.fitted(self.reader.port("start", name)), values)
        if is_temporal:
            self._add_previous(data, state)
        elif state is not None:
            raise ValueError(
                "state= is what the frame before left, so needs sequence=. See start=."
            )
        if interventions:
            add_to_settling(data, self.model, interventions, steps, is_temporal)
        return add_weights(data, sample_weight)

    def _masks_by_node(self, mask: Any, has_targets: bool) -> Mapping[str, Any]:
        """One that names no node is Y's; or X's, where there is no Y."""
        inputs, outputs = self.model.wiring.inputs, self.model.wiring.outputs * has_targets
        if isinstance(mask, Mapping):
            return {one_of("clamped node", name, inputs + outputs): x for name, x in mask.items()}
        return dict.fromkeys(outputs or inputs, mask)

    def _masked(self, data: Data, port: Port, values: Any, mask: Any) -> Any:
        """The values, with something harmless wherever they are not held."""
        name, what, shape = port.node, f"mask[{port.node!r}]", port.shape
        refuse([what] * bool(port.tokens), "would leave tokens free, and they cannot settle.")
        held, filler, axis = self._held(data, port, what, mask), 0.0, port.class_axis or 0
        if any(x.node == name and isinstance(x.energy, CrossEntropy) for x in self.model.terms):
            require_whole_distributions(name, held.reshape(-1, held.shape[-1]), shape, axis)
            filler = 1 / shape[axis]
        attach(data, f"mask/{name}", what, held)
        return blanked(data, port, values, held, filler)

    def _held(self, data: Data, port: Port, what: str, mask: Any) -> Array:
        """As (frames or 1, samples or 1, elements)."""
        mask = real_array(what, data.ordered(port, mask))
        count = 1 if self.is_streamed else data.count
        try:
            if data.lengths:
                return target_mask(
                    what, mask, data.lengths[0], count, port.shape, "a value is held"
                )
            return mask_samples(what, mask, count, port.shape)[None]
        except ValueError as error:
            if self.is_streamed:
                raise ValueError(
                    f"With batches or a source, all rows share a mask. {error}"
                ) from None
            raise

    def _add_previous(self, data: Data, state: Any) -> None:
        """What the feedback edges read in the first frame."""
        slots = [Slot(name) for name in self.model.carried]
        if state is not None:
            add_state(data, slots, state)
        for slot in slots if state is None else ():
            zeros = np.zeros((1, math.prod(data.wiring.shapes[slot.node])), data.workspace.dtype)
            attach(data, slot.argument, "state", zeros)
