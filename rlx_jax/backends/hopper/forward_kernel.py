"""The forward kernel.

A tile is 64 queries for each consumer warpgroup. The producer streams the tile's blocks of keys
and values through two rings, last block first.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array

from rlx_jax.backends.hopper import (
    guarded,
    intrinsics,
    persistent,
    tables,
    transfers,
)
from rlx_jax.backends.hopper.forward_memory import Shared
from rlx_jax.backends.hopper.forward_walk import Walk
from rlx_jax.backends.hopper.intrinsics import ROWS, TILE, WARPGROUP_ROWS
from rlx_jax.backends.hopper.key_stream import KeyStream
from rlx_jax.backends.hopper.order import forward_order
from rlx_jax.backends.hopper.persistent import Role, Source, Tile
from rlx_jax.backends.hopper.rings import Turns
from rlx_jax.backends.hopper.scores import Scores, row_band, row_blocks
from rlx_jax.backends.hopper.tiles import ForwardTiles, allotment
from rlx_jax.backends.hopper.transfers import Head, Load
from rlx_jax.core import dropout, rounding, softmax
from rlx_jax.core.integers import Integer, divide
from rlx_jax.core.schedule import Blocks
from rlx_jax.core.score import pending_unit
from rlx_jax.core.softmax import RowStatistics, spread
from rlx_jax.devices import Device
from rlx_jax.problem import Operands, Problem, Result


def forward(problem: Problem, operands: Operands, device: Device, tiles: ForwardTiles) -> Result:
    geometry = problem.geometry
    batch, heads, length = geometry.batch, geometry.num_heads, geometry.query_length
    floats = partial(jax.ShapeDtypeStruct, dtype=jnp.float32)
    outputs = (
        jax.ShapeDtypeStruct(geometry.output.stored_shape, geometry.dtype),
        floats((batch, length, heads)) if problem.return_residual else None,
        floats((batch, heads, 2, length)) if problem.return_statistics else None,
        jax.ShapeDtypeStruct(geometry.output.stored_shape, jnp.int8)
        if problem.return_remainder
        else None,
    )
    consumer, producer, _ = allotment(tiles, transfers.for_geometry(geometry).by_threads)
    return persistent.launch(
        "attention_forward",
        [Role(_Kernel.consume, tiles.consumers, consumer), Role(_Kernel.produce, 1, producer)],
        partial(_Kernel, problem, tiles),
        (tables.readable(operands), tables.build(problem, operands, tiles.queries, tiles.keys)),
        Result._make(outputs),
        Shared.types(problem, operands, tiles),
        forward_order(problem, operands, tiles, device.cores),
        device.cores,
        tiles.teams,
    )


@dataclass(frozen=True)
class _Kernel:
    problem: Problem
    tiles: ForwardTiles
    operands: Operands
    tables: tables.Tables
    outputs: Result
    shared: Shared

    @property
    def mover(self) -> transfers.Mover:
        return transfers.for_geometry(self.problem.geometry)

    def produce(self, source: Source, _: Array) -> None:
        shared = self.shared
        arrivals = self.mover.arrivals(*[shared.queries] * self.tiles.consumers)

        def stream(tile: Tile, loaded: Array) -> Array:
            return self._keys(tile).run(loaded)

        loaded = shared.queue.produce(source, self._schedule, self._load_queries, arrivals, stream)
        for ring in filter(None, (shared.key_ring, shared.value_ring, shared.bias_ring)):
            ring.drain(loaded)

    def consume(self, _: Source, consumer: Array) -> None:
        problem, shared, turns = self.problem, self.shared, Turns(self.shared.turns, consumer)

        def compute(tile: Tile, count: Array, steps_before: Array) -> Array:
            head, row_block = self._share(tile, consumer)
            band = row_band(problem, self.operands, tile.batch, transposed=False)
            place = (tile.batch, head, row_block * WARPGROUP_ROWS)
            scores = Scores(problem, self.operands, *place, self.tiles.keys, band)
            queries = shared.queries.at[shared.queue.ring.slot(count), consumer]
            block_at = self._keys(tile).block_at
            walk = Walk(shared, turns, scores, queries, tile.blocks, block_at, count, steps_before)
            output, seen = walk.run(tables.may_be_empty(problem, self.operands))
            output = _finish(scores, output, seen, self.outputs)
            target = Head(self.outputs.output, problem.geometry.output, tile.batch, head)
            staging = None if shared.staging is None else shared.staging.at[consumer]
            self.mover.store(output, staging, target, row_block)
            if self.outputs.remainder is not None:
                rounded = intrinsics.widen(output.astype(problem.geometry.dtype))
                remainder = rounding.remainder(output, problem.geometry.dtype, rounded)
                rows = target._replace(ref=self.outputs.remainder).whole
                guarded.store(rows, (scores.first_row, 0), remainder, TILE)
            return steps_before + walk.steps

        turns.open()
        shared.queue.consume(compute, jnp.int32(0))
        turns.close()

    def _share(self, tile: Tile, consumer: Integer) -> tuple[Integer, Integer]:
        """A consumer's head and block of 64 queries."""
        if self.tiles.across_heads:
            return tile.head * self.tiles.consumers + consumer, tile.row_block
        return tile.head, tile.row_block * self.tiles.consumers + consumer

    def _keys(self, tile: Tile) -> KeyStream:
        head = divide(self._share(tile, 0)[0], self.problem.geometry.group)
        return KeyStream(
            self.problem, self.tiles, self.operands, self.tables, self.shared, tile, head
        )

    def _schedule(self, batch: Array, head: Array, row_block: Array, _: Array) -> Blocks:
        shape = (self.tiles.queries, self.tiles.keys)
        blocks = row_blocks(self.problem, self.operands, batch, row_block, shape)
        return self.tables.schedule(self.problem, blocks, (batch, head, row_block))

    def _load_queries(self, tile: Tile, slot: Array) -> None:
        geometry, loads = self.problem.geometry, []
        for consumer in range(self.tiles.consumers):
            head, row_block = self._share(tile, consumer)
            source = Head(self.operands.qkv[0], geometry.query, tile.batch, head)
            loads.append(Load(self.shared.queries.at[slot, consumer], source, row_block))
        if self.mover.by_threads:
            self._keys(tile).prefetch()
        self.mover.load(loads, self.shared.queue.ring.produced.at[slot], geometry.query_length)


def _finish(scores: Scores, output: Array, seen: RowStatistics, outputs: Result) -> Array:
    """Writes what is kept for each row, and returns the normalised output."""
    problem, refs, batch, head = scores.problem, scores.refs, scores.batch, scores.head
    if refs.query_lengths is not None:
        valid = scores.rows.indices < scores.band.rows
        seen = seen.only(valid)
    sink = None if refs.sinks is None else refs.sinks[batch, head]
    factor, residual, log2_total = softmax.finish(seen, pending_unit(problem, refs), sink)
    if outputs.residual is not None:
        guarded.store(outputs.residual.at[batch, :, head], [scores.first_row], residual, ROWS)
    if outputs.statistics is not None:
        for index, statistic in enumerate((seen.maximum, log2_total)):
            guarded.store(
                outputs.statistics.at[batch, head, index], [scores.first_row], statistic, ROWS
            )
    output *= spread(factor * dropout.gain(problem.dropout_rate), output.shape)
    if refs.query_lengths is not None:
        output = jnp.where(spread(valid, output.shape), output, jnp.zeros_like(output))
    return output
