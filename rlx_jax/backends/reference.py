"""Dense attention in plain jnp, differentiated by JAX: the yardstick for every other backend."""

import jax.numpy as jnp
from jax import Array, lax

from rlx_jax.core import dropout, pages, rounding, score, softmax
from rlx_jax.core.integers import Integer
from rlx_jax.core.mask import Band, Interval, query_offset, visible_band
from rlx_jax.layout import Layout
from rlx_jax.problem import Operands, Problem, Result

_EACH_BATCH_ROW = (slice(None), None, None, None)


def forward(problem: Problem, operands: Operands) -> Result:
    """Builds all `[B,H,Sq,Sk]` scores, in float32 or wider at the highest precision."""
    geometry, operands = problem.geometry, pages.gathered(problem, operands)
    band, queries, keys = _axes(problem, operands)
    value = _heads_first(problem, geometry.value.read(operands.qkv), band.columns)
    weights, residual = softmax.dense(logits(problem, operands), operands.sinks)
    if (seeds := operands.dropout_seeds) is not None:
        query_hash = dropout.position_hash(seeds[:, :, 0, None, None], queries)
        key_hash = dropout.position_hash(seeds[:, :, 1, None, None], keys)
        keep = dropout.kept(query_hash, key_hash, problem.dropout_rate)
        weights = dropout.drop(weights, keep) * dropout.gain(problem.dropout_rate)

    output = jnp.einsum("bhqk,bhkd->bhqd", weights, value, precision=lax.Precision.HIGHEST)
    output = jnp.where(queries < band.rows, output, 0)
    output = output.swapaxes(1, 2) if geometry.layout == "BSHD" else output
    return Result(
        output.astype(geometry.dtype),
        residual.swapaxes(1, 2) if problem.return_residual else None,
        remainder=rounding.remainder(output, geometry.dtype) if problem.return_remainder else None,
    )


def logits(problem: Problem, operands: Operands) -> Array:
    """What the softmax takes: `[B,H,Sq,Sk]`, and `-inf` where a query does not see a key."""
    geometry = problem.geometry
    band, queries, keys = _axes(problem, operands)
    query = _heads_first(problem, geometry.query.read(operands.qkv), band.rows)
    key = _heads_first(problem, geometry.key.read(operands.qkv), band.columns)
    products = jnp.einsum("bhqd,bhkd->bhqk", query, key, precision=lax.Precision.HIGHEST)
    placed = operands.query_positions
    positions = queries if placed is None else placed[:, None, :, None]
    visible = _visible(problem, operands, band.bounds(queries, positions), keys)
    return _scored(problem, operands, products, positions, keys).masked(visible).resolved()


def _axes(problem: Problem, operands: Operands) -> tuple[Band, Array, Array]:
    """The band, and the indices of the queries and keys, all shaped like the scores."""
    queries = jnp.arange(problem.geometry.query_length, dtype=jnp.int32).reshape(1, 1, -1, 1)
    keys = jnp.arange(problem.geometry.key_length, dtype=jnp.int32).reshape(1, 1, 1, -1)
    return visible_band(problem, operands, _EACH_BATCH_ROW), queries, keys


def _heads_first(problem: Problem, array: Array, length: Integer) -> Array:
    """`[B,H,S,D]` in the accumulator's dtype, with zeros past the length."""
    valid = jnp.arange(array.shape[1], dtype=jnp.int32).reshape(1, 1, -1, 1) < length
    array = jnp.where(valid, array.swapaxes(1, 2).astype(problem.accumulator_dtype), 0)
    return jnp.repeat(array, problem.geometry.num_heads // array.shape[1], axis=1)


def _scored(
    problem: Problem, operands: Operands, products: Array, positions: Array, keys: Array
) -> score.Logits:
    scale = problem.scale if operands.scale is None else operands.scale[_EACH_BATCH_ROW]
    assert scale is not None
    alibi = None
    if operands.alibi_slopes is not None:
        positions = positions + query_offset(problem, operands, _EACH_BATCH_ROW)
        alibi = score.alibi(operands.alibi_slopes[:, :, None, None], positions, keys)
    bias = _per_batch_row(operands.bias, problem.bias_rows)
    return score.biased(score.scaled(products, scale, problem.softcap), bias, alibi)


def _visible(problem: Problem, operands: Operands, bounds: Interval, keys: Array) -> Array:
    visible = (bounds.start <= keys) & (keys < bounds.stop)
    if (mask := _per_batch_row(operands.mask, problem.mask_rows)) is not None:
        visible &= mask
    if ids := operands.segments:
        visible &= ids[0][:, None, :, None] == ids[1][:, None, None]
    return visible


def _per_batch_row(array: Array | None, rows: Layout | None) -> Array | None:
    if array is None or rows is None or array.shape[0] in (1, rows.size):
        return array
    return array[rows(jnp.arange(rows.size))]
