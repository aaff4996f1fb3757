"""Schedules that depend on data: a small pass finds the blocks that masks and segments leave."""

from __future__ import annotations

from functools import reduce
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from rlx_jax.backends.hopper.intrinsics import Ref
from rlx_jax.core.integers import Integer, divide_up
from rlx_jax.core.mask import has_empty_rows, query_bounds
from rlx_jax.core.schedule import (
    Blocks,
    bounds_blocks,
    mask_summary,
    segment_blocks,
    summarised_blocks,
    visits,
)
from rlx_jax.problem import Operands, Problem

type Rows = tuple[Array, Array, Array]  # The batch row, the head and the block of rows.


class MaskTables(NamedTuple):
    """`[batch, heads, row_blocks, ...]`. The blocks that a mask leaves are numbered as *visits*."""

    blocks: Ref  # The four integers of `Blocks`, as visits.
    # None where the mask is the same for all columns, so that each block is a visit.
    visits_before: Ref | None  # Each block of columns, and the end.
    columns: Ref | None  # The block of each visit.


class Tables(NamedTuple):
    """For each block of rows."""

    segments: Ref | None  # `Blocks` on the last axis; also from the queries' own positions.
    mask: MaskTables | None

    def schedule(self, problem: Problem, blocks: Blocks, rows: Rows) -> Blocks:
        """Inside a kernel: what segments and the mask leave of the band's `blocks`, as visits."""
        batch, _, row_block = rows
        if self.segments is not None:
            blocks = blocks.intersect(_read_blocks(self.segments.at[batch, row_block]))
        if self.mask is None:
            return blocks
        if self.mask.visits_before is not None:
            before = _entry(problem, self.mask.visits_before, rows)
            blocks = Blocks(*(before[block] for block in blocks))
        return blocks.intersect(_read_blocks(_entry(problem, self.mask.blocks, rows)))

    def column_block(self, problem: Problem, rows: Rows, visit: Array) -> Array:
        if self.mask is None or self.mask.columns is None:
            return visit
        return _entry(problem, self.mask.columns, rows)[visit]


def _entry(problem: Problem, table: Ref, rows: Rows) -> Ref:
    assert problem.mask_rows is not None
    (batch, head, row_block), (_, heads, row_blocks, _) = rows, table.shape
    index = (head if heads > 1 else 0, row_block if row_blocks > 1 else 0)
    return table.at[problem.mask_rows(batch), *index]


def _read_blocks(entry: Ref) -> Blocks:
    return Blocks(*(entry[field] for field in range(4)))


def build(
    problem: Problem,
    operands: Operands,
    block_rows: int,
    block_columns: int,
    transposed: bool = False,
    heads: int = 1,
) -> Tables:
    """Rows are queries, or keys if `transposed`. So many `heads` share a schedule."""
    geometry, order = problem.geometry, -1 if transposed else 1
    by_row, mask = [], None
    if operands.segments and operands.query_spans is None:
        row_ids, column_ids = operands.segments[::order]
        by_row.append(segment_blocks(row_ids, column_ids, block_rows, block_columns))
    if operands.query_positions is not None:
        bounds, keys = query_bounds(problem, operands), geometry.key_length
        by_row.append(bounds_blocks(bounds, keys, block_rows, block_columns, transposed))
    segments = jnp.stack(reduce(Blocks.intersect, by_row), -1) if by_row else None
    if operands.mask is not None:
        block_queries, block_keys = (block_rows, block_columns)[::order]
        some, every = mask_summary(operands.mask, block_queries, block_keys, heads)
        if transposed:
            some, every = some.mT, every.mT
        columns = geometry.query_length if transposed else geometry.key_length
        mask = _mask_tables(some, every, divide_up(columns, block_columns))
    return Tables(segments, mask)


def _mask_tables(some: Array, every: Array, count: Integer) -> MaskTables:
    if some.shape[-1] == 1:
        return MaskTables(jnp.stack(summarised_blocks(some, every), -1) * count, None, None)
    blocks, before, columns = visits(some, every)
    return MaskTables(jnp.stack(blocks, -1), before, columns)


def readable(operands: Operands) -> Operands:
    """What a kernel reads: spans in place of segment ids, and no booleans, which it cannot load."""
    if operands.query_spans is not None:
        operands = operands._replace(query_segments=None, key_segments=None)
    mask = operands.mask
    return operands._replace(mask=None if mask is None else mask.astype(jnp.int8))


def depends_on_data(operands: Operands) -> bool:
    """Whether the schedule is unknown until the kernel runs."""
    lengths = (operands.query_lengths, operands.key_lengths, operands.query_offset)
    by_row = (operands.query_segments, operands.query_spans, operands.query_positions)
    return any(array is not None for array in (*lengths, *by_row, operands.mask))


def may_be_empty(problem: Problem, operands: Operands) -> bool:
    """Whether some query may see no key."""
    return depends_on_data(operands) or has_empty_rows(problem)
