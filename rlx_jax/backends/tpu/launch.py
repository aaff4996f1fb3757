"""Turns a kernel and the windows on its arrays into one `pallas_call`."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
from jax.core import ShapedArray
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from rlx_jax.backends.tpu.schedule import most_visits
from rlx_jax.backends.tpu.step import Scalars, Step
from rlx_jax.backends.tpu.tiles import MEBIBYTE, Tiles
from rlx_jax.backends.tpu.windows import Pass, Window


class Grid(NamedTuple):
    sizes: tuple
    parallel_axes: int  # So many leading axes may be shared out between two cores.
    step: Callable[..., Step]  # From the scalars and the coordinates.


def launch(
    call: Pass,
    kernel: Callable,
    name: str,
    grid: Grid,
    scalars: Scalars,
    inputs: Any,
    outputs: Any,
    scratch: Any,
    matmul_columns: float,
    updates_last_input: bool = False,
) -> Any:
    """Runs `kernel(step, inputs, outputs, scratch)` on refs nested like those three.

    `matmul_columns` adds up the head sizes of a tile's matmuls, for the cost estimate. With
    `updates_last_input`, the first output takes that input's memory.
    """

    def spec(window: Window) -> pl.BlockSpec:
        return pl.BlockSpec(
            window.block_shape, lambda *at: window.index(grid.step(at[-1], *at[:-1]))
        )

    def body(scalars: Scalars, *refs: Any) -> None:
        kernel(grid.step(scalars, *map(pl.program_id, range(len(grid.sizes)))), *refs)

    arrays, shapes = jax.tree.map(lambda window: window.array, (inputs, outputs))
    # Inside `shard_map`, a `ShapeDtypeStruct` would have to name the axes that it varies along.
    shapes = jax.tree.map(lambda array: ShapedArray(array.shape, array.dtype), shapes)
    last_input = len(jax.tree.leaves((scalars, inputs))) - 1
    return pl.pallas_call(
        body,
        [shapes],
        grid_spec=pltpu.PrefetchScalarGridSpec(
            num_scalar_prefetch=1,
            grid=grid.sizes,
            in_specs=[jax.tree.map(spec, inputs)],
            out_specs=[jax.tree.map(spec, outputs)],
            scratch_shapes=[scratch],
        ),
        input_output_aliases={last_input: 0} if updates_last_input else {},
        compiler_params=_compiler_parameters(grid, call.tiles),
        cost_estimate=_cost(call, matmul_columns, shapes),
        name=f"rlx_attention_{name}",
    )(scalars, arrays)[0]


def _compiler_parameters(grid: Grid, tiles: Tiles) -> pltpu.CompilerParams:
    sequential_axes = len(grid.sizes) - grid.parallel_axes
    semantics: Any = ["parallel"] * grid.parallel_axes + ["arbitrary"] * sequential_axes
    limit = min(2 * tiles.vmem_bytes + 16 * MEBIBYTE, tiles.vmem_capacity * 7 // 8)
    return pltpu.CompilerParams(dimension_semantics=semantics, vmem_limit_bytes=limit)


def _cost(call: Pass, matmul_columns: float, outputs: Any) -> pl.CostEstimate:
    """For XLA's scheduler. It takes lengths and masks to hide nothing."""
    geometry, tiles = call.problem.geometry, call.tiles
    visits = geometry.batch * most_visits(call.problem, call.operands, tiles)
    scores = visits * geometry.num_heads * tiles.queries * tiles.keys
    key_rows = visits * call.head_blocks * tiles.kv_heads * tiles.keys
    read_once = (call.operands.qkv[0], call.operands.bias, call.operands.mask)
    moved = sum(x.size * x.dtype.itemsize for x in jax.tree.leaves((read_once, outputs)))
    moved += key_rows * (geometry.head_dim + geometry.value_dim) * geometry.dtype.itemsize
    return pl.CostEstimate(
        flops=math.ceil(2 * scores * matmul_columns),
        transcendentals=scores * (1 if call.problem.softcap is None else 2),
        bytes_accessed=moved,
    )
