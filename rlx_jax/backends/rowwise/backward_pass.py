"""The backward pass: five matmuls a tile, on weights that it computes again."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from rlx_jax.backends.rowwise import whole_rows
from rlx_jax.backends.rowwise.spans import (
    HeadBlock,
    Span,
    add,
    all_of,
    buffer_dtype,
    take,
    zero_unless,
)
from rlx_jax.backends.rowwise.tile import Strip, Tile
from rlx_jax.backends.rowwise.tiling import may_share_weights
from rlx_jax.backends.rowwise.walk import Walk
from rlx_jax.core import dropout, rounding, score, softmax
from rlx_jax.devices import Device
from rlx_jax.problem import Operands, Problem, Result


class _Rows(NamedTuple):
    """What every tile of a strip shares. A row that must add nothing has zeros as cotangents."""

    query: Array
    d_output: Array
    delta: Array


def backward(
    problem: Problem,
    operands: Operands,
    device: Device,
    result: Result,
    cotangent: Result,
    frugal: bool = False,
) -> Operands:
    """Differentiable in forward mode. `frugal` asks for small tiles."""
    if not may_share_weights(problem, operands, device):
        # With no loop around them, XLA would keep the forward pass's weights for this one.
        qkv, cotangent = lax.optimization_barrier((operands.qkv, cotangent))
        operands = operands._replace(qkv=qkv)
    walk = Walk(problem, operands, device, frugal)

    def step(strip: Strip, sums: Operands) -> Operands:
        if (keys := walk.whole_rows(strip)) is None:
            d_query, sums = _from_statistics(walk, strip, result, cotangent, sums)
        else:
            d_query, sums = _at_once(strip, keys, result, cotangent, sums)
        return _add_block(sums, strip.rows_of(problem.geometry.query), d_query * strip.scale)

    named = problem.gradients & {"bias", "scale", "alibi_slopes"}
    inputs = Operands(operands.qkv, **{name: getattr(operands, name) for name in named})
    sums = walk.over_strips(step, _zero_sums(problem, inputs, walk.query_blocks))
    return jax.tree.map(lambda total, like: total.astype(like.dtype), sums, inputs)


def _zero_sums(problem: Problem, inputs: Operands, query_blocks: int) -> Operands:
    """In the accumulator's dtype, except where each element gets one term and so is no sum."""
    geometry = problem.geometry
    scores = geometry.batch, geometry.num_heads, geometry.query_length, geometry.key_length

    def zeros(like: Array, is_sum: bool = True) -> Array:
        return jnp.zeros_like(
            like, problem.accumulator_dtype if is_sum else buffer_dtype(like.dtype)
        )

    qkv = tuple(
        zeros(array, is_sum=query_blocks > 1 and index >= geometry.key.array)
        for index, array in enumerate(inputs.qkv)
    )
    bias = None if inputs.bias is None else zeros(inputs.bias, is_sum=inputs.bias.shape != scores)
    return jax.tree.map(zeros, inputs)._replace(qkv=qkv, bias=bias)


def _from_statistics(
    walk: Walk, strip: Strip, result: Result, cotangent: Result, sums: Operands
) -> tuple[Array, Operands]:
    assert result.statistics is not None
    statistics = take(result.statistics, (strip.batch, strip.heads, None, strip.queries))
    maximum, log2_total = statistics[:, :, 0, :, None], statistics[:, :, 1, :, None]
    rows = _load_rows(strip, result, cotangent, log2_total != jnp.inf)

    def visit(keys: Span, carry: tuple[Array, Operands]) -> tuple[Array, Operands]:
        tile = strip.tile(rows.query, keys)
        weights = softmax.probabilities(tile.logits, maximum, log2_total)
        d_query, sums = _differentiate_tile(strip, rows, keys, tile, weights, carry[1])
        return carry[0] + d_query, sums

    d_query = jnp.zeros(rows.query.shape, strip.problem.accumulator_dtype)
    return walk.over_keys(strip, visit, (d_query, sums))


