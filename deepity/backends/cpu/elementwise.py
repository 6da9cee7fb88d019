"""The elementwise part of a kernel, run on one chunk."""

from __future__ import annotations

from typing import NamedTuple

from deepity.backends.cpu.chunks import Context, Grid, each_chunk
from deepity.backends.cpu.emitter import WORD, Emitter, Int, Real, Word
from deepity.backends.cpu.integers import integer_product
from deepity.backends.cpu.layout import View, When
from deepity.backends.cpu.vector_math import FORMULAS, evaluate
from deepity.compiler.ir.node import Constant, Kind, Node, Op
from deepity.compiler.plan.fusion import Kernel
from deepity.compiler.trace.elementwise import Elementwise

_ACCESSES = ("each", "each_row", "each_column", "once")


class Formula(NamedTuple):
    """A kernel's elementwise work with its sizes and buffers left out, so that like kernels
    share code. A line is an operation and its arguments' line numbers, or a way to get an input."""

    lines: tuple[tuple[Op | str, tuple[float, ...]], ...]
    stored: tuple[int, ...]


def formula_of(kernel: Kernel) -> Formula:
    lines: list[tuple[Op | str, tuple[float, ...]]] = []
    numbers: dict[Node, int] = {}

    def add(node: Node, op: Op | str, *args: float) -> None:
        numbers[node] = len(lines)
        lines.append((op, args))

    if kernel.anchor:
        add(kernel.anchor, "integers" if kernel.anchor.op is integer_product else "anchor")
    for index, operand in enumerate(kernel.operands):
        add(operand, _access(operand, kernel), index)
    # One instruction on what is loaded anyway, such as a ReLU's mask, is quicker than a load.
    cheap = (x for x in kernel.operands if isinstance(x.op, Elementwise) and x.op.cost == 1)
    again = [x for x in cheap if all(y in numbers or type(y) is Constant for y in x.args)]
    for node in again + kernel.nodes:
        for arg in (x for x in node.args if x not in numbers):
            add(arg, *(("constant", arg.value) if isinstance(arg, Constant) else ("step",)))
        op = node.op if node.op in FORMULAS else node.op.base
        add(node, op, *(numbers[arg] for arg in node.args))
    return Formula(tuple(lines), tuple(numbers[x] for x in kernel.stores.values()))


def _access(operand: Node, kernel: Kernel) -> str:
    kind, positions, width = operand.type
    by_row = positions > 1 if kernel.type.positions > 1 else kind != Kind.SHARED
    if by_row:
        return "each" if width == kernel.type.width else "each_row"
    return "each_column" if width > 1 else "once"


def is_one_run(kernel: Kernel) -> bool:
    """Whether each operand has a row for every one of the result's, or one for them all."""
    return kernel.type.positions == 1 or all(
        (x.type.kind == Kind.SHARED) == (x.type.positions == 1) for x in kernel.operands
    )


def epilogue(
    e: Emitter,
    moment: Int,
    panel: Int,
    sample: Int,
    position: Int,
    rows: Int,
    scratch: Int,
    /,
    row_bytes: Int,
    views: Int,
    *,
    formula: Formula,
    registers: int,
    is_hot: bool,
) -> None:
    """`views` lists those of the operands, and then those of the outputs."""
    e.use_registers(registers)
    when = When._make(e.load_word(moment, field) for field in range(len(When._fields)))
    operands = sum(op in _ACCESSES for op, _ in formula.lines)
    count, fields = operands + len(formula.stored), len(View._fields)

    def address(index: Word) -> Int:
        view = View._make(e.load_word(views + index * fields * WORD, n) for n in range(fields))
        return e.word(view.now(when, panel, sample, position))

    if is_hot:
        addresses = list(map(address, range(count)))
    else:  # written out, these would be most of the code to compile
        found = e.words_on_stack(count)
        with e.loop(0, count) as index:
            e.store(address(index), found, index * WORD)
        addresses = [e.load_word(found, number) for number in range(count)]
    sources, destinations = addresses[:operands], addresses[operands:]
    values: dict[int, Real] = {}

    # What is the same for the whole chunk is loaded first.
    for number, (op, args) in enumerate(formula.lines):
        if op == "constant":
            values[number] = e.vector(args[0])
        elif op == "step":
            values[number] = e.splat(when.step)
        elif op == "once":
            values[number] = e.splat(e.load_scalar(sources[int(args[0])]))

    def value(op: Op | str, args: tuple[float, ...], row: Int, column: Int, offset: Int) -> Real:
        match op:
            case "anchor":
                return e.load(scratch, offset)
            case "integers":
                integers = e.bits(e.load(scratch, offset))
                return Real(e.builder, e.builder.sitofp(integers.ir, e.vector_type))
            case "each":
                return e.load(sources[int(args[0])], offset)
            case "each_column":
                return e.load(sources[int(args[0])], column)
            case "each_row":
                return e.splat(e.load_scalar(sources[int(args[0])], row * e.target.vector_bytes))
        assert isinstance(op, Op)
        return evaluate(e, op, *(values[int(arg)] for arg in args))

    def finish(row: Int, column: Int, offset: Int) -> None:
        for number, (op, args) in enumerate(formula.lines):
            if number not in values:
                values[number] = value(op, args, row, column, offset)
        for destination, number in zip(destinations, formula.stored, strict=True):
            e.store(values[number], destination, offset)

    if any(op in ("each_row", "each_column") for op, _ in formula.lines):
        with e.loop(0, rows) as row, e.loop(0, row_bytes, e.vector_bytes) as column:
            finish(row, column, row * row_bytes + column)
    else:
        with e.loop(0, rows * row_bytes, e.vector_bytes) as offset:
            finish(offset, offset, offset)


def only_epilogue(e: Emitter, call: Int, /, grid: Grid) -> None:
    with each_chunk(e, Context.load(e, call), grid):
        pass
