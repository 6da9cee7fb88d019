"""Text, as windows of tokens that each have the next token for a target."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from deepity.datasets.files import Folder, damaged, download, local_copy, md5
from deepity.errors import listed, whole_number
from deepity.runtime.samples import real_array
from deepity.training.classes import distinct_names
from deepity.training.sources import Rows, Source, checksum_of

URL = "https://raw.githubusercontent.com/karpathy/char-rnn/master/data/tinyshakespeare/"
CHECKSUM = "6fb458f1232090904fb40fe944165e91"


def tiny_shakespeare(root: Folder | None = None) -> tuple[str, str, str]:
    """Andrej Karpathy's 1.1 million characters of Shakespeare: 90% to train on, then 5% each to
    validate and to test.

    input.txt is read from `root` or DEEPITY_DATA if it is there, and otherwise downloaded to a
    cache.
    """
    names = "tiny-shakespeare", "input.txt"
    path = local_copy(*names, root) or download(*names, URL, CHECKSUM)
    contents = path.read_bytes().replace(b"\r\n", b"\n")  # as Git checks it out on Windows
    if md5(contents) != CHECKSUM:
        raise damaged(path)
    text = contents.decode()
    train, validation = len(text) * 90 // 100, len(text) * 95 // 100
    return text[:train], text[train:validation], text[validation:]


class TextWindows(Source):
    """Windows of `length` tokens, one every `stride`, with Y one token ahead of X.

    `text` is a string of characters, a list of words, or a tokeniser's numbers. Characters and
    words are numbered as in `vocabulary`, or in sorted order.

    >>> windows = TextWindows("abcabca", 3)
    >>> X, Y = windows.read([1])
    >>> X.tolist(), windows.decode(Y[0])
    ([[0, 1, 2]], 'bca')
    """

    inputs_are_classes = True

    def __init__(
        self,
        text: str | Sequence[str] | Sequence[int] | NDArray[Any],
        length: int,
        stride: int | None = None,
        *,
        vocabulary: Iterable[str] | None = None,
    ) -> None:
        if isinstance(text, bytes) or not hasattr(text, "__len__"):
            raise TypeError(
                f"text must be a string, or a list of words or numbers, not {type(text).__name__}."
                " For a file, give its read_text()."
            )
        self.length = whole_number("length", length)
        self.stride = self.length if stride is None else whole_number("stride", stride)
        if len(text) <= self.length:
            raise ValueError(
                f"A window of {length} tokens and its targets need {length + 1}, but the text has "
                f"{len(text)}."
            )
        tokens: Any = text
        if isinstance(next(iter(tokens)), str):
            names = sorted(set(tokens)) if vocabulary is None else [*vocabulary]
            self.classes = distinct_names("vocabulary", names)
            self.tokens = self.encode(tokens)
        else:
            self.classes = distinct_names("vocabulary", [*(vocabulary or ())])
            self.tokens = real_array("text", tokens)
            if self.tokens.ndim != 1 or self.tokens.dtype.kind not in "iu":
                raise ValueError(
                    f"Tokens must be one row of whole numbers, not {self.tokens.dtype} of shape "
                    f"{self.tokens.shape}."
                )

    @property
    def vocabulary(self) -> Sequence[str]:
        return self.classes

    def encode(self, text: Iterable[str]) -> Rows:
        """The number of each character or word."""
        numbers, tokens = {name: n for n, name in enumerate(self.classes)}, [*text]
        if unknown := sorted({*tokens} - numbers.keys()):
            raise ValueError(f"The vocabulary lacks {listed(unknown)}.")
        return np.array([numbers[token] for token in tokens], np.int64)

    def decode(self, tokens: Iterable[int], separator: str = "") -> str:
        return separator.join(self.classes[token] for token in tokens)

    def __len__(self) -> int:
        return (len(self.tokens) - self.length - 1) // self.stride + 1

    def read(self, rows: Sequence[int] | Rows) -> tuple[Rows, Rows]:
        """These windows, as one batch (X, Y) of shape (rows, length)."""
        every = np.lib.stride_tricks.sliding_window_view(self.tokens, self.length + 1)
        windows = every[:: self.stride][np.asarray(rows)].astype(np.int64)
        return windows[:, :-1], windows[:, 1:]

    def batches(self, rows: Iterable[Rows], seed: int) -> Iterator[tuple[Rows, Rows]]:
        return map(self.read, rows)

    def checksum(self) -> int:
        parts = np.array_split(self.tokens, 1 + len(self.tokens) // 2**20)
        return checksum_of([*parts, repr((self.length, self.stride, self.classes)).encode()])
