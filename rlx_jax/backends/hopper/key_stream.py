"""The main loop of the producer of `by_queries`."""

from dataclasses import dataclass, replace

from jax import Array
from jax.experimental import pallas as pl

from rlx_jax.backends.hopper import bias, intrinsics, transfers
from rlx_jax.backends.hopper.branches import when
from rlx_jax.backends.hopper.forward_memory import Shared, run_length
from rlx_jax.backends.hopper.intrinsics import Ref
from rlx_jax.backends.hopper.persistent import Tile
from rlx_jax.backends.hopper.rings import Ring
from rlx_jax.backends.hopper.tables import Tables
from rlx_jax.backends.hopper.tiles import ForwardTiles
from rlx_jax.backends.hopper.transfers import Head, Load, Runs
from rlx_jax.core.integers import Integer, maximum
from rlx_jax.core.mask import visible_band
from rlx_jax.layout import Placement
from rlx_jax.problem import Operands, Problem


@dataclass(frozen=True)
class KeyStream:
    """The blocks of keys and values that a tile visits, last block first."""

    problem: Problem
    tiles: ForwardTiles
    refs: Operands
    tables: Tables
    shared: Shared
    tile: Tile
    key_head: Integer

    @property
    def steps(self) -> Array:
        return self.tile.blocks.stop - self.tile.blocks.start

    def is_full(self, step: Integer) -> Array:
        return self.tile.blocks.is_full(self.tile.blocks.stop - 1 - step)

    def block_at(self, step: Integer) -> Array:
        visit = self.tile.blocks.stop - 1 - step
        return self.tables.column_block(self.problem, self.tile.rows, visit)

    def run(self, loaded: Array) -> Array:
        """Takes and returns the count of blocks loaded so far."""
        geometry, shared = self.problem.geometry, self.shared
        steps, length = self.steps, self._length

        def load(step: Array, part: Placement, ring: Ring, blocks: Ref, landed: Ref | None) -> None:
            stage = ring.acquire(loaded + step)
            load = Load(blocks.at[stage], self._source(part, length), self.block_at(step))
            transfers.for_geometry(geometry).load([load], ring.produced.at[stage], length, landed)

        keys = (geometry.key, shared.key_ring, shared.keys, shared.keys_landed)
        values = (geometry.value, shared.value_ring, shared.values, shared.values_landed)
        lag = self.tiles.value_lag

        @pl.loop(0, steps + lag)
        def _(step: Array) -> None:
            when(step < steps)(lambda: load(step, *keys))
            if shared.bias is not None:
                when(step < steps)(lambda: self._load_bias(step, loaded + step))
            when(step >= lag)(lambda: load(step - lag, *values))

        return loaded + steps

    def prefetch(self) -> None:
        """Sends for the first steps, for loads by threads, which wait for memory one by one."""
        if self.refs.page_table is None:
            geometry, keys = self.problem.geometry, self.tiles.keys
            first = maximum(self.block_at(0) - 1, 0) * keys
            for part in (geometry.key, geometry.value):
                transfers.prefetch(self._source(part, self._length).whole, first, 2 * keys)

    @property
    def _length(self) -> Integer:
        return visible_band(self.problem, self.refs, self.tile.batch).columns

    def _source(self, part: Placement, length: Integer) -> Head:
        stored, batch = self.refs.qkv[part.array], self.tile.batch
        table, run = self.refs.page_table, run_length(self.problem, self.refs, self.tiles)
        if table is None:
            runs = None if run == self.tiles.keys else Runs(run, length, None)
            return Head(stored, part, batch, self.key_head, runs)
        pool = replace(part, batch=stored.shape[0], length=stored.shape[1])
        return Head(stored, pool, 0, self.key_head, Runs(run, length, table.at[batch]))

    def _load_bias(self, step: Array, count: Array) -> None:
        blocks, ring = self.shared.bias, self.shared.bias_ring
        assert blocks is not None and ring is not None
        stage = ring.acquire(count)
        intrinsics.fence_writes()  # Orders the copy after the consumers' reads.
        place = (*self.tile.rows, self.block_at(step))
        bias.load(self.problem, self.refs, blocks.at[stage], place, ring.produced.at[stage])
