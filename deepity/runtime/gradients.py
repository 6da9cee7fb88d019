"""The two halves of a step: what `gradients` gives, and what `apply_gradients` makes of it."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

Arrays = dict[str, NDArray[Any]]

# A gradient this many times smaller than another would come near Adam's `eps`.
FAINT = 1e-4


class Gradients(Arrays):
    """Each weight's gradient. It also carries what the rest of a step needs."""

    statistics: Mapping[str, NDArray[Any]] = {}
    steps = 0  # a feedback network's timesteps, which its later calls default to


def statistics_for(given: Mapping[str, Any], gradients: Arrays, is_scaled: bool) -> Arrays:
    """What a step on these gradients takes. Without scales of their own, they are measured."""
    statistics = dict(given.statistics) if isinstance(given, Gradients) else {}
    if "regime" in statistics or (isinstance(given, Gradients) and not is_scaled):
        return statistics
    sizes = {f"scale/{key}": np.abs(x).max() for key, x in gradients.items()}
    largest = max(sizes.values(), default=0) or 1
    if is_scaled or any(0 < size < FAINT * largest for size in sizes.values()):
        statistics |= {name: np.asarray(size / largest) for name, size in sizes.items()}
    return statistics
