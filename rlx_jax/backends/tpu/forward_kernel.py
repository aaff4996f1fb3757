"""The forward pass: each block of queries walks over its key blocks with an online softmax."""

import itertools
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from rlx_jax.backends.tpu.launch import Grid, Inputs, Pass
from rlx_jax.backends.tpu.schedule import Schedule, Step
from rlx_jax.backends.tpu.scores import Tile, head_index
from rlx_jax.backends.tpu.tiles import FEW_QUERIES
from rlx_jax.core import dropout, softmax
from rlx_jax.core.score import Logits, pending_unit
from rlx_jax.layout.blocks import LANES, HeadBlocks
from rlx_jax.problem import Result

_COLUMN_AXIS = 3


class _Outputs(NamedTuple):
    output: Any
    rows: Any  # [heads, 3, queries]: the two statistics, and the residual.


class _Sums(NamedTuple):
    """`[heads, queries, ...]`, in float32."""

    maximum: Any
    total: Any
    values: Any


def forward(call: Pass) -> Result:
    problem, geometry, tiles = call.problem, call.problem.geometry, call.tiles
    scalars = Schedule.of(problem, call.operands, tiles).scalars(call.operands)
    sizes = (geometry.batch, call.head_blocks, call.query_blocks, scalars.steps[0])
    rows = None
    if problem.return_residual or problem.return_statistics:
        shape = (geometry.batch, geometry.num_heads, 3, call.query_blocks * tiles.queries)
        rows = call.per_head_and_query(jax.ShapeDtypeStruct(shape, jnp.float32))
    widths = (1, 1, geometry.value_dim)
    output, rows = call.launch(
        partial(_kernel, call),
        "forward",
        Grid(sizes, 3, partial(Step, problem, tiles)),
        scalars,
        call.inputs(),
        _Outputs(call.query_rows(geometry.output, geometry.dtype), rows),
        _Sums(*(pltpu.VMEM((tiles.heads, tiles.queries, width), jnp.float32) for width in widths)),
        matmul_columns=geometry.head_dim + geometry.value_dim,
    )
    queries = slice(geometry.query_length)
    return Result(
        output.reshape(geometry.output.stored_shape),
        rows[:, :, 2, queries].swapaxes(1, 2) if problem.return_residual else None,
        rows[:, :, :2, queries] if problem.return_statistics else None,
    )


def _kernel(call: Pass, step: Step, inputs: Inputs, outputs: _Outputs, sums: _Sums) -> None:
    @pl.when(step.column == 0)
    def _start() -> None:
        like = jnp.zeros(sums.total.shape, jnp.float32)
        sums.maximum[...], sums.total[...] = softmax.RowStatistics.empty(like)
        sums.values[...] = jnp.zeros(sums.values.shape, jnp.float32)

    step.visit(call.operands, lambda *block: _attend(Tile(call, step, inputs, *block), sums))

    @pl.when(step.column == pl.num_programs(_COLUMN_AXIS) - 1)
    def _end() -> None:
        for head in range(call.tiles.heads):
            _finish(call, step, head, sums, outputs)


def _attend(tile: Tile, sums: _Sums) -> None:
    geometry, refs = tile.problem.geometry, tile.refs
    # Few queries leave the matrix unit waiting for keys, so a group's heads become more rows.
    folded = tile.tiles.heads if tile.tiles.queries <= FEW_QUERIES else 1

    def matmul(blocks: list[Array], right: Array, right_axis: int) -> list[Array]:
        product, rows = tile.matmul(jnp.concatenate(blocks), right, right_axis), len(blocks[0])
        return [product[first : first + rows] for first in range(0, len(product), rows)]

    for kv_head in range(tile.tiles.kv_heads):
        key = tile.key_rows(geometry.key, refs.key, kv_head, cleaned=False)
        value = tile.key_rows(geometry.value, refs.value, kv_head)
        for heads in itertools.batched(tile.heads_of(kv_head), folded):
            queries = [tile.query_rows(geometry.query, refs.query, head) for head in heads]
            weights, shrinks = [], []
            for head, products in zip(heads, matmul(queries, key, 1), strict=True):
                scores = tile.scores(head, products)
                unnormalised, shrink = _absorb(sums, head, scores.logits)
                weights.append(dropout.drop(unnormalised, scores.keep))
                shrinks.append(shrink)
            for head, shrink, update in zip(heads, shrinks, matmul(weights, value, 0), strict=True):
                sums.values[head] = sums.values[head] * shrink + update


def _absorb(sums: _Sums, head: int, logits: Logits) -> tuple[Array, Array]:
    """`softmax.absorb` on statistics that are columns, since Mosaic favours rank 2."""
    values, unit = logits
    maximum, shrink = softmax.raise_maximum(sums.maximum[head], values.max(1, keepdims=True), unit)
    weights = softmax.exponential(values - maximum, unit)
    sums.maximum[head] = maximum
    sums.total[head] = sums.total[head] * shrink + weights.sum(1, keepdims=True)
    return weights, shrink


def _finish(call: Pass, step: Step, head: int, sums: _Sums, outputs: _Outputs) -> None:
    problem, sinks = call.problem, step.scalars.operands.sinks
    seen = softmax.RowStatistics(sums.maximum[head], sums.total[head])
    sink = None if sinks is None else sinks[head_index(step, head)]
    factor, residual, log2_total = softmax.finish(seen, pending_unit(problem, call.operands), sink)
    output = sums.values[head] * (factor * dropout.gain(problem.dropout_rate))
    place = HeadBlocks(problem.geometry.output, call.tiles.heads).head(head)
    outputs.output[place] = output.astype(outputs.output.dtype)
    if outputs.rows is not None:
        # An infinite total tells the backward pass that the row saw no key.
        log2_total = jnp.where(seen.total == 0, jnp.inf, log2_total)
        # Stored as columns, each number would take 128 lanes of memory.
        lane = lax.broadcasted_iota(jnp.int32, (call.tiles.queries, LANES), 1)
        columns = jnp.where(lane == 0, seen.maximum, jnp.where(lane == 1, log2_total, residual))
        outputs.rows[head] = columns.T[:3]
