"""What the kernels share whose tiles are queries: forward, decode, and dQ on its own.

A tile is 64 queries for each consumer warpgroup. The producer loads them, and streams the tile's
blocks of keys and values through two rings.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from jax import Array
from jax.experimental import pallas as pl

from rlx_jax.backends.hopper import persistent, tables, transfers
from rlx_jax.backends.hopper.forward_memory import Shared
from rlx_jax.backends.hopper.intrinsics import WARPGROUP_ROWS, Ref
from rlx_jax.backends.hopper.key_stream import KeyStream
from rlx_jax.backends.hopper.order import TileOrder
from rlx_jax.backends.hopper.persistent import Role, Source, Tile
from rlx_jax.backends.hopper.rings import Turns
from rlx_jax.backends.hopper.scores import Scores, row_band, row_blocks
from rlx_jax.backends.hopper.tiles import ForwardTiles, allotment
from rlx_jax.backends.hopper.transfers import Head, Load
from rlx_jax.core.integers import Integer, clamp, divide
from rlx_jax.core.schedule import Blocks
from rlx_jax.devices import Device
from rlx_jax.layout import Placement
from rlx_jax.problem import Operands, Problem


@dataclass(frozen=True)
class Kernel[Tiles: ForwardTiles, Inputs, Outputs]:
    """A subclass says what the consumers do. `Inputs` and `Outputs` are trees of its own refs."""

    problem: Problem
    tiles: Tiles
    operands: Operands
    tables: tables.Tables
    inputs: Inputs
    outputs: Outputs
    shared: Shared

    @classmethod
    def launch(
        cls,
        name: str,
        call: tuple[Problem, Operands, Device],
        tiles: Tiles,
        order: TileOrder,
        inputs: Inputs,
        outputs: Outputs,
    ) -> Outputs:
        problem, operands, device = call
        consumer, producer, _ = allotment(tiles, transfers.by_threads(problem.geometry))
        heads = problem.geometry.group if tiles.folds_heads else 1
        schedules = tables.build(problem, operands, tiles.queries, tiles.keys, heads=heads)
        return persistent.launch(
            name,
            [Role(cls.consume, tiles.consumers, consumer), Role(cls.produce, 1, producer)],
            partial(cls, problem, tiles),
            (tables.readable(operands), schedules, inputs),
            outputs,
            Shared.types(problem, operands, tiles),
            order,
            device.cores,
            tiles.teams,
        )

    @property
    def mover(self) -> transfers.Mover:
        return transfers.for_geometry(self.problem.geometry)

    def consume(self, source: Source, consumer: Array) -> None:
        raise NotImplementedError

    def produce(self, source: Source, _: Array) -> None:
        shared = self.shared

        def stream(tile: Tile, loaded: Array) -> Array:
            return self.keys(tile).run(loaded)

        buffers = [blocks for blocks, _, _ in self.loaded_rows()]
        arrivals = self.mover.arrivals(*buffers * self.tiles.consumers)
        loaded = shared.queue.produce(source, self.schedule, self.load_rows, arrivals, stream)
        for ring in filter(None, (shared.key_ring, shared.value_ring, shared.bias_ring)):
            ring.drain(loaded)

    def loaded_rows(self) -> list[tuple[Ref, Ref, Placement]]:
        """What the producer loads for each consumer: the buffer, the array and its placement."""
        return [(self.shared.queries, self.operands.qkv[0], self.problem.geometry.query)]

    def share(self, tile: Tile, consumer: Integer) -> tuple[Integer, Integer]:
        """A consumer's head and block of 64 queries."""
        if self.tiles.across_heads:
            return tile.head * self.tiles.consumers + consumer, tile.row_block
        return tile.head, tile.row_block * self.tiles.consumers + consumer

    def walk[T](
        self, tile: Tile, turns: Turns, steps_before: Array, visit: Callable[[Tile, Array], T]
    ) -> T:
        """Calls `visit` with the blocks that a consumer's own rows see, and lets others pass."""
        if self.tiles.queries == WARPGROUP_ROWS:
            return visit(tile, steps_before)
        whole, shape = tile.blocks, (WARPGROUP_ROWS, self.tiles.keys)
        row_block = self.share(tile, turns.consumer)[1]
        own = row_blocks(self.problem, self.operands, tile.batch, row_block, shape)
        own = self.tables.schedule(self.problem, own, tile.rows)
        own = Blocks(*(clamp(edge, whole.start, whole.stop) for edge in own))
        first, last, end = (
            steps_before + whole.stop - x for x in (own.stop, own.start, whole.start)
        )
        pl.loop(steps_before, first)(partial(self.shared.let_pass, turns))
        result = visit(tile._replace(blocks=own), first)
        pl.loop(last, end)(partial(self.shared.let_pass, turns))
        return result

    def scores(self, tile: Tile, consumer: Array) -> Scores:
        head, row_block = self.share(tile, consumer)
        band = row_band(self.problem, self.operands, tile.batch, transposed=False)
        place = (tile.batch, head, row_block * WARPGROUP_ROWS)
        return Scores(self.problem, self.operands, *place, self.tiles.keys, band)

    def keys(self, tile: Tile) -> KeyStream:
        head = divide(self.share(tile, 0)[0], self.problem.geometry.group)
        return KeyStream(
            self.problem, self.tiles, self.operands, self.tables, self.shared, tile, head
        )

    def schedule(self, batch: Array, head: Array, row_block: Array, part: Array) -> Blocks:
        shape = (self.tiles.queries, self.tiles.keys)
        blocks = row_blocks(self.problem, self.operands, batch, row_block, shape)
        return self.tables.schedule(self.problem, blocks, (batch, head, row_block))

    def load_rows(self, tile: Tile, slot: Array) -> None:
        places = [self.share(tile, consumer) for consumer in range(self.tiles.consumers)]
        loads = [
            Load(blocks.at[slot, consumer], Head(array, placement, tile.batch, head), row_block)
            for consumer, (head, row_block) in enumerate(places)
            for blocks, array, placement in self.loaded_rows()
        ]
        if loads and self.mover.by_threads:
            self.keys(tile).prefetch()
        if loads:
            produced = self.shared.queue.ring.produced.at[slot]
            self.mover.load(loads, produced, self.problem.geometry.query_length)

    def store(self, values: Array, consumer: Array, target: Head, row_block: Integer) -> None:
        staging = None if self.shared.staging is None else self.shared.staging.at[consumer]
        self.mover.store(values, staging, target, row_block)
