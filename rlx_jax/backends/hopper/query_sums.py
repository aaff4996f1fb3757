"""The ways in which the backward kernel adds up dQ over the tiles of a head."""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial

from jax import Array
from jax.experimental import pallas as pl

from rlx_jax.backends.hopper import matmul, sums
from rlx_jax.backends.hopper.backward_block import Kernel
from rlx_jax.backends.hopper.branches import when
from rlx_jax.backends.hopper.intrinsics import Ref
from rlx_jax.backends.hopper.persistent import Tile
from rlx_jax.backends.hopper.scores import scale_of
from rlx_jax.backends.hopper.tiles import Sums
from rlx_jax.backends.hopper.transfers import Head
from rlx_jax.core import dropout
from rlx_jax.core.integers import Integer


def of(kernel: Kernel, tile: Tile, share: Integer, warpgroup: Integer) -> QuerySums:
    """For one warpgroup during one tile. `share` says which features of dQ it computes."""
    kind = {Sums.IN_FLOAT32: InFloat32, Sums.NONE: Whole, Sums.ON_CHIP: OnChip}[kernel.tiles.sums]
    return kind(kernel, tile, share, warpgroup)


@dataclass(frozen=True)
class QuerySums:
    kernel: Kernel
    tile: Tile
    share: Integer
    warpgroup: Integer

    def open(self) -> None:
        """Runs before the tile."""

    def so_far(self, step: Array) -> Array | None:
        """What the matmul of this step should start from."""
        return None

    def add(self, step: Array, d_query: Array) -> None:
        raise NotImplementedError

    def close(self) -> None:
        """Runs after the tile."""

    def _store(self, number: Array, d_query: Array) -> None:
        kernel, problem, batch = self.kernel, self.kernel.problem, self.tile.batch
        head, block = kernel.place(self.tile, number)
        scale = scale_of(problem, kernel.operands, batch) * dropout.gain(problem.dropout_rate)
        rows = Head(kernel.gradient(problem.geometry.query), problem.geometry.query, batch, head)
        kernel.store(d_query * scale, self.warpgroup, rows, block, self.share * d_query.shape[1])


class InFloat32(QuerySums):
    """Atomic additions to global memory, in whichever order they arrive."""

    def add(self, step: Array, d_query: Array) -> None:
        kernel, tile = self.kernel, self.tile
        assert kernel.passed.query_sums is not None
        place = kernel.place(tile, kernel.number(tile, step))
        target = kernel.passed.query_sums.at[tile.batch, *place]
        staging, width = kernel.staging(self.warpgroup).query_sums, d_query.shape[1]
        if (columns := sums.columns(target)) == kernel.tiles.query_shares * width:
            return sums.add(target, self.share * width, d_query, staging)
        for share, first in enumerate(range(0, columns, width)):  # The last share is padded.
            add = partial(sums.add, target, first, d_query[:, : columns - first], staging)
            when(self.share == share)(add)


class Whole(QuerySums):
    """Stores to the gradient itself, where all keys lie in one tile."""

    def add(self, step: Array, d_query: Array) -> None:
        self._store(self.kernel.number(self.tile, step), d_query)


class OnChip(QuerySums):
    """Sums in shared memory, by a block that runs all tiles of a head. No other pass is needed."""

    def open(self) -> None:
        zeros = matmul.zeros(self.kernel.problem.geometry.head_dim)

        @when(self.tile.row_block == 0)
        def _() -> None:
            pl.loop(0, self.kernel.head_blocks)(
                lambda number: sums.write(self._sums(number), zeros)
            )

    def so_far(self, step: Array) -> Array:
        return sums.load(self._sums(self.kernel.number(self.tile, step)))

    def add(self, step: Array, d_query: Array) -> None:
        sums.write(self._sums(self.kernel.number(self.tile, step)), d_query)

    def close(self) -> None:
        def store(number: Array) -> None:
            self._store(number, sums.load(self._sums(number)))

        last = self.tile.row_block == self.kernel.order.row_blocks - 1
        when(last)(lambda: pl.loop(0, self.kernel.head_blocks)(store))

    def _sums(self, number: Array) -> Ref:
        assert self.kernel.shared.query_sums is not None
        return self.kernel.shared.query_sums.at[number]
