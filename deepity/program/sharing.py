"""Splitting a program so that several processes can each run it on a share of one batch.

Samples meet only in sums over rows. Each process computes its part of those sums, the parts are
added up, and the rest of the program takes the totals as arguments. So any rule gives what it
gives in one process.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager

from deepity.program.node import Kind, Node
from deepity.program.program import Program
from deepity.program.tensor import Tensor

WHOLE_BATCH = "whole batch"  # the argument that counts every process's rows


class CannotShareError(ValueError):
    """The program cannot be split. Every process finds this out at the same call."""


def rounds(traced: Callable[[], AbstractContextManager[Program]]) -> list[Program]:
    """Programs to run in turn. The last has the results and updates of the one that is `traced`.

    The results of each other one, added over the processes, are arguments of those after it.
    There are more than two where one sum depends on another.
    """
    programs: list[Program] = []
    done: set[int] = set()
    while True:
        with traced() as program:  # afresh, since the nodes are about to be changed in place
            sums = _sums(program)
            if any(node.loop for node in sums):
                raise CannotShareError("it sums over the batch at every step")
            if "batch" in program.arguments:
                program.arguments["batch"].attr = WHOLE_BATCH
            for index in done:
                sums[index].op, sums[index].args, sums[index].attr = "argument", (), f"sum/{index}"
            if len(done) == len(sums):
                return [*programs, _restaged(program)]
            first = _earliest([node for node in sums if node.args])
            ready = {index: node for index, node in enumerate(sums) if node in first}
            programs.append(Program({f"sum/{index}": Tensor(x) for index, x in ready.items()}))
        done |= ready.keys()


def _sums(program: Program) -> list[Node]:
    nodes = (node for stage in program.stages for node in stage.nodes)
    return sorted((x for x in nodes if x.op in ("sum_rows", "outer")), key=lambda x: x.serial)


def _earliest(sums: list[Node]) -> set[Node]:
    """Some of the sums that depend on none of the others."""
    while earlier := _sums(_computing(arg for node in sums for arg in node.args)):
        sums = earlier
    return set(sums)


def _computing(nodes: Iterable[Node]) -> Program:
    return Program({str(index): Tensor(node) for index, node in enumerate(nodes)})


def _restaged(program: Program) -> Program:
    """The program without whatever it no longer needs."""
    values = program.stages[-1].assignments
    results = {}
    for name, node in program.results.items():
        is_rows = node.type.kind == Kind.ROWS
        dims = (node.type.width,) if is_rows else program.result_dims[name]
        results[name] = Tensor(values.get(node, node), dims)
    updates = [(Tensor(to), Tensor(x)) for to, x in values.items() if to.op == "variable"]
    return Program(results, updates)
