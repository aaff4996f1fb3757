"""The backward kernel: one pass, five matmuls a step.

A tile is a block of keys of one key head. Its dK and dV stay in registers while the producer
streams the visible blocks of queries of every head in the group. dQ is added up in global memory
or, if the kernel is resident, in shared memory by a block that runs all the tiles of a head.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from rlx_jax.backends.hopper import bias, persistent, tables, transfers
from rlx_jax.backends.hopper.backward_memory import Passed, Shared
from rlx_jax.backends.hopper.backward_walk import Walk, position
from rlx_jax.backends.hopper.order import TileOrder
from rlx_jax.backends.hopper.persistent import Tile
from rlx_jax.backends.hopper.query_sums import InOrder, Resident, Unordered
from rlx_jax.backends.hopper.scores import row_band
from rlx_jax.backends.hopper.tiles import BackwardTiles
from rlx_jax.backends.hopper.transfers import Head, Load
from rlx_jax.core.integers import split
from rlx_jax.core.mask import visible_band
from rlx_jax.core.schedule import Blocks
from rlx_jax.layout import Placement
from rlx_jax.problem import Operands, Problem


@dataclass(frozen=True)
class Kernel:
    problem: Problem
    tiles: BackwardTiles
    order: TileOrder
    operands: Operands
    tables: tables.Tables
    passed: Passed
    outputs: list[Any]
    shared: Shared

    @property
    def mover(self) -> transfers.Mover:
        return transfers.for_geometry(self.problem.geometry)

    def produce(self, source: persistent.Source) -> None:
        shared = self.shared
        copies = self.mover.arrivals(shared.keys, shared.values)
        loaded = shared.queue.produce(source, self._schedule, self._load_keys, copies, self._stream)
        shared.query_ring.drain(loaded)

    def consume(self, consumer: Array) -> None:
        adder = Resident if self.tiles.resident else InOrder if self.order.chained else Unordered

        def compute(tile: Tile, count: Array, before: tuple[Array, Array]) -> tuple[Array, Array]:
            loads, steps = before
            query_sums = adder(self, tile, consumer)
            loads = query_sums.open(loads)
            walk = Walk(self, tile, consumer, query_sums, count, loads, steps)
            walk.run()
            query_sums.close()
            return loads + walk.steps, steps + walk.steps

        # Where each step frees the scores of the step before, the first frees an unused slot.
        lags = self.tiles.overlaps_query
        _, steps = self.shared.queue.consume(compute, (jnp.int32(0), jnp.int32(lags)))
        if lags:
            self.shared.score_ring.release(steps - 1)
        self.shared.score_ring.drain(steps)

    def _head(self, placement: Placement, tile: Tile, head: Array) -> Head:
        return Head(self.operands.qkv[placement.array], placement, tile.batch, head)

    def _schedule(self, batch: Array, head: Array, key_block: Array) -> Blocks:
        band = row_band(self.problem, self.operands, batch, transposed=True)
        shape = (self.tiles.keys, self.tiles.queries)
        blocks = self.tables.schedule(self.problem, band, batch, head, key_block, *shape)
        # Keys past the length would reach dQ, unless every step masks them.
        whole = (key_block + 1) * self.tiles.keys <= band.rows
        return blocks._replace(full_stop=jnp.where(whole, blocks.full_stop, blocks.full_start))

    def _load_keys(self, tile: Tile, slot: Array) -> None:
        geometry, shared = self.problem.geometry, self.shared
        loads = [
            Load(block.at[slot], self._head(placement, tile, tile.head), tile.row_block)
            for block, placement in ((shared.keys, geometry.key), (shared.values, geometry.value))
        ]
        length = visible_band(self.problem, self.operands, tile.batch).columns
        self.mover.load(loads, shared.queue.ring.produced.at[slot], length, shared.keys_landed)

    def _stream(self, tile: Tile, loaded: Array) -> Array:
        geometry, shared, passed = self.problem.geometry, self.shared, self.passed
        length = visible_band(self.problem, self.operands, tile.batch).rows
        produced = shared.query_ring.produced

        def load_beside_d_output(source: Head, block: Array, stage: Array) -> None:
            d_output = Head(passed.d_output, geometry.output, tile.batch, source.head)
            loads = [
                Load(shared.queries.at[stage], source, block),
                Load(shared.d_outputs.at[stage], d_output, block),
            ]
            self.mover.load(loads, produced.at[stage], length, shared.queries_landed)

        def load_output(index: Array) -> None:
            assert passed.result is not None
            stage = shared.query_ring.acquire(loaded + index)
            member, block = split(index, pl.cdiv(geometry.query_length, self.tiles.queries))
            head = tile.head * geometry.group + member
            for _ in range(bias.arrivals(shared.bias)):
                plgpu.barrier_arrive(produced.at[stage])
            load_beside_d_output(
                Head(passed.result.output, geometry.output, tile.batch, head), block, stage
            )

        def load_queries(step: Array) -> None:
            stage = shared.query_ring.acquire(loaded + outputs + step)
            head, block = position(tile, step, geometry.group)
            if passed.row_terms is not None:
                terms = passed.row_terms.at[tile.batch, head, block]
                plgpu.copy_gmem_to_smem(terms, shared.row_terms.at[stage], produced.at[stage])
            if shared.bias is not None:
                place = (tile.batch, head, block, tile.row_block)
                bias.load(
                    self.problem, self.operands, shared.bias.at[stage], place, produced.at[stage]
                )
            load_beside_d_output(self._head(geometry.query, tile, head), block, stage)

        outputs = 0
        if self.tiles.resident:
            outputs = Resident.opening_loads(shared, tile)
            pl.loop(jnp.int32(0), outputs)(load_output)
        steps = (tile.blocks.stop - tile.blocks.start) * geometry.group
        pl.loop(jnp.int32(0), steps)(load_queries)
        return loaded + outputs + steps
