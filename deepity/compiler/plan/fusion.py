"""Group a stage's operations into kernels.

A kernel is at most one structured operation, its anchor, and an epilogue: the elementwise work
that runs on the anchor's result before it leaves the cache.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import repeat

from deepity.compiler.ir.node import SCALAR, Immediate, Kind, Node, Op, Type, walk
from deepity.compiler.trace.elementwise import add

# Each weight has a few numbers of its own. In one kernel, their code would grow with the network.
MOST_SCALARS = 16
# Likewise a sum over every node, or the updates of all the biases that share a gradient.
MOST_NODES, MOST_OPERANDS = 64, 16
# A long sum is cut into pieces that read this many, or each length would need code of its own.
MOST_TERMS = 8


@dataclass(eq=False, slots=True)
class Kernel:
    type: Type
    anchor: Node | None = None
    nodes: list[Node] = field(default_factory=list)  # elementwise, in order
    stores: dict[Node, Node] = field(default_factory=dict)  # buffer: value
    operands: list[Node] = field(default_factory=list)  # what `nodes` read from memory
    size: int = 0  # of their code
    first_step: int = 0  # a loop skips the kernel until it has run this many steps
    spare_steps: int = 0  # and may skip it in this many last steps, when nothing more can use it
    anchor_step: int = 0  # before this step, the anchor's value is `at_rest`, or if none, zero
    at_rest: Node | None = None
    zero_frames: tuple[int, int] = (0, 0)  # the first and the last few, which add nothing to a sum

    def extend(self, nodes: Iterable[Node]) -> Kernel:
        own, operands = self.nodes, self.operands
        for node in nodes:
            for x in node.args:
                if not (x is self.anchor or x in own or x in operands or isinstance(x, Immediate)):
                    operands.append(x)
            own.append(node)
            self.size += node.op.size
        return self

    def has_room_for(self, node: Node) -> bool:
        nodes = MOST_SCALARS if self.type == SCALAR else MOST_NODES
        operands = MOST_TERMS if node.op is add and not node.loop else MOST_OPERANDS
        return node.type == self.type and self.size < nodes and len(self.operands) < operands

    @property
    def op(self) -> Op | None:
        """The anchor's, as back ends know it."""
        return self.anchor.op.base if self.anchor else None

    @property
    def inputs(self) -> tuple[Node, ...]:
        """What the anchor reads."""
        return self.anchor.args if self.anchor else ()

    def is_due(self, done: int, steps: int) -> bool:
        """Whether it must run once `done` of a call's `steps` have."""
        return done >= self.first_step and self.spare_steps <= max(0, steps - 1 - done)

    @property
    def values(self) -> list[Node]:
        return [self.anchor, *self.nodes] if self.anchor else self.nodes

    @property
    def is_bare(self) -> bool:
        """Whether all it does is put its anchor's value in that value's own buffer."""
        return list(self.stores) == self.values == [self.anchor]

    @property
    def reads(self) -> list[Node]:
        reads = [*self.anchor.args, *self.operands] if self.anchor else self.operands
        return [*reads, self.at_rest] if self.at_rest else reads

    @property
    def owned(self) -> tuple[list[str], list[str]]:
        """The names of what its ops keep for themselves: those read, and those written."""
        if self.type.kind != Kind.SHARED:
            return [], []
        reads = [own.name(x) for x in self.nodes for own in x.op.reads]
        return reads, [own.name(x) for x in self.nodes for own in x.op.writes]


def fuse(nodes: list[Node], kept: set[Node]) -> list[Kernel]:
    """Kernels that compute `nodes`, in a valid order. Those in `kept` are used elsewhere too."""
    fusion = _Fusion(nodes, kept)
    for node in nodes:
        fusion.add(node)
    return _in_phases(fusion.kernels)


class _Fusion:
    """An elementwise value waits until something needs it, and then joins that kernel."""

    def __init__(self, nodes: list[Node], kept: set[Node]) -> None:
        self.kernels: list[Kernel] = []
        self.placed: dict[Node, int] = {}
        # Each has a rough count of the values that it reads, and the last kernel that makes one.
        self.waiting: dict[Node, tuple[int, int]] = {}
        self.first_user: dict[Node, Node] = {}
        self.shared = set(kept)  # with other users too
        self.needed = set(kept)  # in memory
        for node in nodes:
            for arg in node.args:
                if self.first_user.setdefault(arg, node) is not node:
                    self.shared.add(arg)
                if not node.op.is_elementwise or arg.type != node.type:
                    self.needed.add(arg)

    def add(self, node: Node) -> None:
        if not node.op.is_elementwise:
            self.placed[node] = len(self.kernels)
            self.kernels.append(Kernel(node.type, node))
        else:
            self._add_elementwise(node)

    def _add_elementwise(self, node: Node) -> None:
        newest, waiting = len(self.kernels) - 1, self.waiting
        chain, reads, latest, saves_a_store = 0, 0, -1, False
        for arg in node.args:
            if arg in waiting:
                length, maker = waiting[arg]
                chain, reads = max(chain, length), reads + bool(chain and length)
            else:
                maker = self.placed.get(arg, -2)
                reads += not isinstance(arg, Immediate)
                saves_a_store |= maker == newest and arg not in self.shared
            if maker > latest:
                latest = maker
        is_due = saves_a_store or node in self.needed or bool(node.op.writes)
        # Each term of a long sum is added where it is made, so that like terms have like kernels.
        if not is_due and node.op is add is self.first_user[node].op:
            is_due = latest == newest if node.loop else latest >= 0
        if not is_due and chain + reads < MOST_TERMS:
            waiting[node] = chain + reads, latest
        elif waiting.keys().isdisjoint(node.args):
            self._place([node], latest)
        else:
            cone = walk(node.args, waiting.__contains__)
            for x in cone:
                del waiting[x]
            makers = (self.placed.get(arg, -1) for x in cone for arg in x.args)
            self._place([*cone, node], max(latest, *makers))

    def _place(self, cone: list[Node], latest: int) -> None:
        kernels, node = self.kernels, cone[-1]
        if node.type == SCALAR and kernels and kernels[-1].type == SCALAR:
            latest = len(kernels) - 1
        if latest < 0 or not kernels[latest].has_room_for(node):
            latest = len(kernels)
            kernels.append(Kernel(node.type))
        kernels[latest].extend(cone)
        for x in cone:
            self.placed[x] = latest


def unfused(nodes: list[Node], kept: set[Node]) -> list[Kernel]:
    return [Kernel(x.type).extend([x]) if x.op.is_elementwise else Kernel(x.type, x) for x in nodes]


def _in_phases(kernels: Iterable[Kernel]) -> list[Kernel]:
    """Reorder so that work on samples and work on shared values alternate as seldom as they can."""
    phases: dict[Kernel, int] = {}
    ready: dict[Node, int] = {}
    for kernel in kernels:
        phase = max(map(ready.get, kernel.reads, repeat(0)), default=0)
        phase += (phase % 2 == 1) != (kernel.type.kind == Kind.BATCH)
        phases[kernel] = phase
        ready.update(dict.fromkeys(kernel.values, phase))
    return sorted(phases, key=phases.__getitem__)
