"""How much each sample counts in training."""

from __future__ import annotations

from typing import Any

import numpy as np

from deepity.backends.base import Array
from deepity.runtime.inputs import Data
from deepity.runtime.samples import Port, real_array

WEIGHT = Port("weight", "sample_weight", "", (1,))


def checked_weights(values: Any, count: int) -> Array:
    """One number for each of `count` samples, as a column."""
    weights = real_array(WEIGHT.what, values)
    if weights.shape not in ((count,), (count, 1)):
        raise ValueError(
            f"sample_weight must have a number for each of the {count} rows, but its shape is "
            f"{weights.shape}."
        )
    weights = weights.reshape(count, 1)
    if not (valid := np.isfinite(weights) & (weights >= 0)).all():
        row = int(valid.argmin())
        raise ValueError(
            f"sample_weight must be finite and at least 0, but is {weights[row, 0]} in row {row}."
        )
    return weights


def add_weights(data: Data, values: Any) -> Data:
    """The data, whose batches now have the argument "weight" unless `values` is None."""
    if values is not None:
        data.add(WEIGHT, checked_weights(values, data.count))
    return data
