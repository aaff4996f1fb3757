"""The forward pass: an online softmax over the key blocks of each strip."""

import jax.numpy as jnp
from jax import Array

from rlx_jax.backends.rowwise import whole_rows
from rlx_jax.backends.rowwise.spans import Span, Spans, buffer_dtype, put
from rlx_jax.backends.rowwise.tile import Strip
from rlx_jax.backends.rowwise.walk import Walk
from rlx_jax.core import dropout, rounding, softmax
from rlx_jax.core.score import pending_unit
from rlx_jax.devices import Device
from rlx_jax.problem import Operands, Problem, Result

type _Partial = tuple[softmax.RowStatistics, Array]


def forward(problem: Problem, operands: Operands, device: Device, frugal: bool = False) -> Result:
    """Differentiable in forward mode. `frugal` asks for small tiles."""
    geometry, dtype = problem.geometry, problem.accumulator_dtype
    walk = Walk(problem, operands, device, frugal)

    def step(strip: Strip, result: Result) -> Result:
        output, residual, statistics = _attend(walk, strip)
        batch, heads, queries = strip.spans
        block, remainder = strip.rows_of(geometry.output), result.remainder
        if remainder is not None:
            remainder = block.write(remainder, rounding.remainder(output, geometry.dtype))
        return Result(
            block.write(result.output, output),
            _put_if_wanted(result.residual, (batch, queries, heads), residual.swapaxes(1, 2)),
            _put_if_wanted(result.statistics, (batch, heads, None, queries), statistics),
            remainder,
        )

    batch, heads, queries = geometry.batch, geometry.num_heads, geometry.query_length
    blank = Result(
        jnp.zeros(geometry.output.stored_shape, buffer_dtype(geometry.dtype)),
        jnp.zeros((batch, queries, heads), dtype) if problem.return_residual else None,
        jnp.zeros((batch, heads, 2, queries), dtype) if problem.return_statistics else None,
        jnp.zeros(geometry.output.stored_shape, jnp.int8) if problem.return_remainder else None,
    )
    result = walk.over_strips(step, blank)
    return result._replace(output=result.output.astype(geometry.dtype))


def _put_if_wanted(array: Array | None, spans: Spans, values: Array) -> Array | None:
    return None if array is None else put(array, spans, values)


def _attend(walk: Walk, strip: Strip) -> tuple[Array, Array, Array]:
    """A strip's output, residual and statistics."""
    problem, sinks = strip.problem, strip.operands.sinks
    keys = walk.whole_rows(strip)
    seen, accumulator = _online(walk, strip) if keys is None else _at_once(strip, keys)
    sink = None if sinks is None else strip.per_head(sinks)[..., 0]
    unit = pending_unit(problem, strip.operands)
    factor, residual, log2_total = softmax.finish(seen, unit, sink)
    if keys is not None:  # Normalised already.
        factor = jnp.ones_like(factor)
    output = accumulator * (factor * dropout.gain(problem.dropout_rate))[..., None]
    # An infinite total tells the backward pass that the row saw no key.
    statistics = jnp.stack([seen.maximum, jnp.where(seen.total == 0, jnp.inf, log2_total)], axis=2)
    return output, residual, statistics


def _online(walk: Walk, strip: Strip) -> _Partial:
    """The row statistics, and the values summed with unnormalised weights."""
    query = strip.load_query()

    def step(keys: Span, partial: _Partial) -> _Partial:
        seen, accumulator = partial
        tile = strip.tile(query, keys)
        seen, weights, shrink = softmax.absorb(seen, tile.logits)
        update = strip.matmuls.sum_over_keys(dropout.drop(weights, tile.keep), tile.value)
        return seen, accumulator * shrink[..., None] + update

    shape = (*query.shape[:3], strip.problem.geometry.value_dim)
    accumulator = jnp.zeros(shape, strip.problem.accumulator_dtype)
    seen = softmax.RowStatistics.empty(accumulator[..., 0])
    return walk.over_keys(strip, step, (seen, accumulator))


def _at_once(strip: Strip, keys: Span) -> _Partial:
    problem, matmuls = strip.problem, strip.matmuls
    tile = strip.tile(strip.load_query(), keys)
    seen, weights = whole_rows.normalise(tile.logits)
    weights = dropout.drop(weights.astype(matmuls.dtype), tile.keep)
    # Where rounding is all that is left to do, the matmul does it.
    is_final = matmuls.dtype == problem.geometry.dtype and tile.keep is None
    dtype = matmuls.dtype if is_final and not problem.return_remainder else None
    return seen, matmuls.sum_over_keys(weights, tile.value, dtype).astype(seen.total.dtype)
