"""Feeds the shared score maths with index arrays and options for one warpgroup's block."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental.pallas import mosaic_gpu as plgpu

from rlx_jax.backends.hopper import guarded
from rlx_jax.backends.hopper.branches import cond
from rlx_jax.backends.hopper.intrinsics import COLUMNS, ROWS, STRIP, TILE, WARPGROUP_ROWS, Ref
from rlx_jax.core import dropout, score
from rlx_jax.core.integers import Integer, divide, minimum, split
from rlx_jax.core.mask import Band, Interval, query_offset, visible_band
from rlx_jax.core.schedule import Blocks, band_blocks, rising_blocks
from rlx_jax.core.softmax import spread
from rlx_jax.layout import Layout
from rlx_jax.problem import Operands, Problem


def scale_of(problem: Problem, refs: Operands, batch: Array) -> Any:
    return problem.scale if refs.scale is None else refs.scale[batch]


def row_band(problem: Problem, refs: Operands, batch: Array, transposed: bool) -> Band:
    """What is visible whatever the queries' positions, with keys as rows if `transposed`."""
    band = visible_band(problem, refs, batch)
    band = band if refs.query_positions is None else band._replace(low=None, high=None)
    return band.transposed() if transposed else band


def row_blocks(
    problem: Problem,
    refs: Operands,
    batch: Array,
    block: Array,
    shape: tuple[int, int],
    transposed: bool = False,
) -> Blocks:
    """The schedule of a block of rows, as far as it needs no `tables`."""
    blocks = band_blocks(row_band(problem, refs, batch, transposed), block, *shape)
    if (spans := _row_spans(refs, transposed)) is None:
        return blocks
    rows = (
        minimum(row, spans.shape[2] - 1) for row in (block * shape[0], (block + 1) * shape[0] - 1)
    )
    top, bottom = (Interval(spans[batch, 0, row], spans[batch, 1, row]) for row in rows)
    return blocks.intersect(rising_blocks(top, bottom, shape[1]))


def _row_spans(refs: Operands, transposed: bool) -> Ref | None:
    return refs.key_spans if transposed else refs.query_spans


class Axis(NamedTuple):
    """The queries or the keys of a block."""

    first: Array
    axis: int
    shape: tuple[int, int]
    members: int = 1  # So many rows in a row are one query, in neighbouring heads.

    @property
    def indices(self) -> Array:
        places = self._places
        return self.first + (places if self.members == 1 else divide(places, self.members))

    @property
    def member(self) -> Array:
        return split(self._places, self.members)[1]

    def load(self, ref: Ref) -> Array:
        """From an array with one value for each index."""
        if self.members > 1:
            return guarded.gather(ref, [self.indices])
        return guarded.load(ref, [self.first], self._size, self._layout)

    def read(self, ref: Ref) -> Array:
        return self.spread(self.load(ref))

    def spread(self, vector: Array) -> Array:
        return plgpu.layout_cast(lax.broadcast_in_dim(vector, self.shape, [self.axis]), TILE)

    @property
    def _places(self) -> Array:
        return plgpu.broadcasted_iota(jnp.int32, self._size, 0, layout=self._layout)

    @property
    def _size(self) -> tuple[int]:
        return (self.shape[self.axis],)

    @property
    def _layout(self) -> Any:
        return COLUMNS if self.axis else ROWS


