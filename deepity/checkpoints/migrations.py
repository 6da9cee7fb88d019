"""Bringing a file of an earlier format up to date. Each step goes from one version to the next."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

_NOT_WEIGHTS = ("optimizer/", "psi_optimizer/", "psi/", "feedback/", "log_precision/")


def _counters_for_each_weight(description: dict[str, Any], arrays: dict[str, Any]) -> None:
    """In version 1 an optimiser had one set of counters. Each weight that has learned gets them."""
    names = description["variables"]
    weights = [name for name in names if not name.startswith(_NOT_WEIGHTS)]
    matrices = [name for name in names if name.startswith("psi/")]
    for scope, every in (("optimizer", weights), ("psi_optimizer", matrices)):
        own = [name.split("/", 2) for name in names if name.startswith(f"{scope}/")]
        learned = dict.fromkeys(parts[2] for parts in own if len(parts) == 3) or every
        for counter in ("/".join(parts) for parts in own if len(parts) == 2):
            copies = dict.fromkeys((f"{counter}/{key}" for key in learned), arrays.pop(counter))
            arrays.update(copies)
            names.remove(counter)
            names += copies


MIGRATIONS: dict[int, Callable[[dict[str, Any], dict[str, Any]], None]] = {
    1: _counters_for_each_weight
}
