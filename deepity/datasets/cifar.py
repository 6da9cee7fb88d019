"""CIFAR-10 and CIFAR-100, by Alex Krizhevsky, Vinod Nair and Geoffrey Hinton.

They are read from the binary archives. The Python ones are pickles, which can run code.
"""

from __future__ import annotations

import io
from pathlib import PurePosixPath

import numpy as np

from deepity.datasets.files import Folder, Split, as_split, damaged, download, local_copy, md5

URL = "https://www.cs.toronto.edu/~kriz/"
CHECKSUMS = {
    "cifar-10": "c32a1d4ab5d03f1284b67883e8d87530",
    "cifar-100": "03b5dce01913d631647c71ecec9e9cb8",
}


def cifar10(root: Folder | None = None) -> tuple[Split, Split]:
    """Images as (N, 3, 32, 32) and labels as class indices.

    cifar-10-binary.tar.gz is read from `root` or DEEPITY_DATA if it is there, and otherwise
    downloaded to a cache.
    """
    files = _archive("cifar-10", root)
    train = b"".join(files.pop(f"data_batch_{number}.bin") for number in range(1, 6))
    return _records(train), _records(files["test_batch.bin"])


def cifar100(root: Folder | None = None, coarse: bool = False) -> tuple[Split, Split]:
    """As `cifar10`, from cifar-100-binary.tar.gz. `coarse` labels by the 20 superclasses."""
    files, wanted = _archive("cifar-100", root), 0 if coarse else 1
    return _records(files["train.bin"], 2, wanted), _records(files["test.bin"], 2, wanted)


def _archive(dataset: str, root: Folder | None) -> dict[str, bytes]:
    import tarfile

    name = f"{dataset}-binary.tar.gz"
    path = local_copy(dataset, name, root) or download(dataset, name, URL, CHECKSUMS[dataset])
    packed = path.read_bytes()
    if md5(packed) != CHECKSUMS[dataset]:
        raise damaged(path)
    with tarfile.open(fileobj=io.BytesIO(packed)) as archive:
        return {
            PurePosixPath(member.name).name: file.read()
            for member in archive
            if (file := archive.extractfile(member))
        }


def _records(contents: bytes, labels: int = 1, wanted: int = 0) -> Split:
    """Each record is a byte for each of its labels, and then the red, green and blue planes."""
    records = np.frombuffer(contents, [("labels", "u1", (labels,)), ("pixels", "u1", (3, 32, 32))])
    return as_split(records["pixels"], records["labels"][:, wanted])
