"""The backward pass: five matmuls a tile, on weights recomputed from the row statistics."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from rlx_jax.backends.rowwise.spans import Span, add, all_of, take, zero_unless
from rlx_jax.backends.rowwise.tile import Strip, Tile
from rlx_jax.backends.rowwise.walk import Walk
from rlx_jax.core import dropout, score, softmax
from rlx_jax.devices import Device
from rlx_jax.layout import Placement
from rlx_jax.problem import Operands, Problem, Result


class _Rows(NamedTuple):
    """What every tile of a strip shares. A row that must add nothing has zeros as cotangents."""

    query: Array
    d_output: Array
    delta: Array
    maximum: Array
    log2_total: Array


def backward(
    problem: Problem,
    operands: Operands,
    device: Device,
    result: Result,
    cotangent: Result,
    *,
    static_loops: bool = False,
) -> Operands:
    """Differentiable in forward mode, and with `static_loops` in reverse mode too."""
    walk = Walk(problem, operands, device, static_loops)

    def step(strip: Strip, sums: Operands) -> Operands:
        rows = _load_rows(strip, result, cotangent)

        def visit(keys: Span, carry: tuple[Array, Operands]) -> tuple[Array, Operands]:
            d_query, sums = _differentiate_tile(strip, rows, keys, carry[1])
            return carry[0] + d_query, sums

        d_query = jnp.zeros(rows.query.shape, problem.accumulator_dtype)
        d_query, sums = walk.over_keys(strip, visit, (d_query, sums))
        query = problem.geometry.query
        return _add_block(strip, sums, query, strip.heads, strip.queries, d_query * strip.scale)

    named = problem.gradients & {"bias", "scale", "alibi_slopes"}
    wanted = Operands(operands.qkv, **{name: getattr(operands, name) for name in named})
    sums = jax.tree.map(lambda array: jnp.zeros(array.shape, problem.accumulator_dtype), wanted)
    sums = walk.over_strips(step, sums)
    return jax.tree.map(lambda total, array: total.astype(array.dtype), sums, wanted)


def _load_rows(strip: Strip, result: Result, cotangent: Result) -> _Rows:
    problem, (batch, heads, queries) = strip.problem, strip.spans
    assert result.statistics is not None
    statistics = take(result.statistics, (batch, heads, None, queries))
    maximum, log2_total = statistics[:, :, 0, :, None], statistics[:, :, 1, :, None]
    live = all_of(log2_total != jnp.inf, strip.owned)
    output = strip.load_rows(result.output, problem.geometry.output)
    d_output = zero_unless(live, strip.load_rows(cotangent.output, problem.geometry.output))
    dtype = problem.accumulator_dtype
    delta = (output.astype(dtype) * d_output.astype(dtype)).sum(-1, keepdims=True)
    if cotangent.residual is not None:
        d_residual = take(cotangent.residual, (batch, queries, heads)).swapaxes(1, 2)
        delta -= zero_unless(live, d_residual[..., None])
    return _Rows(strip.load_query(), d_output, delta, maximum, log2_total)


def _differentiate_tile(
    strip: Strip, rows: _Rows, keys: Span, sums: Operands
) -> tuple[Array, Operands]:
    """Returns the tile's share of the unscaled query gradient, and adds the others to `sums`."""
    problem, geometry = strip.problem, strip.problem.geometry
    gain = dropout.gain(problem.dropout_rate)
    tile = strip.tile(rows.query, keys)
    weights = softmax.probabilities(tile.logits, rows.maximum, rows.log2_total)
    d_weights = dropout.drop(strip.pair(rows.d_output, tile.value), tile.keep) * gain
    d_logits = softmax.logit_gradient(weights, d_weights, rows.delta)
    d_scores = d_logits if problem.softcap is None else d_logits * score.softcap_slope(tile.capped)

    d_value = strip.sum_over_queries(dropout.drop(weights, tile.keep), rows.d_output) * gain
    d_key = strip.sum_over_queries(d_scores, rows.query) * strip.scale
    sums = _add_block(strip, sums, geometry.value, strip.kv_heads, keys, d_value)
    sums = _add_block(strip, sums, geometry.key, strip.kv_heads, keys, d_key)
    sums = _add_score_terms(strip, sums, keys, tile, d_logits, d_scores)
    return strip.sum_over_keys(d_scores, tile.key), sums


def _add_block(
    strip: Strip, sums: Operands, placement: Placement, heads: Span, positions: Span, block: Array
) -> Operands:
    qkv, spans = list(sums.qkv), strip.locate(placement, heads, positions)
    qkv[placement.array] = add(qkv[placement.array], spans, strip.reorder(block))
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
