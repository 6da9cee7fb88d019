"""Energies, settling and learning, all written as traced array code."""

from deepity.rules.energies import Bernoulli, CrossEntropy, Energy, Gaussian, Sparse
from deepity.rules.pc.published import (
    ZIL,
    AugmentedLagrangian,
    Backprop,
    EquilibriumPropagation,
    FixedPrediction,
    ForwardUpdate,
    Hybrid,
    MonteCarlo,
    PredictiveCoding,
)
from deepity.rules.pc.rule import Rule
from deepity.rules.pc.solvers import (
    AdamSolver,
    GradientSolver,
    MomentumSolver,
    NesterovSolver,
    Solver,
)

__all__ = [
    "ZIL",
    "AdamSolver",
    "AugmentedLagrangian",
    "Backprop",
    "Bernoulli",
    "CrossEntropy",
    "Energy",
    "EquilibriumPropagation",
    "FixedPrediction",
    "ForwardUpdate",
    "Gaussian",
    "GradientSolver",
    "Hybrid",
    "MomentumSolver",
    "MonteCarlo",
    "NesterovSolver",
    "PredictiveCoding",
    "Rule",
    "Solver",
    "Sparse",
]
