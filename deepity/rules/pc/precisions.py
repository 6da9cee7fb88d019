"""Learned precisions: one log-precision for each unit of each Gaussian prediction."""

from __future__ import annotations

from collections.abc import Sequence

from deepity.compiler.trace import ops
from deepity.compiler.trace.batch import batch_mean
from deepity.compiler.trace.tensor import Tensors
from deepity.rules.energies import Gaussian
from deepity.rules.pc.energy import NetworkEnergy
from deepity.rules.terms import Term

LOG_PRECISION_LIMIT = 5.0


def precision_names(terms: Sequence[Term]) -> dict[Term, str]:
    """The variable that holds the log-precisions of each term that can have them."""
    return {
        term: f"log_precision/{index}"
        for index, term in enumerate(terms)
        if term.reads and isinstance(term.energy, Gaussian)
    }


def learned_precisions(energy: NetworkEnergy, states: Tensors, rate: float) -> Tensors:
    """Each log-precision after one step down the energy."""
    names, changed = precision_names(energy.terms), {}
    for term, log in energy.log_precisions.items():
        half_square = batch_mean(term.energy(*energy.compared(term, states)))
        stepped = log - rate * (ops.exp(log) * half_square - 0.5)
        changed[names[term]] = ops.clip(stepped, -LOG_PRECISION_LIMIT, LOG_PRECISION_LIMIT)
    return changed
