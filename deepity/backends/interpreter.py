"""The plain interpreter: slow, obvious, and the definition of what a program means.

Samples are (batch, positions, width) and shared values (positions, width), so the library's own
broadcasting is the program's.
"""

from __future__ import annotations

import importlib
import math
from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from deepity.backends.base import Array, Backend, Runner, Workspace
from deepity.backends.formulas import HASH_MULTIPLIERS, erf_of_magnitude, hash_words
from deepity.backends.sizes import Sizes
from deepity.compiler.ir import node as ir
from deepity.compiler.ir.node import SCALAR, Node
from deepity.compiler.ir.program import Program, Stage
from deepity.compiler.ir.tables import ABSENT, Table, Window
from deepity.compiler.trace import elementwise as ew
from deepity.compiler.trace import structured as st

SUMMED_IN_TURN = 64


class ArrayBackend(Backend):
    """Run networks on any array-API library, one operation at a time."""

    def __init__(self, xp: Any, device: Any = None) -> None:
        self.xp = xp
        self.device = device

    def workspace(self, dtype: str) -> Workspace:
        return ArrayWorkspace(self.xp, self.device, dtype)

    def __getstate__(self) -> tuple[str, Any]:
        return self.xp.__name__, self.device  # a module cannot be pickled

    def __setstate__(self, state: tuple[str, Any]) -> None:
        self.xp, self.device = importlib.import_module(state[0]), state[1]


class ArrayWorkspace(Workspace):
    def __init__(self, xp: Any, device: Any, dtype: str) -> None:
        from array_api_compat import array_namespace

        super().__init__(dtype)
        self.xp = array_namespace(xp.asarray(0.0))
        self.device = device
        self.real = getattr(self.xp, self.dtype.name)
        self.variables: dict[str, Array] = {}

    def asarray(self, array: Array) -> Array:
        return self.xp.asarray(array, dtype=self.real, device=self.device)

    def to_numpy(self, array: Array) -> NDArray[Any]:
        # Some libraries export read-only views.
        return np.require(np.from_dlpack(array, device="cpu"), requirements=["WRITEABLE"])

    def store(self, name: str, matrix: NDArray[Any]) -> None:
        self.variables[name] = self.asarray(matrix.copy())

    def fetch(self, name: str) -> NDArray[Any]:
        return self.to_numpy(self.variables[name])

    def runner(self, program: Program) -> Runner:
        return lambda arguments: Run(self, arguments).results(program)


