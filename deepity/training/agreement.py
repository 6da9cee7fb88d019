"""Whether two networks, on two ranks or in two processes, are being trained alike."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from deepity.checkpoints.networks import described
from deepity.checkpoints.values import Encoder
from deepity.runtime.ranks import Ranks
from deepity.training.trainee import Trainee

CHECKSUMS = ("data", "sample_weight", "interventions")  # settings whose values tell a user nothing


def require_same(theirs: Mapping[str, Any], ours: Mapping[str, Any], lead: str) -> None:
    if found := difference(theirs, ours):
        raise ValueError(f"{lead}: {found}.")


def difference(theirs: Mapping[str, Any], ours: Mapping[str, Any]) -> str | None:
    """The first, in words."""
    for name, value in theirs.items():
        if not _agrees(value, ours.get(name)):
            values = f"{value!r} there and {ours.get(name)!r} here"
            detail = f" ({values})" if len(values) < 120 and not name.endswith(CHECKSUMS) else ""
            return f"the {name} is not the same{detail}"
    return None


def require_same_networks(net: Trainee, ranks: Ranks) -> None:
    """A rank with no seed is content with any other's."""
    if ranks.size > 1:
        description, _ = described(net.snapshot(), Encoder())
        ours = built(description) | chosen(description)
        seeds = [seed for seed in ranks.gather(ours["seed"]) if seed is not None]
        require_same_ranks(
            ours | {"seed": seeds[0]} if seeds and ours["seed"] is None else ours, ranks
        )


def require_same_ranks(ours: Mapping[str, Any], ranks: Ranks) -> None:
    first, *others = ranks.gather(ours)
    for rank, theirs in enumerate(others, 1):
        if found := difference(first, theirs):
            raise ValueError(
                f"Rank {rank} differs from rank 0: {found}. The ranks train one network together. "
                "For a run of its own on each, pass parallel=False to fit."
            )


def _agrees(theirs: Any, ours: Any) -> bool:
    """Equality, except that ours may have fields that an earlier release did not write."""
    if isinstance(theirs, dict) and isinstance(ours, dict):
        return all(name in ours and _agrees(x, ours[name]) for name, x in theirs.items())
    if isinstance(theirs, list) and isinstance(ours, list):
        return len(theirs) == len(ours) and all(map(_agrees, theirs, ours))
    return bool(theirs == ours)


def built(description: Mapping[str, Any]) -> dict[str, Any]:
    names = ("network", "graph", "inputs", "outputs", "schedule", "dtype")
    return {name: description[name] for name in names}


def chosen(description: Mapping[str, Any]) -> dict[str, Any]:
    return {**description["options"], "set of frozen edges": description["state"]["frozen"]}
