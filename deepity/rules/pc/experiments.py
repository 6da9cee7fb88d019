"""Experiments on settling: which interventions it can take, and gradients through it."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

from deepity.compiler.autodiff.gradients import backward
from deepity.compiler.autodiff.through_time import through_time
from deepity.compiler.ir.node import Final, Kind, walk
from deepity.compiler.trace import algebra
from deepity.compiler.trace.batch import argument, zero_samples
from deepity.compiler.trace.loops import Scan
from deepity.compiler.trace.tensor import Tensor, Tensors
from deepity.errors import refuse
from deepity.rules.experiments import Changes, Score, summed_score

if TYPE_CHECKING:
    from deepity.rules.pc.model import PCModel, Query


def checked_changes(model: PCModel, query: Query) -> Changes:
    changes, wiring, options = Changes(query.intervened), model.wiring, model.options
    for site, each in changes.by_site.items():
        is_timed = any(map(changes.is_timed, each))
        if is_timed and site in query.masked:
            raise ValueError(
                f"at= cannot change {site!r}, which has a mask. Use Clamp for that too."
            )
        if is_timed or site in wiring.states:
            ways = (
                options.chosen("rule")
                + options.chosen_direct
                + ["BatchNorm"] * bool(wiring.buffers)
            )
            refuse(
                options.chosen("use_epc") + ways * query.is_training,
                f"cannot take this intervention on {site!r}: only one on an edge or a junction, "
                "with no at=.",
            )
    return changes


def input_slopes(model: PCModel, value: Tensor, f: Score, has_units: bool) -> Tensors:
    """Each "gradient/<input>" of a score of `value`, back through any settling that led to it."""
    shapes, always = model.wiring.shapes, zero_samples(()) + 1
    unknowns = {
        f"gradient/{name}": argument(f"clamp/{name}", (math.prod(shapes[name]),), Kind.BATCH)
        for name in model.wiring.inputs
    }
    finals = [x for x in walk([value.node]) if isinstance(x, Final)]
    if not finals:
        return backward([(summed_score(value, f, has_units, always), 1.0)], unknowns)
    loop = finals[0].carry.loop
    assert isinstance(loop, Scan)
    # What the loop ends with is what its last step hands on.
    following = loop.traced.next
    within = algebra.substitute([value.node], {x: following[x.carry] for x in finals})[value.node]
    is_last = loop.step >= argument("steps") - 1
    score = summed_score(Tensor(within, value.dims), f, has_units, is_last)
    return through_time(loop, following, score, unknowns)
