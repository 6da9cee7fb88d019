"""Calling the user's functions between steps."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from deepity.checkpoints.values import Encoder
from deepity.runtime.ranks import Ranks
from deepity.training.agreement import require_same_ranks
from deepity.training.places import History, Place

Callback = Callable[[Any, History], bool | None]
BatchCallback = Callable[[Any, dict[str, float]], bool | None]


def require_functions(what: str, callbacks: Any) -> None:
    if not isinstance(callbacks, Sequence) or not all(map(callable, callbacks)):
        raise TypeError(f"{what} must be a list of functions, not {callbacks!r}.")


def stopped_by(
    callbacks: Sequence[Callable[[Any, Any], Any]],
    network: Any,
    news: Any,
    place: Place,
    ranks: Ranks,
) -> bool:
    """Call them all. They find the run's learning rate on the network, and may change it there."""
    own_rate = network.learning_rate
    network.set_learning_rate(place.rate)
    try:
        stops = [callback(network, news) for callback in callbacks]
    finally:
        rate = network.learning_rate
        if rate == place.rate:
            network.set_learning_rate(own_rate)
    if any(ranks.gather(any(map(_is_true, stops)))):
        return True
    if ranks.size > 1:
        options = vars(network.options) | {"set of frozen edges": network.frozen}
        require_same_ranks(Encoder().fields(options), ranks)
    place.rate = rate
    return False


def _is_true(answer: Any) -> bool:
    """Any library's True, and not whatever else a logging call happens to return."""
    if answer is None:
        return False
    return "bool" in str(getattr(answer, "dtype", type(answer).__name__)) and bool(answer)
