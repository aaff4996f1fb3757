"""What the backward kernel needs to know about each query.

Loading a value for each column of a block of scores stalls behind the tensor cores' own reads. So
where a term is simply subtracted from a product, it is handed to them: as three bfloat16 parts
that add up to it, which one more step of the matmul multiplies by -1.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from rlx_jax.backends.hopper import buffers, guarded, intrinsics, matmul, swizzled, transfers
from rlx_jax.backends.hopper.branches import when
from rlx_jax.backends.hopper.buffers import Planes
from rlx_jax.backends.hopper.intrinsics import ROWS, RUNS, STRIP, TILE, WARPGROUP_ROWS, Ref
from rlx_jax.backends.hopper.online import is_large
from rlx_jax.backends.hopper.tiles import QUERIES
from rlx_jax.backends.hopper.transfers import Head
from rlx_jax.core import dropout, rounding
from rlx_jax.core.integers import Integer
from rlx_jax.core.mask import visible_band
from rlx_jax.core.score import pending_unit
from rlx_jax.core.softmax import LOG2_E, spread
from rlx_jax.layout import Geometry
from rlx_jax.problem import Operands, Problem

TERMS = 3
SHIFT, DELTA, OFFSET = range(TERMS)
PART_ROWS = 8  # Three parts of the shift, three of delta, and zeros.
_PARTS = 3


type Place = tuple[Array, Integer, Integer]  # A batch row, a head and a block of queries.


class Saved(NamedTuple):
    """What the terms come from."""

    output: Ref
    remainder: Ref | None
    statistics: Ref
    d_output: Ref
    d_residual: Ref | None

    def prefetch(self, problem: Problem, place: Place, blocks: int = 1) -> None:
        """Sends for so many blocks, ahead of `compute`."""
        (batch, head, block), count = place, blocks * QUERIES
        for array in (self.output, self.remainder, self.d_output):
            if array is not None:
                rows = Head(array, problem.geometry.output, batch, head).whole
                transfers.prefetch(rows, block * QUERIES, count)
        guarded.prefetch(self.statistics.at[batch, head], block * QUERIES, count, transposed=True)


class RowTerms(NamedTuple):
    """A weight is `exp2((logit - offset) * unit * LOG2_E - shift)`.

    The offset is 0 unless the row's maximum is so large that rounding it into the shift would show
    in a weight.
    """

    shift: Array
    delta: Array
    offset: Array

    def folded(self, problem: Problem, folds_shift: bool) -> tuple[RowTerms, list[Array]]:
        """What is left to load, and the parts. A shift beside an offset is never folded."""
        shift = jnp.zeros_like(self.shift)
        if problem.scale is None or not folds_shift:
            return self, [*_parts(shift), *_parts(self.delta)]
        shift = jnp.where(self.offset == 0, self.shift, shift)
        parts = [*_parts(shift / (problem.scale * LOG2_E)), *_parts(self.delta)]
        return self._replace(shift=self.shift - shift), parts


class StoredTerms(NamedTuple):
    """In global memory, for a backward kernel that is not resident."""

    loaded: Ref  # `[B, H, blocks * 3, 64]`
    parts: Ref  # `[B, H, blocks * 8, 64]`

    @classmethod
    def types(cls, geometry: Geometry) -> StoredTerms:
        heads = (geometry.batch, geometry.num_heads)
        blocks = pl.cdiv(geometry.query_length, QUERIES)
        return cls(
            jax.ShapeDtypeStruct((*heads, blocks * TERMS, QUERIES), jnp.float32),
            jax.ShapeDtypeStruct((*heads, blocks * PART_ROWS, QUERIES), jnp.bfloat16),
        )

    def write(self, problem: Problem, folds_shift: bool, place: Place, terms: RowTerms) -> None:
        (batch, head, block), (terms, parts) = place, terms.folded(problem, folds_shift)
        blocks = pl.cdiv(problem.geometry.query_length, QUERIES)

        @when(jnp.int32(block) < blocks)
        def _() -> None:
            for array, rows in zip(self, (terms, parts), strict=True):
                count = array.shape[2] // blocks
                target = array.at[batch, head, pl.ds(block * count, count)]
                guarded.store(target, (0, 0), _as_columns(rows), TILE, transposed=True)


def subtracting(term: int) -> Planes:
    """The left operand whose product with the parts is minus the shift, or minus delta."""
    # The barrier has this made anew in each step, and not held in registers.
    first = lax.optimization_barrier(jnp.uint32(term * _PARTS))
    row = plgpu.broadcasted_iota(jnp.uint32, (WARPGROUP_ROWS, PART_ROWS), 1, layout=TILE) - first
    zeros = matmul.zeros(PART_ROWS)
    ones = jnp.where(row < _PARTS, zeros - 1, zeros)
    return (jnp.concatenate([ones, zeros], axis=1).astype(jnp.bfloat16),)


def compute(problem: Problem, refs: Operands, saved: Saved, place: Place) -> RowTerms:
    """The terms of one block of queries."""
    batch, head, block = place

    def per_row(ref: Ref) -> Array:
        return guarded.load(ref, [block * QUERIES], (QUERIES,), ROWS)

    maximum, log2_total = (per_row(saved.statistics.at[batch, head, i]) for i in (0, 1))
    delta = _delta(problem.geometry, saved, place)
    if saved.d_residual is not None:
        delta -= per_row(saved.d_residual.at[batch, :, head])
    indices = block * QUERIES + plgpu.broadcasted_iota(jnp.int32, delta.shape, 0, layout=ROWS)
    valid, zeros = indices < visible_band(problem, refs, batch).rows, jnp.zeros_like(delta)
    maximum, log2_total, delta = (jnp.where(valid, x, zeros) for x in (maximum, log2_total, delta))
    if refs.bias is None:  # Then only an empty row has the lowest maximum.
        maximum = jnp.where(maximum == jnp.finfo(jnp.float32).min, zeros, maximum)
    unit = pending_unit(problem, refs)
    offset = jnp.where(is_large(maximum, unit), maximum, zeros)
    shift = (maximum - offset) * (unit * LOG2_E) + log2_total
    # The kernels leave the gain until the end.
    return RowTerms(shift, delta / dropout.gain(problem.dropout_rate), offset)


def write_shared(terms: RowTerms, parts: list[Array], loaded: Ref, row_parts: Ref) -> None:
    for which, term in enumerate(terms):
        loaded[which] = term
    swizzled.write_transposed(row_parts.at[0], _as_columns(parts).astype(jnp.bfloat16))


def scratch(slots: int) -> tuple[Any, Any]:
    """The loaded terms and the parts of so many blocks of queries."""
    parts = buffers.block_type((slots,), PART_ROWS, QUERIES, jnp.bfloat16)
    return plgpu.SMEM((slots, TERMS, QUERIES), jnp.float32), parts


def _delta(geometry: Geometry, saved: Saved, place: Place) -> Array:
    (batch, head, block), dim = place, geometry.value_dim
    layout, step = (TILE, STRIP) if dim % 8 else (RUNS, 32)

    def load(array: Ref) -> Array:
        rows = Head(array, geometry.output, batch, head).whole
        return guarded.load(
            rows, (block * QUERIES, 0), (QUERIES, pl.cdiv(dim, step) * step), layout
        )

    def planes(values: Array) -> list[Array]:
        return [
            intrinsics.widen(x, layout) for x in buffers.to_planes(values, values.dtype, layout)
        ]

    remainder = None if saved.remainder is None else load(saved.remainder)
    output, d_output = map(planes, [load(saved.output), load(saved.d_output)])
    output[0] = rounding.restored(output[0], remainder, geometry.dtype)
    # The planes pair as in the matmul, so that delta cancels where one key has all the weight.
    products = (output[i] * d_output[j] for i, j in matmul.PLANE_PAIRS[len(output)])
    return plgpu.layout_cast(reduce(jnp.add, products).sum(1), ROWS)


def _as_columns(terms: Sequence[Array]) -> Array:
    """One strip, with zeros after the terms."""
    column = plgpu.broadcasted_iota(jnp.int32, (QUERIES, PART_ROWS), 1, layout=TILE)
    strip = matmul.zeros(PART_ROWS)
    for which, term in enumerate(terms):
        strip = jnp.where(
            column == which, spread(plgpu.layout_cast(term, ROWS), strip.shape), strip
        )
    return strip


def _parts(values: Array) -> list[Array]:
    def leading(values: Array) -> Array:
        bits = lax.bitcast_convert_type(values, jnp.uint32)
        return lax.bitcast_convert_type(bits & jnp.uint32(0xFFFF0000), jnp.float32)

    high = leading(values)
    middle = leading(values - high)
    return [high, middle, values - high - middle]
