"""The three ways in which the backward kernel adds up dQ over the tiles of a head."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from rlx_jax.backends.hopper import buffers, guarded, intrinsics, sums
from rlx_jax.backends.hopper.backward_memory import Shared
from rlx_jax.backends.hopper.intrinsics import ROWS, WARPGROUP_ROWS, Ref
from rlx_jax.backends.hopper.persistent import Tile
from rlx_jax.backends.hopper.row_terms import RowTerms
from rlx_jax.backends.hopper.scores import scale_of
from rlx_jax.backends.hopper.transfers import Head
from rlx_jax.core import dropout
from rlx_jax.core.integers import Integer, select, split
from rlx_jax.core.mask import visible_band

if TYPE_CHECKING:
    from rlx_jax.backends.hopper.backward_kernel import Kernel

type Place = tuple[Array, Array]  # A query head and a block of queries.


@dataclass(frozen=True)
class QuerySums:
    """One consumer's view of dQ during one tile. An element always goes to the same consumer."""

    kernel: Kernel
    tile: Tile
    consumer: Array

    @property
    def query_blocks(self) -> int:
        return pl.cdiv(self.kernel.problem.geometry.query_length, self.kernel.tiles.queries)

    def open(self, loads_before: Array) -> Array:
        """Runs before the tile. Returns the count of loads, with any that it consumed."""
        return loads_before

    def row_terms(self, stage: Array, head: Array, block: Array) -> Ref:
        return self.kernel.shared.row_terms.at[stage]

    def is_mine(self, head: Array, block: Array) -> Any:
        """Consumers alternate where a step's dQ is too small to split."""
        tiles = self.kernel.tiles
        if tiles.splits_features or tiles.queries > WARPGROUP_ROWS:
            return True
        group = self.kernel.problem.geometry.group
        return split((block - self.tile.head) * group + head, tiles.consumers)[1] == self.consumer

    def add(self, step: Array, place: Place, d_query: Array | None) -> None:
        """Called for every step in order, with None for a step that is the other consumer's."""
        raise NotImplementedError

    def close(self) -> None:
        """Runs after the tile."""

    def _row_block(self, block: Integer) -> Integer:
        """The 64 queries of `block` whose dQ this consumer computes."""
        halved = self.kernel.tiles.queries > WARPGROUP_ROWS
        return block * 2 + self.consumer if halved else block


class Unordered(QuerySums):
    """Atomic additions to global memory, in whichever order they arrive."""

    def add(self, step: Array, place: Place, d_query: Array | None) -> None:
        if d_query is not None:
            kernel, (head, block) = self.kernel, place
            assert kernel.passed.query_sums is not None
            share = self.consumer if kernel.tiles.splits_features else 0
            target = kernel.passed.query_sums.at[
                self.tile.batch, head, self._row_block(block), share
            ]
            sums.add(target, d_query, kernel.shared.staging[1].at[self.consumer])


class InOrder(Unordered):
    """Additions in the order of the key blocks, so that the sum is repeatable.

    All tiles of a head number their steps alike. Each publishes how many of them it and all tiles
    before it have finished or will skip.
    """

    def add(self, step: Array, place: Place, d_query: Array | None) -> None:
        skipped = (self.query_blocks - self.tile.blocks.stop) * self.kernel.problem.geometry.group
        self._advance(awaited=skipped + step + 1, finished=skipped + step)
        super().add(step, place, d_query)

    def close(self) -> None:
        steps = jnp.int32(self.query_blocks * self.kernel.problem.geometry.group)
        self._advance(awaited=steps, finished=steps)

    def _advance(self, awaited: Array, finished: Array) -> None:
        assert self.kernel.passed.progress is not None
        tile = self.tile
        progress = self.kernel.passed.progress.at[tile.batch, tile.head, self.consumer]
        previous = progress.at[tile.row_block - 1]
        pl.when(tile.row_block > 0)(lambda: intrinsics.await_count(previous, awaited))
        intrinsics.publish_count(progress.at[tile.row_block], finished)


