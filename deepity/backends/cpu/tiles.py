"""The innermost loops of every product, with a tile of the result held in registers."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from itertools import pairwise, product

from deepity.backends.cpu.emitter import Emitter, Int, Real
from deepity.backends.cpu.integers import dot_pairs
from deepity.backends.cpu.segments import ROW_BYTES, SEGMENT_BYTES, SEGMENTS_AHEAD

FEW_ROWS, MOST_SUMS = 3, 4


def tiles(
    e: Emitter,
    result: Int,
    accumulate: Int,
    rows: Int,
    row_count: Int,
    a: Int,
    a_step: Int,
    b: Int,
    segments: Int,
    count: Int,
    longest: Int,
    wanted_next: Int,
    also_wanted: Int,
    pace: Int,
    /,
    b_step: Int,
    *,
    vectors: int,
    heights: tuple[int, ...],
    terms: int,
    row_sums: int,
    packed: bool,
    fetch_both: bool,
) -> None:
    """result[row] (+)= sum over the segments and k of a[row, k] b[k], for one panel of `b`.

    The listed `rows` are covered by tiles of these `heights`. Short ones wait on latency, so they
    are as even as can be: sixteen rows go as 6, 5 and 5. One that is too tall repeats the last row.

    A panel of one vector would wait on a load for each multiply-add. With two `terms`, one load
    fetches neighbouring numbers of `a`, and alternate lanes sum the even and the odd k. A row then
    has two `row_sums`, or one if its columns fill only half a vector.

    Meanwhile it fetches memory that is wanted next, `pace` bytes for each k of each tile.
    """
    upcoming = e.variable(wanted_next)
    multiply_add = partial(dot_pairs, e) if packed else e.fma

    def tile(top: Int, height: int, least: int) -> None:
        numbers = [top + row for row in range(least)]
        numbers += [(top + row).at_most(row_count - 1) for row in range(least, height)]
        listed = [rows + number * ROW_BYTES for number in numbers]
        lefts = [a + e.load_word(row) for row in listed]
        sums = [[e.variable(e.vector(0)) for _ in range(row_sums)] for _ in range(height)]
        with e.when(accumulate > 0):
            for row, totals in zip(listed, sums, strict=True):
                so_far = _lanes_for(e, [result + e.load_word(row, 1)], vectors, terms)[:row_sums]
                for total, value in zip(totals, so_far, strict=True):
                    total.value = value

        def add(column: Int, b_rows: Sequence[Int]) -> None:
            weights = _lanes_for(e, b_rows, vectors, terms)[:row_sums]
            if height > 2:
                e.prefetch(upcoming.value, level=2)
                if fetch_both:
                    e.prefetch(upcoming.value, also_wanted - wanted_next, level=2)
                upcoming.value += pace * len(b_rows)
            for left, totals in zip(lefts, sums, strict=True):
                factor = e.load_repeated(left, column, len(b_rows))
                for total, weight in zip(totals, weights, strict=True):
                    total.value = multiply_add(factor, weight, total.value)

        with e.loop(segments, segments + count * SEGMENT_BYTES, SEGMENT_BYTES) as segment:
            column = e.variable(e.load_word(segment, 0))
            length = e.load_word(segment, 2).at_most(longest)
            b_start = b + e.load_word(segment, 1)
            b_stop = b_start + (length & -terms) * b_step
            if height > 2:
                for left in lefts:
                    e.prefetch(left, e.load_word(segment + SEGMENTS_AHEAD * SEGMENT_BYTES))
            with e.loop(b_start, b_stop, terms * b_step) as b_row:
                add(column.value, [b_row + k * b_step for k in range(terms)])
                column.value += terms * a_step
            if terms == 2:
                with e.when((length & 1) > 0):
                    add(column.value, [b_stop])
        for row, totals in zip(listed, sums, strict=True):
            destination = result + e.load_word(row, 1)
            for index, value in enumerate(_finished(e, [x.value for x in totals], terms)):
                e.store(value, destination, index * e.vector_bytes)

    done = e.variable(e.word(0))

    def needs_more_than(height: int) -> Int:
        left = (row_count - done.value).at_least(0)
        return left > (left + heights[0] - 1) // heights[0] * height

    for height, shorter in pairwise((*heights, 0)):
        with e.repeat_while(partial(needs_more_than, shorter)):
            tile(done.value, height, shorter + 1)
            done.value += height


def few_rows(
    e: Emitter,
    result: Int,
    accumulate: Int,
    rows: Int,
    row_count: Int,
    a: Int,
    a_step: Int,
    b: Int,
    segments: Int,
    count: Int,
    /,
    *,
    vectors: int,
    height: int,
) -> None:
    """As `tiles`, for up to `height` rows. It needs none of the further arguments.

    So few rows would wait on each multiply-add, so each keeps several sums.
    """
    ways = min(MOST_SUMS, 2 ** ((e.target.tile_rows(vectors) // height).bit_length() - 1))
    listed = [rows + (row_count - 1).at_most(row) * ROW_BYTES for row in range(height)]
    row_bytes, lefts = vectors * e.vector_bytes, [a + e.load_word(row) for row in listed]
    # For each way, row and vector.
    sums = [
        [[e.variable(e.vector(0)) for _ in range(vectors)] for _ in listed] for _ in range(ways)
    ]
    with e.loop(segments, segments + count * SEGMENT_BYTES, SEGMENT_BYTES) as segment:
        a_start, b_start, length = (e.load_word(segment, field) for field in range(3))
        whole = length & -ways
        for start, stop, used in ((0, whole, sums), (whole, length, sums[:1])):
            with e.loop(start, stop, len(used)) as k:
                column, b_row = a_start + k * e.itemsize, b + b_start + k * row_bytes
                for ahead, way in enumerate(used):
                    weights = _lanes_for(e, [b_row + ahead * row_bytes], vectors, 1)
                    for left, totals in zip(lefts, way, strict=True):
                        factor = e.load_repeated(left + column, ahead * e.itemsize, 1)
                        for total, weight in zip(totals, weights, strict=True):
                            total.value = e.fma(factor, weight, total.value)
    finished = []
    for number, index in product(range(height), range(vectors)):
        address = result + e.load_word(listed[number], 1) + index * e.vector_bytes
        so_far = (accumulate > 0).select(e.load(address), 0)
        finished.append((sum((way[number][index].value for way in sums), so_far), address))
    for value, address in finished:  # only now, since a row may be repeated
        e.store(value, address)


def _lanes_for(e: Emitter, rows: Sequence[Int], vectors: int, terms: int) -> list[Real]:
    """A panel's row; or for two terms, two rows interleaved. A missing second row is zeros."""
    if terms == 1:
        return [e.load(rows[0], index * e.vector_bytes) for index in range(vectors)]
    even, odd = [*map(e.load, rows), e.vector(0)][:2]
    return e.interleaved(even, odd)


def _finished(e: Emitter, sums: list[Real], terms: int) -> list[Real]:
    return sums if terms == 1 else [neighbours_added(e, sums[0], sums[-1])]


def neighbours_added(e: Emitter, a: Real, b: Real) -> Real:
    """a[0] + a[1], a[2] + a[3] and so on, and then the same for b."""
    even, odd = (e.shuffle(a, b, range(k, 2 * e.lanes, 2)) for k in (0, 1))
    return even + odd
