"""Moves blocks between global and shared memory in place, from any row and at any length."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from rlx_jax.backends.hopper import buffers, guarded, intrinsics, swizzled
from rlx_jax.backends.hopper.intrinsics import TILE, WARPGROUP_ROWS, Ref
from rlx_jax.core.integers import Integer, divide, maximum
from rlx_jax.layout import Geometry, Placement, block_slices, block_spec


class Head(NamedTuple):
    """One head of an array in global memory."""

    ref: Ref
    placement: Placement
    batch: Integer
    head: Integer

    @classmethod
    def of_matrices(cls, ref: Ref, batch: Integer, head: Integer) -> Head:
        """One matrix of an array `[batch, heads, rows, columns]`."""
        rows, heads, length, dim = ref.shape
        return cls(ref, Placement("BHSD", rows, heads, length, dim, heads), batch, head)

    def window(self, shape: tuple[int, ...], row_block: Integer, column_block: Integer) -> Ref:
        spec = block_spec(self.placement, *shape[-2:])
        blocks = jnp.int32(row_block), jnp.int32(column_block)  # Only traced slices may overhang.
        return self.ref.at[block_slices(spec, self.batch, self.head, *blocks)]

    @property
    def whole(self) -> Ref:
        return self.window((self.placement.length, self.placement.dim), 0, 0)


class Load(NamedTuple):
    block: Ref
    source: Head
    row_block: Integer
    first_piece: Integer = 0


type Mover = ByCopyEngine | ByThreads


def for_geometry(geometry: Geometry) -> Mover:
    aligned = geometry.head_dim % 8 == geometry.value_dim % 8 == 0
    return ByCopyEngine() if aligned and geometry.dtype != jnp.float32 else ByThreads()


def landing(lengths: Array | None, copies: int) -> Any:
    """The spare barrier that loads need if there are rows past `lengths` to clear."""
    return None if lengths is None else plgpu.Barrier(num_arrivals=copies)


class ByCopyEngine:
    """TMA, one untiled copy a piece. Needs heads that start on 16 bytes and no conversion.

    It fills what lies past the array with zeros on the way in, and drops it on the way out.
    """

    by_threads = False

    def arrivals(self, *blocks: Ref) -> int:
        """How often a load of these blocks arrives at its barrier."""
        return sum(block.shape[-3] for block in blocks)

    def load(
        self, loads: Sequence[Load], produced: Ref, length: Integer, landed: Ref | None = None
    ) -> None:
        """Given a spare barrier to wait on, clears the rows past `length`, which may hold NaN."""
        if landed is None:
            return self.start(loads, produced)
        rows = loads[0].block.shape[2]
        valid_rows = maximum(length - loads[0].row_block * rows, 0)

        def load_and_clear() -> None:
            self.start(loads, landed)
            plgpu.barrier_wait(landed)
            for load in loads:
                swizzled.clear_rows(load.block.at[0], valid_rows)
            intrinsics.fence_writes()
            for _ in range(self.arrivals(*(load.block for load in loads))):
                plgpu.barrier_arrive(produced)

        return lax.cond(valid_rows < rows, load_and_clear, lambda: self.start(loads, produced))

    def start(self, loads: Sequence[Load], barrier: Ref) -> None:
        for block, source, row_block, first_piece in loads:
            for piece in range(block.shape[1]):
                window = source.window(block.shape, row_block, first_piece + piece)
                plgpu.copy_gmem_to_smem(window, block.at[0, piece], barrier)

    def store(
        self,
        values: Array,
        staging: Ref,
        target: Head,
        row_block: Integer,
        feature: Integer = 0,
    ) -> None:
        """Writes 64 rows from `feature` on, in several rounds if `staging` is narrower."""
        _, staged, _, width = staging.shape
        pieces = range(pl.cdiv(values.shape[1], width))
        for first in pieces[::staged]:
            this_round = values[:, first * width : (first + staged) * width]
            plgpu.wait_smem_to_gmem(0, wait_read_only=True)
            buffers.write(staging, (this_round.astype(staging.dtype),))
            plgpu.commit_smem()
            for piece in pieces[first : first + staged]:
                window = target.window(staging.shape, row_block, divide(feature, width) + piece)
                plgpu.copy_smem_to_gmem(staging.at[0, piece - first], window)


class ByThreads:
    """Ordinary loads and stores, which take any alignment and split float32 on the way."""

    by_threads = True
    REGISTERS_IN_FLIGHT = 48

    def arrivals(self, *blocks: Ref) -> int:
        return 1

    def load(
        self, loads: Sequence[Load], produced: Ref, length: Integer, landed: Ref | None = None
    ) -> None:
        in_flight: list[tuple[Ref, Array]] = []

        def land() -> None:
            for target, values in in_flight:
                for plane, part in enumerate(buffers.to_planes(values, values.dtype)):
                    target[plane] = part
            in_flight.clear()

        for block, source, row_block, _ in loads:
            _, pieces, rows, width = block.shape
            for piece in range(pieces):
                for first in range(0, rows, WARPGROUP_ROWS // 2):
                    shape = (min(WARPGROUP_ROWS // 2, rows - first), width)
                    if (
                        sum(values.size for _, values in in_flight)
                        >= 128 * self.REGISTERS_IN_FLIGHT
                    ):
                        land()
                    corner = (row_block * rows + first, piece * width)
                    values = guarded.load(source.whole, corner, shape, _along_rows(width), length)
                    in_flight.append((block.at[:, piece, first : first + shape[0]], values))
        land()
        intrinsics.fence_writes()
        plgpu.barrier_arrive(produced)

    def store(
        self, values: Array, _: Ref | None, target: Head, row_block: Integer, feature: Integer = 0
    ) -> None:
        guarded.store(target.whole, (row_block * WARPGROUP_ROWS, feature), values, TILE)


def _along_rows(width: int) -> Any:
    """A register layout in which neighbouring threads hold neighbouring pairs of a row."""
    rows = 64 // width
    tiling = plgpu.Tiling(
        ((4 * rows, width), (rows, width), (2,)) if rows > 1 else ((4, width), (2,))
    )
    if rows > 1:
        return plgpu.Layout.TILED(tiling, warp_dims=(-5,), lane_dims=(-3, -2), vector_dim=-1)
    return plgpu.Layout.TILED(tiling, warp_dims=(-3,), lane_dims=(-2,), vector_dim=-1)
