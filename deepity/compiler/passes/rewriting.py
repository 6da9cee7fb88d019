"""What the passes share."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping

from deepity.compiler.ir.node import Node
from deepity.compiler.ir.program import Program
from deepity.compiler.trace.algebra import substitute


def substituted(program: Program, replacements: Mapping[Node, Node]) -> Program:
    return program.renamed(substitute(program.roots, replacements)) if replacements else program


def rewritten(
    nodes: Iterable[Node], rule: Callable[[Node, tuple[Node, ...]], Node]
) -> dict[Node, Node]:
    """What each of `nodes`, listed arguments first, becomes: `rule(node, its new arguments)`."""
    new: dict[Node, Node] = {}
    for node in nodes:
        new[node] = rule(node, tuple([new.get(arg, arg) for arg in node.args]))
    return new
