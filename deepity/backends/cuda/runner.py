"""A call of a program: one launch for its arguments, one graph, and one launch for its results."""

from __future__ import annotations

import math
import struct
from collections.abc import Callable, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any

from deepity.backends.base import Array
from deepity.backends.cuda.executable import STEPS_PER_LAUNCH, Executable
from deepity.backends.cuda.layout import THREADS, pitch
from deepity.backends.cuda.source import MOST_MOVES, transfer_source
from deepity.backends.sizes import Calls, Sizes
from deepity.compiler.ir.node import SCALAR, Node
from deepity.compiler.plan.plan import Plan

if TYPE_CHECKING:
    from deepity.backends.cuda.workspace import CUDAWorkspace

MOST_GRAPHS = 32  # kept for one program
MOST_GRAPH_LAUNCHES = 20_000

# As in transfer.cuh.
_MOVE = struct.Struct("3Q3Id")
_MOVES = struct.Struct(f"Q{MOST_MOVES * _MOVE.size}s")


class GraphRunner:
    """Kernels see only buffers allocated here. A smaller call reuses what a larger built."""

    def __init__(self, workspace: CUDAWorkspace, plan: Plan) -> None:
        self.device, self.dtype = workspace.device, workspace.dtype
        mixed = workspace.low_precision
        allocate = partial(Executable, self.device, plan, workspace.variables, self.dtype, mixed)
        self.calls = Calls(plan, allocate, _Call, MOST_GRAPHS)
        with self.device.current():
            (self.transfer,) = self.device.compile({transfer_source(self.dtype)}).values()

    def __call__(self, arguments: Mapping[str, Any]) -> dict[str, Array]:
        device, dtype, sizes = self.device, self.dtype, (arguments["batch"], arguments["steps"])
        with device.current():
            call = self.calls[sizes]
            moves = [move(0, 1, 1, 0, 0, arguments[name]) for name, move in call.numbers]
            given = [device.asarray(arguments[port.name], dtype) for port in call.arrays]
            for port, array in zip(call.arrays, given, strict=True):
                moves.append(port.filled_from(device.address(array), array.shape))
            self._move(moves, call.most_in)
            call.run()
            results = {port.name: device.empty(port.shape, dtype) for port in call.results}
            moves = [port.copied_to(device.address(results[port.name])) for port in call.results]
            self._move(moves, call.most_out)
        return results

    def _move(self, moves: list[bytes], most_elements: int) -> None:
        blocks = min(most_elements // THREADS + 1, 8 * self.device.limits.processors)
        for first in range(0, len(moves), MOST_MOVES):
            part = moves[first : first + MOST_MOVES]
            self.device.launch(
                self.transfer, blocks, 0, _MOVES.pack(len(part), b"".join(part)), False
            )


class _Port:
    """An argument or a result, and its buffer."""

    def __init__(self, name: str, node: Node, executable: Executable, sizes: Sizes) -> None:
        self.name = name
        self.address = executable.address(node)
        self.shape = () if node.type == SCALAR else sizes.plain(node.type)
        self.count = math.prod(self.shape)
        self.width = node.type.width
        self.padding = pitch(self.width) - self.width

    def filled_from(self, address: int, shape: tuple[int, ...]) -> bytes:
        if shape != self.shape:
            raise ValueError(f"Expected an array of shape {self.shape}, not {shape}.")
        return _MOVE.pack(self.address, address, self.count, self.width, self.padding, 0, 0)

    def copied_to(self, address: int) -> bytes:
        return _MOVE.pack(address, self.address, self.count, self.width, 0, self.padding, 0)


class _Call:
    """What calls of one size have in common."""

    def __init__(self, executable: Executable, sizes: Sizes) -> None:
        self.executable, self.sizes = executable, sizes
        plan = executable.plan
        ports = [_Port(name, x, executable, sizes) for name, x in plan.program.arguments.items()]
        self.numbers = [(x.name, partial(_MOVE.pack, x.address)) for x in ports if not x.shape]
        self.arrays = [port for port in ports if port.shape]
        self.results = [_Port(name, x, executable, sizes) for name, x in plan.results.items()]
        self.most_in = max((port.count for port in ports), default=0)
        self.most_out = max((port.count for port in self.results), default=0)
        launches = executable.launches_per_step * sizes.steps
        is_short = launches <= MOST_GRAPH_LAUNCHES and sizes.steps <= STEPS_PER_LAUNCH
        self.recordable = is_short and not executable.waits_for_the_host
        self.has_run = False
        self.replay: Callable[[], None] | None = None

    def run(self) -> None:
        """A graph is recorded the second time, when it has a chance to pay and cuBLAS is loaded."""
        if self.replay is None and self.has_run and self.recordable:
            self.replay = self.executable.device.recorded(partial(self.executable.run, self.sizes))
        if self.replay is None:
            self.executable.run(self.sizes)
            self.has_run = True
        else:
            self.replay()
