"""The gradient of the bias. The axes that it broadcasts along run innermost, and sum in VMEM."""

from functools import partial, reduce
from operator import and_
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from rlx_jax.backends.tpu.gradients import BackwardInputs, head_gradients
from rlx_jax.backends.tpu.launch import Grid, launch
from rlx_jax.backends.tpu.registers import row_sums
from rlx_jax.backends.tpu.schedule import Schedule
from rlx_jax.backends.tpu.scores import Tile
from rlx_jax.backends.tpu.step import Scalars, Step
from rlx_jax.backends.tpu.tiles import score_block_shape
from rlx_jax.backends.tpu.windows import Pass
from rlx_jax.layout import Layout


def bias_gradient(call: Pass, inputs: BackwardInputs, schedule: Schedule) -> Array:
    bias, geometry = call.operands.bias, call.problem.geometry
    assert bias is not None
    grid = _grid(call, bias)
    shape = jax.ShapeDtypeStruct(bias.shape, bias.dtype)
    return launch(
        call,
        partial(_kernel, call, range(grid.parallel_axes, len(grid.sizes))),
        "bias_gradient",
        grid,
        schedule.scalars(call.operands),
        inputs,
        call.scores(shape, call.problem.bias_rows, lambda step: step.column, is_output=True),
        pltpu.VMEM(score_block_shape(bias.shape, call.tiles), jnp.float32),
        matmul_columns=geometry.head_dim + geometry.value_dim,
    )


def _grid(call: Pass, bias: Array) -> Grid:
    """Under `vmap` the batch has several axes, and the bias may broadcast along any of them."""
    rows = call.problem.bias_rows
    assert rows is not None
    key_blocks = pl.cdiv(call.problem.geometry.key_length, call.tiles.keys)
    sizes = (*rows.flat_shape, call.head_blocks, call.query_blocks, key_blocks)
    is_summed = [stride == 0 for stride in rows.flat_strides] + [n == 1 for n in bias.shape[1:]]
    order = sorted(range(len(sizes)), key=is_summed.__getitem__)

    def step(scalars: Scalars, *coordinates: Any) -> Step:
        *batch, heads, queries, keys = (coordinates[order.index(x)] for x in range(len(order)))
        row = Layout(rows.flat_shape)(*batch)
        return Step(call.problem, call.tiles, scalars, row, heads, queries, keys, walks=False)

    return Grid(tuple(sizes[axis] for axis in order), is_summed.count(False), step)


def _kernel(
    call: Pass, summed_axes: range, step: Step, inputs: BackwardInputs, output: Any, total: Any
) -> None:
    first = (pl.program_id(axis) == 0 for axis in summed_axes)
    last = (pl.program_id(axis) == pl.num_programs(axis) - 1 for axis in summed_axes)

    @pl.when(reduce(and_, first, True))
    def _start() -> None:
        total[...] = jnp.zeros(total.shape, total.dtype)

    def add(key_block: Array, is_masked: bool) -> None:
        for each in head_gradients(Tile(call, step, inputs.scores, key_block, is_masked), inputs):
            terms = row_sums(each.d_logits.T) if total.shape[1] == 1 else each.d_logits
            terms = terms.sum(1, keepdims=True) if total.shape[2] == 1 else terms
            total[each.head if total.shape[0] > 1 else 0] += terms

    step.visit(call.operands, add)

    @pl.when(reduce(and_, last, True))
    def _end() -> None:
        output[...] = total[...].astype(output.dtype)
