"""The forward kernel.

A tile is 64 queries for each consumer warpgroup. The producer streams the tile's blocks of keys
and values through two rings, last block first.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from rlx_jax.backends.hopper import (
    bias,
    buffers,
    guarded,
    intrinsics,
    matmul,
    online,
    persistent,
    tables,
    transfers,
)
from rlx_jax.backends.hopper.buffers import Planes, block_type
from rlx_jax.backends.hopper.intrinsics import ROWS, WARPGROUP_ROWS, Ref
from rlx_jax.backends.hopper.matmul import Matrix, Pending
from rlx_jax.backends.hopper.order import forward_order
from rlx_jax.backends.hopper.persistent import Queue, Role, Source, Tile
from rlx_jax.backends.hopper.rings import Ring, Turns
from rlx_jax.backends.hopper.scores import Scores, row_band
from rlx_jax.backends.hopper.tiles import ForwardTiles
from rlx_jax.backends.hopper.transfers import Head, Load
from rlx_jax.core import dropout, softmax
from rlx_jax.core.integers import Integer, divide, maximum
from rlx_jax.core.mask import visible_band
from rlx_jax.core.schedule import Blocks
from rlx_jax.core.score import pending_unit
from rlx_jax.core.softmax import RowStatistics, spread
from rlx_jax.devices import Device
from rlx_jax.layout import Placement
from rlx_jax.problem import Operands, Problem, Result


class Shared(NamedTuple):
    """Shared memory."""

    queries: Ref
    keys: Ref
    values: Ref
    bias: Ref | None
    staging: Ref | None
    queue: Queue
    key_ring: Ring
    value_ring: Ring
    bias_ring: Ring | None
    landed: Ref | None
    turns: Ref | None

    @classmethod
    def types(cls, problem: Problem, operands: Operands, tiles: ForwardTiles) -> Shared:
        geometry, consumers, stages = problem.geometry, tiles.consumers, tiles.stages
        block, mover = partial(block_type, dtype=geometry.dtype), transfers.for_geometry(geometry)
        queries = block((tiles.query_slots, consumers), WARPGROUP_ROWS, geometry.head_dim)
        keys = block((stages,), tiles.keys, geometry.head_dim)
        values = block((stages,), tiles.keys, geometry.value_dim)
        biases = bias.block_type(operands, stages, tiles.queries, tiles.keys)
        staging = block((consumers,), WARPGROUP_ROWS, tiles.staged_features)
        return cls(
            queries,
            keys,
            values,
            biases,
            staging=None if mover.by_threads else staging,
            queue=Queue.types(tiles.query_slots, mover.arrivals(*[queries] * consumers), consumers),
            key_ring=Ring.types(stages, mover.arrivals(keys), consumers),
            value_ring=Ring.types(stages, mover.arrivals(values), consumers),
            bias_ring=biases and Ring.types(stages, bias.arrivals(biases), consumers),
            landed=transfers.landing(operands.key_lengths, mover.arrivals(values)),
            turns=Turns.types(consumers) if tiles.take_turns else None,
        )


def forward(problem: Problem, operands: Operands, device: Device, tiles: ForwardTiles) -> Result:
    geometry = problem.geometry
    batch, heads, length = geometry.batch, geometry.num_heads, geometry.query_length
    floats = partial(jax.ShapeDtypeStruct, dtype=jnp.float32)
    outputs = (
        jax.ShapeDtypeStruct(geometry.output.stored_shape, geometry.dtype),
        floats((batch, length, heads)) if problem.return_residual else None,
        floats((batch, heads, 2, length)) if problem.return_statistics else None,
    )
    consumer, producer = persistent.registers(
        tiles.consumers, transfers.for_geometry(geometry).by_threads
    )
    return persistent.launch(
        "attention_forward",
        [Role(_Kernel.consume, tiles.consumers, consumer), Role(_Kernel.produce, 1, producer)],
        partial(_Kernel, problem, tiles),
        (tables.readable(operands), tables.build(problem, operands, tiles.queries, tiles.keys)),
        Result._make(outputs),
        Shared.types(problem, operands, tiles),
        forward_order(problem, operands, tiles, device.cores),
        device.cores,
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
        loaded = shared.queue.produce(
            source, self._schedule, self._load_queries, arrivals, self._stream
        )
        for ring in filter(None, (shared.key_ring, shared.value_ring, shared.bias_ring)):
            ring.drain(loaded)

    def consume(self, _: Source, consumer: Array) -> None:
        turns = Turns(self.shared.turns, consumer)

        def compute(tile: Tile, count: Array, steps_before: Array) -> Array:
            head, row_block = self._share(tile, consumer)
            band = row_band(self.problem, self.operands, tile.batch, transposed=False)
            place = (tile.batch, head, row_block * WARPGROUP_ROWS)
            scores = Scores(self.problem, self.operands, *place, self.tiles.keys, band)
            block_at = partial(self._key_block, tile)
            walk = _Walk(self.shared, turns, scores, tile.blocks, block_at, count, steps_before)
            if tables.may_be_empty(self.problem, self.operands):
                output, seen = lax.cond(walk.steps > 0, walk.run, walk.skip)
            else:
                output, seen = walk.run()
            output = _finish(scores, output, seen, self.outputs)
            target = Head(self.outputs.output, self.problem.geometry.output, tile.batch, head)
            staging = None if self.shared.staging is None else self.shared.staging.at[consumer]
            self.mover.store(output, staging, target, row_block)
            return steps_before + walk.steps

        turns.open()
        self.shared.queue.consume(compute, jnp.int32(0))
        turns.close()

    def _share(self, tile: Tile, consumer: Integer) -> tuple[Integer, Integer]:
        """A consumer's head and block of 64 queries."""
        if self.tiles.across_heads:
            return tile.head * self.tiles.consumers + consumer, tile.row_block
        return tile.head, tile.row_block * self.tiles.consumers + consumer

    def _head(self, placement: Placement, tile: Tile, head: Integer) -> Head:
        return Head(self.operands.qkv[placement.array], placement, tile.batch, head)

    def _schedule(self, batch: Array, head: Array, row_block: Array) -> Blocks:
        band = row_band(self.problem, self.operands, batch, transposed=False)
        shape = (self.tiles.queries, self.tiles.keys)
        return self.tables.schedule(self.problem, band, (batch, head, row_block), *shape)

    def _key_block(self, tile: Tile, step: Integer) -> Array:
        return self.tables.column_block(self.problem, tile.rows, tile.blocks.stop - 1 - step)

    def _load_queries(self, tile: Tile, slot: Array) -> None:
        loads = []
        for consumer in range(self.tiles.consumers):
            head, row_block = self._share(tile, consumer)
            source = self._head(self.problem.geometry.query, tile, head)
            loads.append(Load(self.shared.queries.at[slot, consumer], source, row_block))
        produced = self.shared.queue.ring.produced.at[slot]
        geometry = self.problem.geometry
        if self.mover.by_threads:
            # These loads wait for memory one after another, so the first steps are sent for now.
            first = maximum(self._key_block(tile, 0) - 1, 0) * self.tiles.keys
            for part in (geometry.key, geometry.value):
                source = self._head(part, tile, divide(head, geometry.group))
                guarded.prefetch(source.whole, first, 2 * self.tiles.keys)
        self.mover.load(loads, produced, self.problem.geometry.query_length)

    def _stream(self, tile: Tile, loaded: Array) -> Array:
        geometry, shared = self.problem.geometry, self.shared
        steps = tile.blocks.stop - tile.blocks.start
        head = divide(self._share(tile, 0)[0], geometry.group)
        length = visible_band(self.problem, self.operands, tile.batch).columns

        def load_keys(step: Array) -> None:
            stage, block = shared.key_ring.acquire(loaded + step), self._key_block(tile, step)
            load = Load(shared.keys.at[stage], self._head(geometry.key, tile, head), block)
            self.mover.load([load], shared.key_ring.produced.at[stage], length)

        def load_bias(step: Array) -> None:
            assert shared.bias is not None and shared.bias_ring is not None
            stage = shared.bias_ring.acquire(loaded + step)
            intrinsics.fence_writes()  # Orders the copy after the consumers' reads.
            place = (*tile.rows, self._key_block(tile, step))
            produced = shared.bias_ring.produced.at[stage]
            bias.load(self.problem, self.operands, shared.bias.at[stage], place, produced)

        def load_values(step: Array) -> None:
            stage, block = shared.value_ring.acquire(loaded + step), self._key_block(tile, step)
            load = Load(shared.values.at[stage], self._head(geometry.value, tile, head), block)
            self.mover.load([load], shared.value_ring.produced.at[stage], length, shared.landed)

        # Consumers free a block of keys a step before its values, so keys run one step ahead.
        @pl.loop(0, steps + 1)
        def _(step: Array) -> None:
            pl.when(step < steps)(lambda: load_keys(step))
            if shared.bias is not None:
                pl.when(step < steps)(lambda: load_bias(step))
            pl.when(step > 0)(lambda: load_values(step - 1))

        return loaded + steps


