"""The forward kernel for few queries, where reading the keys and values is all the cost.

Heads that share their keys are folded into the rows of one warpgroup, so that the keys are read
once. Several tiles split the visible keys, so that every SM reads, and a last pass merges them.
"""

from __future__ import annotations

from functools import partial, reduce
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from rlx_jax.backends.hopper import buffers, by_queries, guarded
from rlx_jax.backends.hopper.branches import when
from rlx_jax.backends.hopper.forward_walk import Walk
from rlx_jax.backends.hopper.intrinsics import ROWS, STRIP, TILE, Ref
from rlx_jax.backends.hopper.key_stream import KeyStream
from rlx_jax.backends.hopper.order import decode_order
from rlx_jax.backends.hopper.persistent import Source, Tile
from rlx_jax.backends.hopper.rings import Turns
from rlx_jax.backends.hopper.scores import Scores, row_band
from rlx_jax.backends.hopper.tiles import DecodeTiles
from rlx_jax.core import rounding, softmax
from rlx_jax.core.integers import divide, divide_up, split
from rlx_jax.core.schedule import Blocks
from rlx_jax.core.score import pending_unit
from rlx_jax.core.softmax import RowStatistics
from rlx_jax.devices import Device
from rlx_jax.layout import Placement
from rlx_jax.layout.geometry import reordered
from rlx_jax.problem import Operands, Problem, Result

_FEW_SPLITS = 8


class Partial(NamedTuple):
    """What the tiles leave, as `[batch, key heads, blocks of rows, rows, splits]`."""

    output: Ref  # With an axis of features. Not yet normalised, unless it is all that they leave.
    maximum: Ref | None = None
    total: Ref | None = None


def forward(problem: Problem, operands: Operands, device: Device, tiles: DecodeTiles) -> Result:
    geometry, order = problem.geometry, decode_order(problem, operands, tiles)
    rows = min(tiles.queries, geometry.query_length) * tiles.members
    shape = (geometry.batch, order.heads, order.row_blocks, rows, tiles.splits)
    shapes = ((*shape, geometry.value_dim), shape, shape)
    types = Partial(*(jax.ShapeDtypeStruct(shape, jnp.float32) for shape in shapes))
    extras = problem.return_residual or problem.return_statistics or operands.sinks is not None
    if tiles.splits == 1 and not extras:
        types = Partial(jax.ShapeDtypeStruct(shapes[0], geometry.dtype))
    call = (problem, operands, device)
    parts = _Kernel.launch("attention_decode", call, tiles, order, None, types)
    if tiles.splits > _FEW_SPLITS:
        parts = _as_one_split(parts, pending_unit(problem, operands), extras)
    parts = jax.tree.map(partial(_unfolded, problem, tiles), parts)
    if parts.total is None:
        return Result(reordered(geometry.layout, parts.output[:, :, :, 0].astype(geometry.dtype)))
    return _merged(problem, operands, parts)


