"""Published architectures."""

from deepity.models.convolutional import lenet5, lenet5_feedback, spoerer, vgg5, vgg7
from deepity.models.transformers import transformer, vit

__all__ = ["lenet5", "lenet5_feedback", "spoerer", "transformer", "vgg5", "vgg7", "vit"]
