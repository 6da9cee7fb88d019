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


def precision_slopes(energy: NetworkEnergy, states: Tensors) -> Tensors:
    """The energy's gradient in each log-precision, under the name of its variable."""
    names, slopes = precision_names(energy.terms), {}
    for term, log in energy.log_precisions.items():
        half_square = batch_mean(energy.weighted(term.energy(*energy.compared(term, states))))
        count = batch_mean(w) if isinstance(w := energy.sample_weight, Tensor) else 1.0
        slopes[names[term]] = ops.exp(log) * half_square - 0.5 * count
    return slopes


def learned_precision(log: Tensor, slope: Tensor, rate: float) -> Tensor:
    """A log-precision after one step down the energy."""
    stepped = log - rate * Tensor(slope.node, log.dims)
    return ops.clip(stepped, -LOG_PRECISION_LIMIT, LOG_PRECISION_LIMIT)
