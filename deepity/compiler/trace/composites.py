"""Elementwise code that is traced once and used many times, as an optimiser's step is.

Each use is two nodes, one for its scalars and one for its arrays. They keep their own variables,
so whatever handles a program has neither those nor the code's dozens of ops to visit.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from deepity.compiler.ir.node import (
    SCALAR,
    Constant,
    Kind,
    Node,
    Op,
    Own,
    Placeholder,
    operation,
    users_of,
    walk,
)
from deepity.compiler.trace.elementwise import broadcast
from deepity.compiler.trace.tensor import Shape, Tensor, matrix_type

# A constant, or an op and the numbers of its arguments. What a composite reads is numbered first.
Line = float | tuple[Op, tuple[int, ...]]
# From arguments and then named state, to a result under None and the state's new values.
Step = Callable[..., Mapping[str | None, Tensor]]


@dataclass(frozen=True, eq=False, repr=False)
class Composite(Op):
    """Its node's attribute is the key that ends its variables' names."""

    lines: tuple[Line, ...] = ()
    results: tuple[int, ...] = ()

    is_elementwise = True

    def values[V](
        self, given: Sequence[V], constant: Callable[[float], V], apply: Callable[..., V]
    ) -> list[V]:
        """Its value and what it `writes`, from its arguments and what it `reads`."""
        values = list(given)
        for line in self.lines:
            if isinstance(line, tuple):
                values.append(apply(line[0], *[values[number] for number in line[1]]))
            else:
                values.append(constant(line))
        return [values[number] for number in self.results]


class _Template(NamedTuple):
    operands: list[Node]
    calls: list[tuple[Composite, list[Node], Node]]  # each with its arguments and its value
    dims: Shape


class InPlace:
    """For use within one trace, in which nothing else may use the variables "scope/name/key"."""

    def __init__(self, step: Step, scope: str) -> None:
        self.step, self.scope = step, scope
        self._templates: dict[Any, _Template | None] = {}

    def __call__(self, key: str, state: Mapping[str, Shape], *args: Any) -> Tensor | None:
        """The step's result, in computing which the program replaces its `state`. It is None if
        the code is not all elementwise, and in a loop, whose passes need to see each op."""
        kinds = *state.items(), *[(x.dims, x.kind) if type(x) is Tensor else x for x in args]
        if kinds not in self._templates:
            self._templates[kinds] = self._template(state, args)
        template, nodes = self._templates[kinds], [x.node for x in args if type(x) is Tensor]
        if template is None or any(node.loop for node in nodes):
            return None
        new = dict(zip(template.operands, nodes, strict=True))
        for op, operands, value in template.calls:
            new[value] = operation(op, tuple(map(new.get, operands, operands)), key)
        return Tensor(new[value], template.dims)

    def _template(self, state: Mapping[str, Shape], args: Sequence[Any]) -> _Template | None:
        given = [Tensor(Placeholder(x.node.type), x.dims) if type(x) is Tensor else x for x in args]
        own = {
            name: Own(f"{self.scope}/{name}/", matrix_type(Kind.SHARED, dims), dims)
            for name, dims in state.items()
        }
        unknowns = {name: Placeholder(x.type) for name, x in own.items()}
        # Only a copy of a counter is read, since the scalars are replaced first.
        old = {name: Tensor(_copy(x), state[name]) for name, x in unknowns.items()}
        found = dict(self.step(*given, **old))
        result = found.pop(None)
        if any(state.get(str(name)) != x.dims for name, x in found.items()):
            return None
        writes, value = {_copy(x.node): own[str(n)] for n, x in found.items()}, _copy(result.node)
        nodes = [x for x in walk([*writes, value]) if x.args]
        if not all(x.op.is_elementwise and x.type in (SCALAR, value.type) for x in nodes):
            return None
        operands = [x.node for x in given if type(x) is Tensor]
        reads: dict[Node, Own] = {unknowns[name]: x for name, x in own.items()}
        return _Template(operands, self._calls(nodes, reads, writes, operands), result.dims)

    def _calls(
        self, nodes: list[Node], reads: dict[Node, Own], writes: dict[Node, Own], args: list[Node]
    ) -> list[tuple[Composite, list[Node], Node]]:
        scalars, arrays = ([x for x in nodes if (x.type == SCALAR) is y] for y in (True, False))
        if not (scalars and arrays):
            return [_composite(nodes, reads, writes, [])]
        passing = (x for x in users_of(arrays) if x in scalars)
        passed = {x: Own(f"{self.scope}/{n}/", SCALAR, None) for n, x in enumerate(passing)}
        # An op needs an argument, and the second must wait for the first.
        first = [x for x in args if x.type == SCALAR][:1]
        token = _copy(scalars[-1])
        return [
            _composite([*scalars, token], reads, writes | passed, first),
            _composite(arrays, reads | passed, writes, [token]),
        ]


def _copy(x: Node) -> Node:
    return Node(broadcast, (x,), x.type)


def _composite(
    nodes: list[Node], reads: Mapping[Node, Own], writes: Mapping[Node, Own], after: list[Node]
) -> tuple[Composite, list[Node], Node]:
    """One for these nodes, whose value is the last; and its arguments."""
    given = dict.fromkeys([*after, *(arg for x in nodes for arg in x.args if arg not in nodes)])
    constants = [x for x in given if isinstance(x, Constant)]
    args = [x for x in given if x not in reads and x not in constants]
    read, written = [x for x in given if x in reads], [x for x in writes if x in nodes]
    number, type = [*args, *read, *constants, *nodes].index, nodes[-1].type
    op = Composite(
        "composite",
        result_type=lambda *_: type,
        cost=sum(x.op.cost for x in nodes),
        size=len(nodes),
        reads=tuple(reads[x] for x in read),
        writes=tuple(writes[x] for x in written),
        lines=(*(x.value for x in constants), *((x.op, tuple(map(number, x.args))) for x in nodes)),
        results=tuple(map(number, (nodes[-1], *written))),
    )
    return op, args, nodes[-1]
