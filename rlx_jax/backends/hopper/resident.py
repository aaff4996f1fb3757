"""The opening of a head that stays on chip: its row terms, which no earlier pass has prepared."""

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from rlx_jax.backends.hopper import buffers, guarded, intrinsics, matmul, swizzled
from rlx_jax.backends.hopper.backward_memory import Kernel
from rlx_jax.backends.hopper.intrinsics import ROWS, TILE, Ref
from rlx_jax.backends.hopper.persistent import Tile
from rlx_jax.backends.hopper.row_terms import PART_ROWS, RowTerms
from rlx_jax.backends.hopper.tiles import CONSUMERS, QUERIES
from rlx_jax.core.integers import Integer, divide_up, select
from rlx_jax.core.mask import visible_band
from rlx_jax.core.softmax import spread


def opening_loads(kernel: Kernel, tile: Tile) -> Integer:
    """Before a head's first tile, its output comes through the ring in place of its queries."""
    if not kernel.tiles.resident:
        return 0
    length = visible_band(kernel.problem, kernel.operands, tile.batch).rows
    return select(
        tile.row_block == 0, divide_up(length, QUERIES) * kernel.problem.geometry.group, 0
    )


def write_row_terms(kernel: Kernel, tile: Tile, consumer: Array, loads_before: Array) -> Array:
    """Run by both consumers before each tile. Returns the count of loads, with those it took."""
    ring = kernel.shared.query_ring

    def meet() -> None:
        assert kernel.shared.consumers_met is not None
        plgpu.barrier_arrive(kernel.shared.consumers_met)
        plgpu.barrier_wait(kernel.shared.consumers_met)

    def take(number: Array) -> None:
        count = loads_before + number

        def leave() -> None:
            ring.wait(count)

        mine = number & (CONSUMERS - 1) == consumer
        lax.cond(mine, lambda: _write_block(kernel, tile, number, count), leave)
        ring.release(count)

    @pl.when(tile.row_block == 0)
    def _() -> None:
        meet()  # The other consumer may still be reading the terms of the head before.
        pl.loop(jnp.int32(0), opening_loads(kernel, tile))(take)
        meet()

    return loads_before + opening_loads(kernel, tile)


def _write_block(kernel: Kernel, tile: Tile, number: Array, count: Array) -> None:
    problem, passed, shared = kernel.problem, kernel.passed, kernel.shared
    assert passed.result is not None and passed.result.statistics is not None
    head, block = kernel.place(tile, number)

    def per_row(ref: Ref) -> Array:
        return guarded.load(ref, [block * QUERIES], (QUERIES,), ROWS)

    maximum, log2_total = (
        per_row(passed.result.statistics.at[tile.batch, head, i]) for i in (0, 1)
    )
    blocks = kernel.streamed(shared.query_ring.wait(count))
    output, d_output = (buffers.from_planes(buffers.read(block.ref)) for block in blocks)
    delta = intrinsics.fold(jnp.add, output * d_output).sum(1)
    if passed.d_residual is not None:
        delta -= per_row(passed.d_residual.at[tile.batch, :, head])
    rows = block * QUERIES + plgpu.broadcasted_iota(jnp.int32, delta.shape, 0, layout=ROWS)
    valid = rows < visible_band(problem, kernel.operands, tile.batch).rows
    terms = RowTerms.of(problem, kernel.operands, kernel.tiles, (maximum, log2_total), delta, valid)
    for which, term in enumerate(terms.loaded):
        shared.row_terms[number, which] = term
    column = plgpu.broadcasted_iota(jnp.int32, (QUERIES, PART_ROWS), 1, layout=TILE)
    parts = matmul.zeros(PART_ROWS)
    for which, part in enumerate(terms.parts):
        parts = jnp.where(
            column == which, spread(plgpu.layout_cast(part, ROWS), parts.shape), parts
        )
    swizzled.write_transposed(shared.row_parts.at[number, 0], parts.astype(jnp.bfloat16))
    intrinsics.fence_writes()
