"""A network without its weights: everything that decides which programs it runs."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from numbers import Real
from typing import Any, ClassVar, Self

import numpy as np
from numpy.typing import NDArray

from deepity.compiler.ir.node import tracing
from deepity.compiler.ir.program import Program
from deepity.compiler.trace import ops
from deepity.compiler.trace.batch import argument, changed_if
from deepity.compiler.trace.context import Context
from deepity.compiler.trace.programs import program_of
from deepity.compiler.trace.tensor import Shape, Tensor, Tensors
from deepity.errors import refuse
from deepity.graphs.lesions import edges_meant, pruned, silenced
from deepity.graphs.parts import changeable, fingerprint
from deepity.graphs.schedules import Influence, Schedule
from deepity.graphs.wiring import Lesion, Wiring
from deepity.layers.base import Parameter
from deepity.layers.norms import needs_two_samples
from deepity.optimizers.methods import as_optimizer
from deepity.optimizers.step import Scales, optimizer_step
from deepity.rules.lengths import Lengths, shortened
from deepity.rules.options import RATES, Options, copy_with, distribution
from deepity.rules.targets import refuse_double_links
from deepity.rules.terms import Term, drives


def buffer_statistics(buffers: Tensors) -> Tensors:
    """The buffers' new values, as statistics of a step."""
    return {f"buffer/{key}": x for key, x in buffers.items()}


