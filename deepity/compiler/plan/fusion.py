"""Group a stage's operations into kernels.

A kernel is at most one structured operation, its anchor, and an epilogue: the elementwise work
that runs on the anchor's result before it leaves the cache.
"""

from __future__ import annotations

from collections.abc import Container, Iterable
from dataclasses import dataclass, field
from functools import cached_property

from deepity.compiler.ir.node import SCALAR, Immediate, Kind, Node, Op, Type, users_of, walk

# Each weight has a few numbers of its own. In one kernel, their code would grow with the network.
MOST_SCALARS = 16
# Likewise a sum over every node, or the updates of all the biases that share a gradient.
MOST_NODES = 64


@dataclass(eq=False)
class Kernel:
    type: Type
    anchor: Node | None = None
    nodes: list[Node] = field(default_factory=list)  # elementwise, in order
    stores: dict[Node, Node] = field(default_factory=dict)  # buffer: value
    first_step: int = 0  # a loop skips the kernel until it has run this many steps
    spare_steps: int = 0  # and may skip it in this many last steps, when nothing more can use it
    anchor_step: int = 0  # before this step, the anchor's value is `at_rest`, or if none, zero
    at_rest: Node | None = None
    zero_frames: tuple[int, int] = (0, 0)  # the first and the last few, which add nothing to a sum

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

    @cached_property
    def operands(self) -> list[Node]:
        """What the elementwise part reads from memory. Ask only once `nodes` is complete."""
        own = set(self.values)
        args = (arg for node in self.nodes for arg in node.args)
        return list(dict.fromkeys(x for x in args if x not in own and not isinstance(x, Immediate)))

    @property
    def reads(self) -> list[Node]:
        return [*self.inputs, *self.operands, *filter(None, [self.at_rest])]


def fuse(nodes: list[Node], kept: Container[Node]) -> list[Kernel]:
    """Kernels that compute `nodes`, in a valid order. Those in `kept` are used elsewhere too."""
    users = users_of(nodes)
    kernels: list[Kernel] = []
    placed: dict[Node, int] = {}
    # An elementwise value waits until something needs it, and then joins that kernel.
    waiting: dict[Node, int] = {}  # each with the length of the longest chain that ends in it

    def place(node: Node) -> None:
        cone = walk([node], waiting.__contains__)
        for x in cone:
            del waiting[x]
        latest = max((placed.get(arg, -1) for x in cone for arg in x.args), default=-1)
        if node.type == SCALAR and kernels and kernels[-1].type == SCALAR:
            latest = len(kernels) - 1
        most = MOST_SCALARS if node.type == SCALAR else MOST_NODES
        if latest < 0 or kernels[latest].type != node.type or len(kernels[latest].nodes) >= most:
            latest = len(kernels)
            kernels.append(Kernel(node.type))
        kernels[latest].nodes += cone
        placed.update(dict.fromkeys(cone, latest))

    for node in nodes:
        if not node.op.is_elementwise:
            placed[node] = len(kernels)
            kernels.append(Kernel(node.type, node))
            continue
        waiting[node] = 1 + max([waiting.get(arg, 0) for arg in node.args])
        leaves_its_kernel = node in kept or any(
            not user.op.is_elementwise or user.type != node.type for user in users.get(node, ())
        )
        saves_a_store = any(
            placed.get(arg) == len(kernels) - 1 and len(users[arg]) == 1 and arg not in kept
            for arg in node.args
        )
        if leaves_its_kernel or saves_a_store or waiting[node] >= MOST_NODES // 2:
            place(node)
    return _in_phases(kernels)


def unfused(nodes: list[Node], kept: Container[Node]) -> list[Kernel]:
    return [Kernel(x.type, nodes=[x]) if x.op.is_elementwise else Kernel(x.type, x) for x in nodes]


def _in_phases(kernels: Iterable[Kernel]) -> list[Kernel]:
    """Reorder so that work on samples and work on shared values alternate as seldom as they can."""
    phases: dict[Kernel, int] = {}
    ready: dict[Node, int] = {}
    for kernel in kernels:
        phase = max((ready.get(x, 0) for x in kernel.reads), default=0)
        phase += (phase % 2 == 1) != (kernel.type.kind == Kind.BATCH)
        phases[kernel] = phase
        ready.update(dict.fromkeys(kernel.values, phase))
    return sorted(phases, key=phases.__getitem__)
