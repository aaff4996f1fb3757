"""The prefetched scalars, which tell each grid step what to fetch and whether to compute."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from rlx_jax.backends.tpu.tiles import Tiles
from rlx_jax.core.integers import Integer, divide, maximum, minimum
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


@partial(jax.tree_util.register_dataclass, data_fields=["flat"], meta_fields=["shape"])
@dataclass(frozen=True)
class Table:
    """An array in scalar memory (SMEM), kept flat because that pads every axis."""

    flat: Any
    shape: tuple[int, ...]

    @classmethod
    def of(cls, array: Array) -> Table:
        signed = array.view(jnp.int32) if array.dtype == jnp.uint32 else array
        return cls(signed.reshape(-1), array.shape)

    def __getitem__(self, index: Any) -> Array:
        """An axis of size 1 broadcasts."""
        offset: Integer = 0
        for each, size in zip(jax.tree.leaves(index), self.shape, strict=True):
            offset = offset * size + (each if size > 1 else 0)
        return self.flat[offset]


class Scalars(NamedTuple):
    operands: Any  # `Operands` that hold tables.
    blocks: Table  # [batch, head blocks, query blocks, the four of `Blocks`]
    # [batch, head blocks, query blocks, key blocks]: the next block that a dense mask and segment
    # ids do not hide wholly, which skips the holes inside a range.
    next_shown: Table | None
    nearest_busy: Table | None  # [batch, head blocks, query blocks]: a query block with work.
    steps: Table  # The most key blocks that any query block visits.
    first: Table | None = None  # The first query block and key block of a backward launch.


@dataclass(frozen=True)
class Step:
    """One point of a grid, as its index maps and its kernel both see it."""

    problem: Problem
    tiles: Tiles
    scalars: Scalars
    batch: Integer
    head_block: Integer
    query_block: Integer
    column: Integer
    # A walk ends on the last column. Its idle steps then come first and already point at its first
    # block, which is therefore fetched under the previous walk's last matmul.
    walks: bool = True

    @property
    def kv_head_block(self) -> Integer:
        heads_served = self.tiles.kv_heads * self.problem.geometry.group
        return divide(self.head_block, heads_served // self.tiles.heads)

    @property
    def scale(self) -> float | Array:
        static = self.problem.scale
        return self.scalars.operands.scale[self.batch] if static is None else static

    def rows(self, is_output: bool = False) -> Integer:
        """The query block to store or fetch. One with no work keeps a neighbour's inputs."""
        if is_output or self.scalars.nearest_busy is None:
            return self.query_block
        return self.scalars.nearest_busy[self.batch, self.head_block, self.query_block]

    @property
    def key_block(self) -> Array:
        """The block to fetch. An idle step repeats a neighbour's, which costs no copy."""
        return self._keys()[1]

    @property
    def mask_block(self) -> Array:
        """Full blocks do not read the mask, so they point at the block that follows them."""
        _, block, start, stop = self._keys()
        blocks = Blocks(start, self._entry(1), self._entry(2), stop)
        return jnp.where(blocks.is_full(block), minimum(blocks.full_stop, stop - 1), block)

    def visit(self, operands: Operands, compute: Callable[[Array, bool], None]) -> None:
        """Unless this step is idle, calls `compute(key_block, is_masked)`."""
        wanted, block, start, stop = self._keys()
        is_full = Blocks(start, self._entry(1), self._entry(2), stop).is_full(block)
        is_active = (wanted == block) & (start < stop)
        for is_masked in _kinds_of_block(self.problem, operands, self.tiles):
            runs = is_active & (jnp.int32(is_full) != int(is_masked))
            pl.when(runs)(partial(compute, block, is_masked))

    def _keys(self) -> tuple[Array, Array, Array, Array]:
        start, stop = self._entry(0), self._entry(3)
        wanted = stop - self.scalars.steps[0] + self.column if self.walks else self.column
        block = maximum(minimum(wanted, stop - 1), start)
        if (shown := self.scalars.next_shown) is not None:
            following = shown[self.batch, self.head_block, self.query_block, block]
            block = maximum(minimum(following, stop - 1), start)
        return wanted, block, start, stop

    def _entry(self, field: int) -> Array:
        return self.scalars.blocks[self.batch, self.head_block, self.query_block, field]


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
        if operands.query_segments is not None and operands.key_segments is not None:
            ids = (operands.query_segments, operands.key_segments)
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
        small = Operands((), **{name: getattr(operands, name) for name in _SCALAR_OPERANDS})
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


def _kinds_of_block(problem: Problem, operands: Operands, tiles: Tiles) -> tuple[bool, ...]:
    """The values of `is_masked` that can occur, since each is a copy of the kernel's body."""
    queries, keys = problem.geometry.query_length, problem.geometry.key_length
    if queries < tiles.queries or keys < tiles.keys:
        return (True,)
    arrays = (operands.query_lengths, operands.key_lengths, operands.mask, operands.key_segments)
    is_plain = problem.window == (None, None) and all(array is None for array in arrays)
    return (
        (False,)
        if is_plain and not (queries % tiles.queries or keys % tiles.keys)
        else (False, True)
    )


def _mask_by_step(problem: Problem, mask: Array, tiles: Tiles) -> tuple[Array, Array]:
    """Whether some, and whether every, element of each step's block of the mask is true."""
    geometry, rows = problem.geometry, problem.mask_rows
    assert rows is not None

    def by_step(summary: Array, over_heads: Callable) -> Array:
        count, heads, *blocks = summary.shape
        summary = over_heads(summary.reshape(count, -1, min(heads, tiles.heads), *blocks), 2)
        summary = summary[rows(jnp.arange(geometry.batch))] if count > 1 else summary
        key_blocks = pl.cdiv(geometry.key_length, tiles.keys)
        return jnp.broadcast_to(summary, (*summary.shape[:3], key_blocks))

    some, every = mask_summary(mask, tiles.queries, tiles.keys)
    return by_step(some, jnp.any), by_step(every, jnp.all)


def _next_shown(operands: Operands, tiles: Tiles, by_mask: Array | None) -> Array | None:
    shown = by_mask
    if operands.query_segments is not None and operands.key_segments is not None:
        ids = (operands.query_segments, operands.key_segments)
        by_ids = segment_overlaps(*ids, tiles.queries, tiles.keys)[:, None]
        both = by_ids if by_mask is None else by_ids & by_mask
        shown = both if both.size <= _MOST_PAIRS else by_mask
    # A hole lies between two other blocks.
    if shown is None or shown.size > _MOST_PAIRS or (count := shown.shape[3]) < 3:
        return None
    return lax.cummin(jnp.where(shown, jnp.arange(count, dtype=jnp.int32), count), 3, reverse=True)
