"""A program as kernels that read and write buffers: what the fused back ends generate code from.

A buffer is named by a node: an argument, variable, array, carry, record or result, or an
operation whose value has nowhere else to be.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from operator import countOf
from types import UnionType

from deepity.compiler.ir.node import Argument, Final, Frame, Kind, Loop, Node, Result, Type
from deepity.compiler.ir.printer import Printer, heading, shape
from deepity.compiler.ir.program import Program, Stage
from deepity.compiler.plan.fusion import Kernel
from deepity.compiler.plan.wavefront import NEVER
from deepity.compiler.trace.elementwise import broadcast

MOST_COPIES = 8  # of one value, that one kernel stores

Grouping = Callable[[list[Node], set[Node]], list[Kernel]]


@dataclass(frozen=True)
class Block:
    """Kernels to run in order: once, or at every step of `loop`.

    `running` is the buffer whose zeros mark the samples that the loop has finished with.
    """

    kernels: list[Kernel]
    loop: Loop | None = None
    running: Node | None = None


class Plan:
    """Within a kernel, all that an element needs is read before any of it is stored.

    In a loop, a buffer of frames is read and written at the current step, except by the sums
    over the batch, which read every frame.
    """

    def __init__(self, program: Program, group: Grouping) -> None:
        self.program = program
        self.blocks: list[Block] = []
        self.temporaries: set[Node] = set()  # the buffers that may share memory
        self._homes: dict[Node, Node] = {}
        for node in program.nodes:
            if type(node) is Final:
                self._homes[node] = node.carry
            elif type(node) is Frame:
                self._homes[node] = node.frames
        inputs = [set(stage.inputs) for stage in program.stages[1:]]
        for index, stage in enumerate(program.stages):
            self._add(stage, set[Node]().union(*inputs[index:]), group)

    def home(self, value: Node) -> Node:
        """The buffer that `value` is read from."""
        return self._homes.get(value, value)

    def homes(self, values: Sequence[Node]) -> Iterator[Node]:
        return map(self._homes.get, values, values)

    def used(self, kernels: Iterable[Kernel]) -> dict[Node, None]:
        """The buffers that these read or store in."""
        values: list[Node] = []
        for kernel in kernels:
            values += kernel.reads
            values += kernel.stores
        return dict.fromkeys(self.homes(values))

    def copied_out(self, carries: Iterable[Node]) -> list[Kernel]:
        """What makes copies of these, which are then read in their place after their loop."""
        copies = {carry: Node(broadcast, (carry,), carry.type) for carry in carries}
        for value, home in self._homes.items():
            if home in copies and isinstance(value, Final | Result):
                self._homes[value] = copies[home]
        if self.temporaries:
            self.temporaries |= {copy if x in self.temporaries else x for x, copy in copies.items()}
        return [Kernel(x.type, stores={x: x}).extend([x]) for x in copies.values()]

    def made_of(self, given: type | UnionType) -> list[Kernel]:
        """The kernels outside loops that need only such shared leaves, and assign nothing."""
        kernels, known = [], set[Node]()
        for kernel in (x for block in self.blocks if not block.loop for x in block.kernels):
            if kernel.type.kind != Kind.SHARED:
                continue
            for x in kernel.reads:
                if not (x in known or (isinstance(x, given) and x.type.kind == Kind.SHARED)):
                    break
            else:
                assigns = any(buffer is not value for buffer, value in kernel.stores.items())
                if not (assigns or any(x.op.writes for x in kernel.nodes)):
                    kernels.append(kernel)
                    known.update(kernel.stores)
        return kernels

    @property
    def kernels(self) -> list[Kernel]:
        return [kernel for block in self.blocks for kernel in block.kernels]

    @property
    def buffers(self) -> list[Node]:
        ends = *self.program.arguments.values(), *self.results.values()
        return list(self.used(self.kernels) | dict.fromkeys(ends))

    @property
    def results(self) -> dict[str, Node]:
        """The buffer that each is read from."""
        return {name: self.home(node) for name, node in self.program.results.items()}

    def _add(self, stage: Stage, used_later: set[Node], group: Grouping) -> None:
        nodes = list(stage.nodes)
        computed = set(nodes)
        assignments = {}
        for buffer, value in stage.assignments.items():
            if value in computed:
                assignments[buffer] = value
            elif isinstance(buffer, Result) and isinstance(value, Argument | Final):
                self._homes[buffer] = self.home(value)  # nothing overwrites these
            elif value is not buffer:
                assignments[buffer] = Node(broadcast, (value,), value.type)
                nodes.append(assignments[buffer])
        running = stage.running
        kept = used_later | ({running} if running else set())
        kernels = group(nodes, kept | set(assignments.values()))
        kernels += self._assign(kernels, assignments, used_later)
        read = kept.union(*[kernel.reads for kernel in kernels]).difference(self._homes)
        for kernel in kernels:
            for x in kernel.values:
                if x in read:
                    kernel.stores[x] = x
        self.blocks.append(Block(kernels, stage.loop, running and self.home(running)))

    def _assign(
        self, kernels: list[Kernel], assignments: dict[Node, Node], used_later: set[Node]
    ) -> list[Kernel]:
        """Store each value straight into its destination if the old one is done with by then.

        Returns the copies that the others need at the end of the stage.
        """
        producer = {x: index for index, kernel in enumerate(kernels) for x in kernel.values}
        free_from = {x: index for index, kernel in enumerate(kernels) for x in kernel.operands}
        for index, kernel in enumerate(kernels):
            for x in kernel.inputs:
                if x in assignments:
                    free_from[x] = max(free_from.get(x, 0), index + 1)
        copies: dict[Node, list[Node]] = {}
        for buffer, value in assignments.items():
            kernel = kernels[producer[value]]
            is_full = countOf(kernel.stores.values(), value) == MOST_COPIES
            if is_full or producer[value] < free_from.get(buffer, 0):
                copies.setdefault(value, []).append(buffer)
                continue
            kernel.stores[buffer] = value
            if value not in used_later:
                self._homes.setdefault(value, buffer)
        return [x for value, buffers in copies.items() for x in copying(value, buffers)]

    def __str__(self) -> str:
        printer, lines = Printer(self.program), []
        for block in self.blocks:
            lines.append(heading(block.loop))
            for kernel in (x for x in block.kernels if x.first_step < NEVER):
                when = f", from step {kernel.first_step}" * bool(kernel.first_step)
                when += f", but for the last {kernel.spare_steps}" * bool(kernel.spare_steps)
                lines.append(f"  kernel {shape(kernel.type)}{when}")
                lines += (f"    {printer.operation(x)}" for x in kernel.values)
                for buffer, x in kernel.stores.items():
                    into = f" in {printer.name(buffer)}" * (buffer is not x)
                    lines.append(f"    store {printer.name(x)}{into}")
        return "\n".join(lines)


def copying(value: Node, buffers: Iterable[Node]) -> list[Kernel]:
    """Each kernel makes one copy or the most, so that any number takes the same two routines."""
    alike: dict[Type, list[Node]] = {}
    for buffer in buffers:
        alike.setdefault(buffer.type, []).append(buffer)
    kernels = []
    for stored, left in alike.items():
        type = stored._replace(kind=min(stored.kind, Kind.BATCH))  # a record takes one frame
        while left:
            count = MOST_COPIES if len(left) >= MOST_COPIES else 1
            copy = Node(broadcast, (value,), type)
            kernels.append(Kernel(type, stores=dict.fromkeys(left[:count], copy)).extend([copy]))
            del left[:count]
    return kernels
