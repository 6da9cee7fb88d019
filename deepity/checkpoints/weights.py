"""Bare weights: reading them from a file, and matching them to a network's."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from deepity.checkpoints.files import Arrays, CheckpointError, FilePath, location, refusing
from deepity.errors import listed, one_of
from deepity.layers.base import Parameter
from deepity.memory import require_memory
from deepity.runtime.samples import real_array

_TYPES = {"BF16": "<u2", "BOOL": "?"} | {
    f"{kind.upper()}{8 * size}": f"<{kind}{size}" for kind in "fiu" for size in (1, 2, 4, 8)
}


class Unmatched(NamedTuple):
    """A key whose shapes differ is in both lists."""

    missing_keys: list[str]
    unexpected_keys: list[str]


def read_weights(path: FilePath) -> Arrays:
    """The arrays in a safetensors file. NumPy lacks bfloat16, which becomes float32."""
    from safetensors import SafetensorError, deserialize

    size, arrays = location(path).stat().st_size, {}
    with refusing(path):
        require_memory("it", 4 * size, "")
        try:
            tensors = deserialize(location(path).read_bytes())  # type: ignore[no-untyped-call]
        except SafetensorError as error:
            raise CheckpointError(f"it is damaged, or not a safetensors file ({error}).") from error
        for key, tensor in tensors:
            kind = one_of("type of number", tensor["dtype"], _TYPES)
            array = np.frombuffer(tensor["data"], _TYPES[kind]).reshape(tensor["shape"])
            arrays[key] = (array.astype("u4") << 16).view("f4") if kind == "BF16" else array
    return arrays


def state_keys(parameters: Mapping[str, Parameter]) -> dict[str, str]:
    """For each key of a `state_dict`, the parameter that it holds. A tied one has several."""
    return {x: key for key, p in parameters.items() for x in (key, *getattr(p, "aliases", ()))}


def matched(
    weights: Mapping[str, Any], parameters: Mapping[str, Parameter], strict: bool
) -> tuple[Arrays, Unmatched]:
    """The weights to load, by parameter. If `strict`, their shapes are left to be checked."""
    keys, found, unexpected = state_keys(parameters), dict[str, Any](), []
    for name, values in weights.items():
        key = keys[one_of("weight", name, keys)] if strict else keys.get(name)
        array = real_array(repr(name), values) if key else values
        if key is None or not (strict or np.shape(array) == parameters[key].shape):
            unexpected.append(name)
        elif found.setdefault(key, array) is not array and not np.array_equal(found[key], array):
            raise ValueError(f"{name!r} is tied to another weight, but their values differ.")
    missing = [key for key in parameters if key not in found]
    if missing and strict:
        raise ValueError(
            f"The weights lack {listed(missing)}. To load the rest, give strict=False."
        )
    return found, Unmatched(missing, unexpected)
