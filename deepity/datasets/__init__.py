"""Data sets, with pixels in [0, 1].

Images that fit in memory come as ((X_train, y_train), (X_test, y_test)). Larger ones are streamed.
"""

from deepity.datasets.cifar import cifar10, cifar100
from deepity.datasets.folders import ImageFolder, imagenet
from deepity.datasets.idx import fashion_mnist, mnist, mnist_sample
from deepity.datasets.streams import ImageArrays
from deepity.datasets.text import TextWindows, tiny_shakespeare
from deepity.datasets.transforms import Transform

__all__ = [
    "ImageArrays",
    "ImageFolder",
    "TextWindows",
    "Transform",
    "cifar10",
    "cifar100",
    "fashion_mnist",
    "imagenet",
    "mnist",
    "mnist_sample",
    "tiny_shakespeare",
]
