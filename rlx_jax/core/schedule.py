"""Which blocks of columns a block of rows visits, and which of those need no masking."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable
from functools import reduce
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Bool, Int32

from rlx_jax.core.integers import Integer, clamp, divide, divide_up, maximum, minimum, select
from rlx_jax.core.mask import Band, Interval

# Bounds the memory of a schedule, which for a million tokens compares 2**26 pairs of blocks.
_PAIRS_AT_ONCE = 2**22
_FEW_BLOCKS = 128


class _Range(NamedTuple):
    lowest: Array
    highest: Array


class Blocks(NamedTuple):
    """Visit `start <= block < stop`; of those, `full_start <= block < full_stop` are unmasked.

    The four are in ascending order, and may be arrays that describe many blocks of rows.
    """

    start: Integer
    full_start: Integer
    full_stop: Integer
    stop: Integer

    @classmethod
    def ordered(
        cls, start: Integer, full_start: Integer, full_stop: Integer, stop: Integer
    ) -> Blocks:
        start = minimum(start, stop)
        full_start = clamp(full_start, start, stop)
        return cls(start, full_start, clamp(full_stop, full_start, stop), stop)

    def is_full(self, block: Integer) -> Integer:
        return (self.full_start <= block) & (block < self.full_stop)

    def intersect(self, other: Blocks) -> Blocks:
        return Blocks.ordered(
            maximum(self.start, other.start),
            maximum(self.full_start, other.full_start),
            minimum(self.full_stop, other.full_stop),
            minimum(self.stop, other.stop),
        )

    def within(self, start: Integer, stop: Integer) -> Blocks:
        return self.intersect(Blocks(start, start, stop, stop))


class Visits(NamedTuple):
    """The blocks that a mask leaves, numbered in order, so that its holes can be skipped."""

    blocks: Blocks  # Counted in visits.
    before: Int32[Array, "*rows column_blocks+1"]  # The visits before each block, and the end.
    columns: Int32[Array, "*rows column_blocks"]  # The block of each visit.


def band_blocks(band: Band, row_block: Integer, block_rows: int, block_columns: int) -> Blocks:
    """The schedule of one block of rows. Pass `band.transposed()` to walk over queries.

    Rows past `band.rows` have no say: the caller discards what they compute.
    """
    first_row = row_block * block_rows
    top = band.diagonals(first_row)
    bottom = band.diagonals(minimum(first_row + block_rows, band.rows) - 1)
    bottom = bottom._replace(stop=select(first_row < band.rows, bottom.stop, 0))
    return rising_blocks(top, bottom, block_columns)


def rising_blocks(top: Interval, bottom: Interval, block_columns: int) -> Blocks:
    """The schedule from what the first and the last row see, where both ends rise with the row."""
    return Blocks.ordered(
        divide(top.start, block_columns),
        divide_up(bottom.start, block_columns),
        divide(top.stop, block_columns),
        select(top.start < bottom.stop, divide_up(bottom.stop, block_columns), 0),
    )


def summarised_blocks(
    some: Bool[Array, "*rows column_blocks"], every: Bool[Array, "*rows column_blocks"]
) -> Blocks:
    """The schedule from whether some, and whether every, element of each block is visible."""
    count = some.shape[-1]
    block = jnp.broadcast_to(jnp.arange(count, dtype=jnp.int32), some.shape)

    def first(where: Array) -> Array:
        return jnp.where(where, block, count).min(-1)

    full_start = first(every)
    full_stop = first(~every & (block > full_start[..., None]))
    return Blocks.ordered(first(some), full_start, full_stop, jnp.where(some, block + 1, 0).max(-1))


def visits(
    some: Bool[Array, "*rows column_blocks"], every: Bool[Array, "*rows column_blocks"]
) -> Visits:
    """From a `mask_summary`."""
    count = some.shape[-1]
    number = jnp.arange(count + 1, dtype=jnp.int32)
    if count <= _FEW_BLOCKS:  # Comparing all pairs takes fewer launches than sorting.
        before = (some[..., None, :] & (number[:-1] < number[:, None])).sum(-1, jnp.int32)
        holds = some[..., None, :] & (before[..., None, :-1] == number[:-1, None])  # [visit, block]
        columns = jnp.where(holds, number[:-1], 0).max(-1)
    else:
        before = jnp.cumulative_sum(some, axis=-1, dtype=jnp.int32, include_initial=True)
        columns = jnp.argsort(~some, stable=True).astype(jnp.int32)
    visited = jnp.broadcast_to(number[:-1], some.shape) < before[..., -1:]
    full = visited & jnp.take_along_axis(every, columns, -1, mode="clip")
    return Visits(summarised_blocks(visited, full), before, columns)


def segment_blocks(
    row_ids: Int32[Array, "batch rows"],
    column_ids: Int32[Array, "batch columns"],
    block_rows: int,
    block_columns: int,
) -> Blocks:
    """Schedules `[batch, row_blocks]` from the ids at each block's ends, and the range between.

    One range would not do: a block that ends in padding with the id 0 would overlap all others.
    """
    ranges = _id_ranges(row_ids, block_rows), _id_ranges(column_ids, block_columns)
    return _compared(_compare_ids, *ranges)


def segment_overlaps(
    row_ids: Int32[Array, "batch rows"],
    column_ids: Int32[Array, "batch columns"],
    block_rows: int,
    block_columns: int,
) -> Bool[Array, "batch row_blocks column_blocks"]:
    """False where two blocks share no id, judged as in `segment_blocks`."""
    rows = jax.tree.map(lambda x: x[:, :, None], _id_ranges(row_ids, block_rows))
    columns = jax.tree.map(lambda x: x[:, None], _id_ranges(column_ids, block_columns))
    return _compare_ids(rows, columns)[0]


def bounds_blocks(
    bounds: Interval, keys: int, block_rows: int, block_columns: int, transposed: bool = False
) -> Blocks:
    """Schedules `[batch, row_blocks]` from `query_bounds`, which need not rise with the query.

    It takes the place of `band_blocks` under `query_positions`. With `transposed`, rows are keys.
    """
    block_queries, block_keys = (block_rows, block_columns)[:: -1 if transposed else 1]
    start, stop = (_blocked(end, 1, block_queries) for end in bounds)
    hull = Interval(
        jnp.where(start < stop, start, keys).min(-1), jnp.where(start < stop, stop, 0).max(-1)
    )
    of_queries = hull, Interval(start.max(-1), stop.min(-1))
    first_keys = jnp.arange(0, keys, block_keys, dtype=jnp.int32)[None]

    def compare(of_queries: tuple[Interval, Interval], first: Array) -> tuple[Array, Array]:
        hull, common = of_queries
        some = (hull.start < jnp.minimum(first + block_keys, keys)) & (first < hull.stop)
        return some, (common.start <= first) & (first + block_keys <= common.stop)

    if transposed:
        return _compared(lambda rows, columns: compare(columns, rows), first_keys, of_queries)
    return _compared(compare, of_queries, first_keys)


def mask_summary(
    mask: Bool[Array, "batch heads rows columns"],
    block_rows: int,
    block_columns: int,
    block_heads: int = 1,
) -> tuple[Array, Array]:
    """Whether some, and whether every, element of each block is true. Sizes of 1 stay 1."""
    blocks = _blocked(_blocked(mask, 3, block_columns), 2, block_rows)
    some, every = (_blocked(x, 1, block_heads) for x in (blocks.any((3, 5)), blocks.all((3, 5))))
    return some.any(2), every.all(2)


def mask_blocks(
    mask: Bool[Array, "batch heads rows columns"], columns: int, block_rows: int, block_columns: int
) -> Blocks:
    """Schedules `[batch, heads, row_blocks]` from a dense mask, with size 1 where it broadcasts."""
    some, every = mask_summary(mask, block_rows, block_columns)
    shape = (*some.shape[:3], divide_up(columns, block_columns))
    return summarised_blocks(jnp.broadcast_to(some, shape), jnp.broadcast_to(every, shape))


def _id_ranges(ids: Array, block: int) -> list[_Range]:
    ids = _blocked(ids, 1, block)
    first, last = ids[..., :1], ids[..., -1:]
    between = (ids != first) & (ids != last)
    lowest = ids.min(-1, where=between, initial=jnp.iinfo(ids.dtype).max)
    highest = ids.max(-1, where=between, initial=jnp.iinfo(ids.dtype).min)
    first, last, some = first[..., 0], last[..., 0], lowest <= highest
    # Where no id lies between, the first stands in.
    inner = _Range(jnp.where(some, lowest, first), jnp.where(some, highest, first))
    return [_Range(first, first), _Range(last, last), inner]


def _compare_ids(rows: list[_Range], columns: list[_Range]) -> tuple[Array, Array]:
    overlaps = (
        (row.lowest <= column.highest) & (column.lowest <= row.highest)
        for row, column in itertools.product(rows, columns)
    )
    same = (end == rows[0].lowest for end in jax.tree.leaves((rows, columns)))
    return reduce(operator.or_, overlaps), reduce(operator.and_, same)


def _compared(
    compare: Callable[[Any, Any], tuple[Array, Array]], rows: Any, columns: Any
) -> Blocks:
    """Summarises every pair of blocks, from pytrees of arrays `[batch, blocks]`."""

    def schedule(row: Any) -> Blocks:
        return summarised_blocks(*compare(jax.tree.map(lambda x: x[:, None], row), columns))

    at_once = max(_PAIRS_AT_ONCE // jax.tree.leaves(columns)[0].size, 1)
    blocks = lax.map(schedule, jax.tree.map(jnp.transpose, rows), batch_size=at_once)
    return jax.tree.map(jnp.transpose, blocks)


def _blocked(array: Array, axis: int, block: int) -> Array:
    """Splits `axis` into blocks. Repeating the edge changes no minimum or maximum."""
    size = array.shape[axis]
    block = min(block, size)
    padding = [(0, -size % block if index == axis else 0) for index in range(array.ndim)]
    padded = jnp.pad(array, padding, mode="edge")
    return padded.reshape(*array.shape[:axis], -1, block, *array.shape[axis + 1 :])
