"""The opening of a head that stays on chip: its row terms, which no earlier pass has prepared."""

import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from rlx_jax.backends.hopper import intrinsics, row_terms
from rlx_jax.backends.hopper.backward_block import Kernel
from rlx_jax.backends.hopper.branches import when
from rlx_jax.backends.hopper.persistent import Tile
from rlx_jax.backends.hopper.tiles import CONSUMERS, QUERIES
from rlx_jax.core.integers import Integer, divide_up
from rlx_jax.core.mask import visible_band


def prefetch(kernel: Kernel, tile: Tile) -> None:
    """Run by the producer."""
    saved, pairs = kernel.passed.saved, divide_up(_blocks(kernel, tile), 2)
    assert saved is not None

    @when(tile.row_block == 0)
    def _() -> None:
        @pl.loop(jnp.int32(0), pairs * kernel.problem.geometry.group)
        def _(number: Array) -> None:
            head, pair = kernel.place(tile, number)
            saved.prefetch(kernel.problem, (tile.batch, head, pair * 2), blocks=2)


def write_row_terms(kernel: Kernel, tile: Tile, consumer: Array) -> None:
    """Run by both consumers before each tile."""
    problem, shared, saved = kernel.problem, kernel.shared, kernel.passed.saved
    assert saved is not None

    def meet() -> None:
        assert shared.consumers_met is not None
        plgpu.barrier_arrive(shared.consumers_met)
        plgpu.barrier_wait(shared.consumers_met)

    def write(number: Array) -> None:
        place = (tile.batch, *kernel.place(tile, number))
        terms = row_terms.compute(problem, kernel.operands, saved, place)
        folded = terms.folded(problem, kernel.tiles.folds_shift)
        row_terms.write_shared(*folded, shared.row_terms.at[number], shared.row_parts.at[number])

    @when(tile.row_block == 0)
    def _() -> None:
        meet()  # The other consumer may still be reading the terms of the head before.
        own = divide_up(_blocks(kernel, tile) * problem.geometry.group - consumer, CONSUMERS)
        pl.loop(jnp.int32(0), own)(lambda turn: write(turn * CONSUMERS + consumer))
        intrinsics.fence_writes()
        meet()


def _blocks(kernel: Kernel, tile: Tile) -> Integer:
    return divide_up(visible_band(kernel.problem, kernel.operands, tile.batch).rows, QUERIES)
