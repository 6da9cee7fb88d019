"""The random generators that other libraries shuffle and augment data with."""

from __future__ import annotations

import random
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np

States = Mapping[str, Any]


class Generators:
    """The global ones of Python, NumPy and PyTorch, and any that a DataLoader has been given."""

    def __init__(self, loader: Any = None) -> None:
        self._torch: dict[str, Any] = {}
        if torch := sys.modules.get("torch"):
            sampler = getattr(getattr(loader, "batch_sampler", None), "sampler", None)
            found = {
                "torch": torch.default_generator,
                "loader": getattr(loader, "generator", None),
                "sampler": getattr(sampler, "generator", None),
            }
            self._torch = {name: x for name, x in found.items() if isinstance(x, torch.Generator)}
            self._as_tensor = torch.tensor

    def states(self) -> States:
        states = {name: x.get_state().numpy() for name, x in self._torch.items()}
        return states | {"python": random.getstate(), "numpy": np.random.get_state()}

    def restore(self, states: States) -> None:
        random.setstate(states["python"])
        np.random.set_state(states["numpy"])
        for name in self._torch.keys() & states.keys():
            self._torch[name].set_state(self._as_tensor(states[name]))

    def seed(self, seed: int) -> None:
        random.seed(seed)
        np.random.seed(seed)
        for generator in self._torch.values():
            generator.manual_seed(seed)

    @contextmanager
    def borrowed(self) -> Iterator[None]:
        """After the block they are as they were before it."""
        states = self.states()
        try:
            yield
        finally:
            self.restore(states)
