"""What the passes share."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping

from deepity.compiler.ir.node import Node, walk
from deepity.compiler.ir.program import Program
from deepity.compiler.trace.algebra import rebuild, substitute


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


def with_replaced(
    program: Program, is_chosen: Callable[[Node], bool], replacement: Callable[..., Node]
) -> Program:
    """The program with `replacement(node, *its arguments)` for each node that is chosen."""
    chosen = set(filter(is_chosen, program.nodes))

    def rule(node: Node, args: tuple[Node, ...]) -> Node:
        return replacement(node, *args) if node in chosen else rebuild(node, args)

    return program.renamed(rewritten(walk(program.roots), rule)) if chosen else program
