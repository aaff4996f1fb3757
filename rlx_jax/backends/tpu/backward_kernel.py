"""The backward kernel: five matmuls a tile, with dK and dV of a head summed in VMEM."""

from functools import partial
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl

from rlx_jax.backends.tpu.gradients import BackwardInputs, head_gradients
from rlx_jax.backends.tpu.registers import read_head, row_sums, write_heads
from rlx_jax.backends.tpu.scores import Tile
from rlx_jax.backends.tpu.step import Step
from rlx_jax.backends.tpu.windows import Pass
from rlx_jax.core import dropout
from rlx_jax.layout import Placement
from rlx_jax.layout.blocks import ALL_ROWS, HeadBlocks

# The grid: batch, block of key heads, and these.
_INNER_AXES = _MEMBER_AXIS, _QUERY_AXIS, _COLUMN_AXIS = 2, 3, 4


class Gradients(NamedTuple):
    query: Any
    key: Any
    value: Any
    # [heads, 1, queries of a block]: summed over everything else.
    scale: Any = None
    alibi_slopes: Any = None


def kernel(
    call: Pass, step: Step, inputs: BackwardInputs, outputs: Gradients, sums: Gradients
) -> None:
    problem, geometry, tiles = call.problem, call.problem.geometry.separate, call.tiles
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
    tile: Tile, inputs: BackwardInputs, keys: Any, sums: Gradients, outputs: Gradients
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
