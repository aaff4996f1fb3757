"""The backward pass in five matmuls a tile, on the forward pass's schedule.

dK and dV of a head stay in VMEM while all its queries pass by. Where they do not fit, the keys
are cut into spans, one to a launch, and dQ is summed across the launches in float32.
"""

from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from rlx_jax.backends.tpu.gradients import BackwardInputs, head_gradients
from rlx_jax.backends.tpu.launch import Grid, Pass, Window, viewed
from rlx_jax.backends.tpu.registers import read_head, row_sums, write_heads
from rlx_jax.backends.tpu.schedule import Scalars, Schedule, Step, Table
from rlx_jax.backends.tpu.scores import Tile
from rlx_jax.core import dropout
from rlx_jax.layout import Geometry, Placement
from rlx_jax.layout.blocks import ALL_ROWS, HeadBlocks
from rlx_jax.problem import Operands

# The grid: batch, block of key heads, and these.
_INNER_AXES = _MEMBER_AXIS, _QUERY_AXIS, _COLUMN_AXIS = 2, 3, 4


class _Gradients(NamedTuple):
    query: Any
    key: Any
    value: Any
    # [heads, 1, queries of a block]: summed over everything else.
    scale: Any = None
    alibi_slopes: Any = None


def backward(call: Pass, inputs: BackwardInputs, schedule: Schedule) -> Operands:
    """dQ, dK and dV come apart even for packed input."""
    geometry = call.problem.geometry
    if call.tiles.span >= geometry.key_length:
        scalars = schedule.scalars(call.operands)
        found = _launch(call, inputs, scalars, call.query_blocks, geometry.key_length)
    else:
        found = _in_spans(call, inputs, schedule)
    separate = _separate(geometry)
    placements = (separate.query, separate.key, separate.value)
    qkv = tuple(x.reshape(at.stored_shape) for x, at in zip(found, placements, strict=False))
    return Operands(
        qkv,
        scale=None if found.scale is None else found.scale.sum((1, 2, 3)),
        alibi_slopes=None if found.alibi_slopes is None else found.alibi_slopes.sum((2, 3)),
    )


def _separate(geometry: Geometry) -> Geometry:
    return replace(geometry, packed=False)


def _in_spans(call: Pass, inputs: BackwardInputs, schedule: Schedule) -> _Gradients:
    geometry, tiles = call.problem.geometry, call.tiles
    blocks = tiles.span // tiles.keys
    sums = replace(_separate(geometry).query, length=call.query_blocks * tiles.queries)

    def launch(d_query: Array, first_key: Array) -> tuple[Array, _Gradients]:
        part = schedule.within(first_key, first_key + blocks)
        # Only the query blocks from the first to the last with work here are read and written.
        busy = (part.blocks.start < part.blocks.stop).any((0, 1))
        first = busy.argmax()
        count = jnp.where(busy.any(), len(busy) - busy[::-1].argmax() - first, 1)
        scalars = part.scalars(call.operands, resting=first_key)
        scalars = scalars._replace(first=Table.of(jnp.stack([first, first_key])))
        summed = inputs._replace(d_query=call.query_rows(sums, d_query, is_output=True))
        found = _launch(call, summed, scalars, count, tiles.span)
        return found.query, found._replace(query=None)

    def joined(spans: Array) -> Array:
        keys = lax.collapse(jnp.moveaxis(spans, 0, axis), axis, axis + 2)
        return lax.slice_in_dim(keys, 0, geometry.key_length, axis=axis)

    zeros = jnp.zeros(HeadBlocks(sums, tiles.heads).view_shape, jnp.float32)
    axis = zeros.ndim - 2  # Of the sequence.
    starts = jnp.arange(0, pl.cdiv(geometry.key_length, tiles.keys), blocks)
    d_query, found = lax.scan(launch, zeros, starts)
    d_query = lax.slice_in_dim(d_query, 0, geometry.query_length, axis=axis)
    totals = jax.tree.map(lambda spans: spans.sum(0), (found.scale, found.alibi_slopes))
    return _Gradients(d_query.astype(geometry.dtype), *map(joined, found[1:3]), *totals)