@dataclass(frozen=True)
class Scores:
    """The scores of 64 rows from `first_row` on. Rows are queries, or keys if `transposed`."""

    problem: Problem
    refs: Operands
    batch: Array
    head: Integer
    first_row: Array
    width: int
    band: Band
    transposed: bool = False
    members: int = 1  # The heads, from `head` on, that are folded into the rows.

    @property
    def rows(self) -> Axis:
        return Axis(self.first_row, 0, (WARPGROUP_ROWS, self.width), self.members)

    @property
    def heads(self) -> Array:
        """Of each row."""
        return self.head + self.rows.member

    def columns(self, block: Integer) -> Axis:
        return Axis(block * self.width, 1, (WARPGROUP_ROWS, self.width))

    def scaled(self, products: Array) -> score.Logits:
        scale = scale_of(self.problem, self.refs, self.batch)
        return score.scaled(products, scale, self.problem.softcap)

    def biased(self, logits: score.Logits, block: Array, bias: Array | None) -> score.Logits:
        """`bias` is this block of a streamed bias."""
        alibi, slopes = None, self.refs.alibi_slopes
        if slopes is not None and self.members > 1:
            slope = self.rows.spread(guarded.gather(slopes.at[self.batch], [self.heads]))
            alibi = self.alibi(slope, block)
        elif slopes is not None:
            alibi = self.alibi(slopes[self.batch, self.head], block)
        if self.refs.bias is not None and bias is None:
            bias = self._read(self.refs.bias, self.problem.bias_rows, block)
        return score.biased(logits, bias, alibi)

    def alibi(self, slope: Array, block: Array) -> Array:
        queries, keys = self._queries_and_keys(block)
        positions = self._positions(queries) + query_offset(self.problem, self.refs, self.batch)
        return score.alibi(slope, positions, keys.spread(keys.indices))

    def masked(
        self,
        logits: score.Logits,
        block: Array,
        full: Array | None,
        adjust: Callable[[score.Logits], score.Logits] = lambda logits: logits,
    ) -> score.Logits:
        """Unless the block is `full`, applies `adjust` and tests each element."""

        def mask() -> Array:
            return adjust(logits).masked(self._visible(block)).values

        return logits._replace(
            values=mask() if full is None else cond(full, lambda: logits.values, mask)
        )

    def kept(self, block: Array) -> Array | None:
        """Which weights survive dropout."""
        if (seeds := self.refs.dropout_seeds) is None:
            return None
        query_hash, key_hash = (
            axis.spread(dropout.position_hash(seeds[self.batch, self.head, side], axis.indices))
            for side, axis in enumerate(self._queries_and_keys(block))
        )
        return dropout.kept(query_hash, key_hash, self.problem.dropout_rate)

    def within_length(self, rows: Array) -> Array:
        """Zeros for the queries past the length."""
        if self.refs.query_lengths is None:
            return rows
        valid = spread(self.rows.indices < self.band.rows, rows.shape)
        return jnp.where(valid, rows, jnp.zeros_like(rows))

    def _visible(self, block: Array) -> Array:
        refs, (queries, keys) = self.refs, self._queries_and_keys(block)
        visible = self._in_band(block)
        if refs.query_positions is not None:
            start, stop = visible_band(self.problem, refs, self.batch).diagonals(
                self._positions(queries)
            )
            visible &= (keys.spread(keys.indices) >= start) & (keys.spread(keys.indices) < stop)
        if ids := refs.segments:
            visible &= queries.read(ids[0].at[self.batch]) == keys.read(ids[1].at[self.batch])
        if refs.mask is not None:
            visible &= self._read(refs.mask, self.problem.mask_rows, block).astype(jnp.int32) != 0
        return visible

    def _in_band(self, block: Array) -> Array:
        # The barrier keeps these bounds from being held in registers through unmasked steps.
        axis = self.rows._replace(first=lax.optimization_barrier(self.first_row))
        rows, spans = axis.indices, _row_spans(self.refs, self.transposed)
        bounds = self.band.diagonals(rows)
        if spans is not None:
            bounds = bounds.intersect(
                Interval(*(axis.load(spans.at[self.batch, i]) for i in (0, 1)))
            )
        start, stop = bounds
        if self.transposed:
            # Not `band.bounds`: Mosaic GPU takes a select between two scalars to be unsigned.
            stop *= (rows < self.band.rows).astype(jnp.int32)
        # A thread holds the same columns of every strip, so relative to those each test is one
        # comparison with a constant.
        strip = (WARPGROUP_ROWS, STRIP)
        origin = block * self.width + plgpu.broadcasted_iota(jnp.int32, strip, 1, layout=TILE)

        def before(bound: Integer) -> Array:
            relative = (spread(bound, strip) if jnp.ndim(bound) else bound) - origin
            return jnp.concatenate([relative > first for first in range(0, self.width, STRIP)], 1)

        return before(stop) if isinstance(start, int) else before(stop) & ~before(start)

    def _queries_and_keys(self, block: Array) -> list[Axis]:
        return [self.rows, self.columns(block)][:: -1 if self.transposed else 1]

    def _positions(self, queries: Axis) -> Array:
        if self.refs.query_positions is None:
            return queries.spread(queries.indices)
        return queries.read(self.refs.query_positions.at[self.batch])

    def _read(self, ref: Ref, rows: Layout | None, block: Array) -> Array:
        """A block of a mask or bias, read in place whichever of its axes broadcast."""
        assert rows is not None
        queries, keys = self._queries_and_keys(block)
        if self.members > 1 and ref.shape[1:3] != (1, 1):
            planes, each_row = ref.at[rows(self.batch)], [self.heads, queries.indices]
            if ref.shape[3] == 1:
                return queries.spread(guarded.gather(planes.at[:, :, 0], each_row))
            return guarded.gather(planes, each_row, keys.first, self.width)
        plane = ref.at[rows(self.batch), self.head if ref.shape[1] > 1 else 0]
        if plane.shape == (1, 1):
            return plgpu.layout_cast(jnp.full(queries.shape, plane[0, 0]), TILE)
        if plane.shape[0] == 1:
            return keys.read(plane.at[0])
        if plane.shape[1] == 1:
            return queries.read(plane.at[:, 0])
        corner = (self.first_row, block * self.width)
        return guarded.load(plane, corner, queries.shape, TILE, transposed=self.transposed)
