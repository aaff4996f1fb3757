"""Works out, before a launch, the scalars that its steps read."""

from __future__ import annotations

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from rlx_jax.backends.tpu.step import Scalars, Table
from rlx_jax.backends.tpu.tiles import Tiles
from rlx_jax.core.integers import Integer, maximum
from rlx_jax.core.mask import query_bounds, visible_band
from rlx_jax.core.schedule import (
    Blocks,
    band_blocks,
    bounds_blocks,
    mask_summary,
    segment_blocks,
    segment_overlaps,
    summarised_blocks,
)
from rlx_jax.problem import Operands, Problem

_SCALAR_OPERANDS = (
    *("scale", "query_lengths", "key_lengths", "query_offset"),
    *("sinks", "alibi_slopes", "dropout_seeds", "page_table"),
)
# A quarter of scalar memory. With more pairs of blocks, holes are computed like masked blocks.
_MOST_PAIRS = 2**16


class Schedule(NamedTuple):
    """The key blocks of each `[batch, head block, query block]`, with size 1 where all agree."""

    blocks: Blocks
    next_shown: Array | None

    @classmethod
    def of(cls, problem: Problem, operands: Operands, tiles: Tiles) -> Schedule:
        sizes, keys = (tiles.queries, tiles.keys), problem.geometry.key_length
        count = pl.cdiv(problem.geometry.query_length, tiles.queries)
        query_block = jnp.arange(count, dtype=jnp.int32)[None]
        band = visible_band(problem, operands, (slice(None), None))
        if operands.query_positions is None:
            blocks = band_blocks(band, query_block, *sizes)
        else:
            blocks = bounds_blocks(query_bounds(problem, operands), keys, *sizes)
        # Rows past the length hold anything, so their blocks take the masked path.
        is_whole = (query_block + 1) * tiles.queries <= band.rows
        blocks = blocks._replace(full_stop=jnp.where(is_whole, blocks.full_stop, blocks.full_start))
        if ids := operands.segments:
            blocks = blocks.intersect(segment_blocks(*ids, *sizes))
        blocks = Blocks(*(field[:, None] for field in jnp.broadcast_arrays(*blocks)))
        by_mask = None
        if operands.mask is not None:
            by_mask, every = _mask_by_step(problem, operands.mask, tiles)
            blocks = blocks.intersect(summarised_blocks(by_mask, every))
        return cls(blocks, _next_shown(operands, tiles, by_mask))

    def within(self, start: Integer, stop: Integer) -> Schedule:
        return self._replace(blocks=self.blocks.within(start, stop))

    def scalars(self, operands: Operands, resting: Integer = 0) -> Scalars:
        """A query block with no work rests where the walk before it ends, or the next begins.

        If all are without work, they rest on the key block `resting`.
        """
        start, _, _, stop = blocks = jnp.broadcast_arrays(*self.blocks)
        busy = start < stop
        latest = lax.cummax(jnp.where(busy, jnp.arange(busy.shape[2], dtype=jnp.int32), -1), 2)
        nearest = jnp.where(latest < 0, lax.argmax(busy, 2, jnp.int32)[..., None], latest)
        begins, ends = (jnp.take_along_axis(x, nearest, 2) for x in (start, stop - 1))
        held = jnp.where(begins > ends, resting, jnp.where(latest < 0, begins, ends))
        table = jnp.stack([jnp.where(busy, field, held) for field in blocks], -1)
        steps = maximum((stop - start).max(), 1)[None]
        small = operands.only(_SCALAR_OPERANDS)
        tables = (small, table, self.next_shown, nearest if busy.shape[2] > 1 else None, steps)
        return Scalars(*jax.tree.map(Table.of, tables))


def smem_bytes(problem: Problem, operands: Operands, tiles: Tiles) -> int:
    """What the scalars of a launch take."""
    scalars = jax.eval_shape(lambda x: Schedule.of(problem, x, tiles).scalars(x), operands)
    return sum(4 * array.size for array in jax.tree.leaves(scalars))


def most_visits(problem: Problem, operands: Operands, tiles: Tiles) -> int:
    """The tiles of one head that are computed, as far as is known before the data."""
    band = visible_band(problem, Operands(()), None)
    if operands.query_offset is not None or operands.query_positions is not None:
        band = band._replace(low=None, high=None)
    rows = range(pl.cdiv(band.rows, tiles.queries))
    walks = (band_blocks(band, row, tiles.queries, tiles.keys) for row in rows)
    return sum(blocks.stop - blocks.start for blocks in walks)


def _mask_by_step(problem: Problem, mask: Array, tiles: Tiles) -> tuple[Array, Array]:
    """Whether some, and whether every, element of each step's block of the mask is true."""
    geometry, rows = problem.geometry, problem.mask_rows
    assert rows is not None

    def by_step(summary: Array) -> Array:
        summary = summary[rows(jnp.arange(geometry.batch))] if len(summary) > 1 else summary
        key_blocks = pl.cdiv(geometry.key_length, tiles.keys)
        return jnp.broadcast_to(summary, (*summary.shape[:3], key_blocks))

    some, every = mask_summary(mask, tiles.queries, tiles.keys, tiles.heads)
    return by_step(some), by_step(every)


def _next_shown(operands: Operands, tiles: Tiles, by_mask: Array | None) -> Array | None:
    shown = by_mask
    if ids := operands.segments:
        by_ids = segment_overlaps(*ids, tiles.queries, tiles.keys)[:, None]
        both = by_ids if by_mask is None else by_ids & by_mask
        shown = both if both.size <= _MOST_PAIRS else by_mask
    # A hole lies between two other blocks.
    if shown is None or shown.size > _MOST_PAIRS or (count := shown.shape[3]) < 3:
        return None
    return lax.cummin(jnp.where(shown, jnp.arange(count, dtype=jnp.int32), count), 3, reverse=True)