type _Carry = tuple[Array, RowStatistics, Planes]


@dataclass(frozen=True)
class _Walk:
    """One consumer's walk over the key blocks of a tile."""

    shared: Shared
    turns: Turns
    scores: Scores
    blocks: Blocks
    block_at: Callable[[Integer], Array]  # The block of keys of a step.
    tiles_before: Array
    steps_before: Array

    @property
    def steps(self) -> Array:
        return self.blocks.stop - self.blocks.start

    def run(self) -> tuple[Array, RowStatistics]:
        """The unnormalised output, and the statistics of its rows."""
        output, seen = self._nothing()
        self.shared.key_ring.wait(self.steps_before)
        self.turns.wait()
        products = self._start_products(0)
        self.turns.hand_on()
        seen, weights, _ = self._softmax(0, products.wait(), seen)

        carry = (output, seen, self._narrow(0, weights))
        output, seen, weights = lax.fori_loop(jnp.int32(1), self.steps, self._step, carry)

        self.shared.queue.ring.release(self.tiles_before)
        output = self._start_output(self.steps - 1, weights, output).wait()
        self.shared.value_ring.release(self.steps_before + self.steps - 1)
        return output, seen

    def skip(self) -> tuple[Array, RowStatistics]:
        self.shared.queue.ring.release(self.tiles_before)
        return self._nothing()

    def _step(self, step: Array, carry: _Carry) -> _Carry:
        """The softmax of this step runs under the matmul with the values of the step before."""
        output, seen, previous = carry
        self.turns.wait()
        products = self._start_products(step)
        pending = self._start_output(step - 1, previous, output)
        self.turns.hand_on()
        seen, weights, shrink = self._softmax(step, products.wait(later=1), seen)
        output = pending.wait()
        self.shared.value_ring.release(self.steps_before + step - 1)
        return shrink(output), seen, self._narrow(step, weights)

    def _start_products(self, step: Integer) -> Pending:
        shared, dim = self.shared, self.scores.problem.geometry.head_dim
        queries = shared.queries.at[shared.queue.ring.slot(self.tiles_before), self.turns.consumer]
        keys = shared.keys.at[shared.key_ring.slot(self.steps_before + step)]
        return matmul.start(Matrix(queries, dim), Matrix(keys, dim).T)

    def _softmax(
        self, step: Integer, products: Array, seen: RowStatistics
    ) -> tuple[RowStatistics, Array, online.Shrink]:
        block, count = self.block_at(step), self.steps_before + step
        self.shared.key_ring.release(count)
        logits = self.scores.biased(self.scores.scaled(products), block, self._bias(count))
        logits = self.scores.masked(logits, block, self.blocks.is_full(self.blocks.stop - 1 - step))
        # Compilers move this arithmetic past the next matmul wait, unless a branch stands between.
        seen, weights, shrink = online.absorb(seen, logits, first=isinstance(step, int))
        seen, weights = lax.optimization_barrier((seen, weights))

        @pl.when(step + 1 < self.steps)
        def _() -> None:
            self.shared.key_ring.wait(count + 1)

        return seen, weights, shrink

    def _bias(self, count: Array) -> Array | None:
        if self.shared.bias is None or (ring := self.shared.bias_ring) is None:
            return None
        rows = pl.ds(self.turns.consumer * WARPGROUP_ROWS, WARPGROUP_ROWS)
        values = buffers.read(self.shared.bias.at[ring.wait(count), :, :, rows])
        ring.release(count)
        return buffers.from_planes(values)

    def _narrow(self, step: Integer, weights: Array) -> Planes:
        kept = self.scores.kept(self.block_at(step))
        return buffers.to_planes(dropout.drop(weights, kept), self.scores.problem.geometry.dtype)

    def _start_output(self, step: Array, weights: Planes, output: Array) -> Pending:
        stage = self.shared.value_ring.wait(self.steps_before + step)
        return matmul.start(weights, Matrix(self.shared.values.at[stage], output.shape[1]), output)

    def _nothing(self) -> tuple[Array, RowStatistics]:
        return matmul.zeros(self.scores.problem.geometry.value_dim), online.empty()


def _finish(scores: Scores, output: Array, seen: RowStatistics, outputs: Result) -> Array:
    """Writes what is kept for each row, and returns the normalised output."""
    problem, refs, batch, head = scores.problem, scores.refs, scores.batch, scores.head
    seen = online.close(seen)
    if refs.query_lengths is not None:
        valid = scores.rows.indices < scores.band.rows
        nothing = RowStatistics.empty(seen.total)
        seen = RowStatistics(*(jnp.where(valid, x, y) for x, y in zip(seen, nothing, strict=True)))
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
