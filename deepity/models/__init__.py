"""Published architectures."""

from deepity.models.convolutional import lenet5, lenet5_feedback, resnet, spoerer, vgg5, vgg7
from deepity.models.predified import predify
from deepity.models.recurrent import cornet_rt, prednet
from deepity.models.sampling import sample_text
from deepity.models.transformers import transformer, vit

__all__ = [
    "cornet_rt",
    "lenet5",
    "lenet5_feedback",
    "predify",
    "prednet",
    "resnet",
    "sample_text",
    "spoerer",
    "transformer",
    "vgg5",
    "vgg7",
    "vit",
]
