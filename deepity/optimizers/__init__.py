"""Optimisers, written as traced array code."""

from deepity.optimizers.methods import SGD, Adam, AdamW, Optimizer

__all__ = ["SGD", "Adam", "AdamW", "Optimizer"]
