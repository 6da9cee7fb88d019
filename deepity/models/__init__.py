"""Published architectures."""

from deepity.models.convolutional import lenet5, lenet5_feedback, spoerer, vgg5, vgg7

__all__ = ["lenet5", "lenet5_feedback", "spoerer", "vgg5", "vgg7"]