class _Kernel(by_queries.Kernel[DecodeTiles, None, Partial]):
    def loaded_rows(self) -> list[tuple[Ref, Ref, Placement]]:
        return []  # The consumer gathers its queries from their heads.

    def consume(self, source: Source, consumer: Array) -> None:
        problem, shared, members = self.problem, self.shared, self.tiles.members

        def compute(tile: Tile, count: Array, steps_before: Array) -> None:
            keys, queries = self.keys(tile), shared.queries.at[0, 0]
            batch, (query_block, run) = tile.batch, self._place(tile.row_block)
            head = tile.head * problem.geometry.group + run * members
            band = row_band(problem, self.operands, batch, transposed=False)
            place = (batch, head, query_block * self.tiles.queries)
            scores = Scores(problem, self.operands, *place, self.tiles.keys, band, members=members)
            walk = Walk(shared, Turns(None, consumer), scores, queries, keys, count, steps_before)
            when(keys.steps > 0)(lambda: self._load_queries(scores, queries))
            targets = (None if x is None else x.at[*tile.rows, :, tile.split] for x in self.outputs)
            self._store(Partial(*targets), scores, *walk.run())

        shared.queue.consume_steps(compute)

    def _store(self, targets: Partial, scores: Scores, output: Array, seen: RowStatistics) -> None:
        seen = seen.only(scores.rows.indices < scores.band.rows)
        if targets.total is None:
            factor, _, _ = softmax.finish(seen, pending_unit(self.problem, self.operands), None)
            output *= softmax.spread(factor, output.shape)
        guarded.store(targets.output, [0, 0], scores.within_length(output), TILE)
        for target, statistic in zip(targets[1:], seen, strict=True):
            if target is not None:
                guarded.store(target, [0], statistic, ROWS)

    def _place(self, row_block: Array) -> tuple[Array, Array]:
        """The block of queries, and which run of `members` heads of the group."""
        return split(row_block, pl.cdiv(self.problem.geometry.group, self.tiles.members))

    def keys(self, tile: Tile) -> KeyStream:
        tile = tile._replace(row_block=self._place(tile.row_block)[0])
        return KeyStream(
            self.problem, self.tiles, self.operands, self.tables, self.shared, tile, tile.head
        )

    def schedule(self, batch: Array, head: Array, row_block: Array, part: Array) -> Blocks:
        """A share of the blocks that are visible, so that unused capacity costs nothing."""
        tiles, blocks = self.tiles, super().schedule(batch, head, self._place(row_block)[0], part)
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


def _as_one_split(parts: Partial, unit: float, keeps_statistics: bool) -> Partial:
    """XLA makes one kernel of these reductions if rows have one axis and no statistics are kept."""
    outputs, maxima, totals = jax.tree.map(lambda part: lax.collapse(part, 0, 4), parts)
    maximum = maxima.max(1)
    shares = softmax.exponential(maxima - maximum[:, None], unit)
    total = (shares * totals).sum(1)
    if not keeps_statistics:
        shares *= jnp.where(total == 0, 0, 1 / total)[:, None]
    merged = [(shares[..., None] * outputs).sum(1), *[maximum, total] * keeps_statistics]
    return Partial(*(x.reshape(*parts.output.shape[:4], 1, *x.shape[1:]) for x in merged))


def _unfolded(problem: Problem, tiles: DecodeTiles, part: Array) -> Array:
    """`[batch, queries, heads, splits, ...]`."""
    geometry, (batch, heads, _, rows, *rest) = problem.geometry, part.shape
    runs, members = pl.cdiv(geometry.group, tiles.members), tiles.members
    part = part.reshape(batch, heads, -1, runs, rows // members, members, *rest)
    part = jnp.moveaxis(part, (1, 3), (3, 4)).reshape(batch, -1, heads, runs * members, *rest)
    return lax.collapse(part[:, : geometry.query_length, :, : geometry.group], 2, 4)


def _merged(problem: Problem, operands: Operands, parts: Partial) -> Result:
    geometry, unit = problem.geometry, pending_unit(problem, operands)
    outputs, maxima, totals = jax.tree.map(partial(jnp.unstack, axis=3), parts)
    # Split by split, since XLA fuses no reduction with the unfolding.
    maximum = reduce(jnp.maximum, maxima)
    shares = [softmax.exponential(own - maximum, unit) for own in maxima]
    total = reduce(jnp.add, map(jnp.multiply, shares, totals))
    output = reduce(jnp.add, (x[..., None] * own for x, own in zip(shares, outputs, strict=True)))

    seen = RowStatistics(maximum, total)
    sinks = None if operands.sinks is None else operands.sinks[:, None]
    factor, residual, log2_total = softmax.finish(seen, unit, sinks)
    output = reordered(geometry.layout, output * factor[..., None])
    return Result(
        output.astype(geometry.dtype),
        residual if problem.return_residual else None,
        jnp.stack([seen.maximum.mT, log2_total.mT], 2) if problem.return_statistics else None,
        rounding.remainder(output, geometry.dtype) if problem.return_remainder else None,
    )
