"""A call's interventions, as more arrays of its `Data`."""

from __future__ import annotations

import math
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import NDArray

from deepity.backends.base import Workspace
from deepity.graphs.interventions import KINDS, Change, Scale
from deepity.graphs.lesions import refuse_repeats, sites_meant, units_meant
from deepity.graphs.wiring import Wiring
from deepity.rules.pc.model import PCModel
from deepity.runtime.inputs import Data
from deepity.runtime.samples import Frames, Port, converted, real_array

MOST_REPEATED = 2**15  # elements, up to which a copy is quicker to make and to read than a view
_PLAIN = {type, str, int, float, slice, range, type(None)}
_LAST_READ: WeakKeyDictionary[Workspace, tuple[Any, Any]] = WeakKeyDictionary()


def add_interventions(
    data: Data, interventions: Any, steps: int, always_timed: bool = True
) -> None:
    """Unless `always_timed`, one that is the same at every step gets no window."""
    listed, before = _listed(interventions), len(data.arrays)
    # Reading one takes longer than a small network's step, so those of plain numbers are kept.
    fields = [field for x in listed for field in (type(x), x.node, x.value, x.units, x.at)]
    is_plain = bool(listed) and _PLAIN.issuperset(map(type, fields))
    key = is_plain and (repr(fields), data.wiring, data.count, data.is_single, steps, always_timed)
    if key and (last := _LAST_READ.get(data.workspace)) and last[0] == key:
        data.arrays += last[1]
        return
    for number, given in enumerate(listed):
        _add_intervention(data, data.wiring, number, given, steps, always_timed)
    if key:
        _LAST_READ[data.workspace] = key, data.arrays[before:]


def add_to_settling(
    data: Data, model: PCModel, interventions: Any, steps: int | None, is_temporal: bool = False
) -> Data:
    """`steps` is None where samples stop once they have settled."""
    steps = None if is_temporal else steps
    for given in _listed(interventions):
        if given.at is not None and is_temporal:
            raise ValueError(
                f"at= of {given!r} cannot go with a PCN's sequence=, where it could count frames "
                "or steps. Split the sequence, and go on from state=."
            )
        if given.at is not None and steps is None:
            raise ValueError(
                f"at= of {given!r} needs steps= and no tol=, or settling may end first."
            )
        if isinstance(given, Scale) and model.options.inference_rate is None:
            value = real_array(f"The value of {given!r}", given.value)
            may_vary = given.at is not None or (value.ndim > 1 and len(value) == steps)
            is_state = sites_meant(model.wiring, given.node)[0] in model.wiring.states
            if may_vary and not is_state and np.any(np.abs(value) > 1):
                raise ValueError(
                    f"{given!r} sharpens the energy in mid-call, where the automatic rate cannot "
                    "follow it. Choose an inference_rate."
                )
    add_interventions(data, interventions, 1 if steps is None else steps, False)
    return data


def attach(data: Data, key: str, what: str, array: NDArray[Any]) -> None:
    """Add flat samples, or frames of them. One sample serves for all, and one frame is held."""
    if array.ndim == 3 and len(array) == 1:
        array = array[0]
    if array.size * data.count > MOST_REPEATED:
        every = np.broadcast_to(array, (*array.shape[:-2], data.count, array.shape[-1]))
    else:
        every = array.repeat(data.count, -2) if array.shape[-2] == 1 else array
    is_single = data.is_single
    data.add(Port(key, what, key, array.shape[-1:]), Frames(every) if array.ndim == 3 else every)
    data.is_single = is_single


def _listed(interventions: Any) -> Any:
    listed = (
        interventions or () if isinstance(interventions, list | tuple | None) else [interventions]
    )
    for given in listed:
        if type(given) not in KINDS.values():
            raise TypeError(
                f"interventions must be a list of {', '.join(KINDS)}, not of {given!r}."
            )
    return listed


def _add_intervention(
    data: Data, wiring: Wiring, number: int, given: Any, steps: int, always_timed: bool
) -> None:
    what, value = repr(given), real_array(f"The value of {given!r}", given.value)
    if not np.isfinite(value).all():
        raise ValueError(f"The value of {what} has a NaN or an infinity.")
    for site in sites_meant(wiring, given.node):
        shape, change = wiring.shapes[site], Change(number, type(given).__name__, site)
        places = units_meant(site, shape, given.units)
        full = (steps, data.count, *places.shape)
        aligned = (1,) * (len(full) - value.ndim) + value.shape
        if data.is_single and aligned[0] == 1:  # it has no batch axis, like the input
            aligned = (aligned[1], 1, *aligned[2:])
        if len(aligned) > len(full) or any(
            a not in (1, n) for a, n in zip(aligned, full, strict=True)
        ):
            raise ValueError(
                f"The value of {what} has shape {value.shape}, which does not broadcast to "
                f"{full}: the call's timesteps, its rows, and the units chosen."
            )
        size, dtype = math.prod(shape), data.workspace.dtype
        values, units = np.zeros((*aligned[:2], size), dtype), np.zeros((1, size), dtype)
        values[:, :, places], units[0][places] = converted(value, dtype).reshape(aligned), 1
        attach(data, change.argument("value"), what, values)
        attach(data, change.argument("units"), what, units)
        if always_timed or given.at is not None or len(values) > 1:
            window = _window(what, given.at, steps).reshape(-1, 1, 1)
            attach(data, change.argument("window"), what, window)


def _window(what: str, at: Any, steps: int) -> NDArray[np.bool_]:
    """True at these timesteps. A window may run past the end, so long as it begins before."""
    if isinstance(at, tuple) and len(at) == 2:
        raise ValueError(f"at={at} of {what} is ambiguous. Write range{at}, or {list(at)}.")
    window = np.zeros(max(steps, 1), bool)
    if at is None or isinstance(at, slice):
        at = at or slice(None)
        chosen = np.append(np.arange(steps)[at], np.arange(steps, (at.start or 0) + 1)[-1:])
    else:
        chosen = real_array(f"at= of {what}", list(at) if isinstance(at, set) else at).ravel()
    if chosen.dtype == bool and len(chosen) == steps:
        chosen = np.flatnonzero(chosen)
    if chosen.size and chosen.dtype.kind not in "iu":
        raise ValueError(f"at= of {what} must be timesteps, or {steps} booleans, not {at!r}.")
    refuse_repeats(f"at= of {what}", chosen)
    within = chosen[(chosen >= -steps) & (chosen < steps)].astype(int)
    if steps and chosen.size and not within.size:
        raise ValueError(f"{what} acts at={at!r}, but this call's timesteps are 0 to {steps - 1}.")
    window[within] = True
    return window
