"""PyTorch's Datasets and DataLoaders. Only a program that has imported PyTorch can have one."""

from __future__ import annotations

import sys
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from deepity.training.generators import Generators
from deepity.training.sources import Rows, Source, checksum_of

_MODULE = "torch.utils.data"


def is_torch(X: Any, *kinds: str) -> bool:
    """Whether X is of one of these classes of `torch.utils.data`."""
    module = sys.modules.get(_MODULE)
    return module is not None and isinstance(X, tuple(getattr(module, kind) for kind in kinds))


def in_batches(dataset: Any, size: int) -> Any:
    """A Dataset as a source; or one that can only be iterated, as a DataLoader."""
    module = sys.modules[_MODULE]
    if is_torch(dataset, "IterableDataset"):
        return module.DataLoader(dataset, size)
    return DatasetSource(dataset, range(len(dataset)), module.default_collate)


class DatasetSource(Source):
    """The samples of a Dataset that have these `keys`.

    Its transforms draw from the global generators, so those are seeded for each sample.
    """

    def __init__(self, dataset: Any, keys: Any, collate: Callable[[list[Any]], Any]) -> None:
        self.dataset, self.keys, self.collate = dataset, keys, collate

    def __len__(self) -> int:
        return len(self.keys)

    def batches(self, rows: Iterable[Rows], seed: int) -> Iterator[tuple[Any, Any]]:
        generators = Generators()
        for numbers in rows:
            with generators.borrowed():
                samples = []
                for row in numbers:
                    generators.seed(checksum_of([np.array([seed, row], np.int64)]))
                    samples.append(self.dataset[self.keys[row]])
                batch = self.collate(samples)
            yield batch


def is_indexed(X: Any) -> bool:
    """Whether X is a DataLoader that makes batches of the samples that a sampler names."""
    is_loader = is_torch(X, "DataLoader") and X.batch_sampler is not None
    return is_loader and not is_torch(X.dataset, "IterableDataset")


def samples_of(loader: Any) -> DatasetSource:
    """What an indexed DataLoader draws in an epoch, in an order that does not depend on chance."""
    generators = Generators(loader)
    with generators.borrowed():
        generators.seed(0)
        set_epoch(loader, 0)
        is_plain = loader.batch_size is not None  # else it was given its batch sampler
        keys = [*loader.sampler] if is_plain else [x for xs in loader.batch_sampler for x in xs]
    keys = sorted(x.item() if hasattr(x, "item") else x for x in keys)
    return DatasetSource(loader.dataset, keys, loader.collate_fn)


def set_epoch(loader: Any, number: int) -> None:
    if tell := getattr(getattr(loader, "sampler", None), "set_epoch", None):
        tell(number)


def shuffles(X: Any) -> bool:
    """Whether X is a DataLoader with one of PyTorch's random samplers."""
    if not is_indexed(X):
        return False
    sampler = getattr(X.batch_sampler, "sampler", None)
    is_random = is_torch(sampler, "RandomSampler", "SubsetRandomSampler", "WeightedRandomSampler")
    return is_random or getattr(sampler, "shuffle", None) is True


def class_owners(X: Any) -> list[Any]:
    """The Datasets within X, or X itself. None stands for one whose `classes` may not name its
    targets."""
    if not hasattr(X, "classes"):
        if is_torch(X, "DataLoader", "Subset"):
            return class_owners(X.dataset)
        if is_torch(X, "ConcatDataset", "ChainDataset") and isinstance(X.datasets, Collection):
            return [owner for part in X.datasets for owner in class_owners(part)]
    return [None if getattr(X, "target_transform", None) else X]


class TimeFirst:
    """Turns the sequences in a Dataset's or a DataLoader's batches, which have the batch first."""

    def __init__(self, data: Any) -> None:
        module = sys.modules[_MODULE]
        has_own_layout = getattr(data, "collate_fn", None) not in (None, module.default_collate)
        self._first_size = data.batch_size if has_own_layout else None

    def __call__(self, x: Any) -> Any:
        if isinstance(x, Mapping):
            return {name: self(frames) for name, frames in x.items()}
        if getattr(x, "ndim", 0) < 2:
            raise ValueError(
                "The sequences of a Dataset or a DataLoader must be arrays of shape (batch, steps, "
                f"...), not {getattr(x, 'shape', type(x).__name__)}."
            )
        size, self._first_size = self._first_size, None
        if len(x) != size == x.shape[1]:
            raise ValueError(
                f"A DataLoader's sequences must be (batch, steps, ...), but with batch_size={size} "
                f"its collate_fn gave {tuple(x.shape)}. Give pad_sequence batch_first=True."
            )
        return x.swapaxes(0, 1)
