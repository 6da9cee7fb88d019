"""The elementwise part of a kernel, run on one chunk."""

from __future__ import annotations

from functools import partial
from itertools import count
from typing import NamedTuple

from deepity.backends.cpu.chunks import Context, Grid, each_chunk
from deepity.backends.cpu.emitter import WORD, Emitter, Int, Real
from deepity.backends.cpu.integers import integer_product
from deepity.backends.cpu.layout import View, When
from deepity.backends.cpu.vector_math import FORMULAS, evaluate
from deepity.compiler.ir.node import Constant, Kind, Node, Op, Type
from deepity.compiler.plan.fusion import Kernel
from deepity.compiler.trace.composites import Composite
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
    if anchor := kernel.anchor:
        numbers[anchor] = 0
        lines.append(("integers" if anchor.op is integer_product else "anchor", ()))
    cheap = []
    for index, x in enumerate(kernel.operands):
        numbers[x] = len(lines)
        lines.append((_access(x.type, kernel.type), (index,)))
        if x.op.cost == 1 and type(x.op) is Elementwise:
            cheap.append(x)
    # One instruction on what is loaded anyway, such as a ReLU's mask, is quicker than a load.
    again = [x for x in cheap if all(y in numbers or type(y) is Constant for y in x.args)]
    number = numbers.__getitem__
    for node in again + kernel.nodes:
        for x in node.args:
            if x not in numbers:
                numbers[x] = len(lines)
                lines.append(("constant", (x.value,)) if type(x) is Constant else ("step", ()))
        numbers[node] = len(lines)
        lines.append((node.op, tuple(map(number, node.args))))
    return Formula(tuple(lines), tuple(map(number, kernel.stores.values())))


def expanded(formula: Formula, type: Type) -> Formula:
    """With each composite's own lines. What those read and write follows the kernel's own."""
    lines: list[tuple[Op | str, tuple[float, ...]]] = []
    reads = count(sum(op in _ACCESSES for op, _ in formula.lines))
    numbers: list[int] = []
    written: list[int] = []

    def add(op: Op | str, *args: float) -> int:
        lines.append((op, args))
        return len(lines) - 1

    for op, args in formula.lines:
        given = args if isinstance(op, str) else [numbers[int(x)] for x in args]
        if isinstance(op, Composite):
            own = [add(_access(x.type, type), next(reads)) for x in op.reads]
            value, *others = op.values([*map(int, given), *own], partial(add, "constant"), add)
            numbers.append(value)
            written += others
        else:
            numbers.append(add(op, *given))
    return Formula(tuple(lines), (*(numbers[x] for x in formula.stored), *written))


def _access(operand: Type, result: Type) -> str:
    kind, positions, width = operand
    by_row = positions > 1 if result.positions > 1 else kind != Kind.SHARED
    if by_row:
        return "each" if width == result.width else "each_row"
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
    tile: Int,
    panels: Int,
    tile_bytes: Int,
    /,
    row_bytes: Int,
    views: Int,
    finder: Int,
    *,
    formula: Formula,
    registers: int,
    is_hot: bool,
) -> None:
    """`views` lists those of the operands, and then those of the outputs. `finder` runs
    `find_addresses`."""
    e.use_registers(registers)
    when = e.load_fields(When, moment)
    operands = sum(op in _ACCESSES for op, _ in formula.lines)
    total = operands + len(formula.stored)
    if is_hot:
        addresses = [
            e.load_fields(View, views, n).now(when, panel, sample, position) for n in range(total)
        ]
    else:  # written out, these would be most of the code to compile
        found = e.words_on_stack(total)
        e.invoke(finder, moment, panel, sample, position, views, total, found)
        addresses = [e.load_word(found, number) for number in range(total)]
    values: dict[int, Real] = {}

    # What is the same for the whole chunk is loaded first.
    for number, (op, args) in enumerate(formula.lines):
        if op == "constant":
            values[number] = e.vector(args[0])
        elif op == "step":
            values[number] = e.splat(when.step)
        elif op == "once":
            values[number] = e.splat(e.load_scalar(addresses[int(args[0])]))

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
        return evaluate(e, op if op in FORMULAS else op.base, *(values[int(x)] for x in args))

    def finish(row: Int, column: Int, offset: Int) -> None:
        for number, (op, args) in enumerate(formula.lines):
            if number not in values:
                values[number] = value(op, args, row, column, offset)
        for destination, number in zip(destinations, formula.stored, strict=True):
            e.store(values[number], destination, offset)

    with e.loop(0, panels) as index:
        strides = (n * len(View._fields) + View._fields.index("panel") for n in range(total))
        moved = [x + index * e.load_word(views, n) for x, n in zip(addresses, strides, strict=True)]
        sources, destinations, scratch = (
            moved[:operands],
            moved[operands:],
            tile + index * tile_bytes,
        )
        if any(op in ("each_row", "each_column") for op, _ in formula.lines):
            with e.loop(0, rows) as row, e.loop(0, row_bytes, e.vector_bytes) as column:
                finish(row, column, row * row_bytes + column)
        else:
            with e.loop(0, rows * row_bytes, e.vector_bytes) as offset:
                finish(offset, offset, offset)


def find_addresses(
    e: Emitter,
    moment: Int,
    panel: Int,
    sample: Int,
    position: Int,
    views: Int,
    total: Int,
    found: Int,
    /,
) -> None:
    when = e.load_fields(When, moment)
    with e.loop(0, total) as index:
        e.store(
            e.load_fields(View, views, index).now(when, panel, sample, position),
            found,
            index * WORD,
        )


def only_epilogue(e: Emitter, call: Int, /, grid: Grid) -> None:
    with each_chunk(e, Context.load(e, call), grid):
        pass
