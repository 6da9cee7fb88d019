"""Error-based PC (Goemaere et al., arXiv:2505.20137): the errors move, and the states follow."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from deepity.compiler.trace import ops
from deepity.compiler.trace.tensor import Tensor, Tensors
from deepity.graphs.schedules import Schedule
from deepity.rules.energies import Gaussian
from deepity.rules.pc.energy import NetworkEnergy
from deepity.rules.terms import Term, leading_terms


@dataclass(frozen=True)
class ErrorBasedEnergy(NetworkEnergy):
    """A predicted node's position is its error, except where it is held."""

    # Errors, each with the drive that it was added to.
    known_errors: Mapping[Term, tuple[Tensor, Tensor]] = field(default_factory=dict)

    def position(self, states: Tensors) -> Tensors:
        return states | {
            name: self.holding(name, states[name], self.error(term, states))
            for name, term in self._predicted().items()
            if name not in self.followers
        }

    def at(self, position: Tensors) -> tuple[NetworkEnergy, Tensors]:
        states, known = dict(position), {}
        for name, term in self._predicted().items():
            prediction = self.prediction(term, self.reader(states))
            error = 0.0 if name in self.followers else position[name]
            states[name] = self.holding(name, position[name], prediction + error)
            if isinstance(term.energy, Gaussian) and name not in self.clamped:
                known[term] = position[name], prediction
        return replace(self, known_errors=known), states

    def compared(self, term: Term, states: Tensors) -> tuple[Tensor, Tensor]:
        state, drive = super().compared(term, states)
        if term not in self.known_errors:
            return state, drive
        # (drive + error) - drive would round away the small errors that this rule exists to keep.
        error, added_to = self.known_errors[term]
        return error + (added_to - drive), ops.zeros_like(drive)

    def groups(self, schedule: Schedule) -> list[list[str]]:
        return [self.free]

    def terms_moved_by(self, names: Iterable[str]) -> Sequence[Term]:
        return self.terms

    def _predicted(self) -> dict[str, Term]:
        leading = leading_terms(self.terms)
        return {name: leading[name] for name in self.free if name in leading}
