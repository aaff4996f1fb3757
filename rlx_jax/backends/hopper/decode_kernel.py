"""The forward kernel for few queries, where reading the keys and values is all the cost.

Heads that share their keys are folded into the rows of one warpgroup, so that the keys are read
once. Several tiles split the visible keys, so that every SM reads, and a last pass merges them.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial, reduce
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from rlx_jax.backends.hopper import buffers, guarded, persistent, tables, transfers
from rlx_jax.backends.hopper.forward_memory import Shared
from rlx_jax.backends.hopper.forward_walk import Walk
from rlx_jax.backends.hopper.intrinsics import STRIP, TILE, Ref
from rlx_jax.backends.hopper.key_stream import KeyStream
from rlx_jax.backends.hopper.order import decode_order
from rlx_jax.backends.hopper.persistent import Role, Source, Tile
from rlx_jax.backends.hopper.rings import Turns
from rlx_jax.backends.hopper.scores import Scores, row_band, row_blocks
from rlx_jax.backends.hopper.tiles import DecodeTiles, allotment
from rlx_jax.core import rounding, softmax
from rlx_jax.core.integers import divide, divide_up, split
from rlx_jax.core.mask import visible_band
from rlx_jax.core.schedule import Blocks
from rlx_jax.core.score import pending_unit
from rlx_jax.core.softmax import RowStatistics
from rlx_jax.devices import Device
from rlx_jax.problem import Operands, Problem, Result

_FEW_SPLITS = 8


class Partial(NamedTuple):
    """What the tiles leave, as `[batch, key heads, blocks of rows, rows, splits, features]`."""

    output: Ref  # Not yet normalised.
    maximum: Ref  # One value, or the same for each feature.
    total: Ref


def forward(problem: Problem, operands: Operands, device: Device, tiles: DecodeTiles) -> Result:
    geometry, order = problem.geometry, decode_order(problem, operands, tiles)
    rows = min(tiles.queries, geometry.query_length) * tiles.members
    shape = (geometry.batch, order.heads, order.row_blocks, rows, tiles.splits)
    # XLA merges many splits in one kernel only if all that it reads has one shape.
    repeats = geometry.value_dim if tiles.splits > _FEW_SPLITS else 1
    shapes = [(*shape, features) for features in (geometry.value_dim, repeats, repeats)]
    consumer, producer, _ = allotment(tiles, transfers.for_geometry(geometry).by_threads)
    schedules = tables.build(problem, operands, tiles.queries, tiles.keys, heads=geometry.group)
    parts = persistent.launch(
        "attention_decode",
        [Role(_Kernel.consume, 1, consumer), Role(_Kernel.produce, 1, producer)],
        partial(_Kernel, problem, tiles),
        (tables.readable(operands), schedules),
        Partial(*(jax.ShapeDtypeStruct(shape, jnp.float32) for shape in shapes)),
        Shared.types(problem, operands, tiles),
        order,
        device.cores,
        tiles.teams,
    )
    return _merged(problem, operands, Partial(*(_unfolded(problem, tiles, x) for x in parts)))


@dataclass(frozen=True)
class _Kernel:
    problem: Problem
    tiles: DecodeTiles
    operands: Operands
    tables: tables.Tables
    parts: Partial
    shared: Shared

    def produce(self, source: Source, _: Array) -> None:
        def stream(tile: Tile, loaded: Array) -> Array:
            return self._keys(tile).run(loaded)

        loaded = self.shared.queue.produce(source, self._schedule, lambda *_: None, 0, stream)
        self.shared.key_ring.drain(loaded)
        self.shared.value_ring.drain(loaded)

    def consume(self, _: Source, consumer: Array) -> None:
        problem, shared, members = self.problem, self.shared, self.tiles.members

        def compute(tile: Tile, count: Array, steps_before: Array) -> Array:
            keys, queries = self._keys(tile), shared.queries.at[0, 0]
            batch, (query_block, run) = tile.batch, self._place(tile.row_block)
            head = tile.head * problem.geometry.group + run * members
            band = row_band(problem, self.operands, batch, transposed=False)
            place = (batch, head, query_block * self.tiles.queries)
            scores = Scores(problem, self.operands, *place, self.tiles.keys, band, members=members)
            turns = Turns(None, consumer)
            walk = Walk(
                shared, turns, scores, queries, tile.blocks, keys.block_at, count, steps_before
            )
            pl.when(walk.steps > 0)(lambda: self._load_queries(scores, queries))
            output, seen = walk.run(may_be_empty=True)
            targets = Partial(*(x.at[*tile.rows, :, tile.split] for x in self.parts))
            guarded.store(targets.output, [0, 0], output, TILE)
            for target, statistic in zip(targets[1:], seen, strict=True):
                shape = (len(statistic), divide_up(target.shape[1], STRIP) * STRIP)
                guarded.store(target, [0, 0], softmax.spread(statistic, shape), TILE)
            return steps_before + walk.steps

        shared.queue.consume(compute, jnp.int32(0))

    def _place(self, row_block: Array) -> tuple[Array, Array]:
        """The block of queries, and which run of `members` heads of the group."""
        return split(row_block, pl.cdiv(self.problem.geometry.group, self.tiles.members))

    def _keys(self, tile: Tile) -> KeyStream:
        tile = tile._replace(row_block=self._place(tile.row_block)[0])
        return KeyStream(
            self.problem, self.tiles, self.operands, self.tables, self.shared, tile, tile.head
        )

    def _schedule(self, batch: Array, head: Array, row_block: Array, part: Array) -> Blocks:
        """A share of the blocks that are visible, so that unused capacity costs nothing."""
        tiles, rows = self.tiles, (batch, head, self._place(row_block)[0])
        blocks = row_blocks(
            self.problem, self.operands, batch, rows[2], (tiles.queries, tiles.keys)
        )
        blocks = self.tables.schedule(self.problem, blocks, rows)
        count, whole = blocks.stop - blocks.start, tiles.weight(tiles.splits)
        start, stop = (
            blocks.stop - divide(count * tiles.weight(tiles.splits - edge), whole)
            for edge in (part, part + 1)
        )
        return blocks.within(start, stop)

    def _load_queries(self, scores: Scores, block: Ref) -> None:
        geometry, place = self.problem.geometry, [scores.rows.indices, scores.heads]
        stored = self.operands.qkv[0].at[scores.batch]
        place = place if geometry.layout == "BSHD" else place[::-1]
        queries = guarded.gather(stored, place, 0, divide_up(geometry.head_dim, STRIP) * STRIP)
        buffers.write(block, buffers.to_planes(queries, geometry.dtype))
        plgpu.commit_smem()


def _unfolded(problem: Problem, tiles: DecodeTiles, part: Array) -> Array:
    """`[batch, queries, heads, splits, features]`."""
    geometry, (batch, heads, _, rows, *rest) = problem.geometry, part.shape
    runs, members = pl.cdiv(geometry.group, tiles.members), tiles.members
    part = part.reshape(batch, heads, -1, runs, rows // members, members, *rest)
    part = jnp.moveaxis(part, (1, 3), (3, 4)).reshape(batch, -1, heads, runs * members, *rest)
    return lax.collapse(part[:, : geometry.query_length, :, : geometry.group], 2, 4)


def _merged(problem: Problem, operands: Operands, parts: Partial) -> Result:
    geometry, unit = problem.geometry, pending_unit(problem, operands)
    outputs, maxima, totals = (jnp.unstack(part, axis=3) for part in parts)
    # Split by split, not as reductions, of which XLA would make several kernels.
    maximum = reduce(jnp.maximum, maxima)
    shares = [softmax.exponential(own - maximum, unit) for own in maxima]
    total = reduce(jnp.add, map(jnp.multiply, shares, totals))
    output = reduce(jnp.add, map(jnp.multiply, shares, outputs))

    length = visible_band(problem, operands, (slice(None), None, None, None)).rows
    valid = lax.broadcasted_iota(jnp.int32, total.shape, 1) < length
    seen = RowStatistics(maximum, total).only(valid)
    sinks = None if operands.sinks is None else operands.sinks[:, None, :, None]
    factor, residual, log2_total = softmax.finish(seen, unit, sinks)
    output = jnp.where(valid, output * factor, 0)
    output = output if geometry.layout == "BSHD" else output.swapaxes(1, 2)
    statistics = jnp.stack([x[..., 0].mT for x in (seen.maximum, log2_total)], 2)
    return Result(
        output.astype(geometry.dtype),
        residual[..., 0] if problem.return_residual else None,
        statistics if problem.return_statistics else None,
        rounding.remainder(output, geometry.dtype) if problem.return_remainder else None,
    )
