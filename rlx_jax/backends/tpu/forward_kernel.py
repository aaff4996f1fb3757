"""The forward pass: each block of queries walks over its key blocks with an online softmax."""

import itertools
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from rlx_jax.backends.tpu.launch import Grid, launch
from rlx_jax.backends.tpu.registers import SUBLANES, across, column, iota, write_heads
from rlx_jax.backends.tpu.schedule import Schedule
from rlx_jax.backends.tpu.scores import Tile, head_index
from rlx_jax.backends.tpu.spelling import respelt
from rlx_jax.backends.tpu.step import Step
from rlx_jax.backends.tpu.tiles import FEW_QUERIES
from rlx_jax.backends.tpu.windows import Inputs, Pass
from rlx_jax.core import dropout, softmax
from rlx_jax.core.score import Logits, pending_unit
from rlx_jax.layout.blocks import LANES
from rlx_jax.problem import Result

_COLUMN_AXIS = 3


class _Outputs(NamedTuple):
    output: Any
    # What rounding took from it, in its dtype. None of JAX's own kernels stores int8.
    lost: Any
    rows: Any  # [heads, 8, queries]: the two statistics, then the residual.


class _Sums(NamedTuple):
    """`[heads, queries, ...]`, in float32."""

    maximum: Any
    total: Any
    values: Any


def forward(call: Pass) -> tuple[Result, Array | None]:
    """Also returns what rounding took from the output, where a remainder is wanted."""
    problem, geometry, tiles = call.problem, call.problem.geometry, call.tiles
    scalars = Schedule.of(problem, call.operands, tiles).scalars(call.operands)
    sizes = (geometry.batch, call.head_blocks, call.query_blocks, scalars.steps[0])
    rows = None
    if problem.return_residual or problem.return_statistics:
        length = max(call.query_blocks * tiles.queries, LANES)
        shape = (geometry.batch, geometry.num_heads, SUBLANES, length)
        rows = call.per_head_and_query(jax.ShapeDtypeStruct(shape, jnp.float32), is_output=True)
    widths = (LANES, LANES, geometry.value_dim)
    sums = _Sums(*(pltpu.VMEM((tiles.heads, tiles.queries, each), jnp.float32) for each in widths))
    wide = [pltpu.VMEM((tiles.keys * tiles.kv_heads, LANES), jnp.float32)] * 2
    stored = call.query_rows(geometry.output, geometry.dtype, is_output=True)
    *outputs, rows = launch(
        call,
        partial(_kernel, call),
        "forward",
        Grid(sizes, 3, partial(Step, problem, tiles)),
        scalars,
        call.inputs(),
        _Outputs(stored, stored if problem.return_remainder else None, rows),
        (sums, wide if tiles.interleaved else None),
        matmul_columns=geometry.head_dim + geometry.value_dim,
    )
    output, lost = jax.tree.map(lambda x: x.reshape(geometry.output.stored_shape), outputs)
    queries = slice(geometry.query_length)
    residual = rows[:, :, 2, queries].swapaxes(1, 2) if problem.return_residual else None
    statistics = rows[:, :, :2, queries] if problem.return_statistics else None
    return Result(output, residual, statistics), lost


def _kernel(call: Pass, step: Step, inputs: Inputs, outputs: _Outputs, scratch: tuple) -> None:
    sums, wide = scratch

    @pl.when(step.column == 0)
    def _start() -> None:
        like = jnp.zeros(sums.total.shape, jnp.float32)
        sums.maximum[...], sums.total[...] = softmax.RowStatistics.empty(like)
        sums.values[...] = jnp.zeros(sums.values.shape, jnp.float32)

    def attend(key_block: Array, is_masked: bool) -> None:
        refs = inputs if wide is None else _widened(inputs, *wide)
        _attend(Tile(call, step, refs, key_block, is_masked), sums)

    step.visit(call.operands, attend)

    @pl.when(step.column == pl.num_programs(_COLUMN_AXIS) - 1)
    def _end() -> None:
        heads = (_finish(call, step, head, sums, outputs.rows) for head in range(call.tiles.heads))
        write_heads(outputs.output, heads, lost=outputs.lost)


def _widened(inputs: Inputs, key: Any, value: Any) -> Inputs:
    """Copies interleaved K and V to float32, in which a strided load can pick out one head."""
    for pieces, target in ((inputs.key, key), (inputs.value, value)):
        for number, piece in enumerate(pieces):
            rows = piece.shape[0]
            target[pl.ds(number * rows, rows)] = piece[...].astype(jnp.float32)
    return inputs._replace(key=(key,), value=(value,))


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
                sums.values[head] = sums.values[head] * across(shrink, update.shape[1]) + update


def _absorb(sums: _Sums, head: int, logits: Logits) -> tuple[Array, Array]:
    """`softmax.absorb` on statistics that are columns, since Mosaic favours rank 2."""
    values, unit = logits
    largest = column(values.max(1))
    maximum, shrink = respelt(softmax.raise_maximum, sums.maximum[head], largest, unit)
    weights = jnp.exp(Logits(values - across(maximum, values.shape[1]), unit).resolved())
    sums.maximum[head] = maximum
    sums.total[head] = sums.total[head] * shrink + column(weights.sum(1))
    return weights, shrink


def _finish(call: Pass, step: Step, head: int, sums: _Sums, rows: Any) -> Array:
    """Returns the head's output, and stores its `rows`."""
    problem, sinks = call.problem, step.scalars.operands.sinks
    seen = softmax.RowStatistics(sums.maximum[head], sums.total[head])
    sink = None if sinks is None else sinks[head_index(step, head)]
    unit = pending_unit(problem, call.operands)
    factor, residual, log2_total = respelt(softmax.finish, seen, unit, sink)
    if rows is not None:
        # An infinite total tells the backward pass that the row saw no key.
        log2_total = jnp.where(seen.total == 0, jnp.inf, log2_total)
        # Stored as columns, each number would take 128 lanes of memory.
        lane = iota(seen.total.shape, 1)
        columns = jnp.where(lane == 0, seen.maximum, jnp.where(lane == 1, log2_total, residual))
        rows[head] = jnp.concatenate([columns] * pl.cdiv(LANES, len(columns))).T[:SUBLANES]
    factor *= dropout.gain(problem.dropout_rate)
    return sums.values[head] * across(factor, problem.geometry.value_dim)
