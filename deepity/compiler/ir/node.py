"""The values of a program.

Every value is a matrix of `positions` x `width`: one for the whole network, one for each
sample, or one for each sample and step. A vector has one position; an image has one per pixel.
"""

from __future__ import annotations

import gc
import itertools
import os
from collections.abc import Callable, Container, Hashable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from enum import IntEnum
from functools import cached_property
from typing import Any, ClassVar, NamedTuple, NoReturn, cast

from deepity.compiler.ir.tables import Blocks, Data, Table, Window


class Kind(IntEnum):
    SHARED = 0  # (positions, width): weights, rates
    BATCH = 1  # (batch, positions, width)
    FRAMES = 2  # (steps, batch, positions, width)


class Type(NamedTuple):
    kind: Kind
    positions: int
    width: int


SCALAR = Type(Kind.SHARED, 1, 1)

type Attribute = Window | Table | Blocks | Type | str | None


class _NoTrace:
    def get(self, _: object) -> NoReturn:
        raise RuntimeError(
            "deepity.ops works on the traced arrays that a network hands to a layer. "
            "To evaluate a layer, put it in a network and call predict."
        )


_serials = itertools.count()
_traced: ContextVar[Any] = ContextVar("traced", default=_NoTrace())  # noqa: B039
_pauses: list[bool] = []


class Own(NamedTuple):
    """A variable that an op keeps for itself. Without `dims`, it only passes a value on."""

    prefix: str
    type: Type
    dims: tuple[int, ...] | None

    def name(self, node: Node) -> str:
        return f"{self.prefix}{node.attr}"


@dataclass(frozen=True, eq=False)
class Op:
    """All that the compiler knows of an operation. `deepity.compiler.trace` defines each one."""

    name: str
    gradient: Callable[..., Iterable[Any]] | None = None  # None where no gradient passes
    result_type: Callable[..., Type] = lambda *_: SCALAR  # of the attribute and arguments' types
    linear_in: tuple[int, ...] = ()  # the arguments of which it is a linear function
    change: Callable[..., Any] | None = None  # where it is not linear: see `passes.changes`
    sums_over_batch: bool = False
    shortcut: Callable[..., Node | None] = lambda *_: None  # a simpler node, from (args, attribute)
    variant_of: Op | None = None  # it has that op's value, so back ends need know only that one
    cost: int = 1  # of an elementwise op, in additions
    size: int = 1  # the primitive ops that it stands for
    reads: tuple[Own, ...] = ()  # see `trace.composites`
    writes: tuple[Own, ...] = ()

    is_elementwise: ClassVar[bool] = False

    @cached_property
    def base(self) -> Op:
        return self.variant_of or self

    def __repr__(self) -> str:
        return self.name


class Node:
    """One operation, which never changes. `loop` is the loop whose steps change its value."""

    op = Op("leaf")
    type: Type
    args: tuple[Node, ...] = ()
    attr: Attribute = None
    loop: Loop | None = None

    def __init__(self, op: Op, args: tuple[Node, ...], attr: Attribute = None) -> None:
        self.op, self.args, self.attr = op, args, attr
        self.serial = next(_serials)
        types, loop = [], None
        for arg in args:
            types.append(arg.type)
            loop = arg.loop or loop
        self.type, self.loop = op.result_type(attr, *types), loop

    @property
    def window(self) -> Window:
        return cast(Window, self.attr)

    @property
    def table(self) -> Table:
        return cast(Table, self.attr)

    @property
    def taps(self) -> int:
        return cast("Window | Blocks", self.attr).taps

    def __repr__(self) -> str:
        return f"%{self.serial} = {self.op}({', '.join(f'%{arg.serial}' for arg in self.args)})"


@dataclass(eq=False)
class Leaf(Node):
    """A value that no operation computes."""

    type: Type

    def __post_init__(self) -> None:
        self.serial = next(_serials)


class Placeholder(Leaf):
    """An unknown to differentiate by, which is replaced before the program is finished."""


class Result(Leaf):
    """Where a value goes for the caller."""


class Immediate(Leaf):
    """What a kernel knows without reading memory."""


@dataclass(eq=False)
class Constant(Immediate):
    op = Op("constant")
    value: float


@dataclass(eq=False)
class ConstantArray(Leaf):
    data: Data


@dataclass(eq=False)
class Argument(Leaf):
    """Given with each call."""

    name: str


@dataclass(eq=False)
class Variable(Leaf):
    """It lasts between calls, as a weight does."""

    name: str
    dims: tuple[int, ...]


@dataclass(eq=False)
class Step(Immediate):
    """The number of the step that a loop is at."""

    op = Op("step")
    loop: Loop = field()


@dataclass(eq=False)
class Carry(Leaf):
    """A value that passes from step to step, as it is at the start of one."""

    loop: Loop = field()


