"""Data sets in the IDX format: MNIST and Fashion-MNIST."""

from __future__ import annotations

import gzip
import zlib
from collections.abc import Sequence
from importlib import resources
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from deepity.datasets.files import Folder, Split, as_split, damaged, download, local_copy, md5

MNIST_URL = "https://ossci-datasets.s3.amazonaws.com/mnist/"
FASHION_URL = "https://raw.githubusercontent.com/zalandoresearch/fashion-mnist/master/data/fashion/"

NAMES = [
    f"{part}-{content}-ubyte.gz"
    for part in ("train", "t10k")
    for content in ("images-idx3", "labels-idx1")
]
# The MD5 of each as published, and of its contents, since a copy may have been compressed afresh.
MNIST_CHECKSUMS = (
    ("f68b3c2dcbeaaa9fbdd348bbdeb94873", "6bbc9ace898e44ae57da46a324031adb"),
    ("d53e105ee54ea40749a09fcbcd1e9432", "a25bea736e30d166cdddb491f175f624"),
    ("9fb629c4189551a2d022fa330f9573f3", "2646ac647ad5339dbf082846283269ea"),
    ("ec29112dd5afa0611ce80d1b7f02629c", "27ae3e4e09519cfbb04c329615203637"),
)
FASHION_CHECKSUMS = (
    ("8d4fb7e6c68d591d4c3dfef9ec88bf0d", "f4a8712d7a061bf5bd6d2ca38dc4d50a"),
    ("25c81989df183df01b3e8a0aad5dffbe", "9018921c3c673c538a1fc5bad174d6f9"),
    ("bef4ecab320f06d8554ea6380940ec79", "8181f5470baa50b63fa0f6fddb340f0a"),
    ("bb300cfdad3c16e7a12a480ee83cd310", "15d484375f8d13e6eb1aabb0c3f46965"),
)


def mnist(root: Folder | None = None) -> tuple[Split, Split]:
    """MNIST, by Yann LeCun, Corinna Cortes and Christopher Burges (CC BY-SA 3.0).

    Images are (N, 784) and labels are class indices. It is read from `root` or DEEPITY_DATA if
    it is there, also as torchvision leaves it, and otherwise downloaded to a cache.
    """
    return _load("mnist", MNIST_CHECKSUMS, MNIST_URL, root)


def fashion_mnist(root: Folder | None = None) -> tuple[Split, Split]:
    """Fashion-MNIST, by Zalando Research (MIT). It is found and shaped as `mnist` is."""
    return _load("fashion-mnist", FASHION_CHECKSUMS, FASHION_URL, root)


def mnist_sample() -> tuple[Split, Split]:
    """The first 5,000 training images and 1,000 random test images, shipped in the package."""
    with (
        (resources.files(__package__) / "mnist_sample.npz").open("rb") as file,
        np.load(file) as data,
    ):
        train, test = (
            _flat(data[f"{part}_images"], data[f"{part}_labels"]) for part in ("train", "test")
        )
    return train, test


def _load(
    dataset: str, checksums: Sequence[tuple[str, str]], url: str, root: Folder | None
) -> tuple[Split, Split]:
    # The two data sets use the same file names, so a local file may be a sound one of the other.
    others = {pair[1] for pair in (*MNIST_CHECKSUMS, *FASHION_CHECKSUMS) if pair not in checksums}

    def read(name: str, published_md5: str, contents_md5: str) -> NDArray[np.uint8]:
        packed, plain = (local_copy(dataset, x, root) for x in (name, Path(name).stem))
        path = packed or plain
        if path is None or md5(contents := _unpacked(path)) in others:
            path = download(dataset, name, url, published_md5)
            contents = _unpacked(path)
        if md5(contents) != contents_md5:
            raise damaged(path)
        axes = contents[3]
        shape = np.frombuffer(contents, ">u4", axes, offset=4).tolist()
        return np.frombuffer(contents, np.uint8, offset=4 + 4 * axes).reshape(shape)

    arrays = [read(name, *pair) for name, pair in zip(NAMES, checksums, strict=True)]
    return _flat(*arrays[:2]), _flat(*arrays[2:])


def _unpacked(path: Path) -> bytes:
    try:
        return gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise damaged(path, error) from error


def _flat(images: NDArray[np.uint8], labels: NDArray[np.uint8]) -> Split:
    return as_split(images.reshape(len(images), -1), labels)