@dataclass(frozen=True, eq=False)
class Model[OptionsT: Options](ABC):
    """It never changes: setters and lesions make a new one."""

    wiring: Wiring
    schedule: Schedule
    options: OptionsT
    frozen: tuple[str, ...] = ()

    options_type: ClassVar[type[Options]] = Options
    has_implicit_states: ClassVar[bool] = True  # after each weight, in a list with no Splitter
    overwrites_states: ClassVar[bool] = False  # at each timestep, as opposed to settling them

    @classmethod
    def of(cls, wiring: Wiring, schedule: str, options: Any, frozen: tuple[str, ...] = ()) -> Self:
        if not cls.overwrites_states:
            refuse(wiring.dynamics, "can be used only in a FeedbackNet, since a PCN settles.")
        else:
            proximal = [repr(x) for x, node in wiring.nodes.items() if node.prox is not None]
            refuse(proximal, "has a prox=, which needs a PCN. Here, use an activation.")
        influences = cls.influences(pruned(wiring))
        return cls(wiring, Schedule(schedule, wiring, influences), options, frozen)

    @staticmethod
    @abstractmethod
    def influences(wiring: Wiring) -> Iterable[Influence]:
        """Which states' updates read which."""

    @cached_property
    @abstractmethod
    def terms(self) -> list[Term]:
        """Finding them checks that the options suit the graph."""

    @abstractmethod
    def steps_for_gradients(self) -> Mapping[str, float]:
        """For each edge, the fewest training steps that can give it a gradient."""

    def with_options(self, options: OptionsT) -> Self:
        model = replace(self, options=options)
        refuse_double_links(self.wiring, model.terms)  # finding which refuses unsuitable options
        _ = model.rate_scales
        return model

    def with_rate(self, name: str, rate: float | None) -> Self:
        """Programs are given the rates at each call, so all that was derived still holds."""
        return copy_with(self, "options", self.options.with_rate(name, rate))

    def lesioned(self, lesions: Iterable[Lesion]) -> Self:
        wiring = silenced(self.wiring, lesions)
        for term in () if self.overwrites_states else self.terms:
            bypassed = [term.node] if term.skip or not term.energy.settles else []
            bypassed += [term.skip.source] if term.skip else []
            refuse(
                [repr(name) for name in bypassed if name in wiring.kept],
                "cannot be silenced in a PCN, since use_residual_connections or its energy would "
                "give it a value all the same. Lesion its edges.",
            )
        return self.of(wiring, self.schedule.name, self.options, self.frozen)

    def shortened(self, lengths: Lengths) -> Self:
        """For a call that brings fewer tokens."""
        short = replace(self, wiring=shortened(self.wiring, lengths))
        whole = self.own_shapes()
        refuse(
            [repr(name) for name, shape in short.own_shapes().items() if shape != whole[name]],
            "is kept for each token, by precision_rate, direct feedback or the rule, so every call "
            "must bring as many as input_shape says.",
        )
        return short

    def own_shapes(self) -> dict[str, Shape]:
        """Of the variables that the rule adds."""
        return {name: x.shape for name, x in self.own_parameters().items()}

    @cached_property
    def needs_two_samples(self) -> bool:
        """Whether it cannot learn from a batch of one."""
        if not self.wiring.buffers:
            return False
        training = Context(is_training=True)
        with tracing():
            drives(self.wiring, training)
        return needs_two_samples(training)

    def require_variance(self) -> None:
        """Call it for a training batch of one sample."""
        if self.needs_two_samples:
            raise ValueError(
                "BatchNorm needs more than one value for each channel in training, and this batch "
                "has one row. Give it two or more, or use LayerNorm."
            )

    def initial_variables(self, rng: np.random.Generator) -> dict[str, NDArray[Any]]:
        weights = self.wiring.parameters
        if dist := self.options.dist:
            chosen = distribution(dist)
            weights = {k: replace(p, init=chosen) if p.is_weight else p for k, p in weights.items()}
        drawn = (*weights.items(), *self.own_parameters().items())
        return {name: p.masked(np.broadcast_to(p.init(rng, p.shape), p.shape)) for name, p in drawn}

    def own_parameters(self) -> dict[str, Parameter]:
        """The variables that the rule adds to the weights, and the weights that it redraws."""
        return {}

    def optimized(
        self,
        gradients: Mapping[str, Tensor],
        current: Mapping[str, Tensor] | None,
        scales: Scales | None = None,
        allowed: Tensor | float = 1.0,
    ) -> Tensors:
        """Trace one step of the weights' optimiser, which changes nothing if `allowed` is 0."""
        wiring = self.wiring
        decay = {key: self.options.lmbda for key, p in wiring.parameters.items() if p.is_weight}
        still = wiring.still_keys(self.frozen)
        learning = {key: x for key, x in gradients.items() if key not in still}
        optimizer = as_optimizer(self.options.optimizer)
        if (most := self.options.clip_norm) is not None:
            norm = ops.sqrt(sum(ops.sum(ops.square(x)) for x in learning.values()))
            factor = ops.minimum(most / (norm + 1e-6), 1)  # as PyTorch's clip_grad_norm_
            learning = {key: x * factor for key, x in learning.items()}
        rate, factors = argument("learning_rate"), self.rate_scales
        rates = {key: rate * factors[key] if key in factors else rate for key in learning}
        changed = optimizer_step(
            optimizer, current, learning, rates, decay, scales=scales, allowed=allowed
        )
        return changed | changed_if(allowed, self._constrained({k: changed[k] for k in learning}))

    @cached_property
    def rate_scales(self) -> dict[str, float]:
        """By weight."""
        wiring, scales = self.wiring, dict[str, float]()
        for given, factor in (self.options.rate_scales or {}).items():
            edges = (wiring.edges[name] for name in edges_meant(wiring, [given], whole_way=True))
            keys = [key for edge in edges for key in wiring.keys_of(edge)]
            refuse([f"rate_scales[{given!r}]"] * (not keys), "has no weights to scale the rate of.")
            for key in keys:
                if scales.setdefault(key, factor) != factor:
                    raise ValueError(f"rate_scales gives {key!r} two different factors.")
        return scales

    def constraining(self) -> Program:
        """The program that makes newly drawn weights meet their constraints."""
        return program_of({}, self._constrained(self.wiring.weights()))

    def _constrained(self, weights: Tensors) -> Tensors:
        rules = {key: self.wiring.parameters[key].constraint for key in weights}
        return {key: rule(weights[key]) for key, rule in rules.items() if rule}

    def completed(
        self, gradients: Tensors, statistics: Mapping[str, Tensor], allowed: Tensor | float = 1.0
    ) -> Tensors:
        """Trace a step's second half. The statistics "scale/<key>" and "regime" are `Scales`."""
        sizes = {k: statistics[f"scale/{k}"] for k in gradients if f"scale/{k}" in statistics}
        scales = (
            Scales(sizes, statistics.get("regime")) if sizes or "regime" in statistics else None
        )
        tracked = changed_if(allowed, self.tracked(statistics))
        return self.optimized(gradients, None, scales, allowed) | tracked

    def tracked(self, statistics: Mapping[str, Tensor]) -> Tensors:
        """The variables that follow a step's statistics: the buffers, and any of the rule's."""
        still = self.wiring.still_keys(self.frozen)
        return {
            key: statistics[f"buffer/{key}"].reshape(shape)
            for key, shape in self.wiring.buffers.items()
            if f"buffer/{key}" in statistics and key not in still
        }

    def applying(self, keys: tuple[str, ...], statistics: tuple[tuple[str, Shape], ...]) -> Program:
        """That half, on the arguments "gradient/<key>" and "statistic/<name>"."""
        gradients = {k: argument(f"gradient/{k}", self.wiring.parameters[k].shape) for k in keys}
        given = {name: argument(f"statistic/{name}", dims) for name, dims in statistics}
        return program_of({}, self.completed(gradients, given))

    @property
    def signature(self) -> str:
        """Those of one network's models that have the same one run the same programs."""
        return self._choices + self.wiring.fingerprint() + fingerprint(self._changeable)

    @cached_property
    def fixed_signature(self) -> str | None:
        """The same, if it has no part that a user could change in place."""
        return None if self.wiring.fingerprint() or self._changeable else self.signature

    @cached_property
    def _changeable(self) -> list[Any]:
        """In a user's rule, solver or optimiser."""
        return changeable(x for x in vars(self.options).values() if not isinstance(x, dict))

    @cached_property
    def _choices(self) -> str:
        options = vars(self.options).items()
        fixed = (x for name, x in options if name not in RATES or not isinstance(x, Real | None))
        named = (x if isinstance(x, str | Real | dict | None) else id(x) for x in fixed)
        lesions = sorted(map(repr, self.wiring.lesions))
        return repr((lesions, self.schedule.name, self.frozen, *named))
