"""Energies, settling and learning, all written as traced array code."""

from deepity.rules.energies import Bernoulli, CrossEntropy, Energy, Gaussian, Sparse

__all__ = ["Bernoulli", "CrossEntropy", "Energy", "Gaussian", "Sparse"]
