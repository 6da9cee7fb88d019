"""A program as kernels that read and write buffers: what the fused back ends generate code from.

A buffer is named by a node: an argument, variable, array, carry, record or result, or an
operation whose value has nowhere else to be.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from deepity.compiler.ir.node import Argument, Final, Frame, Loop, Node, Result
from deepity.compiler.ir.printer import Printer, heading, shape
from deepity.compiler.ir.program import Program, Stage
from deepity.compiler.plan.fusion import Kernel
from deepity.compiler.plan.wavefront import NEVER
from deepity.compiler.trace.elementwise import broadcast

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
        self._copies: dict[Node, Node] = {}
        inputs = [set(stage.inputs) for stage in program.stages[1:]]
        for index, stage in enumerate(program.stages):
            self._add(stage, set[Node]().union(*inputs[index:]), group)

    def home(self, value: Node) -> Node:
        """The buffer that `value` is read from."""
        if type(value) is Final:
            return self._copies.get(value.carry, value.carry)
        if type(value) is Frame:
            return value.frames
        return self._homes.get(value, value)

    def copied_out(self, carry: Node) -> Kernel:
        """What makes a copy of a carry, which is then read in its place after the loop."""
        copy = self._copies[carry] = Node(broadcast, (carry,), carry.type)
        for result in self.program.results.values():
            if self._homes.get(result) is carry:
                self._homes[result] = copy
        if self.temporaries:
            self.temporaries.add(copy if carry in self.temporaries else carry)
        return Kernel(carry.type, nodes=[copy], stores={copy: copy})

    @property
    def kernels(self) -> list[Kernel]:
        return [kernel for block in self.blocks for kernel in block.kernels]

    @property
    def buffers(self) -> list[Node]:
        used = [self.home(x) for kernel in self.kernels for x in (*kernel.reads, *kernel.stores)]
        return list(
            dict.fromkeys([*used, *self.program.arguments.values(), *self.results.values()])
        )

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
        read = kept.union(*(kernel.reads for kernel in kernels))
        for kernel in kernels:
            kernel.stores |= {x: x for x in kernel.values if x in read and x not in self._homes}
        self.blocks.append(Block(kernels, stage.loop, running and self.home(running)))

    def _assign(
        self, kernels: list[Kernel], assignments: dict[Node, Node], used_later: set[Node]
    ) -> list[Kernel]:
        """Store each value straight into its destination if the old one is done with by then.

        Returns the copies that the others need at the end of the stage.
        """
        producer = {x: index for index, kernel in enumerate(kernels) for x in kernel.values}
        free_from: dict[Node, int] = {}
        for index, kernel in enumerate(kernels):
            free_from |= dict.fromkeys(kernel.operands, index)
            free_from |= dict.fromkeys(kernel.inputs, index + 1)
        copies = []
        for buffer, value in assignments.items():
            if producer[value] < free_from.get(buffer, 0):
                copies.append(copying(value, buffer))
                continue
            kernels[producer[value]].stores[buffer] = value
            if value not in used_later:
                self._homes.setdefault(value, buffer)
        return copies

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


def copying(value: Node, buffer: Node) -> Kernel:
    copy = Node(broadcast, (value,), buffer.type)
    return Kernel(buffer.type, nodes=[copy], stores={buffer: copy})
