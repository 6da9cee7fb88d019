"""Folders of images, in the layouts of ImageNet and Tiny ImageNet."""

from __future__ import annotations

import csv
import os
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from deepity.compiler.trace.images import Sizes, pair
from deepity.datasets.files import Folder
from deepity.datasets.streams import ImageStream
from deepity.datasets.transforms import Transform
from deepity.errors import listed, suggestion
from deepity.training.classes import distinct_names
from deepity.training.sources import Rows, spread

ANNOTATIONS = "val_annotations.txt"
SYSTEM_FOLDERS = ("__MACOSX", "lost+found")


class ImageFolder(ImageStream):
    """The images under `folder`, read as they are needed, as RGB in [0, 1].

    Each subfolder is a class; or, as in Tiny ImageNet, val_annotations.txt gives each file's.
    Classes are numbered as in `classes`, or in sorted order. An image is scaled until it just
    covers `size`, cut to that size about its centre, and handed to `transform`.
    """

    def __init__(
        self,
        folder: Folder,
        size: Sizes,
        transform: Transform | None = None,
        *,
        classes: Sequence[str] | None = None,
        workers: int | None = None,
    ) -> None:
        self.folder, self.size = Path(folder).expanduser().absolute(), pair("size", size)
        annotated = (self.folder / ANNOTATIONS).is_file()
        files = _annotated(self.folder) if annotated else _in_subfolders(self.folder)
        if not files:
            raise ValueError(
                f"{self.folder} has no labelled images. Put each class's in a subfolder of its "
                f"own, or give their classes in {ANNOTATIONS}."
            )
        self.classes = (
            sorted(files) if classes is None else list(distinct_names("classes", classes))
        )
        numbers = {name: number for number, name in enumerate(self.classes)}
        for name in sorted(files.keys() - numbers.keys()):
            raise ValueError(
                f"{self.folder} has the unknown class {name!r}. {suggestion(name, self.classes)}"
            )
        self._files = np.concatenate(list(files.values()))
        labels = np.repeat([numbers[name] for name in files], list(map(len, files.values())))
        super().__init__(labels, (3, *self.size), transform, workers)

    def path(self, row: int) -> Path:
        """The file that holds this sample."""
        return self.folder / os.fsdecode(self._files[row])

    def _images(self, rows: Rows) -> NDArray[Any]:
        from deepity.datasets.decoding import decode

        return np.stack([decode(self.path(row), self.size) for row in rows])

    def _contents(self) -> Iterator[NDArray[Any] | bytes]:
        yield from (self._files, np.array(self.size))
        yield from (self.path(row).read_bytes() for row in spread(len(self)))


def imagenet(
    root: Folder, size: Sizes, transform: Transform | None = None, *, workers: int | None = None
) -> tuple[ImageFolder, ImageFolder]:
    """The folders train and val of ImageNet, Tiny ImageNet, or anything laid out like them.

    Validation images get the training set's class numbers, and `transform.for_testing()`.
    """
    train = ImageFolder(Path(root, "train"), size, transform, workers=workers)
    testing = train.transform.for_testing()
    val = ImageFolder(Path(root, "val"), size, testing, classes=train.classes, workers=workers)
    return train, val


def _in_subfolders(folder: Path) -> dict[str, NDArray[np.bytes_]]:
    found = {x.name: _packed(_images_in(x.path, x.name)) for x in _entries(folder) if x.is_dir()}
    return {name: files for name, files in found.items() if len(files)}


def _annotated(folder: Path) -> dict[str, NDArray[np.bytes_]]:
    classes, found = _annotations(folder / ANNOTATIONS), defaultdict(list)
    for subfolder in filter(os.DirEntry.is_dir, _entries(folder)):
        for file in _images_in(subfolder.path, subfolder.name):
            given = classes.get(Path(file).as_posix()) or classes.get(os.path.basename(file), [])
            if len(given) != 1:
                raise ValueError(
                    f"{ANNOTATIONS} gives {listed(given) or 'no class'} for {folder / file}. Each "
                    "image needs one line: its name, a tab, and its class."
                )
            found[given[0]].append(file)
    return {name: _packed(files) for name, files in found.items()}


def _annotations(path: Path) -> dict[str, list[str]]:
    """The classes that the file gives each name. A title or a header names no image."""
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not UTF-8 text. Save it as that.") from error
    rows = [line.strip() for line in text.splitlines() if line.strip()]
    # A class may have a comma or a space in its name, so tabs come first.
    delimiter = next((x for x in "\t;,|" if 2 * sum(x in row for row in rows) > len(rows)), " ")
    classes = defaultdict[str, list[str]](list)
    for line in rows:
        fields = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
        name, label = (field.strip() for field in (*fields, "")[:2])
        label = " ".join(label.split())  # a spreadsheet's unbreakable space makes no new class
        if label and label not in (known := classes[name.replace("\\", "/")]):
            known.append(label)
    return classes


def _images_in(folder: str, prefix: str) -> Iterator[str]:
    from deepity.datasets.decoding import SUFFIXES

    for entry in _entries(folder):
        if entry.is_dir():
            yield from _images_in(entry.path, os.path.join(prefix, entry.name))
        elif os.path.splitext(entry.name)[1].lower() in SUFFIXES:
            yield os.path.join(prefix, entry.name)


def _entries(folder: Folder) -> list[os.DirEntry[str]]:
    """Sorted, so that every machine numbers the samples alike."""
    with os.scandir(folder) as entries:
        shown = [x for x in entries if not x.name.startswith(".") and x.name not in SYSTEM_FOLDERS]
    return sorted(shown, key=lambda entry: entry.name)


def _packed(files: Iterable[str]) -> NDArray[np.bytes_]:
    """An array holds a million names in far less memory than a list does."""
    return np.array(list(map(os.fsencode, files)), np.bytes_)