def _launch(
    call: Pass, inputs: BackwardInputs, scalars: Scalars, query_blocks: Any, keys: int
) -> _Gradients:
    problem, geometry, tiles = call.problem, _separate(call.problem.geometry), call.tiles
    kv_head_blocks = geometry.num_kv_heads // tiles.kv_heads
    members = call.head_blocks // kv_head_blocks

    def step(
        scalars: Scalars, batch: Any, kv_heads: Any, member: Any, row: Any, column: Any
    ) -> Step:
        row += 0 if scalars.first is None else scalars.first[0]
        return Step(problem, tiles, scalars, batch, kv_heads * members + member, row, column)

    def key_rows(placement: Placement) -> Window:
        blocks = HeadBlocks(replace(placement, length=keys), tiles.kv_heads)
        return Window(
            viewed(blocks, geometry.dtype),
            blocks.block_shape(tiles.span),
            lambda step: blocks.block_index(step.batch, step.kv_head_block, 0),
        )

    def per_head(name: str) -> Window | None:
        shape = (geometry.batch, geometry.num_heads, 1, tiles.queries)
        window = Window(
            jax.ShapeDtypeStruct(shape, jnp.float32),
            (None, tiles.heads, *shape[2:]),
            lambda step: (step.batch, step.head_block, 0, 0),
        )
        return window if name in problem.gradients else None

    is_summed = inputs.d_query is not None
    outputs = _Gradients(
        inputs.d_query or call.query_rows(geometry.query, geometry.dtype, is_output=True),
        *map(key_rows, (geometry.key, geometry.value)),
        *map(per_head, ("scale", "alibi_slopes")),
    )
    sums = _Gradients(
        pltpu.VMEM((tiles.heads, tiles.queries, geometry.head_dim), jnp.float32),
        pltpu.VMEM((tiles.kv_heads, tiles.span, geometry.head_dim), jnp.float32),
        pltpu.VMEM((tiles.kv_heads, tiles.span, geometry.value_dim), jnp.float32),
    )
    grid = Grid((geometry.batch, kv_head_blocks, members, query_blocks, scalars.steps[0]), 2, step)
    columns = (3 * geometry.head_dim + 2 * geometry.value_dim) * keys / geometry.key_length
    return call.launch(
        partial(_kernel, call), "backward", grid, scalars, inputs, outputs, sums, columns, is_summed
    )


def _kernel(
    call: Pass, step: Step, inputs: BackwardInputs, outputs: _Gradients, sums: _Gradients
) -> None:
    problem, geometry, tiles = call.problem, _separate(call.problem.geometry), call.tiles
    first = {axis: pl.program_id(axis) == 0 for axis in _INNER_AXES}
    last = {axis: pl.program_id(axis) == pl.num_programs(axis) - 1 for axis in _INNER_AXES}
    starts_heads = first[_QUERY_AXIS] & first[_COLUMN_AXIS]

    # Mosaic unrolls an operation over all its registers, so a span is taken a block at a time.
    @pl.when(starts_heads & first[_MEMBER_AXIS])
    def _start_keys() -> None:
        @pl.loop(0, tiles.span // tiles.keys)
        def _block(block: Array) -> None:
            _clear(sums.key, sums.value, rows=_rows(block, tiles.keys))

    pl.when(starts_heads)(partial(_clear, outputs.scale, outputs.alibi_slopes))
    pl.when(first[_COLUMN_AXIS])(partial(_clear, sums.query))

    def add(key_block: Array, is_masked: bool) -> None:
        tile = Tile(call, step, inputs.scores, key_block, is_masked)
        key_block -= 0 if step.scalars.first is None else step.scalars.first[1]
        _add_tile(tile, inputs, _rows(key_block, tiles.keys), sums, outputs)

    step.visit(call.operands, add)

    @pl.when(last[_COLUMN_AXIS])
    def _end_queries() -> None:
        _store(geometry.query, sums.query, step.scale, outputs.query, earlier=inputs.d_query)

    @pl.when(last[_COLUMN_AXIS] & last[_QUERY_AXIS] & last[_MEMBER_AXIS])
    def _end_keys() -> None:
        @pl.loop(0, tiles.span // tiles.keys)
        def _block(block: Array) -> None:
            rows, gain = _rows(block, tiles.keys), dropout.gain(problem.dropout_rate)
            _store(geometry.key, sums.key, step.scale, outputs.key, rows)
            _store(geometry.value, sums.value, gain, outputs.value, rows)


def _add_tile(
    tile: Tile, inputs: BackwardInputs, keys: Any, sums: _Gradients, outputs: _Gradients
) -> None:
    for each in head_gradients(tile, inputs):
        sums.value[each.kv_head, keys] += tile.matmul(each.weights.T, each.d_output, 0)
        sums.key[each.kv_head, keys] += tile.matmul(each.d_scores.T, each.query, 0)
        sums.query[each.head] += tile.matmul(each.d_scores, each.key, 0)
        if outputs.scale is not None:
            outputs.scale[each.head] += row_sums(each.d_scores * each.products)
        if outputs.alibi_slopes is not None:
            outputs.alibi_slopes[each.head] += row_sums(each.d_logits * tile.alibi(jnp.float32(1)))


def _rows(block: Array, size: int) -> Any:
    return pl.ds(block * size, size)


def _clear(*refs: Any, rows: Any = ALL_ROWS) -> None:
    for ref in refs:
        if ref is not None:
            ref[:, rows] = jnp.zeros(ref.at[:, rows].shape, ref.dtype)


def _store(
    placement: Placement,
    sums: Any,
    factor: Any,
    target: Any,
    rows: Any = ALL_ROWS,
    earlier: Any = None,
) -> None:
    blocks = HeadBlocks(placement, sums.shape[0])

    def total(head: int) -> Array:
        own = sums[head, rows] * factor
        return own if earlier is None else own + read_head(earlier, blocks, head)

    write_heads(target, map(total, range(blocks.heads)), rows)
