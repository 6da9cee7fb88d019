"""Learned precisions: one log-precision for each unit of each Gaussian prediction."""

from __future__ import annotations

from collections.abc import Sequence

from deepity.compiler.trace import ops
from deepity.compiler.trace.batch import batch_mean
from deepity.compiler.trace.tensor import Tensor, Tensors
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


def half_squares(energy: NetworkEnergy, states: Tensors) -> Tensors:
    """Each unit's mean energy, before its precision, under the name of that precision."""
    names = precision_names(energy.terms)
    return {
        names[t]: batch_mean(t.energy(*energy.compared(t, states))) for t in energy.log_precisions
    }


def learned_precision(log: Tensor, half_square: Tensor, rate: float) -> Tensor:
    """A log-precision after one step down the energy."""
    stepped = log - rate * (ops.exp(log) * Tensor(half_square.node, log.dims) - 0.5)
    return ops.clip(stepped, -LOG_PRECISION_LIMIT, LOG_PRECISION_LIMIT)
