"""What `configure` takes."""

from __future__ import annotations

import math
import re
from dataclasses import dataclass, fields, replace
from numbers import Real
from typing import Any, Self, TypeVar

from deepity.errors import one_of, real_number, refuse, suggestion, whole_number
from deepity.layers.base import Initializer
from deepity.optimizers.methods import Optimizer, as_optimizer

T = TypeVar("T")

INITS = ("forward", "zeros", "random")
FEEDBACKS = ("transpose", "random", "direct")
RULES = ("pc", "backprop")
RATES = (
    "learning_rate",
    "inference_rate",
    "feedback_rate",
)  # given at each call, never compiled in
# The options that mean something only where states settle in training.
SETTLING_OPTIONS = (
    *("init", "feedback", "precision_rate", "nudge", "noise"),
    *("use_ipc", "use_epc", "use_momentum"),
)


@dataclass(frozen=True, kw_only=True)
class Options:
    """The options of every network."""

    learning_rate: float = 1e-3
    optimizer: str | Optimizer = "ADAMW"
    lmbda: float = 0.0
    seed: int | None = None
    dist: str | None = None
    use_cross_entropy: bool = False

    def __post_init__(self) -> None:
        real_number("learning_rate", self.learning_rate)
        real_number("lmbda", self.lmbda)
        as_optimizer(self.optimizer)
        if self.seed is not None:
            whole_number("seed", self.seed, least=0)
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


@dataclass(frozen=True, kw_only=True)
class PCOptions(Options):
    """The options of a predictive coding network."""

    inference_rate: float | None = None
    init: str = "forward"
    rule: str = "pc"
    feedback: str = "transpose"
    feedback_rate: float = 1e-2
    psi_optimizer: str | Optimizer = "ADAMW"
    precision_rate: float = 0.0
    use_mu_pc_scaling: bool = False
    use_residual_connections: bool = False
    use_ipc: bool = False
    use_epc: bool = False
    use_momentum: bool = False
    momentum_beta: float = 0.9
    nudge: float = 1.0
    noise: float = 0.0

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.inference_rate is not None:
            real_number("inference_rate", self.inference_rate)
        one_of("init", self.init, INITS)
        one_of("rule", self.rule, RULES)
        one_of("feedback", self.feedback, FEEDBACKS)
        as_optimizer(self.psi_optimizer)
        for name in ("feedback_rate", "precision_rate", "noise"):
            real_number(name, getattr(self, name))
        real_number("momentum_beta", self.momentum_beta, below=1)
        if not isinstance(self.nudge, Real) or not 0 < abs(float(self.nudge)) < math.inf:
            raise ValueError(f"nudge must be a finite number other than 0, not {self.nudge!r}.")
        if self.rule == "backprop":
            refuse(
                self.chosen(*SETTLING_OPTIONS),
                "cannot be used with rule='backprop', which settles nothing.",
            )
        if self.nudge < 0:
            refuse(
                self.chosen("init"),
                "cannot be used with a negative nudge, which would climb the errors that such a "
                "start leaves. Use a positive nudge, or init='forward'.",
            )
        if self.feedback != "direct":
            refuse(self.chosen("feedback_rate", "psi_optimizer"), "needs feedback='direct'.")

    def chosen(self, *names: str) -> list[str]:
        """Those of these options that are not at their defaults, as "name=value"."""
        values = {name: getattr(self, name) for name in names}
        return [f"{name}={x!r}" for name, x in values.items() if x != getattr(PCOptions, name)]

    @property
    def chosen_direct(self) -> list[str]:
        return self.chosen("feedback") if self.feedback == "direct" else []

    def under(self, rule: str) -> PCOptions:
        """The options that train the same network by this rule."""
        dropped = (*SETTLING_OPTIONS, "feedback_rate", "psi_optimizer") if rule != "pc" else ()
        return replace(self, rule=rule, **{name: getattr(PCOptions, name) for name in dropped})


def copy_with(frozen: T, name: str, value: Any) -> T:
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
