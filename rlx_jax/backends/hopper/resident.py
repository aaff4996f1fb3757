"""The opening of a head that stays on chip: its row terms, which no earlier pass has prepared."""

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from rlx_jax.backends.hopper import intrinsics, row_terms
from rlx_jax.backends.hopper.backward_memory import Kernel
from rlx_jax.backends.hopper.intrinsics import Ref
from rlx_jax.backends.hopper.persistent import Tile
from rlx_jax.backends.hopper.tiles import CONSUMERS, QUERIES
from rlx_jax.core.integers import Integer, divide_up, select
from rlx_jax.core.mask import visible_band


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
    shared, saved, place = kernel.shared, kernel.passed.saved, kernel.place(tile, number)
    assert saved is not None

    def blocks() -> list[Ref]:
        return [matrix.ref for matrix in kernel.streamed(shared.query_ring.wait(count))]

    targets = shared.row_terms.at[number], shared.row_parts.at[number]
    call = (kernel.problem, kernel.operands, kernel.tiles, saved)
    row_terms.write(*call, (tile.batch, *place), blocks, targets)
    intrinsics.fence_writes()
