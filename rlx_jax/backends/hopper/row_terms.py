"""What the backward kernel needs to know about each query.

Loading a value for each column of a block of scores stalls behind the tensor cores' own reads. So
where a term is simply subtracted from a product, it is handed to them: as three bfloat16 parts
that add up to it, which one more step of the matmul multiplies by -1.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from rlx_jax.backends.hopper import buffers, guarded, intrinsics, matmul, swizzled
from rlx_jax.backends.hopper.buffers import Planes
from rlx_jax.backends.hopper.intrinsics import ROWS, TILE, WARPGROUP_ROWS, Ref
from rlx_jax.backends.hopper.online import is_large
from rlx_jax.backends.hopper.tiles import QUERIES, BackwardTiles
from rlx_jax.backends.hopper.transfers import Head
from rlx_jax.core import dropout, rounding
from rlx_jax.core.integers import Integer
from rlx_jax.core.mask import visible_band
from rlx_jax.core.score import pending_unit
from rlx_jax.core.softmax import LOG2_E, spread
from rlx_jax.problem import Operands, Problem

SHIFT, DELTA, OFFSET = range(3)
PART_ROWS = 8  # Three parts of the shift, three of delta, and zeros.
_PARTS = 3


class Saved(NamedTuple):
    """What the terms come from, beside the output's gradient."""

    output: Ref
    remainder: Ref | None
    statistics: Ref
    d_residual: Ref | None


class RowTerms(NamedTuple):
    """A weight is `exp2((logit - offset) * unit * LOG2_E - shift)`.

    The offset is 0 unless the row's maximum is so large that rounding it into the shift would show
    in a weight. Only then is a shift that can be folded kept here, and not among the parts.
    """

    loaded: tuple[Array, Array, Array]  # At SHIFT, DELTA and OFFSET.
    parts: list[Array]

    @classmethod
    def of(
        cls,
        problem: Problem,
        operands: Operands,
        tiles: BackwardTiles,
        statistics: tuple[Array, Array],
        delta: Array,
        valid: Array,
    ) -> RowTerms:
        unit, zeros = pending_unit(problem, operands), jnp.zeros_like(delta)
        maximum, log2_total, delta = (jnp.where(valid, x, zeros) for x in (*statistics, delta))
        if operands.bias is None:  # Then only an empty row has the lowest maximum.
            maximum = jnp.where(maximum == jnp.finfo(jnp.float32).min, zeros, maximum)
        offset = jnp.where(is_large(maximum, unit), maximum, zeros)
        shift, folded = (maximum - offset) * (unit * LOG2_E) + log2_total, zeros
        if problem.scale is not None and tiles.folds_shift:
            folded = jnp.where(offset == 0, shift, zeros)
            shift, folded = shift - folded, folded / (problem.scale * LOG2_E)
        delta /= dropout.gain(problem.dropout_rate)  # The kernel leaves the gain until the end.
        return cls((shift, delta, offset), [*_parts(folded), *_parts(delta)])


def subtracting(term: int) -> Planes:
    """The left operand whose product with the parts is minus the shift, or minus delta."""
    # The barrier has this made anew in each step, and not held in registers.
    first = lax.optimization_barrier(jnp.uint32(term * _PARTS))
    row = plgpu.broadcasted_iota(jnp.uint32, (WARPGROUP_ROWS, PART_ROWS), 1, layout=TILE) - first
    zeros = matmul.zeros(PART_ROWS)
    ones = jnp.where(row < _PARTS, zeros - 1, zeros)
    return (jnp.concatenate([ones, zeros], axis=1).astype(jnp.bfloat16),)


def write(
    problem: Problem,
    refs: Operands,
    tiles: BackwardTiles,
    saved: Saved,
    place: tuple[Array, Integer, Integer],
    blocks: Callable[[], Sequence[Ref]],
    targets: tuple[Ref, Ref],
) -> None:
    """Works out the terms of one block of queries, into shared memory.

    `place` is its batch row, head and block. `blocks()` waits for its O and dO.
    """
    (batch, head, block), (loaded, row_parts) = place, targets

    def per_row(ref: Ref) -> Array:
        return guarded.load(ref, [block * QUERIES], (QUERIES,), ROWS)

    maximum, log2_total = (per_row(saved.statistics.at[batch, head, i]) for i in (0, 1))
    geometry, remainder = problem.geometry, None
    if saved.remainder is not None:
        stored = Head(saved.remainder, geometry.output, batch, head).whole
        shape = (QUERIES, pl.cdiv(geometry.value_dim, 32) * 32)
        remainder = guarded.load(stored, (block * QUERIES, 0), shape, TILE)
    output, d_output = ([*map(intrinsics.widen, buffers.read(ref))] for ref in blocks())
    if remainder is not None:
        output = [rounding.restored(output[0][:, : shape[1]], remainder, geometry.dtype)]
        d_output = [d_output[0][:, : shape[1]]]
    # The planes pair as in the matmul, so that delta cancels where one key has all the weight.
    products = (output[i] * d_output[j] for i, j in matmul.PLANE_PAIRS[len(output)])
    delta = intrinsics.fold(jnp.add, reduce(jnp.add, products)).sum(1)
    if saved.d_residual is not None:
        delta -= per_row(saved.d_residual.at[batch, :, head])
    rows = block * QUERIES + plgpu.broadcasted_iota(jnp.int32, delta.shape, 0, layout=ROWS)
    valid = rows < visible_band(problem, refs, batch).rows
    terms = RowTerms.of(problem, refs, tiles, (maximum, log2_total), delta, valid)
    for which, term in enumerate(terms.loaded):
        loaded[which] = term
    column = plgpu.broadcasted_iota(jnp.int32, (QUERIES, PART_ROWS), 1, layout=TILE)
    parts = matmul.zeros(PART_ROWS)
    for which, part in enumerate(terms.parts):
        parts = jnp.where(
            column == which, spread(plgpu.layout_cast(part, ROWS), parts.shape), parts
        )
    swizzled.write_transposed(row_parts.at[0], parts.astype(jnp.bfloat16))


def scratch(slots: int, tiles: BackwardTiles) -> tuple[Any, Any]:
    """The loaded terms and the parts of so many blocks of queries."""
    parts = buffers.block_type((slots,), PART_ROWS, QUERIES, jnp.bfloat16, halved=tiles.shares_keys)
    return plgpu.SMEM((slots, 3, QUERIES), jnp.float32), parts


def _parts(values: Array) -> list[Array]:
    def leading(values: Array) -> Array:
        bits = lax.bitcast_convert_type(values, jnp.uint32)
        return lax.bitcast_convert_type(bits & jnp.uint32(0xFFFF0000), jnp.float32)

    high = leading(values)
    middle = leading(values - high)
    return [high, middle, values - high - middle]
