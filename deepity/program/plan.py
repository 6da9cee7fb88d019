"""A program as kernels that read and write buffers: what the fused back ends generate code from.

A buffer is named by a node: an argument, variable, array, carry, record or result, or an
operation whose value has nowhere else to be.
"""

from __future__ import annotations

from dataclasses import dataclass

from deepity.program.fusion import Kernel, fuse
from deepity.program.loops import Loop
from deepity.program.node import SCALAR, Kind, Node
from deepity.program.program import Program, Stage
from deepity.program.wavefront import NEVER, Wavefront


@dataclass(frozen=True)
class Block:
    """Kernels to run in order: once, or at every step of `loop`.

    `running` is the buffer whose zeros mark the samples that the loop has finished with.
    """

    kernels: list[Kernel]
    loop: Loop | None = None
    running: Node | None = None
    wavefront: Wavefront | None = None


class Plan:
    """Within a kernel, all that an element needs is read before any of it is stored.

    In a loop, a buffer of frames is read and written at the current step, except by the sums
    over rows, which read every frame.
    """

    def __init__(self, program: Program) -> None:
        self.program = program
        self.blocks: list[Block] = []
        self._homes: dict[Node, Node] = {}
        for index, stage in enumerate(program.stages):
            used_later = {x for later in program.stages[index + 1 :] for x in _inputs(later)}
            self._add(stage, used_later)

    def home(self, value: Node) -> Node:
        """The buffer that `value` is read from."""
        if value.op == "final":
            return value.attr  # type: ignore[no-any-return]
        if value.op == "frame":
            return value.attr[1]  # type: ignore[no-any-return]
        return self._homes.get(value, value)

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

    def _add(self, stage: Stage, used_later: set[Node]) -> None:
        nodes = list(stage.nodes)
        computed = set(nodes)
        assignments = {}
        for buffer, value in stage.assignments.items():
            if value in computed:
                assignments[buffer] = value
            elif buffer.op == "result" and value.op in ("argument", "final"):
                self._homes[buffer] = self.home(value)  # nothing overwrites these
            elif value is not buffer:
                assignments[buffer] = Node("broadcast", value.type, (value,))
                nodes.append(assignments[buffer])
        running = stage.loop.running if stage.loop else None
        kept = used_later | ({running} if running else set())
        kernels = fuse(nodes, kept | set(assignments.values()))
        kernels += self._assign(kernels, assignments, used_later)
        read = kept.union(*(kernel.reads for kernel in kernels))
        for kernel in kernels:
            kernel.stores |= {x: x for x in kernel.values if x in read and x not in self._homes}
        running = self.home(running) if running else None
        if stage.wavefront:
            self._skip_still_work(kernels, stage.wavefront, running)
        if stage.loop and not running:
            self._spare_late_work(kernels, set(map(self.home, used_later)))
        self.blocks.append(Block(kernels, stage.loop, running, stage.wavefront))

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
            free_from |= dict.fromkeys(kernel.anchor.args if kernel.anchor else (), index + 1)
        copies = []
        for buffer, value in assignments.items():
            if producer[value] < free_from.get(buffer, 0):
                copies.append(_copying(value, buffer))
                continue
            kernels[producer[value]].stores[buffer] = value
            if value not in used_later:
                self._homes.setdefault(value, buffer)
        return copies

    def _skip_still_work(
        self, kernels: list[Kernel], wavefront: Wavefront, running: Node | None
    ) -> None:
        """Start each kernel at the first step that needs anything new from it."""
        wanted_from: dict[Node, int] = {running: 0} if running else {}
        for kernel in reversed(kernels):
            starts = []
            for buffer in kernel.stores:
                if buffer.op == "carry":
                    starts.append(wavefront.still_until.get(buffer, 0))
                elif buffer.type.kind == Kind.FRAMES:
                    starts.append(0)
                else:
                    zero_until = wavefront.zero_until.get(buffer, 0)
                    starts.append(max(wanted_from.get(buffer, NEVER), zero_until))
            kernel.first_step = min(starts)
            for buffer in kernel.stores:
                if buffer.op != "carry" and wanted_from.get(buffer, NEVER) < kernel.first_step:
                    zero = Node("constant", SCALAR, attr=0.0)
                    self.blocks[-1].kernels.append(_copying(zero, buffer))
            for buffer in map(self.home, kernel.reads):
                wanted_from[buffer] = min(wanted_from.get(buffer, NEVER), kernel.first_step)

    def _spare_late_work(self, kernels: list[Kernel], used_later: set[Node]) -> None:
        """Count the steps that each kernel's results take to reach anything that is kept."""
        writers = {buffer: index for index, x in enumerate(kernels) for buffer in x.stores}
        needed = [i for x, i in writers.items() if x in used_later or x.type.kind == Kind.FRAMES]
        spare: dict[int, int] = {}
        for steps in range(len(kernels)):
            a_step_earlier: list[int] = []
            while needed:
                if (index := needed.pop()) not in spare:
                    spare[index] = kernels[index].spare_steps = steps
                    for buffer in writers.keys() & map(self.home, kernels[index].reads):
                        writer = writers[buffer]
                        (needed if writer < index else a_step_earlier).append(writer)
            needed = a_step_earlier


def _inputs(stage: Stage) -> list[Node]:
    running = [stage.loop.running] if stage.loop and stage.loop.running else []
    return [
        *(arg for node in stage.nodes for arg in node.args),
        *stage.assignments.values(),
        *running,
    ]


def _copying(value: Node, buffer: Node) -> Kernel:
    copy = Node("broadcast", buffer.type, (value,))
    return Kernel(buffer.type, nodes=[copy], stores={buffer: copy})
