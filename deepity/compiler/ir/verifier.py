"""What must hold of every program. The tests check it after each pass."""

from __future__ import annotations

from weakref import WeakSet

from deepity.compiler.ir.node import (
    Argument,
    Constant,
    ConstantArray,
    Final,
    Frame,
    Immediate,
    Kind,
    Loop,
    Node,
    Record,
    Step,
    Variable,
)
from deepity.compiler.ir.program import Program


class InvalidProgramError(AssertionError):
    """A fault of the compiler's, or of a rule's."""


_valid: WeakSet[Program] = WeakSet()  # a pass with nothing to do gives back the same program


def verify(program: Program) -> None:
    if program in _valid:
        return
    for node in program.nodes:
        if isinstance(node, Variable):
            require(program.variables[node.name] == node.dims, node, "has two shapes")
        elif isinstance(node, Argument):
            require(program.arguments[node.name] is node, node, "has two types")
        elif node.args:
            _verify_operation(node)
    known: set[Node] = set()
    for stage in program.stages:
        for node in stage.nodes:
            require(node.loop is stage.loop, node, "is not in its loop's stage")
            for arg in node.args:
                require(_is_readable(arg, known, stage.loop), arg, "is read before it has a value")
            known.add(node)
        for to, value in stage.assignments.items():
            require(_is_readable(value, known, stage.loop), value, "is stored without a value")
            wanted = to.type._replace(kind=Kind.BATCH) if isinstance(to, Record) else to.type
            require(value.type == wanted, value, f"is stored in a {to.type}")
        known.update(stage.assignments)
    for result in program.results.values():
        require(_is_readable(result, known, None), result, "is a result without a value")
    _valid.add(program)


def require(condition: bool, culprit: object, fault: str) -> None:
    if not condition:
        raise InvalidProgramError(f"{culprit!r} {fault}.")


def _verify_operation(node: Node) -> None:
    derived = node.op.result_type(node.attr, *(arg.type for arg in node.args))
    require(node.type == derived, node, f"has {node.type}, where its op gives {derived}")
    require(len({arg.loop for arg in node.args} - {None}) < 2, node, "is in two loops")
    for arg in node.args:
        if node.op.is_elementwise:
            sizes = zip(arg.type[1:], node.type[1:], strict=True)
            fits = arg.type.kind <= node.type.kind and all(a in (1, b) for a, b in sizes)
            require(fits, node, f"cannot repeat a {arg.type} over its {node.type}")
        else:
            require(not isinstance(arg, Immediate), node, "reads a value that is not in memory")
            joins_samples = arg.type.kind != Kind.SHARED == node.type.kind
            require(joins_samples == node.op.sums_over_batch, node, "misuses the batch axis")


def _is_readable(node: Node, known: set[Node], loop: Loop | None) -> bool:
    """Whether a stage of this loop can read it, once the `known` values have been written."""
    if node.loop not in (None, loop):
        return False
    match node:
        case Final(carry=carry):
            return carry in known and carry.loop is not loop
        case Frame(frames=frames):
            return _is_readable(frames, known, None)
    return node in known or isinstance(node, Argument | Variable | Constant | ConstantArray | Step)
