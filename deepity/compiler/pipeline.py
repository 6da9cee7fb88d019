"""Every pass, in the order in which it runs. Only the first two change how results round."""

from __future__ import annotations

import logging
from collections.abc import Callable
from dataclasses import dataclass

from deepity.compiler.ir.node import Node
from deepity.compiler.ir.printer import Printer
from deepity.compiler.ir.program import Program
from deepity.compiler.ir.verifier import verify
from deepity.compiler.passes.changes import keep_changes
from deepity.compiler.passes.inlining import inlined
from deepity.compiler.passes.low_precision import lower_precision
from deepity.compiler.passes.moves import join_moves
from deepity.compiler.passes.rotation import rotate
from deepity.compiler.passes.row_orders import RowOrders, cancel_reorders, stored_in_order
from deepity.compiler.plan.fusion import fuse, unfused
from deepity.compiler.plan.lifetimes import mark_temporaries
from deepity.compiler.plan.plan import Plan
from deepity.compiler.plan.skipping import skip_early_work, skip_late_work


def _rewrites(may_round: Callable[[Node], bool] | None) -> dict[str, Callable[[Program], Program]]:
    return {
        "changes": keep_changes,
        "low_precision": lambda x: lower_precision(x, may_round) if may_round else x,
        "moves": join_moves,
        "rotation": rotate,
        "row_orders": cancel_reorders,
    }


# Fusion turns the program into a plan, which these then refine.
REFINEMENTS: dict[str, Callable[[Plan], None]] = {
    "wavefront": skip_early_work,
    "spare_steps": skip_late_work,
    "buffer_reuse": mark_temporaries,
}
PASSES = (*_rewrites(None), "fusion", *REFINEMENTS)

LOG = logging.getLogger("deepity.compiler")


@dataclass
class Debugging:
    """For tests: the passes to leave out, and whether to verify after each."""

    off: tuple[str, ...] = ()
    verifies: bool = False


DEBUGGING = Debugging()


def optimized(
    program: Program, row_orders: RowOrders, may_round: Callable[[Node], bool] | None = None
) -> Program:
    """The program for variables in these orders. Its trace must be open, as for `planned`."""
    program = _verified(stored_in_order(program, row_orders))
    for name, rewrite in _rewrites(may_round).items():
        if name not in DEBUGGING.off:
            program = _verified(rewrite(program))
    LOG.debug("program:\n%s", Printer(program))
    return program


def planned(program: Program) -> Plan:
    plan = Plan(inlined(program), unfused) if "fusion" in DEBUGGING.off else Plan(program, fuse)
    for name, refine in REFINEMENTS.items():
        if name not in DEBUGGING.off:
            refine(plan)
    LOG.debug("plan:\n%s", plan)
    return plan


def _verified(program: Program) -> Program:
    if DEBUGGING.verifies:
        verify(program)
    return program
