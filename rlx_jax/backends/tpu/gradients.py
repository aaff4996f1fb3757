"""The gradient of one tile's scores, which both backward kernels start from."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from rlx_jax.backends.tpu.registers import across, column, zero_where
from rlx_jax.backends.tpu.scores import Tile
from rlx_jax.backends.tpu.windows import Inputs, Pass, in_whole_blocks
from rlx_jax.core import dropout, score, softmax
from rlx_jax.problem import Result


class BackwardInputs(NamedTuple):
    scores: Inputs
    d_output: Any
    rows: Any  # [heads, 3, queries]: the maximum, the logarithm of the total, and `delta`.
    d_query: Any = None  # What earlier launches have summed.


class HeadGradient(NamedTuple):
    head: int
    kv_head: int
    query: Array
    key: Array
    d_output: Array
    products: Array
    weights: Array  # After dropout, before its gain.
    d_logits: Array
    d_scores: Array  # Before the softcap.


def backward_inputs(call: Pass, result: Result, cotangent: Result) -> BackwardInputs:
    assert result.statistics is not None
    placement = call.problem.geometry.output
    output, d_output = (placement.read([x.output]).astype(jnp.float32) for x in (result, cotangent))
    delta = (output * d_output).sum(-1)
    if cotangent.residual is not None:
        delta -= cotangent.residual
    maximum, log2_total = jnp.unstack(result.statistics, axis=2)
    delta = jnp.where(log2_total == jnp.inf, 0, delta.swapaxes(1, 2))
    # Rows past the array count as rows that saw no key.
    filled = ((maximum, 0), (log2_total / softmax.LOG2_E, jnp.inf), (delta, 0))
    rows = jnp.stack([in_whole_blocks(row, call.tiles.queries, fill) for row, fill in filled], 2)
    return BackwardInputs(
        call.inputs(), call.query_rows(placement, cotangent.output), call.per_head_and_query(rows)
    )


def head_gradients(tile: Tile, refs: BackwardInputs) -> Iterator[HeadGradient]:
    geometry = tile.problem.geometry
    for kv_head in range(tile.tiles.kv_heads):
        key = tile.key_rows(geometry.key, refs.scores.key, kv_head)
        value = tile.key_rows(geometry.value, refs.scores.value, kv_head)
        for head in tile.heads_of(kv_head):
            yield _head_gradient(tile, refs, head, kv_head, key, value)


def _head_gradient(
    tile: Tile, refs: BackwardInputs, head: int, kv_head: int, key: Array, value: Array
) -> HeadGradient:
    problem, geometry = tile.problem, tile.problem.geometry
    maximum, log_total, delta = (column(refs.rows[head, index]) for index in range(3))
    query = tile.query_rows(geometry.query, refs.scores.query, head)
    d_output = tile.query_rows(geometry.output, refs.d_output, head)
    if tile.is_masked or refs.scores.bias is not None:
        # A row that saw no key may hold anything.
        query, d_output = (
            zero_where(across(log_total, x.shape[1]) == jnp.inf, x) for x in (query, d_output)
        )
    products = tile.matmul(query, key, 1)
    capped, logits, keep = tile.scores(head, products)
    relative = logits._replace(values=logits.values - tile.across(maximum))
    weights = jnp.exp(relative.resolved() - tile.across(log_total))
    d_weights = tile.matmul(d_output, value, 1)
    if keep is not None:
        d_weights = dropout.drop(d_weights, keep) * dropout.gain(problem.dropout_rate)
    d_logits = softmax.logit_gradient(weights, d_weights, tile.across(delta))
    d_scores = d_logits if problem.softcap is None else d_logits * score.softcap_slope(capped)
    kept = dropout.drop(weights, keep)
    return HeadGradient(head, kv_head, query, key, d_output, products, kept, d_logits, d_scores)
