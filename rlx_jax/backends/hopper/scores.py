"""Feeds the shared score maths with index arrays and options for one warpgroup's block."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental.pallas import mosaic_gpu as plgpu

from rlx_jax.backends.hopper.intrinsics import (
    COLUMNS,
    ROWS,
    STRIP,
    TILE,
    WARPGROUP_ROWS,
    Ref,
    gather,
    row_indices,
)
from rlx_jax.core import dropout, score
from rlx_jax.core.integers import Integer
from rlx_jax.core.mask import Band, query_offset
from rlx_jax.core.softmax import spread
from rlx_jax.layout import Layout
from rlx_jax.problem import Operands, Problem


def scale_of(problem: Problem, refs: Operands, batch: Array) -> Any:
    return problem.scale if refs.scale is None else refs.scale[batch]


@dataclass(frozen=True)
class Scores:
    """The scores of 64 rows from `first_row` on. Rows are queries, or keys if `transposed`."""

    problem: Problem
    refs: Operands
    batch: Array
    head: Array
    first_row: Array
    columns: int
    band: Band
    transposed: bool = False

    @property
    def shape(self) -> tuple[int, int]:
        return WARPGROUP_ROWS, self.columns

    @property
    def rows(self) -> Array:
        return self.first_row + row_indices()

    @property
    def scale(self) -> float | Array:
        return scale_of(self.problem, self.refs, self.batch)

    def scaled(self, products: Array) -> score.Logits:
        return score.scaled(products, self.scale, self.problem.softcap)

    def biased(self, logits: score.Logits, block: Array, bias: Array | None) -> score.Logits:
        """`bias` is this block of a streamed bias."""
        alibi = None
        if self.refs.alibi_slopes is not None:
            queries, keys = (self.spread(*axis) for axis in self._axes(block))
            positions = queries + query_offset(self.problem, self.refs, self.batch)
            alibi = score.alibi(self.refs.alibi_slopes[self.batch, self.head], positions, keys)
        if self.refs.bias is not None and bias is None:
            bias = self._read(self.refs.bias, self.problem.bias_rows, block)
        return score.biased(logits, bias, alibi)

    def masked(
        self,
        logits: score.Logits,
        block: Array,
        full: Array,
        adjust: Callable[[score.Logits], score.Logits] = lambda logits: logits,
    ) -> score.Logits:
        """Unless the block is `full`, applies `adjust` and tests each element."""

        def mask() -> Array:
            return adjust(logits).masked(self._visible(block)).values

        return logits._replace(values=lax.cond(full, lambda: logits.values, mask))

    def kept(self, block: Array) -> Array | None:
        """Which weights survive dropout."""
        if (seeds := self.refs.dropout_seeds) is None:
            return None
        query_hash, key_hash = (
            self.spread(dropout.position_hash(seeds[self.batch, self.head, side], index), axis)
            for side, (index, axis) in enumerate(self._axes(block))
        )
        return dropout.kept(query_hash, key_hash, self.problem.dropout_rate)

    def spread(self, vector: Array, axis: int) -> Array:
        """A whole block from one value for each index of `axis`."""
        return plgpu.layout_cast(lax.broadcast_in_dim(vector, self.shape, [axis]), TILE)

    def _visible(self, block: Array) -> Array:
        # The barrier keeps these bounds from being held in registers through unmasked steps.
        rows = lax.optimization_barrier(self.first_row) + row_indices()
        start, stop = self.band.diagonals(rows)
        if self.transposed:
            # Not `band.bounds`: Mosaic GPU takes a select between two scalars to be unsigned.
            stop *= (rows < self.band.rows).astype(jnp.int32)
        # A thread holds the same columns of every strip, so relative to those each test is one
        # comparison with a constant.
        strip = (WARPGROUP_ROWS, STRIP)
        origin = block * self.columns + plgpu.broadcasted_iota(jnp.int32, strip, 1, layout=TILE)

        def before(bound: Integer) -> Array:
            relative = (spread(bound, strip) if jnp.ndim(bound) else bound) - origin
            return jnp.concatenate([relative > first for first in range(0, self.columns, STRIP)], 1)

        visible = before(stop) if self.band.low is None else before(stop) & ~before(start)
        if self.refs.query_segments is not None and self.refs.key_segments is not None:
            ids = (self.refs.query_segments.at[self.batch], self.refs.key_segments.at[self.batch])
            query_ids, key_ids = map(self._read_vector, ids, self._axes(block))
            visible &= query_ids == key_ids
        if self.refs.mask is not None:
            visible &= self._read(self.refs.mask, self.problem.mask_rows, block) != 0
        return visible

    def _axes(self, block: Array) -> list[tuple[Array, int]]:
        """The indices of the queries and of the keys, each with the axis that it runs along."""
        columns = plgpu.broadcasted_iota(jnp.int32, self.shape[1:], 0, layout=COLUMNS)
        axes = [(self.rows, 0), (block * self.columns + columns, 1)]
        return axes[::-1] if self.transposed else axes

    def _read_vector(self, ref: Ref, along: tuple[Array, int]) -> Array:
        index, axis = along
        inside = jnp.minimum(index, ref.shape[0] - 1)
        return self.spread(gather(ref, inside, layout=COLUMNS if axis else ROWS), axis)

    def _read(self, ref: Ref, rows: Layout | None, block: Array) -> Array:
        """A block of a mask or bias, read in place whichever of its axes broadcast."""
        assert rows is not None
        plane = ref.at[rows(self.batch), self.head if ref.shape[1] > 1 else 0]
        queries, keys = self._axes(block)
        if plane.shape[0] == 1:
            return self._read_vector(plane.at[0], keys)
        if plane.shape[1] == 1:
            return self._read_vector(plane.at[:, 0], queries)
        indices = (
            self.spread(jnp.minimum(index, size - 1), axis)
            for (index, axis), size in zip((queries, keys), plane.shape, strict=True)
        )
        return gather(plane, *indices, layout=TILE)
