"""Changes that an experimenter makes to chosen units, at chosen timesteps."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, NamedTuple

from deepity.compiler.trace import ops
from deepity.compiler.trace.tensor import Tensor


class Intervention:
    """It changes each new value of a node or an edge, before anything reads it.

    `units` indexes one sample, and `at` is a timestep from 0, or a list, range or slice of them;
    both default to all. `value` broadcasts against (timesteps, batch, *the chosen units).
    """

    def __init__(self, node: Any, value: Any, *, units: Any = None, at: Any = None) -> None:
        self.node, self.value, self.units, self.at = node, value, units, at

    @staticmethod
    def changed(x: Tensor, value: Tensor) -> Tensor:
        raise NotImplementedError

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.node!r}, ...)"


class Clamp(Intervention):
    """Holds units of a node or an edge at `value`. See `Intervention` for `units` and `at`."""

    @staticmethod
    def changed(x: Tensor, value: Tensor) -> Tensor:
        return value


class Add(Intervention):
    """Adds `value` to units of a node or an edge. See `Intervention` for `units` and `at`."""

    @staticmethod
    def changed(x: Tensor, value: Tensor) -> Tensor:
        return x + value


class Scale(Intervention):
    """Multiplies units of a node or an edge. See `Intervention` for `units` and `at`."""

    def __init__(self, node: Any, factor: Any, *, units: Any = None, at: Any = None) -> None:
        super().__init__(node, factor, units=units, at=at)

    @staticmethod
    def changed(x: Tensor, value: Tensor) -> Tensor:
        return x * value


KINDS: dict[str, type[Intervention]] = {kind.__name__: kind for kind in (Clamp, Add, Scale)}


class Change(NamedTuple):
    """All that a program knows of an intervention. The rest comes in three of its arguments."""

    number: int
    kind: str
    site: str

    def argument(self, role: str) -> str:
        """The name of its "value", its "units" or its "window", which are 1 where it acts."""
        return f"{role}/{self.number}/{self.kind}/{self.site}"

    def applied(self, x: Tensor, value: Tensor, is_chosen: Tensor) -> Tensor:
        return ops.where(is_chosen, KINDS[self.kind].changed(x, value), x)


def intervention_arguments(arguments: Iterable[str]) -> tuple[str, ...]:
    roles = ("value/", "units/", "window/")
    return tuple(name for name in arguments if name.removeprefix("frames/").startswith(roles))


def changes_in(arguments: Iterable[str]) -> dict[str, list[Change]]:
    """For each node or edge, those that a call with these arguments makes, in order."""
    changes: dict[str, list[Change]] = {}
    for name in arguments:
        if name.startswith("units/"):
            _, number, kind, site = name.split("/", 3)
            changes.setdefault(site, []).append(Change(int(number), kind, site))
    return changes