class Run:
    """One call of a program."""

    def __init__(self, workspace: ArrayWorkspace, arguments: Mapping[str, Any]) -> None:
        self.workspace = workspace
        self.xp = workspace.xp
        self.arguments = arguments
        self.sizes = Sizes(arguments["batch"], arguments["steps"])
        self.values: dict[Node, Array] = {}
        self.recorded: dict[Node, dict[int, Array]] = {}
        self.step = 0

    def results(self, program: Program) -> dict[str, Array]:
        # Overflow is reported by the rules, which look for it in their results.
        with np.errstate(all="ignore"):
            for stage in program.stages:
                self.loop(stage) if stage.loop else self.stage(stage)
        # All at once, so that Ctrl-C cannot come between two of them.
        assigned = (x for x in program.assignments if isinstance(x, ir.Variable))
        self.workspace.variables.update({x.name: self.values[x] for x in assigned})
        return {name: self.exported(node) for name, node in program.results.items()}

    def loop(self, stage: Stage) -> None:
        assert stage.loop
        steps = range(self.sizes.steps)
        for step in reversed(steps) if stage.loop.reverse else steps:
            self.step = step
            self.stage(stage)
            if stage.running and not self.xp.any(self.value(stage.running) != 0):
                break

    def stage(self, stage: Stage) -> None:
        for node in stage.nodes:
            self.values[node] = self.compute(node, *map(self.value, node.args))
        for destination, value in [(to, self.value(x)) for to, x in stage.assignments.items()]:
            if isinstance(destination, ir.Record):
                self.recorded.setdefault(destination, {})[self.step] = value
            else:
                self.values[destination] = value

    def shape(self, node: Node) -> tuple[int, ...]:
        return *self.sizes.leading(node.type), *node.type[1:]

    def plain_shape(self, node: Node) -> tuple[int, ...]:
        return () if node.type == SCALAR else self.sizes.plain(node.type)

    def exported(self, node: Node) -> Array:
        return self.xp.asarray(self.xp.reshape(self.value(node), self.plain_shape(node)), copy=True)

    def value(self, node: Node) -> Array:
        if isinstance(node, ir.Step):
            return self.full(node, self.step)
        if isinstance(node, ir.Frame):
            return self.value(node.frames)[self.step, ...]
        if node not in self.values:
            self.values[node] = self.leaf(node)
        return self.values[node]

    def full(self, node: Node, number: float) -> Array:
        return self.xp.broadcast_to(self.workspace.asarray(float(number)), self.shape(node))

    def leaf(self, node: Node) -> Array:
        match node:
            case ir.Constant(value=value):
                return self.full(node, value)
            case ir.ConstantArray(data=data):
                return self.workspace.asarray(data.array)
            case ir.Variable(name=name):
                return self.workspace.variables[name]
            case ir.Argument(name=name):
                return self.xp.reshape(
                    self.workspace.asarray(self.arguments[name]), self.shape(node)
                )
            case ir.Final(carry=carry):
                return self.values[carry]
            case ir.Record() if node in self.recorded:
                return self.xp.stack([frame for _, frame in sorted(self.recorded[node].items())])
            case ir.Record():
                return self.full(node, 0)
        raise NotImplementedError(f"A program cannot read {node!r}.")

    def compute(self, node: Node, x: Array, *others: Array) -> Array:
        xp, real = self.xp, self.workspace.real
        match node.op.base:
            case ew.broadcast | ew.stop_gradient:
                return xp.broadcast_to(x, self.shape(node))
            case ew.greater | ew.greater_equal | ew.equal | ew.isfinite:
                return xp.astype(getattr(xp, node.op.name)(x, *others), real)
            case ew.where:
                return xp.where(x != 0, *others)
            case ew.causal:
                return xp.where(others[0] < others[1], x + ew.HIDDEN, x)
            case ew.tanh:  # a variant's further arguments only save time
                return xp.tanh(x)
            case ew.sigmoid:
                return 1 / (1 + xp.exp(-x))
            case ew.erf:
                itemsize = self.workspace.dtype.itemsize
                return xp.sign(x) * erf_of_magnitude(xp.abs(x), itemsize, xp.exp)
            case ew.hash:
                word = partial(xp.asarray, dtype=xp.uint32, device=self.workspace.device)
                words = [xp.astype(each, xp.uint32) for each in (x, *others)]
                return xp.astype(hash_words(words, [word(m) for m in HASH_MULTIPLIERS]), real)
            case st.product if node.window.transposed:
                return self.scattered(x, others[0], node.window)
            case st.product:
                return xp.reshape(self.patches(x, node.window.table) @ others[0], self.shape(node))
            case st.outer:
                return self.patches(x, node.window.table).T @ self.as_matrix(others[0])
            case st.depthwise:
                return xp.sum(self.windows(x, node.window.table) * others[0], axis=-2)
            case st.depthwise_outer:
                terms = self.windows(x, node.window.table) * others[0][..., None, :]
                return self.summed(terms)
            case st.sample_product | st.sample_outer:
                a, b = (
                    xp.reshape(each, (each.shape[0], node.taps, -1, each.shape[-1]))
                    for each in (x, *others)
                )
                left = xp.matrix_transpose(a) if node.op is st.sample_outer else a
                return xp.reshape(left @ b, self.shape(node))
            case st.gather:
                return self.gathered(x, others[0])
            case st.scatter_add:
                chosen = self.numbered(node.type.positions) == self.as_matrix(others[0]).T
                terms = self.as_matrix(x)
                used = xp.where(xp.any(chosen, axis=0)[:, None], terms, xp.zeros_like(terms))
                return xp.astype(chosen, real) @ used
            case st.transpose:
                blocks = xp.reshape(x, (node.taps, -1, x.shape[-1]))
                return self.as_matrix(xp.matrix_transpose(blocks))
            case st.sum_columns:
                return xp.sum(x, axis=-1, keepdims=True)
            case st.max_columns:
                return xp.max(x, axis=-1, keepdims=True)
            case st.sum_batch:
                return self.summed(x)
            case st.sum_pool:
                return xp.sum(self.windows(x, node.table), axis=-2)
            case st.max_pool:
                return xp.max(self.windows(x, node.table, -math.inf), axis=-2)
            case st.argmax_pool:
                first = xp.argmax(self.windows(x, node.table, -math.inf), axis=-2, keepdims=True)
                won = xp.astype(first, real) == self.numbered(node.table.array.shape[1])
                positions = self.workspace.asarray(node.table.array[..., None])
                return xp.sum(xp.astype(won, real) * positions, axis=-2)
            case st.unpool:
                won = (
                    self.windows(others[0], node.table)
                    == self.numbered(node.type.positions)[:, None, :]
                )
                shares = self.windows(x, node.table)
                return xp.sum(xp.where(won, shares, xp.zeros_like(shares)), axis=-2)
            case st.take:
                elements = xp.reshape(x, (*x.shape[:-2], -1, 1))
                taken = xp.sum(self.windows(elements, node.table), axis=-2)
                return xp.reshape(taken, self.shape(node))
        return getattr(xp, node.op.base.name)(x, *others)  # the array API has the rest, by name

    def summed(self, x: Array) -> Array:
        """Every matrix, by halves: NumPy adds them in turn, and its rounding piles up."""
        x = self.xp.reshape(x, (math.prod(x.shape[:-2]), *x.shape[-2:]))
        half = x.shape[0] // 2
        if half < SUMMED_IN_TURN:
            return self.xp.sum(x, axis=0)
        return self.summed(x[:half, ...]) + self.summed(x[half:, ...])

    def gathered(self, tokens: Array, table: Array) -> Array:
        xp, count = self.xp, table.shape[0]
        is_row = (tokens >= 0) & (tokens < count) & (tokens == xp.floor(tokens))
        rows = xp.astype(xp.where(is_row, tokens, xp.full_like(tokens, count)), xp.int64)
        padded = xp.concat([table, xp.full_like(table[:1, :], math.nan)])
        taken = xp.take(padded, xp.reshape(rows, (-1,)), axis=0)
        return xp.reshape(taken, (*tokens.shape[:-1], -1))

    def numbered(self, count: int) -> Array:
        return self.workspace.asarray(np.arange(count)[:, None])

    def as_matrix(self, x: Array) -> Array:
        return self.xp.reshape(x, (math.prod(x.shape[:-1]), x.shape[-1]))

    def patches(self, x: Array, table: Table) -> Array:
        """One row for each output position of each sample, holding all that it reads."""
        windows = self.windows(x, table)
        shape = windows.shape
        return self.xp.reshape(windows, (math.prod(shape[:-2]), math.prod(shape[-2:])))

    def scattered(self, x: Array, weights: Array, window: Window) -> Array:
        """Each position times each tap's block of rows, summed where those taps land."""
        xp, width = self.xp, weights.shape[-1]
        blocks = xp.reshape(weights, (window.taps, -1, width))
        parts = xp.tensordot(x, blocks, axes=((x.ndim - 1,), (1,)))
        landing = Table(window.pixels.array.reshape(-1, 1)).inverse(window.outputs)
        listed = xp.reshape(parts, (*x.shape[:-2], window.pixels.array.size, width))
        return xp.sum(self.windows(listed, landing), axis=-2)

    def windows(self, x: Array, table: Table, absent: float = 0.0) -> Array:
        """The positions that each output reads: (..., outputs, reads, width)."""
        xp = self.xp
        padded = xp.concat([x, xp.full_like(x[..., :1, :], absent)], axis=-2)
        sources = np.where(table.array == ABSENT, x.shape[-2], table.array).ravel()
        taken = xp.take(padded, xp.asarray(sources, device=self.workspace.device), axis=x.ndim - 2)
        return xp.reshape(taken, (*x.shape[:-2], *table.array.shape, x.shape[-1]))
