"""Launches the backward kernel, on the forward pass's schedule.

dK and dV of a head stay in VMEM while all its queries pass by. Where they do not fit, the keys
are cut into spans, one to a launch, and dQ is summed across the launches in float32.
"""

from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from rlx_jax.backends.tpu.backward_kernel import Gradients, kernel
from rlx_jax.backends.tpu.gradients import BackwardInputs
from rlx_jax.backends.tpu.launch import Grid, launch
from rlx_jax.backends.tpu.schedule import Schedule
from rlx_jax.backends.tpu.step import Scalars, Step, Table
from rlx_jax.backends.tpu.windows import Pass, Window, viewed
from rlx_jax.layout import Placement
from rlx_jax.layout.blocks import HeadBlocks
from rlx_jax.problem import Operands


def backward(call: Pass, inputs: BackwardInputs, schedule: Schedule) -> Operands:
    """dQ, dK and dV come apart even for packed input."""
    geometry = call.problem.geometry
    if call.tiles.span >= geometry.key_length:
        scalars = schedule.scalars(call.operands)
        found = _launch(call, inputs, scalars, call.query_blocks, geometry.key_length)
    else:
        found = _in_spans(call, inputs, schedule)
    separate = geometry.separate
    placements = (separate.query, separate.key, separate.value)
    qkv = tuple(x.reshape(at.stored_shape) for x, at in zip(found, placements, strict=False))
    return Operands(
        qkv,
        scale=None if found.scale is None else found.scale.sum((1, 2, 3)),
        alibi_slopes=None if found.alibi_slopes is None else found.alibi_slopes.sum((2, 3)),
    )


def _in_spans(call: Pass, inputs: BackwardInputs, schedule: Schedule) -> Gradients:
    geometry, tiles = call.problem.geometry, call.tiles
    blocks = tiles.span // tiles.keys
    sums = replace(geometry.separate.query, length=call.query_blocks * tiles.queries)

    def add_span(d_query: Array, first_key: Array) -> tuple[Array, Gradients]:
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
    d_query, found = lax.scan(add_span, zeros, starts)
    d_query = lax.slice_in_dim(d_query, 0, geometry.query_length, axis=axis)
    totals = jax.tree.map(lambda spans: spans.sum(0), (found.scale, found.alibi_slopes))
    return Gradients(d_query.astype(geometry.dtype), *map(joined, found[1:3]), *totals)


def _launch(
    call: Pass, inputs: BackwardInputs, scalars: Scalars, query_blocks: Any, keys: int
) -> Gradients:
    problem, geometry, tiles = call.problem, call.problem.geometry.separate, call.tiles
    kv_head_blocks = geometry.num_kv_heads // tiles.kv_heads
    members = call.head_blocks // kv_head_blocks

    def step(
        scalars: Scalars, batch: Any, kv_heads: Any, member: Any, row: Any, column: Any
    ) -> Step:
        row += 0 if scalars.first is None else scalars.first[0]
        return Step(problem, tiles, scalars, batch, kv_heads * members + member, row, column)

    outputs, is_summed = _outputs(call, inputs, keys), inputs.d_query is not None
    sums = Gradients(
        pltpu.VMEM((tiles.heads, tiles.queries, geometry.head_dim), jnp.float32),
        pltpu.VMEM((tiles.kv_heads, tiles.span, geometry.head_dim), jnp.float32),
        pltpu.VMEM((tiles.kv_heads, tiles.span, geometry.value_dim), jnp.float32),
    )
    grid = Grid((geometry.batch, kv_head_blocks, members, query_blocks, scalars.steps[0]), 2, step)
    columns = (3 * geometry.head_dim + 2 * geometry.value_dim) * keys / geometry.key_length
    return launch(
        call,
        partial(kernel, call),
        "backward",
        grid,
        scalars,
        inputs,
        outputs,
        sums,
        columns,
        is_summed,
    )


def _outputs(call: Pass, inputs: BackwardInputs, keys: int) -> Gradients:
    """The windows of a launch over so many `keys`."""
    problem, geometry, tiles = call.problem, call.problem.geometry.separate, call.tiles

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

    return Gradients(
        inputs.d_query or call.query_rows(geometry.query, geometry.dtype, is_output=True),
        *map(key_rows, (geometry.key, geometry.value)),
        *map(per_head, ("scale", "alibi_slopes")),
    )
