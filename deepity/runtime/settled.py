"""The result of `PCN.settle`."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from deepity.backends.base import Array
from deepity.graphs.wiring import Wiring
from deepity.rules.terms import Term, TermKey
from deepity.runtime.inputs import shaped


@dataclass(frozen=True)
class Settled:
    """A network's states after settling.

    An error is keyed by its node's name, or by (node, error) for a named one. `energy`,
    `energies` and `converged` have one value for each sample. With `record=True` the histories
    are (steps + 1, batch, ...), starting from before the first step.
    """

    states: dict[str, Array]
    errors: dict[TermKey, Array]
    energy: Array
    energies: dict[TermKey, Array]
    steps: int
    converged: Array
    history: dict[str, Array] = field(default_factory=dict)
    error_history: dict[TermKey, Array] = field(default_factory=dict)
    energy_history: dict[TermKey, Array] = field(default_factory=dict)
    pulls: dict[str, Array] = field(default_factory=dict)  # minus the gradient in each free state
    _gradients: dict[str, Array] | None = field(default=None, repr=False)

    @property
    def gradients(self) -> dict[str, Array]:
        """The energy's gradient in each weight at these states, averaged over the batch."""
        if self._gradients is None:
            raise AttributeError(
                "These cost a pass over the weights: call settle with gradients=True."
            )
        return self._gradients


def settled_from(
    results: Mapping[str, Array],
    returned: Callable[[Array], Array],
    wiring: Wiring,
    terms: Sequence[Term],
    steps: int,
    watched: Sequence[str] = (),
    gradients: dict[str, Array] | None = None,
) -> Settled:
    """`returned` turns one of the program's results into an array for the user."""
    steps = int(returned(results["steps"]).max()) if "steps" in results else steps
    states, errors, energies, pulls = {}, {}, {}, {}
    for name in (*wiring.states, *watched):
        states[name] = shaped(returned(results["state/" + name]), wiring.shapes[name])
        if (pull := results.get("pull/" + name)) is not None:
            pulls[name] = shaped(returned(pull), wiring.shapes[name])
    for index, term in enumerate(terms):
        errors[term.key] = shaped(returned(results[f"error/{index}"]), states[term.node].shape[1:])
        energies[term.key] = returned(results[f"energy/{index}"]).ravel()
    total, converged = (returned(results[name]).ravel() for name in ("total", "converged"))
    if "record/state/" + wiring.states[0] not in results:
        return Settled(
            states, errors, total, energies, steps, converged != 0, {}, {}, {}, pulls, gradients
        )

    def history(role: str, names: Iterable[Any], last: dict[Any, Array]) -> dict[Any, Array]:
        earlier = (returned(results[f"record/{role}/{name}"][:steps]) for name in names)
        return {
            key: np.concatenate([frames.reshape(steps, *x.shape), x[None]])
            for frames, (key, x) in zip(earlier, last.items(), strict=True)
        }

    return Settled(
        *(states, errors, total, energies, steps, converged != 0),
        history("state", states, states),
        history("error", range(len(terms)), errors),
        history("energy", range(len(terms)), energies),
        pulls,
        gradients,
    )
