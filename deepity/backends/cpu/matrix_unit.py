"""Intel's matrix unit (AMX), which multiplies registers of 16 x 16 words."""

from __future__ import annotations

import ctypes
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from itertools import product
from typing import Any, NamedTuple

from deepity.backends.cpu.emitter import I8, VOID, WORD, Emitter, Int, Word
from deepity.backends.cpu.pieces import PIECES, SIDE
from deepity.backends.cpu.segments import ROW_BYTES, SEGMENT_BYTES
from deepity.backends.cpu.target import Target

BLOCK = 2 * SIDE  # the rows and the columns of the result that are summed at once
LINE_BYTES = 4 * SIDE  # in a row of a register
# The left operand lies as (blocks of rows, steps along the sums, pieces, rows).
PIECE_BYTES = BLOCK * LINE_BYTES
STEP_BYTES = PIECES * PIECE_BYTES
FETCHES = 12  # in each step, of what each strip wants next

# Four registers hold the sums. Two for each operand start at these.
_LEFT, _RIGHT = 4, 6
# Which pieces meet. Each pair shares one with the pair before, which stays in its registers.
# In this order a product with 1 is exact.
_PAIRS = (1, 1), (0, 1), (0, 2), (0, 0), (1, 0), (2, 0)
# In words: a palette's number, and then each register's bytes across and its rows.
_SHAPES = 1, 0, *[LINE_BYTES * 0x0001000100010001] * 2, 0, 0, SIDE * 0x0101010101010101, 0
_ARCH_PRCTL, _REQUEST_PERMISSION, _TILE_DATA = 158, 0x1023, 18


def is_usable(target: Target) -> bool:
    return target.vector_bytes == LINE_BYTES and target.has("amx-bf16") and _is_permitted()


@cache
def _is_permitted() -> bool:
    """Linux has a process ask, since the registers make each signal's stack frame larger."""
    request = map(ctypes.c_long, (_ARCH_PRCTL, _REQUEST_PERMISSION, _TILE_DATA))
    return sys.platform == "linux" and not ctypes.CDLL(None).syscall(*request)


def instruction(e: Emitter, name: str, *registers: int, rows: tuple[Word, ...] = ()) -> None:
    """`rows` is the address of the first, and the bytes to the next."""
    memory = [e.pointer(e.word(x)) for x in rows[:1]] + [e.word(x).ir for x in rows[1:]]
    e.intrinsic(f"x86.{name}", VOID, *map(I8, registers), *memory)


@contextmanager
def in_use(e: Emitter) -> Iterator[None]:
    instruction(e, "ldtilecfg", rows=(e.on_stack(_SHAPES),))
    yield
    instruction(e, "tilerelease")


class Strip(NamedTuple):
    """One vector's worth of a product's columns."""

    result: Any
    b: Any
    wanted_next: Any  # as much memory as it reads of `b`, to be fetched meanwhile


def multiply(
    e: Emitter,
    two: Int,
    accumulate: Int,
    rows: Int,
    row_count: Int,
    a: Int,
    segments: Int,
    steps: Int,
    /,
    row_bytes: Int,
    *,
    b_row_bytes: int,
    pieces: int,
) -> None:
    """result[row] (+)= a[row] b, for the listed rows of `two` strips, in so many `pieces`.

    Every other segment tells where a step lies in `b`. The strips may be the same.
    """
    strips = [e.load_fields(Strip, two + n * len(Strip._fields) * WORD) for n in (0, 1)]
    fetched, spare = e.variable(e.word(0)), e.words_on_stack(2 * BLOCK, e.vector_type)
    blocks = (row_count + BLOCK - 1) // BLOCK
    pace = (pieces * SIDE * LINE_BYTES // (blocks * FETCHES) + 1).at_most(LINE_BYTES)

    def fetch() -> None:
        for strip in strips:
            e.prefetch(strip.wanted_next, fetched.value, level=2)
        fetched.value += pace

    def place(row: Int) -> Int:
        return e.load_word(rows + row * ROW_BYTES, 1)

    with e.loop(0, row_count, BLOCK) as top:
        height = (row_count - top).at_most(BLOCK)
        is_in_place = height.equals(BLOCK) & (
            place(top + height - 1) - place(top) < BLOCK * row_bytes
        )
        asides = spare, spare + BLOCK * LINE_BYTES
        corners = [
            is_in_place.select(x.result + place(top), asides[n]) for n, x in enumerate(strips)
        ]
        pitch = is_in_place.select(row_bytes, LINE_BYTES)

        def move_sums(name: str) -> None:
            for down, across in product(range(2), range(2)):
                lines = corners[across] + down * SIDE * pitch, pitch
                instruction(e, name, 2 * down + across, rows=lines)

        def copy_rows(is_outward: bool) -> None:
            with e.when(is_in_place.equals(0)), e.loop(0, height) as row:
                for strip, aside in zip(strips, asides, strict=True):
                    ends = strip.result + place(top + row), aside + row * LINE_BYTES
                    e.store(e.load(ends[is_outward]), ends[not is_outward])

        with e.when(accumulate.equals(0)):
            for register in range(_LEFT):
                instruction(e, "tilezero", register)
        with e.when(accumulate > 0):
            copy_rows(is_outward=False)
            move_sums("tileloadd64")
        for halves, is_due in ((2, height > SIDE), (1, height <= SIDE)):
            with e.when(is_due), e.loop(0, steps) as step:
                left = a + (top // BLOCK * steps + step) * STEP_BYTES
                along = e.load_word(segments + 2 * step * SEGMENT_BYTES, 1)
                rights = [strip.b + along for strip in strips]
                _add_step(e, left, rights, b_row_bytes, pieces, halves, fetch)
        move_sums("tilestored64")
        copy_rows(is_outward=True)


def _add_step(
    e: Emitter,
    left: Int,
    rights: list[Int],
    row_bytes: int,
    pieces: int,
    halves: int,
    fetch: Callable[[], None],
) -> None:
    """The next step's operands are brought to the nearest cache. Where another thread shares the
    core, the unit does nothing while it waits for a load."""
    b_piece, pairs = SIDE * row_bytes, [x for x in _PAIRS if sum(x) < pieces]
    turns, held = list(product(pairs, range(halves), range(2))), dict[int, int]()
    fetches: list[Callable[[], None]] = [fetch] * FETCHES
    for piece, line in product(range(pieces), range(BLOCK)):
        in_b = (pieces + piece) * b_piece + line // 2 * row_bytes
        in_a = STEP_BYTES + piece * PIECE_BYTES + line * LINE_BYTES
        fetches += [partial(e.prefetch, rights[line % 2], in_b)]
        fetches += [partial(e.prefetch, left, in_a)] * (line < halves * SIDE)

    def load(register: int, piece: int, base: Int, offset: int, pitch: int) -> None:
        if held.get(register) != piece:
            held[register] = piece
            instruction(e, "tileloadd64", register, rows=(base + offset, pitch))

    for turn, ((i, j), down, across) in enumerate(turns):
        load(_LEFT + down, i, left, i * PIECE_BYTES + down * SIDE * LINE_BYTES, LINE_BYTES)
        load(_RIGHT + across, j, rights[across], j * b_piece, row_bytes)
        instruction(e, "tdpbf16ps", 2 * down + across, _LEFT + down, _RIGHT + across)
        for emit in fetches[turn :: len(turns)]:
            emit()
