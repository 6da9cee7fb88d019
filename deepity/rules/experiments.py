"""Interventions and sensitivities, as networks of either kind trace them."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

from deepity.compiler.trace import ops
from deepity.compiler.trace.batch import per_sample, samples, spread
from deepity.compiler.trace.loops import Scan
from deepity.compiler.trace.tensor import Tensor
from deepity.graphs.interventions import Change, changes_in
from deepity.rules.arguments import Arguments, frames_key

CHOSEN_UNITS = "chosen/units"
Score = Callable[[Tensor], Tensor] | None


@dataclass(frozen=True)
class Changes:
    """Gives a new value of a node or an edge after the interventions that a call has `given`.

    Outside a `loop`, only those act that have no window.
    """

    given: Collection[str] = ()
    loop: Scan | None = None

    @cached_property
    def by_site(self) -> dict[str, list[Change]]:
        return changes_in(self.given)

    def __contains__(self, name: str) -> bool:
        return name in self.by_site

    def __call__(self, name: str, x: Tensor) -> Tensor:
        if not (changes := self.by_site.get(name)):
            return x
        return self._applied((c for c in changes if self.loop or not self.is_timed(c)), x)

    def timed(self, name: str, x: Tensor) -> Tensor:
        """After those alone that have a window."""
        return self._applied(filter(self.is_timed, self.by_site.get(name, ())), x)

    def is_timed(self, change: Change) -> bool:
        window = change.argument("window")
        return window in self.given or frames_key(window) in self.given

    def pushes(self, states: Collection[str]) -> bool:
        """Whether any of them moves one of these states, or comes and goes."""
        changes = (change for each in self.by_site.values() for change in each)
        return any(change.site in states or self.is_timed(change) for change in changes)

    def within(self, loop: Scan) -> Self:
        return replace(self, loop=loop)

    def _applied(self, changes: Iterable[Change], x: Tensor) -> Tensor:
        for change in changes:
            arguments = Arguments(self.given, self.loop or Scan())
            value = arguments.samples(change.argument("value"), x.dims)
            units = arguments.samples(change.argument("units"), x.dims)
            window = arguments.factor(change.argument("window"), len(x.dims))
            x = change.applied(x, value, units * window)
        return x


def summed_score(x: Tensor, f: Score, has_units: bool, is_scored: Tensor) -> Tensor:
    """For each sample that `is_scored`, the sum of f(x), or of its chosen units."""
    # Elsewhere f is given ones, since at zeros its gradient could be infinite.
    score = x if f is None else f(ops.where(spread(is_scored, x), x, 1))
    if not isinstance(score, Tensor) or not score.batched:
        raise ValueError(f"The function in of= must give (batch, ...), not {score!r}.")
    if has_units:
        if score.dims != x.dims:
            raise ValueError("units= needs a function in of= that keeps the shape it is given.")
        score = score * samples(CHOSEN_UNITS, x.dims)
    return is_scored * per_sample(score)
