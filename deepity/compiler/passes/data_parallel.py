"""Splitting a program so that several processes can each run it on a share of one batch.

Samples meet only in sums over the batch. Each process computes its part of those sums, the parts
are added up, and the rest of the program takes the totals as arguments. So any rule gives what it
gives in one process.
"""

from __future__ import annotations

from deepity.compiler.ir.node import Argument, Node, Result
from deepity.compiler.ir.program import Program
from deepity.compiler.passes.rewriting import substituted

WHOLE_BATCH = "whole batch"  # the argument that counts every process's samples


class CannotSplitError(ValueError):
    """The program cannot be split. Every process finds this out at the same call."""


def rounds(program: Program) -> list[Program]:
    """Programs to run in turn. The last has the results and updates of this one.

    The results of each other one, added over the processes, are arguments of those after it.
    There are more than two where one sum depends on another.
    """
    if any(node.loop for node in _sums(program)):
        raise CannotSplitError("it sums over the batch at every step")
    if count := program.arguments.get("batch"):
        program = substituted(program, {count: Argument(count.type, WHOLE_BATCH)})
    programs: list[Program] = []
    while sums := _sums(program):
        while earlier := _sums(_computing(program, [arg for x in sums for arg in x.args])):
            sums = earlier
        programs.append(_computing(program, sums, f"sum/{len(programs)}/"))
        named = zip(programs[-1].results, sums, strict=True)
        program = substituted(program, {x: Argument(x.type, name) for name, x in named})
    return [*programs, program]


def _sums(program: Program) -> list[Node]:
    return [node for node in program.nodes if node.op.sums_over_batch]


def _computing(program: Program, nodes: list[Node], prefix: str = "") -> Program:
    assignments: dict[Node, Node] = {Result(node.type): node for node in nodes}
    results = {f"{prefix}{index}": result for index, result in enumerate(assignments)}
    return Program(results, assignments, program.bodies)
