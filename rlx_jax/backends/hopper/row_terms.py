"""What the backward kernel needs to know about each query.

Loading a value for each column of a block of scores stalls behind the tensor cores' own reads. So
where a term is simply subtracted from a product, it is handed to them: as three bfloat16 parts
that add up to it, which one more step of the matmul multiplies by -1.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental.pallas import mosaic_gpu as plgpu

from rlx_jax.backends.hopper import matmul
from rlx_jax.backends.hopper.buffers import Planes, high_part
from rlx_jax.backends.hopper.intrinsics import TILE, WARPGROUP_ROWS
from rlx_jax.backends.hopper.online import is_large
from rlx_jax.backends.hopper.tiles import QUERIES, BackwardTiles
from rlx_jax.core import dropout
from rlx_jax.core.score import pending_unit
from rlx_jax.core.softmax import LOG2_E
from rlx_jax.problem import Operands, Problem, Result

SHIFT, DELTA, OFFSET = range(3)
PART_ROWS = 8  # Three parts of the shift, three of delta, and zeros.
_PARTS = 3
_SHORTER_THAN_A_LAUNCH = 2**17  # Elements of the output.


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
        parts = [*_parts(folded), *_parts(delta)]
        return cls((shift, delta, offset), parts + [zeros] * (PART_ROWS - len(parts)))


def subtracting(term: int) -> Planes:
    """The left operand whose product with the parts is minus the shift, or minus delta."""
    # The barrier has this made anew in each step, and not held in registers.
    first = lax.optimization_barrier(jnp.uint32(term * _PARTS))
    row = plgpu.broadcasted_iota(jnp.uint32, (WARPGROUP_ROWS, PART_ROWS), 1, layout=TILE) - first
    zeros = matmul.zeros(PART_ROWS)
    ones = jnp.where(row < _PARTS, zeros - 1, zeros)
    return (jnp.concatenate([ones, zeros], axis=1).astype(jnp.bfloat16),)


def prepare(
    problem: Problem, operands: Operands, tiles: BackwardTiles, result: Result, cotangent: Result
) -> tuple[Array, Array]:
    """The loaded terms `[B,H,blocks*3,64]` and the parts `[B,H,blocks*8,64]` of every query."""
    geometry = problem.geometry
    assert result.statistics is not None
    output, d_output = (geometry.output.read([x.output]) for x in (result, cotangent))
    delta = (output.astype(jnp.float32) * d_output.astype(jnp.float32)).sum(-1)
    # Fused with what follows, this reduction saves a launch but runs at a sixth of the speed.
    delta = delta if output.size < _SHORTER_THAN_A_LAUNCH else lax.optimization_barrier(delta)
    if cotangent.residual is not None:
        delta -= cotangent.residual
    lengths = operands.query_lengths
    rows = lax.broadcasted_iota(jnp.int32, (1, 1, geometry.query_length), 2)
    valid = rows < (geometry.query_length if lengths is None else lengths[:, None, None])
    statistics = (result.statistics[:, :, 0], result.statistics[:, :, 1])
    terms = RowTerms.of(problem, operands, tiles, statistics, delta.swapaxes(1, 2), valid)

    def in_blocks(vectors: Sequence[Array]) -> Array:
        padding = ((0, 0), (0, 0), (0, -geometry.query_length % QUERIES))
        leading = (geometry.batch, geometry.num_heads, -1, QUERIES)
        return jnp.stack([jnp.pad(x, padding).reshape(leading) for x in vectors], 3).reshape(
            leading
        )

    return in_blocks(terms.loaded), in_blocks([part.astype(jnp.bfloat16) for part in terms.parts])


def _parts(values: Array) -> list[Array]:
    high = high_part(values)
    middle = high_part(values - high)
    return [high, middle, values - high - middle]