@dataclass(eq=False)
class Frame(Leaf):
    """This step's part of `frames`."""

    loop: Loop = field()
    frames: Node


@dataclass(eq=False)
class Record(Leaf):
    """The frames that `source` writes, one at each step."""

    source: Loop


@dataclass(eq=False)
class Final(Leaf):
    """A carry, after its loop's last step."""

    carry: Carry


@dataclass(frozen=True)
class Body:
    """What a loop computes. `running` is 0 for a sample that no further step will change."""

    initial: dict[Node, Node] = field(default_factory=dict)  # for each carry, as is `next`
    next: dict[Node, Node] = field(default_factory=dict)
    records: dict[Node, Node] = field(default_factory=dict)
    running: Node | None = None

    @property
    def roots(self) -> list[Node]:
        running = [self.running] if self.running else []
        return [*self.next.values(), *self.records.values(), *running]

    def nodes(self) -> list[Node]:
        """Everything that changes from step to step, arguments first."""
        return walk(self.roots, lambda node: node.loop is not None)

    def only(self, needed: Container[Node]) -> Body:
        initial, next, records = (
            {to: x for to, x in values.items() if to in needed}
            for values in (self.initial, self.next, self.records)
        )
        return Body(initial, next, records, self.running)

    def renamed(self, new: Mapping[Node, Node]) -> Body:
        initial, next, records = (
            {to: new.get(x, x) for to, x in values.items()}
            for values in (self.initial, self.next, self.records)
        )
        return Body(initial, next, records, self.running and new.get(self.running, self.running))


class Loop:
    """It runs the call's `steps` steps, counting down if `reverse`. Loops follow each other in
    the order of their making, and never nest. `traced` is its body before any pass.

    With `keeps_changes`, a difference between values that begin equal has full precision.
    """

    def __init__(self, reverse: bool = False, keeps_changes: bool = False) -> None:
        self.reverse, self.keeps_changes = reverse, keeps_changes
        self.serial, self.traced = next(_serials), Body()


@contextmanager
def collector_paused() -> Iterator[None]:
    """Compiling makes many objects that all stay alive, which Python would search again and again
    for cycles. Where threads overlap, the one that paused the collector resumes it."""
    if not gc.isenabled():
        yield
        return
    _pauses.append(True)
    try:
        gc.disable()
        yield
    finally:
        _resume_collector()


def _resume_collector() -> None:
    if _pauses:
        _pauses.clear()
        gc.enable()


if hasattr(os, "register_at_fork"):  # the thread that paused it does not live on in a child
    os.register_at_fork(after_in_child=_resume_collector)


@contextmanager
def tracing() -> Iterator[None]:
    """Open a scope in which equal expressions are one node."""
    token = _traced.set({})
    try:
        with collector_paused():
            yield
    finally:
        _traced.reset(token)


def intern[N: Node](kind: type[N], *fields: Hashable) -> N:
    """The one leaf `kind(*fields)` of this trace."""
    traced, key = _traced.get(), (kind, fields)
    node: N | None = traced.get(key)
    if node is None:
        node = traced[key] = kind(*fields)  # type: ignore[arg-type]
    return node


def operation(op: Op, args: tuple[Node, ...], attr: Attribute = None) -> Node:
    """Likewise: common subexpression elimination, as nodes arise."""
    traced, key = _traced.get(), (op, attr, *args)
    node: Node | None = traced.get(key)
    if node is None:
        node = traced[key] = Node(op, args, attr)
    return node


def walk(roots: Iterable[Node], within: Callable[[Node], bool] | None = None) -> list[Node]:
    """The nodes that `roots` are made from, arguments first, going only where `within` holds."""
    order: dict[Node, None] = {}
    path: list[tuple[Node, Iterator[Node]]] = []
    rest = iter(roots)
    while True:
        for node in rest:
            if node not in order and (within is None or within(node)):
                path.append((node, rest))
                rest = iter(node.args)
                break
        else:
            if not path:
                return list(order)
            node, rest = path.pop()
            order[node] = None


def newer(roots: Iterable[Node], serial: int, ends: Container[Node]) -> list[Node]:
    """The operations under `roots`, short of the `ends`, that were made after this, in order."""
    found: dict[int, Node] = {}
    waiting = list(roots)
    for node in waiting:
        if node.serial > serial and node.serial not in found and node.args and node not in ends:
            found[node.serial] = node
            waiting += node.args
    return list(map(found.__getitem__, sorted(found)))


def users_of(nodes: Iterable[Node]) -> dict[Node, list[Node]]:
    """For each argument of `nodes`, the nodes that take it."""
    users: dict[Node, list[Node]] = {}
    for node in nodes:
        for arg in node.args:
            if arg not in users:
                users[arg] = [node]
            elif users[arg][-1] is not node:
                users[arg].append(node)
    return users
