"""Intel's matrix unit (AMX), which multiplies registers of 16 x 16 words."""

from __future__ import annotations

import ctypes
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from itertools import product

from deepity.backends.cpu.emitter import I8, VOID, Emitter, Int, Word
from deepity.backends.cpu.pieces import PIECES, SIDE
from deepity.backends.cpu.segments import ROW_BYTES, SEGMENT_BYTES
from deepity.backends.cpu.target import Target

BLOCK = 2 * SIDE  # the rows and the columns of the result that are summed at once
LINE_BYTES = 4 * SIDE  # in a row of a register
BLOCK_BYTES = 2 * LINE_BYTES
# The left operand lies as (blocks of rows, steps along the sums, pieces, rows).
PIECE_BYTES = BLOCK * LINE_BYTES
STEP_BYTES = PIECES * PIECE_BYTES
FETCHES = 24  # in each step, of the weights that are wanted next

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


def multiply(
    e: Emitter,
    result: Int,
    accumulate: Int,
    rows: Int,
    row_count: Int,
    a: Int,
    b: Int,
    segments: Int,
    steps: Int,
    wanted_next: Int,
    /,
    *,
    row_bytes: int,
    pieces: int,
) -> None:
    """result[row] (+)= a[row] b, for the listed rows and one panel of `b`, in so many `pieces`.

    Every other segment tells where a step lies in `b`. As much again as it reads of `b` is
    `wanted_next`, and is fetched meanwhile.
    """
    blocks = (row_count + BLOCK - 1) // BLOCK * (row_bytes // BLOCK_BYTES)
    upcoming, pace = e.variable(wanted_next), pieces * SIDE * row_bytes // (blocks * FETCHES) + 1
    pace, spare = pace.at_most(LINE_BYTES), e.words_on_stack(2 * BLOCK, e.vector_type)

    def fetch() -> None:
        e.prefetch(upcoming.value, level=2)
        upcoming.value += pace

    def place(row: Int) -> Int:
        return result + e.load_word(rows + row * ROW_BYTES, 1)

    with e.loop(0, row_count, BLOCK) as top, e.loop(0, row_bytes, BLOCK_BYTES) as column:
        height, size = (row_count - top).at_most(BLOCK), (row_bytes - column).at_most(BLOCK_BYTES)
        is_whole = (height * size).equals(BLOCK * BLOCK_BYTES)
        is_in_place = is_whole & (place(top + height - 1) - place(top) < BLOCK * row_bytes)
        corner = is_in_place.select(place(top) + column, spare)
        pitch = is_in_place.select(e.word(row_bytes), BLOCK_BYTES)

        def move_sums(name: str) -> None:
            for down, across in product(range(2), range(2)):
                lines = corner + down * SIDE * pitch + across * LINE_BYTES, pitch
                instruction(e, name, 2 * down + across, rows=lines)

        def copy_rows(is_outward: bool) -> None:
            with e.when(is_in_place.equals(0)), e.loop(0, height) as row:
                ends = place(top + row) + column, spare + row * BLOCK_BYTES
                for offset in (0, size - LINE_BYTES):
                    e.store(e.load(ends[is_outward], offset), ends[not is_outward], offset)

        with e.when(accumulate.equals(0)):
            for register in range(_LEFT):
                instruction(e, "tilezero", register)
        with e.when(accumulate > 0):
            copy_rows(is_outward=False)
            move_sums("tileloadd64")
        for halves, is_due in ((2, height > SIDE), (1, height <= SIDE)):
            with e.when(is_due), e.loop(0, steps) as step:
                left = a + (top // BLOCK * steps + step) * STEP_BYTES
                right = b + e.load_word(segments + 2 * step * SEGMENT_BYTES, 1) + column
                _add_step(e, left, right, row_bytes, pieces, halves, fetch)
        move_sums("tilestored64")
        copy_rows(is_outward=True)


def _add_step(
    e: Emitter,
    left: Int,
    right: Int,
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
        in_b = (pieces + piece) * b_piece + line // 2 * row_bytes + line % 2 * LINE_BYTES
        in_a = STEP_BYTES + piece * PIECE_BYTES + line * LINE_BYTES
        fetches += [partial(e.prefetch, right, in_b)]
        fetches += [partial(e.prefetch, left, in_a)] * (line < halves * SIDE)

    def load(register: int, piece: int, base: Int, offset: int, pitch: int) -> None:
        if held.get(register) != piece:
            held[register] = piece
            instruction(e, "tileloadd64", register, rows=(base + offset, pitch))

    for turn, ((i, j), down, across) in enumerate(turns):
        load(_LEFT + down, i, left, i * PIECE_BYTES + down * SIDE * LINE_BYTES, LINE_BYTES)
        load(_RIGHT + across, j, right, j * b_piece + across * LINE_BYTES, row_bytes)
        instruction(e, "tdpbf16ps", 2 * down + across, _LEFT + down, _RIGHT + across)
        for emit in fetches[turn :: len(turns)]:
            emit()
