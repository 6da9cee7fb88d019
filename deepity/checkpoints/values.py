"""Layers, options and the like, as JSON and back. Nothing that a file names is ever imported.

A tuple is a JSON array. Anything else that JSON lacks is an object of one key, its kind.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from dataclasses import fields, is_dataclass
from typing import Any

import numpy as np

from deepity import graphs, layers, optimizers, rules
from deepity.checkpoints.files import Arrays, CheckpointError, checksum
from deepity.compiler.trace.ops import PUBLIC as OPS
from deepity.layers.base import Layer
from deepity.optimizers.methods import Optimizer
from deepity.rules.energies import Energy

# These classes' names, and the fields of the parts, are the format: add to them, and change none.
PARTS: dict[str, Any] = {
    name: kind
    for package in (layers, graphs, rules, optimizers)
    for name in package.__all__
    if is_dataclass(kind := getattr(package, name)) and kind is not layers.Parameter
}
NETWORKS: dict[str, type] = {}

CONSTANT = "constant/"


def built_in[C: type](network: C) -> C:
    """Mark a network class as one that files name, and need not be given."""
    NETWORKS[network.__name__] = network
    return network


class Encoder:
    """It collects the `arrays` that values hold, and the `custom` objects that are only named."""

    def __init__(self) -> None:
        self.arrays: Arrays = {}
        self.custom: dict[str, Any] = {}
        self._kinds = {kind: name for name, kind in PARTS.items()}

    def fields(self, values: Mapping[str, Any]) -> dict[str, Any]:
        return {name: self.value(x) for name, x in values.items()}

    def value(self, x: Any) -> Any:
        x = x.item() if isinstance(x, np.generic) else x
        if isinstance(x, float) and not math.isfinite(x):
            return {"float": str(x)}
        if x is None or isinstance(x, bool | int | float | str):
            return x
        if isinstance(x, tuple):
            return [self.value(item) for item in x]
        if isinstance(x, list):
            return {"list": self.value(tuple(x))}
        if isinstance(x, dict):
            return {"dict": self.value(tuple(x.items()))}
        if isinstance(x, np.ndarray) and x.dtype.kind in "biuf":
            array = np.asarray(x, x.dtype.newbyteorder("="), order="C")
            name = CONSTANT + checksum("", {"": array})[:32]
            self.arrays[name] = array
            return {"array": name}
        if type(x) in self._kinds:
            given = {field.name: getattr(x, field.name) for field in fields(x) if field.init}
            return {self._kinds[type(x)]: self.fields(given)}
        if isinstance(x, Layer | Energy | Optimizer | rules.Rule | rules.Solver) and not getattr(
            x, "__slots__", ()
        ):
            return {"instance": {"of": self.name(type(x)), "attributes": self.fields(vars(x))}}
        for name, op in OPS.items():
            if op is x:
                return {"op": name}
        return {"custom": self.name(x)}

    def name(self, x: Any) -> str:
        """Different objects of one name, such as lambdas, are numbered: "f", "f#2" and so on."""
        name, number = name_of(x), 1
        while self.custom.setdefault(name, x) is not x:
            number += 1
            name = f"{name_of(x)}#{number}"
        return name


class Decoder:
    def __init__(self, arrays: Arrays, custom: Mapping[str, Any] | Iterable[Any]) -> None:
        self.arrays = arrays
        if isinstance(custom, Mapping):
            self.custom = dict(custom)
        else:
            encoder = Encoder()
            self.custom = {encoder.name(x): x for x in custom}

    def fields(self, encoded: Mapping[str, Any]) -> dict[str, Any]:
        return {name: self.value(x) for name, x in encoded.items()}

    def value(self, encoded: Any) -> Any:
        if isinstance(encoded, list):
            return tuple(map(self.value, encoded))
        if not isinstance(encoded, dict):
            return encoded
        ((kind, content),) = encoded.items()
        match kind:
            case "float":
                return float(content)
            case "list":
                return list(self.value(content))
            case "dict":
                return dict(self.value(content))
            case "array":
                return self.arrays[content]
            case "op" if content in OPS:
                return OPS[content]
            case "custom":
                return self.supplied(content)
            case "instance":
                instance: Any = object.__new__(self.supplied_class(content["of"]))
                vars(instance).update(self.fields(content["attributes"]))
                return instance
        return known(kind, PARTS)(**self.fields(content))

    def require(self, names: Iterable[str]) -> None:
        if missing := [repr(name) for name in names if name not in self.custom]:
            entries = ", ".join(f"{name}: ..." for name in missing)
            raise CheckpointError(
                f"it needs {', '.join(missing)}. A checkpoint holds no code, so supply whatever is "
                f"not part of Deepity: deepity.load(path, custom={{{entries}}})."
            )

    def supplied(self, name: str) -> Any:
        self.require([name])
        return self.custom[name]

    def supplied_class(self, name: str) -> type:
        supplied = self.supplied(name)
        return supplied if isinstance(supplied, type) else type(supplied)


def known(name: str, classes: Mapping[str, Any]) -> Any:
    if name not in classes:
        raise CheckpointError(f"it holds a {name!r}, which this release lacks. Upgrade Deepity.")
    return classes[name]


def name_of(x: Any) -> str:
    return str(getattr(x, "__name__", type(x).__name__))