class Resident(QuerySums):
    """Sums in shared memory, which need no pass before or after the kernel."""

    @staticmethod
    def opening_loads(shared: Shared, tile: Tile) -> Array:
        """Before a head's first tile, its output comes through the ring in place of its queries."""
        return select(tile.row_block == 0, shared.row_terms.shape[0], 0)

    def open(self, loads_before: Array) -> Array:
        shared = self.kernel.shared

        @pl.when(self.tile.row_block == 0)
        def _() -> None:
            pl.loop(0, shared.row_terms.shape[0])(
                lambda index: self._open_block(index, loads_before)
            )
            plgpu.barrier_arrive(shared.terms_ready)
            plgpu.barrier_wait(shared.terms_ready)

        return loads_before + self.opening_loads(shared, self.tile)

    def row_terms(self, stage: Array, head: Array, block: Array) -> Ref:
        return self.kernel.shared.row_terms.at[self._index(head, block)]

    def add(self, step: Array, place: Place, d_query: Array | None) -> None:
        if d_query is not None:
            sums.add_on_chip(self._sums(self._index(*place)), d_query)

    def close(self) -> None:
        @pl.when(self.tile.row_block == self.kernel.order.row_blocks - 1)
        def _() -> None:
            @pl.loop(0, self.kernel.shared.row_terms.shape[0])
            def _(index: Array) -> None:
                pl.when(self.is_mine(*self._place(index)))(lambda: self._store_block(index))

    def _open_block(self, index: Array, loads_before: Array) -> None:
        ring, count = self.kernel.shared.query_ring, loads_before + index

        def mine() -> None:
            sums.clear(self._sums(index))
            self._write_row_terms(index, count)

        def other() -> None:
            ring.wait(count)

        mine_now = self.is_mine(*self._place(index))
        mine() if mine_now is True else lax.cond(mine_now, mine, other)
        ring.release(count)

    def _write_row_terms(self, index: Array, count: Array) -> None:
        problem, passed, shared = self.kernel.problem, self.kernel.passed, self.kernel.shared
        assert passed.result is not None and passed.result.statistics is not None
        batch, (head, block) = self.tile.batch, self._place(index)
        first = self._row_block(block) * WARPGROUP_ROWS

        def per_row(ref: Ref) -> Array:
            return guarded.load(ref, [first], (WARPGROUP_ROWS,), ROWS)

        maximum, log2_total = (per_row(passed.result.statistics.at[batch, head, i]) for i in (0, 1))
        stage = shared.query_ring.wait(count)
        within = pl.ds(self._row_block(0) * WARPGROUP_ROWS, WARPGROUP_ROWS)
        output, d_output = (
            buffers.from_planes(buffers.read(blocks.at[stage, :, :, within]))
            for blocks in (shared.queries, shared.d_outputs)
        )
        delta = intrinsics.fold(jnp.add, output * d_output).sum(1)
        if passed.d_residual is not None:
            delta -= per_row(passed.d_residual.at[batch, :, head])
        rows = first + plgpu.broadcasted_iota(jnp.int32, delta.shape, 0, layout=ROWS)
        valid = rows < visible_band(problem, self.kernel.operands, batch).rows
        terms = RowTerms.of(problem, self.kernel.operands, maximum, log2_total, delta, valid)
        for which, term in enumerate(terms):
            shared.row_terms[index, which, within] = term
        intrinsics.fence_writes()  # TMA will overwrite what was read.

    def _store_block(self, index: Array) -> None:
        kernel, batch, (head, block) = self.kernel, self.tile.batch, self._place(index)
        scale = scale_of(kernel.problem, kernel.operands, batch)
        d_query = sums.load(self._sums(index)) * (scale * dropout.gain(kernel.problem.dropout_rate))
        target = Head(kernel.outputs[0], kernel.problem.geometry.query, batch, head)
        kernel.mover.store(
            d_query, kernel.shared.staging[0].at[self.consumer], target, self._row_block(block)
        )

    def _sums(self, index: Array) -> Ref:
        assert self.kernel.shared.query_sums is not None
        return self.kernel.shared.query_sums.at[self._row_block(index)]

    def _index(self, head: Array, block: Array) -> Array:
        """Numbers the query blocks of the group."""
        return (
            head - self.tile.head * self.kernel.problem.geometry.group
        ) * self.query_blocks + block

    def _place(self, index: Array) -> Place:
        member, block = split(index, self.query_blocks)
        return self.tile.head * self.kernel.problem.geometry.group + member, block
