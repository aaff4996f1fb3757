"""Schedules that depend on data: a small pass finds the blocks that masks and segments leave."""

from __future__ import annotations

from functools import reduce
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from rlx_jax.backends.hopper.intrinsics import Ref
from rlx_jax.core.mask import Band, query_bounds, visible_band
from rlx_jax.core.schedule import Blocks, band_blocks, bounds_blocks, mask_blocks, segment_blocks
from rlx_jax.problem import Operands, Problem


class Tables(NamedTuple):
    """The four integers of `Blocks` on the last axis, for each block of rows."""

    segments: Ref | None  # With the positions of the queries, if they have their own.
    mask: Ref | None

    def schedule(
        self,
        problem: Problem,
        band: Band,
        batch: Array,
        head: Array,
        row_block: Array,
        block_rows: int,
        block_columns: int,
    ) -> Blocks:
        """Inside a kernel: the blocks that the band, the segments and the mask all allow."""
        blocks = band_blocks(band, row_block, block_rows, block_columns)
        entries = []
        if self.segments is not None:
            entries.append(self.segments.at[batch, row_block])
        if self.mask is not None and problem.mask_rows is not None:
            _, heads, row_blocks, _ = self.mask.shape
            index = (head if heads > 1 else 0, row_block if row_blocks > 1 else 0)
            entries.append(self.mask.at[problem.mask_rows(batch), *index])
        for entry in entries:
            blocks = blocks.intersect(Blocks(*(entry[field] for field in range(4))))
        return blocks


def build(
    problem: Problem,
    operands: Operands,
    block_rows: int,
    block_columns: int,
    transposed: bool = False,
) -> Tables:
    """Rows are queries, or keys if `transposed`."""
    by_row, mask = [], None
    if operands.query_segments is not None and operands.key_segments is not None:
        ids = (operands.query_segments, operands.key_segments)[:: -1 if transposed else 1]
        by_row.append(segment_blocks(ids[0], ids[1], block_rows, block_columns))
    if operands.query_positions is not None:
        bounds, keys = query_bounds(problem, operands), problem.geometry.key_length
        by_row.append(bounds_blocks(bounds, keys, block_rows, block_columns, transposed))
    segments = jnp.stack(reduce(Blocks.intersect, by_row), -1) if by_row else None
    if operands.mask is not None:
        columns = problem.geometry.query_length if transposed else problem.geometry.key_length
        blocks = mask_blocks(operands.mask, columns, block_rows, block_columns, transposed)
        if transposed and operands.mask.shape[1] > 1:
            blocks = _over_group(blocks, problem.geometry.group)
        mask = jnp.stack(blocks, -1)
    return Tables(segments, mask)


def _over_group(blocks: Blocks, group: int) -> Blocks:
    """One schedule that serves all the query heads of a key head."""
    start, full_start, full_stop, stop = (x.reshape(len(x), -1, group, x.shape[2]) for x in blocks)
    return Blocks.ordered(start.min(2), full_start.max(2), full_stop.min(2), stop.max(2))


def readable(operands: Operands) -> Operands:
    """Mosaic GPU cannot load booleans."""
    mask = operands.mask
    return operands._replace(mask=None if mask is None else mask.astype(jnp.int8))


def depends_on_data(operands: Operands) -> bool:
    """Whether the schedule is unknown until the kernel runs."""
    arrays = (operands.query_lengths, operands.key_lengths, operands.query_offset)
    return any(
        array is not None
        for array in (*arrays, operands.query_segments, operands.query_positions, operands.mask)
    )


def may_be_empty(problem: Problem, operands: Operands) -> bool:
    """Whether some query may see no key."""
    if depends_on_data(operands):
        return True
    band = visible_band(problem, operands, None)
    return any(start >= stop for start, stop in map(band.diagonals, (0, band.rows - 1)))
