"""Optimisers, written as traced array code."""

from deepity.optimizers.methods import SGD, Adam, AdamW, Optimizer, as_optimizer
from deepity.optimizers.step import optimizer_step

__all__ = ["SGD", "Adam", "AdamW", "Optimizer", "as_optimizer", "optimizer_step"]
