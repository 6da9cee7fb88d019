"""Finding a data set's files: in DEEPITY_DATA, in the cache, or by downloading them."""

from __future__ import annotations

import hashlib
import os
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

Folder = str | os.PathLike[str]
Split = tuple[NDArray[np.float32], NDArray[np.int64]]

TIMEOUT_SECONDS = 30  # of silence from the server
TORCHVISION_FOLDERS = {"mnist": "MNIST/raw", "fashion-mnist": "FashionMNIST/raw"}


def local_copy(dataset: str, name: str, root: Folder | None) -> Path | None:
    """The file in `root` (or DEEPITY_DATA), in its folder `dataset`, or in torchvision's."""
    root = os.environ.get("DEEPITY_DATA") if root is None else root
    folders = dataset, TORCHVISION_FOLDERS.get(dataset, ""), "", "raw"
    places = [Path(root, folder, name) for folder in folders] if root else []
    return next(filter(Path.is_file, map(Path.expanduser, places)), None)


def download(dataset: str, name: str, url: str, checksum: str) -> Path:
    """The file from the cache, fetched first if it is missing or wrong."""
    import pooch

    cache = pooch.os_cache("deepity") / dataset
    downloader = pooch.HTTPDownloader(progressbar=True, timeout=TIMEOUT_SECONDS)
    try:
        return Path(pooch.retrieve(url + name, f"md5:{checksum}", name, cache, None, downloader))
    except OSError as error:
        raise OSError(
            f"Cannot download {url + name} ({error}). Try again, or fetch it on another machine "
            "and name its folder in root= or DEEPITY_DATA."
        ) from error


def md5(contents: bytes) -> str:
    return hashlib.md5(contents, usedforsecurity=False).hexdigest()


def damaged(path: Path, reason: object = "it does not match its checksum") -> ValueError:
    return ValueError(f"{path} is damaged: {reason}. Delete it, and it will be downloaded.")


def as_split(pixels: NDArray[np.uint8], labels: NDArray[Any]) -> Split:
    return np.divide(pixels, 255, dtype=np.float32), labels.astype(np.int64)