def _at_once(
    strip: Strip, keys: Span, result: Result, cotangent: Result, sums: Operands
) -> tuple[Array, Operands]:
    tile = strip.tile(strip.load_query(), keys)
    weights = whole_rows.normalise(tile.logits)[1].astype(strip.matmuls.dtype)
    # The barrier makes XLA read these narrow weights, and not go back to the scores for wide ones.
    weights = lax.optimization_barrier(weights)
    sees_keys = None
    if whole_rows.may_have_empty_rows(strip.problem, strip.operands):
        sees_keys = (weights != 0).any(-1, keepdims=True)
    rows = _load_rows(strip, result, cotangent, sees_keys)
    return _differentiate_tile(strip, rows, keys, tile, weights, sums)


def _load_rows(strip: Strip, result: Result, cotangent: Result, sees_keys: Array | None) -> _Rows:
    problem, (batch, heads, queries) = strip.problem, strip.spans
    live = all_of(sees_keys, strip.owned)
    block = strip.rows_of(problem.geometry.output)
    d_output = zero_unless(live, strip.load(block, cotangent.output))
    dtype = problem.accumulator_dtype
    remainder = None if result.remainder is None else block.read(result.remainder)
    output = strip.load(block, result.output).astype(problem.geometry.dtype)
    output = rounding.widened(output, remainder, dtype)
    delta = (output * d_output.astype(dtype)).sum(-1, keepdims=True)
    if cotangent.residual is not None:
        d_residual = take(cotangent.residual, (batch, queries, heads)).swapaxes(1, 2)
        delta -= d_residual[..., None]
    return _Rows(strip.load_query(), d_output, zero_unless(live, delta))


def _differentiate_tile(
    strip: Strip, rows: _Rows, keys: Span, tile: Tile, weights: Array, sums: Operands
) -> tuple[Array, Operands]:
    """Returns the tile's share of the unscaled query gradient, and adds the others to `sums`."""
    problem, geometry, matmuls = strip.problem, strip.problem.geometry, strip.matmuls
    gain = dropout.gain(problem.dropout_rate)
    if tile.keep is None and problem.gradients <= {"qkv"}:
        centred = matmuls.pair_less(rows.d_output, tile.value, rows.delta)
    else:
        d_weights = dropout.drop(matmuls.pair(rows.d_output, tile.value), tile.keep) * gain
        centred = d_weights - rows.delta
    d_logits = weights.astype(centred.dtype) * centred
    d_scores = d_logits if problem.softcap is None else d_logits * score.softcap_slope(tile.capped)

    d_value = matmuls.sum_over_queries(dropout.drop(weights, tile.keep), rows.d_output) * gain
    d_key = matmuls.sum_over_queries(d_scores, rows.query) * strip.scale
    sums = _add_block(sums, strip.keys_of(geometry.value, keys), d_value)
    sums = _add_block(sums, strip.keys_of(geometry.key, keys), d_key)
    sums = _add_score_terms(strip, sums, keys, tile, d_logits, d_scores)
    return matmuls.sum_over_keys(d_scores, tile.key), sums


def _add_block(sums: Operands, block: HeadBlock, values: Array) -> Operands:
    qkv, index = list(sums.qkv), block.placement.array
    qkv[index] = block.add_to(qkv[index], values)
    return sums._replace(qkv=tuple(qkv))


def _add_score_terms(
    strip: Strip, sums: Operands, keys: Span, tile: Tile, d_logits: Array, d_scores: Array
) -> Operands:
    bias, scale, slopes = sums.bias, sums.scale, sums.alibi_slopes
    if bias is not None:
        bias = add(bias, (*strip.spans, keys), d_logits, strip.problem.bias_rows)
    if scale is not None:
        scale = add(scale, [strip.batch], (d_scores * tile.products).sum((1, 2, 3)))
    if slopes is not None:
        per_slope = strip.alibi(jnp.ones((), slopes.dtype), keys)
        slopes = add(slopes, strip.spans[:2], (d_logits * per_slope).sum((2, 3)))
    return sums._replace(bias=bias, scale=scale, alibi_slopes=slopes)
