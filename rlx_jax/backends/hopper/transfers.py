"""Moves blocks between global and shared memory in place, from any row and at any length."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from rlx_jax.backends.hopper import buffers, guarded, intrinsics, swizzled
from rlx_jax.backends.hopper.branches import either
from rlx_jax.backends.hopper.intrinsics import STRIP, TILE, WARPGROUP_ROWS, Ref
from rlx_jax.core.integers import Integer, clamp, divide, maximum, minimum, select, split
from rlx_jax.layout import Geometry, Placement, block_slices, block_spec


class Runs(NamedTuple):
    """A sequence that is read a few rows at a time, so that it may be paged and can end early."""

    rows: int
    length: Integer
    page_table: Ref | None  # The sequence's own row.


class Head(NamedTuple):
    """One head of an array in global memory, or with a page table, in a pool."""

    ref: Ref
    placement: Placement
    batch: Integer
    head: Integer
    runs: Runs | None = None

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

    def run_length(self, rows: int) -> int:
        return rows if self.runs is None else self.runs.rows

    def locate(self, row: Integer) -> tuple[Head, Integer]:
        """Where a row is stored. Past the length that is outside the array, so nothing is read."""
        if self.runs is None:
            return self, row
        (run, length, table), batch, stored = self.runs, self.batch, row
        if table is not None:
            entry, stored = split(row, self.placement.length)
            batch = clamp(table[minimum(entry, table.shape[0] - 1)], 0, self.placement.batch - 1)
        stored += select(row >= length, pl.cdiv(self.placement.length, run) * run, 0)
        return self._replace(batch=batch, runs=None), stored


class Load(NamedTuple):
    block: Ref
    source: Head
    row_block: Integer
    first_piece: Integer = 0


type Mover = ByCopyEngine | ByThreads


def by_threads(geometry: Geometry) -> bool:
    """TMA cannot split float32, and needs heads that start on 16 bytes."""
    return geometry.dtype == jnp.float32 or bool(geometry.head_dim % 8 or geometry.value_dim % 8)


def for_geometry(geometry: Geometry) -> Mover:
    return ByThreads() if by_threads(geometry) else ByCopyEngine()


def prefetch(matrix: Ref, first_row: Integer, rows: int) -> None:
    """Asks L2 for up to 256 rows, as far as the matrix goes."""
    if matrix.shape[1] * matrix.dtype.itemsize % 16:
        return guarded.prefetch(matrix, first_row, rows)
    return plgpu.async_prefetch(matrix.at[pl.ds(jnp.int32(first_row), rows)])


def landing(lengths: Array | None, copies: int) -> Any:
    """The spare barrier that loads need if there are rows past `lengths` to clear."""
    return None if lengths is None else plgpu.Barrier(num_arrivals=copies)


class ByCopyEngine:
    """TMA, one untiled copy a piece.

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
            runs = rows // loads[0].source.run_length(rows)
            copies = runs * self.arrivals(*(load.block for load in loads))
            pl.loop(0, copies, unroll=copies <= 16)(lambda _: plgpu.barrier_arrive(produced))

        return either(valid_rows < rows, load_and_clear, lambda: self.start(loads, produced))

    def start(self, loads: Sequence[Load], barrier: Ref) -> None:
        for load in loads:
            if load.source.runs is not None:
                self._start_runs(load, barrier)
                continue
            block, source, row_block, first_piece = load
            for piece in range(block.shape[1]):
                window = source.window(block.shape, row_block, first_piece + piece)
                plgpu.copy_gmem_to_smem(window, block.at[0, piece], barrier)

    def _start_runs(self, load: Load, barrier: Ref) -> None:
        rows = load.block.shape[2]
        run = load.source.run_length(rows)

        @pl.loop(0, rows // run)
        def _(index: Array) -> None:
            source, row = load.source.locate(load.row_block * rows + index * run)
            block = load.block.at[:, :, pl.ds(index * run, run)]
            self.start([Load(block, source, divide(row, run))], barrier)

    def store(
        self,
        values: Array,
        staging: Ref | None,
        target: Head,
        row_block: Integer,
        feature: Integer = 0,
    ) -> None:
        """Writes 64 rows from `feature` on, in several rounds if `staging` is narrower."""
        if staging is None:
            return ByThreads().store(values, None, target, row_block, feature)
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
        return None


class ByThreads:
    """Ordinary loads and stores, which take any alignment and split float32 on the way."""

    by_threads = True
    REGISTERS_IN_FLIGHT = 48

    def arrivals(self, *blocks: Ref) -> int:
        return min(len(blocks), 1)

    def load(
        self, loads: Sequence[Load], produced: Ref, length: Integer, landed: Ref | None = None
    ) -> None:
        in_flight: list[tuple[Ref, Array, Any]] = []

        def land() -> None:
            for target, values, layout in in_flight:
                for plane, part in enumerate(buffers.to_planes(values, values.dtype, layout)):
                    target[plane] = part
            in_flight.clear()

        for block, source, row_block, _ in loads:
            _, pieces, rows, width = block.shape
            run = math.gcd(WARPGROUP_ROWS, source.run_length(rows))
            layout = _along_rows(width, math.gcd(source.placement.dim, 8, run * width // 128))
            for piece, first in itertools.product(range(pieces), range(0, rows, run)):
                held = sum(values.size for _, values, _ in in_flight)
                if held + run * width > 128 * self.REGISTERS_IN_FLIGHT:
                    land()
                row = row_block * rows + first
                matrix, stored = source.locate(row)
                end = length if source.runs is None else length + (stored - row)
                corner = (stored, piece * width)
                values = guarded.load(matrix.whole, corner, (run, width), layout, end)
                in_flight.append((block.at[:, piece, first : first + run], values, layout))
        land()
        intrinsics.fence_writes()
        plgpu.barrier_arrive(produced)

    def store(
        self,
        values: Array,
        staging: Ref | None,
        target: Head,
        row_block: Integer,
        feature: Integer = 0,
    ) -> None:
        """Through `staging`, a warp writes one row at a time in place of parts of eight."""
        first_row = row_block * WARPGROUP_ROWS
        if staging is None or values.shape[1] <= 2 * STRIP:
            return guarded.store(target.whole, (first_row, feature), values, TILE)
        width = staging.shape[-1]
        for first in range(0, values.shape[1], width):
            plgpu.wait_smem_to_gmem(0, wait_read_only=True)
            buffers.write(staging, (values[:, first : first + width],))
            plgpu.commit_smem()
            rows = plgpu.load(staging.at[0, 0], layout=_ROW_BY_ROW, optimized=False)
            guarded.store(target.whole, (first_row, feature + first), rows, _ROW_BY_ROW)
        return None

    @staticmethod
    def staging_type(warpgroups: int, pieces: int = 1) -> Any:
        return swizzled.scratch((warpgroups, 1, pieces, WARPGROUP_ROWS, 32), jnp.float32)


_ROW_BY_ROW = plgpu.Layout.TILED(
    plgpu.Tiling(((64, 32), (16, 32), (1,))), warp_dims=(-5,), lane_dims=(-2,), vector_dim=-1
)


def _along_rows(width: int, aligned: int) -> Any:
    """A register layout in which neighbouring threads hold neighbouring pieces of a row.

    The pieces are pairs, or as long as the rows are `aligned`.
    """
    piece = max(aligned, 2)
    if (rows := 32 * piece // width) == 1:
        tiling = plgpu.Tiling(((4, width), (piece,)))
        return plgpu.Layout.TILED(tiling, warp_dims=(-3,), lane_dims=(-2,), vector_dim=-1)
    tiling = plgpu.Tiling(((4 * rows, width), (rows, width), (piece,)))
    return plgpu.Layout.TILED(tiling, warp_dims=(-5,), lane_dims=(-3, -2), vector_dim=-1)
