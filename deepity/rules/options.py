"""What `configure` takes."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any, Self

from deepity.errors import one_of, real_number, suggestion, whole_number
from deepity.layers.base import Initializer
from deepity.optimizers.methods import Optimizer, as_optimizer

# These are given at each call, and never compiled in.
RATES = ("learning_rate", "inference_rate", "feedback_rate")


@dataclass(frozen=True, kw_only=True)
class Options:
    """The options of every network."""

    learning_rate: float = 1e-3
    optimizer: str | Optimizer = "ADAMW"
    lmbda: float = 0.0
    seed: int | None = None
    dist: str | None = None
    use_cross_entropy: bool = False
    clip_norm: float | None = None
    rate_scales: Mapping[Any, float] | None = None

    def __post_init__(self) -> None:
        real_number("learning_rate", self.learning_rate)
        real_number("lmbda", self.lmbda)
        as_optimizer(self.optimizer)
        if self.seed is not None:
            whole_number("seed", self.seed, least=0)
        if self.clip_norm is not None:
            real_number("clip_norm", self.clip_norm, least=1e-30)
        if not isinstance(self.rate_scales, Mapping | None):
            raise TypeError(
                f"rate_scales must be a dict from edges to factors, not {self.rate_scales!r}."
            )
        for edge, factor in (self.rate_scales or {}).items():
            real_number(f"rate_scales[{edge!r}]", factor)
        for name, value in vars(self).items():
            if isinstance(value, Mapping):  # a copy, which the caller cannot change
                object.__setattr__(self, name, dict(value))
        if self.dist is not None:
            distribution(self.dist)
        for option in fields(self):
            if option.name.startswith("use_"):
                one_of(f"value for {option.name}", getattr(self, option.name), (True, False))

    @classmethod
    def named(cls, options: dict[str, Any]) -> Self:
        known = [option.name for option in fields(cls)]
        for name in options:
            if name not in known:
                raise TypeError(f"Unknown option {name!r}. {suggestion(name, known)}")
        return cls(**options)

    def with_rate(self, name: str, rate: float | None) -> Self:
        """A copy with one rate changed, quick enough to make for every batch."""
        is_automatic = rate is None and name == "inference_rate"
        return copy_with(self, name, None if is_automatic else real_number(name, rate))


def copy_with[T](frozen: T, name: str, value: Any) -> T:
    """As `dataclasses.replace`, but it checks nothing, and keeps whatever has been cached."""
    changed = object.__new__(type(frozen))
    vars(changed).update(vars(frozen))
    vars(changed)[name] = value
    return changed


def distribution(text: str) -> Initializer:
    """Parse "normal(mean,std)" or "uniform(low,high)"."""
    number = r"\s*([-+]?(?:\d+\.?\d*|\.\d+)(?:e[-+]?\d{1,2})?)\s*"
    parsed = re.fullmatch(rf"\s*(normal|uniform)\s*\({number},{number}\)\s*", str(text).lower())
    if parsed:
        kind, a, b = parsed[1], float(parsed[2]), float(parsed[3])
        if b >= (a if kind == "uniform" else 0):
            return lambda rng, shape: getattr(rng, kind)(a, b, shape)
    raise ValueError(
        f'dist must be "normal(mean,std)" with std >= 0, or "uniform(low,high)" with '
        f"low <= high, not {text!r}."
    )
