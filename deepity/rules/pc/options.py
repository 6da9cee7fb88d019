"""What a PCN's `configure` takes."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from numbers import Real
from typing import Any

from deepity.errors import one_of, real_number, refuse
from deepity.optimizers.methods import Optimizer, as_optimizer
from deepity.rules.options import Options
from deepity.rules.pc.published import NAMED, as_rule
from deepity.rules.pc.rule import Rule
from deepity.rules.pc.solvers import Solver, as_solver

INITS = ("forward", "zeros", "random")
FEEDBACKS = ("transpose", "random", "direct")
# The options that shape settling. Each rule says which of them it takes.
SETTLING_OPTIONS = (
    *("init", "feedback", "precision", "precision_rate", "nudge", "noise", "inference_rate"),
    *("solver", "use_ipc", "use_epc", "use_momentum"),
)


@dataclass(frozen=True, kw_only=True)
class PCOptions(Options):
    """The options of a predictive coding network."""

    inference_rate: Any = None
    init: str = "forward"
    rule: str | Rule = "pc"
    solver: str | Solver = "gradient"
    precision: Any = 1.0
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
            _check_by_node("inference_rate", self.inference_rate)
        _check_by_node("precision", self.precision)
        one_of("init", self.init, INITS)
        for name in ("rule", "solver"):
            if isinstance(given := getattr(self, name), type):
                raise TypeError(f"{name}= takes an object, and not its class: {given.__name__}().")
        as_solver(self.solver)
        for name, kind in NAMED.items():
            if isinstance(self.rule, kind) and self.rule == kind():
                object.__setattr__(self, "rule", name)
        one_of("feedback", self.feedback, FEEDBACKS)
        as_optimizer(self.psi_optimizer)
        for name in ("feedback_rate", "precision_rate", "noise"):
            real_number(name, getattr(self, name))
        real_number("momentum_beta", self.momentum_beta, below=1)
        if not isinstance(self.nudge, Real) or not 0 < abs(float(self.nudge)) < math.inf:
            raise ValueError(f"nudge must be a finite number other than 0, not {self.nudge!r}.")
        refuse(
            self.chosen(*self._not_taken_by(self.rule)), f"cannot be used with rule={self.rule!r}."
        )
        if self.use_momentum:
            refuse(
                self.chosen("solver"), "cannot be used with use_momentum, which is a solver too."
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

    def under(self, rule: str | Rule) -> PCOptions:
        """The options that train the same network by this rule."""
        dropped = self._not_taken_by(rule)
        dropped += ["feedback_rate", "psi_optimizer"] * ("feedback" in dropped)
        return replace(self, rule=rule, **{name: getattr(PCOptions, name) for name in dropped})

    def _not_taken_by(self, rule: str | Rule) -> list[str]:
        takes = as_rule(rule).takes
        return [
            x
            for x in SETTLING_OPTIONS
            if x not in takes and f"{x}={getattr(self, x)!r}" not in takes
        ]


def varies(option: Any) -> bool:
    """Whether a rate or a precision is by node, or a function of the node and the step."""
    return isinstance(option, Mapping) or callable(option)


def _check_by_node(name: str, option: Any) -> None:
    if isinstance(option, Mapping):
        for node, value in option.items():
            real_number(f"{name}[{node!r}]", value)
    elif not callable(option):
        real_number(name, option)
