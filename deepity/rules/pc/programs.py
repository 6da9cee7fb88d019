"""The programs that a PCN runs. A query's result "invalid" counts the samples that blew up."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from deepity.compiler.ir.program import Program
from deepity.compiler.trace.batch import are_finite, batch_sum
from deepity.compiler.trace.programs import program_of
from deepity.compiler.trace.tensor import Tensors
from deepity.rules.experiments import Score
from deepity.rules.pc.curvature import curvature
from deepity.rules.pc.experiments import input_slopes
from deepity.rules.pc.learning import settled_update, training_update
from deepity.rules.pc.model import Outcome, PCModel, Query
from deepity.rules.pc.settling import observed
from deepity.rules.pc.start import with_held_statistics


def training_step(model: PCModel, query: Query) -> Program:
    update = training_update(model, query)
    return update.applied(_carried(query, update.ended))


def gradients(model: PCModel, query: Query, rule: Any) -> Program:
    update = training_update(model.under(rule), query)
    return update.reported(_carried(query, update.ended))


def _carried(query: Query, last: Outcome | None) -> Tensors:
    return {f"state/{x}": last.settling.states[x] for x in query.carried} if last else {}


def sharpest_curvature(model: PCModel, query: Query, located: bool) -> Program:
    energy = model.energy(query)
    start = model.start(energy, query)
    return program_of(curvature(with_held_statistics(energy, start), start, located))


def starting_states(model: PCModel, query: Query, names: tuple[str, ...]) -> Program:
    states = model.start(model.energy(query), query)
    invalid = 1 - are_finite(states[name] for name in (*query.clamped, *names))
    reported = {f"state/{name}": states[name] for name in (*names, *query.carried)}
    return program_of(reported | {"invalid": invalid})


def settled_states(model: PCModel, query: Query, names: tuple[str, ...]) -> Program:
    outcome = model.outcome(query)
    states = {f"state/{x}": outcome.settling.states[x] for x in (*names, *query.carried)}
    return _checked(model, query, outcome, states)


def settled_energy(model: PCModel, query: Query) -> Program:
    outcome = model.outcome(query)
    energy = outcome.settling.energy.total(outcome.settling.states)
    return _checked(model, query, outcome, {"total": energy} | _carried(query, outcome))


def everything_settled(
    model: PCModel, query: Query, learn: bool, gradients: bool = False
) -> Program:
    """All that a `Settled` holds."""
    outcome = model.outcome(query)
    settling = outcome.settling
    results = {
        **observed(settling.energy, settling.states),
        **{f"record/{name}": x for name, x in settling.records.items()},
        **({"steps": settling.steps} if query.stop_early else {}),
        "total": settling.energy.total(settling.states),
        "converged": settling.converged,
    }
    results |= {f"pull/{name}": x for name, x in settling.pulls.items()}
    if gradients:
        slopes = settling.energy.weight_gradients(settling.states)
        results |= {f"gradient/{key}": x for key, x in slopes.items()}
    if learn:
        return settled_update(model, query, outcome).applied(results)
    return _checked(model, query, outcome, results)


def input_gradients(
    model: PCModel, query: Query, name: str, f: Score, has_units: bool, settles: bool
) -> Program:
    if settles:
        outcome = model.outcome(query)
        value = outcome.settling.energy.value(name, outcome.settling.states)
        return _checked(model, query, outcome, input_slopes(model, value, f, has_units))
    energy = model.energy(query)
    slopes = input_slopes(model, energy.value(name, model.start(energy, query)), f, has_units)
    return program_of(slopes | {"invalid": 1 - model.is_usable(query)})


def _checked(model: PCModel, query: Query, outcome: Outcome, results: Tensors) -> Program:
    if outcome.overshot is not None:
        results = results | {"overshot": batch_sum(outcome.overshot)}
    return program_of(results | {"invalid": outcome.invalid_samples + (1 - model.is_usable(query))})


def keeping_changes(
    model: PCModel, build: Callable[..., Program], query: Query, *rest: Any
) -> Program:
    """Any of these programs, for errors that plain arithmetic would round away."""
    return build(model, query._replace(keeps_changes=True), *rest)
