"""The ways in which the backward kernel adds up dQ over the tiles of a head."""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial

from jax import Array
from jax.experimental import pallas as pl

from rlx_jax.backends.hopper import matmul, sums
from rlx_jax.backends.hopper.backward_memory import Kernel
from rlx_jax.backends.hopper.chains import Chain
from rlx_jax.backends.hopper.intrinsics import Ref
from rlx_jax.backends.hopper.persistent import Tile
from rlx_jax.backends.hopper.scores import scale_of
from rlx_jax.backends.hopper.tiles import Sums
from rlx_jax.backends.hopper.transfers import Head
from rlx_jax.core import dropout
from rlx_jax.core.integers import Integer


def of(kernel: Kernel, tile: Tile, share: Integer, warpgroup: Integer) -> Unordered:
    """For one warpgroup during one tile. `share` says which features of dQ it computes."""
    in_float32 = Unordered if kernel.passed.query_progress is None else InOrder
    kind = {Sums.ON_CHIP: OnChip, Sums.NONE: Whole}.get(kernel.tiles.sums, in_float32)
    return kind(kernel, tile, share, warpgroup)


@dataclass(frozen=True)
class Unordered:
    """Atomic additions to global memory, in whichever order they arrive."""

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
        kernel, tile = self.kernel, self.tile
        assert kernel.passed.query_sums is not None
        place = kernel.place(tile, kernel.number(tile, step))
        target = kernel.passed.query_sums.at[tile.batch, *place]
        staging, width = kernel.staging(self.warpgroup).query_sums, d_query.shape[1]
        if (columns := sums.columns(target)) == kernel.tiles.query_shares * width:
            return sums.add(target, self.share * width, d_query, staging)
        for share, first in enumerate(range(0, columns, width)):  # The last share is padded.
            add = partial(sums.add, target, first, d_query[:, : columns - first], staging)
            pl.when(self.share == share)(add)

    def close(self) -> None:
        """Runs after the tile."""

    def _store(self, target: Ref, number: Array, d_query: Array) -> None:
        kernel, problem, batch = self.kernel, self.kernel.problem, self.tile.batch
        head, block = kernel.place(self.tile, number)
        scale = scale_of(problem, kernel.operands, batch) * dropout.gain(problem.dropout_rate)
        rows = Head(target, problem.geometry.query, batch, head)
        kernel.store(d_query * scale, self.warpgroup, rows, block, self.share * d_query.shape[1])


class Whole(Unordered):
    """Stores to the gradient itself, where all keys lie in one tile."""

    def add(self, step: Array, d_query: Array) -> None:
        zeroed, number = self.kernel.passed.query_sums, self.kernel.number(self.tile, step)
        self._store(self.kernel.outputs.qkv[0] if zeroed is None else zeroed, number, d_query)


class InOrder(Unordered):
    """Additions in the order of the key blocks, so that the sum is repeatable."""

    def add(self, step: Array, d_query: Array) -> None:
        finished = self.kernel.finished(self.tile, step)
        self._chain.advance(finished + 1, finished)
        super().add(step, d_query)

    def close(self) -> None:
        self._chain.advance(self.kernel.head_blocks, self.kernel.head_blocks)

    @property
    def _chain(self) -> Chain:
        tile, progress = self.tile, self.kernel.passed.query_progress
        assert progress is not None
        progress = progress.at[tile.batch, tile.head, tile.split, self.share]
        return Chain(progress, tile.row_block, tile.row_block - 1)


class OnChip(Unordered):
    """Sums in shared memory, by a block that runs all tiles of a head. No other pass is needed."""

    def open(self) -> None:
        zeros = matmul.zeros(self.kernel.problem.geometry.head_dim)

        @pl.when(self.tile.row_block == 0)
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
            self._store(self.kernel.outputs.qkv[0], number, sums.load(self._sums(number)))

        last = self.tile.row_block == self.kernel.order.row_blocks - 1
        pl.when(last)(lambda: pl.loop(0, self.kernel.head_blocks)(store))

    def _sums(self, number: Array) -> Ref:
        assert self.kernel.shared.query_sums is not None
        return self.kernel.shared.query_sums.at[number]
