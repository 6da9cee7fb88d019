"""A program as text. A value that was computed is numbered, as in %3."""

from __future__ import annotations

from deepity.compiler.ir.node import (
    Argument,
    Constant,
    Final,
    Frame,
    Kind,
    Loop,
    Node,
    Step,
    Type,
    Variable,
)
from deepity.compiler.ir.program import Program


class Printer:
    """It gives each value one name, in every line that it prints."""

    def __init__(self, program: Program) -> None:
        self.program = program
        self._names = {x: f"result {name!r}" for name, x in program.results.items()}
        self._numbers: dict[Node, int] = {}

    def name(self, node: Node) -> str:
        match node:
            case Constant(value=value):
                return f"{value:g}"
            case Argument(name=name) | Variable(name=name):
                return repr(name)
            case Final(carry=carry):
                return self.name(carry)
            case Frame(frames=frames):
                return f"{self.name(frames)}[step]"
            case Step():
                return "step"
        sigil = "%" if node.args else type(node).__name__.lower()
        return (
            self._names.get(node) or f"{sigil}{self._numbers.setdefault(node, len(self._numbers))}"
        )

    def operation(self, node: Node) -> str:
        arguments = ", ".join(map(self.name, node.args))
        return f"{self.name(node)} = {node.op}({arguments})"

    def __str__(self) -> str:
        lines = []
        for stage in self.program.stages:
            lines.append(heading(stage.loop))
            lines += (f"  {self.operation(x)}: {shape(x.type)}" for x in stage.nodes)
            lines += (f"  {self.name(to)} <- {self.name(x)}" for to, x in stage.assignments.items())
        return "\n".join(lines)


def heading(loop: Loop | None) -> str:
    return "once:" if loop is None else f"at each step{', backwards' * loop.reverse}:"


def shape(type: Type) -> str:
    leading = ("steps", "batch")[Kind.FRAMES - type.kind :]
    return f"[{', '.join(map(str, (*leading, type.positions, type.width)))}]"
