"""The training loop and what it takes."""

from deepity.training.lr_schedules import CosineDecay, LinearDecay, StepDecay
from deepity.training.sources import Source

__all__ = ["CosineDecay", "LinearDecay", "Source", "StepDecay"]
