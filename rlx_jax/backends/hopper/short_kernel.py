"""The backward kernel for heads of up to 64 queries and keys, such as the windows of an image.

One warpgroup holds all of a head's scores, so it needs neither the output nor the statistics, and
no other pass. Several such teams share an SM.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental.pallas import mosaic_gpu as plgpu

from rlx_jax.backends.hopper import (
    bias,
    buffers,
    guarded,
    matmul,
    online,
    persistent,
    tables,
    transfers,
)
from rlx_jax.backends.hopper.branches import cond, when
from rlx_jax.backends.hopper.intrinsics import ROWS, TILE, WARPGROUP_ROWS, Ref, fold
from rlx_jax.backends.hopper.matmul import Matrix
from rlx_jax.backends.hopper.order import short_order
from rlx_jax.backends.hopper.persistent import Queue, Role, Source, Tile
from rlx_jax.backends.hopper.scores import Scores, row_band, scale_of
from rlx_jax.backends.hopper.tiles import ShortTiles, allotment
from rlx_jax.backends.hopper.transfers import ByThreads, Head, Load
from rlx_jax.core import dropout, score, softmax
from rlx_jax.core.schedule import Blocks
from rlx_jax.core.softmax import spread
from rlx_jax.devices import Device
from rlx_jax.problem import Operands, Problem, Result


class Shared(NamedTuple):
    queries: Ref
    d_outputs: Ref
    keys: Ref
    values: Ref
    scores: Ref  # The weights, and the gradient of the products.
    queue: Queue
    queries_landed: Ref | None
    keys_landed: Ref | None

    @classmethod
    def types(cls, problem: Problem, operands: Operands, tiles: ShortTiles) -> Shared:
        geometry, mover = problem.geometry, transfers.for_geometry(problem.geometry)
        block = partial(buffers.block_type, dtype=geometry.dtype)
        queries, d_outputs, keys, values = (
            block((tiles.slots,), rows, dim)
            for rows in (WARPGROUP_ROWS, tiles.keys)
            for dim in (geometry.head_dim, geometry.value_dim)
        )
        copies = mover.arrivals(queries, d_outputs)
        return cls(
            queries,
            d_outputs,
            keys,
            values,
            block((2,), WARPGROUP_ROWS, WARPGROUP_ROWS),
            Queue.types(tiles.slots, 2 * copies, 1),
            transfers.landing(operands.query_lengths, copies),
            transfers.landing(operands.key_lengths, copies),
        )


class BiasSum(NamedTuple):
    """The gradient of one plane of the bias, from the heads in a row that share it."""

    values: Array
    row: Array
    head: Array


def backward(
    problem: Problem, operands: Operands, device: Device, cotangent: Result, tiles: ShortTiles
) -> Operands:
    consumer, producer, _ = allotment(tiles, transfers.by_threads(problem.geometry))
    sums = None
    if operands.bias is not None and "bias" in problem.gradients:
        sums = jax.new_ref(jnp.zeros(operands.bias.shape, jnp.float32))
    d_qkv = persistent.launch(
        "attention_short_backward",
        [Role(_Kernel.consume, 1, consumer), Role(_Kernel.produce, 1, producer)],
        partial(_Kernel, problem, tiles),
        (tables.readable(operands), cotangent, sums),
        [jax.ShapeDtypeStruct(array.shape, array.dtype) for array in operands.qkv],
        Shared.types(problem, operands, tiles),
        short_order(problem, operands),
        device.cores,
        tiles.teams,
    )
    return Operands(tuple(d_qkv), bias=None if sums is None else jax.freeze(sums))


@dataclass(frozen=True)
class _Kernel:
    problem: Problem
    tiles: ShortTiles
    operands: Operands
    cotangent: Result
    bias_sums: Ref | None
    outputs: list[Ref]
    shared: Shared

    def produce(self, source: Source, _: Array) -> None:
        geometry, shared = self.problem.geometry, self.shared
        mover, qkv = transfers.for_geometry(geometry), self.operands.qkv

        def load(tile: Tile, slot: Array) -> None:
            parts = (geometry.query, geometry.output, geometry.key, geometry.value)
            arrays = (qkv[0], self.cotangent.output, qkv[parts[2].array], qkv[parts[3].array])
            loads = [
                Load(block.at[slot], Head(array, part, tile.batch, tile.head), 0)
                for block, array, part in zip(shared[:4], arrays, parts, strict=True)
            ]
            band = row_band(self.problem, self.operands, tile.batch, transposed=False)
            produced = shared.queue.ring.produced.at[slot]
            mover.load(loads[:2], produced, band.rows, shared.queries_landed)
            mover.load(loads[2:], produced, band.columns, shared.keys_landed)

        one_block = Blocks(*map(jnp.int32, (0, 0, 0, 1)))
        copies = 2 * mover.arrivals(shared.queries, shared.d_outputs)
        shared.queue.produce(source, lambda *_: one_block, load, copies, lambda _, loaded: loaded)

    def consume(self, *_: object) -> None:
        if self.bias_sums is None:
            return self.shared.queue.consume(self._head, None)
        nothing = BiasSum(matmul.zeros(self.tiles.keys), jnp.int32(0), jnp.int32(0))
        return self._flush(self.shared.queue.consume(self._head, nothing))

    def _head[T: (BiasSum, None)](self, tile: Tile, count: Array, bias_sum: T) -> T:
        problem, shared, geometry = self.problem, self.shared, self.problem.geometry
        slot, dims = shared.queue.ring.slot(count), (geometry.head_dim, geometry.value_dim) * 2
        query, d_output, key, value = (
            Matrix(x.at[slot], dim) for x, dim in zip(shared[:4], dims, strict=False)
        )
        band = row_band(problem, self.operands, tile.batch, transposed=False)
        scores = Scores(
            problem, self.operands, tile.batch, tile.head, jnp.int32(0), self.tiles.keys, band
        )

        products, d_weights = matmul.start(query, key.T), matmul.start(d_output, value.T)
        capped, kept = scores.scaled(products.wait(later=1)), scores.kept(jnp.int32(0))
        weights, gain = self._weights(scores, capped), dropout.gain(problem.dropout_rate)
        d_logits = self._logit_gradient(
            scores, weights, dropout.drop(d_weights.wait(), kept) * gain
        )
        if bias_sum is not None:
            bias_sum = self._add(bias_sum, tile, d_logits)
        d_products = d_logits if problem.softcap is None else d_logits * score.softcap_slope(capped)
        for index, values in enumerate((dropout.drop(weights, kept), d_products)):
            buffers.write(shared.scores.at[index], buffers.to_planes(values, geometry.dtype))
        plgpu.commit_smem()

        scale = scale_of(problem, self.operands, tile.batch)
        used, d_scores = (Matrix(shared.scores.at[index], WARPGROUP_ROWS) for index in (0, 1))
        for part, left, right, factor in (
            (geometry.query, d_scores, key, scale),
            (geometry.key, d_scores.T, query, scale),
            (geometry.value, used.T, d_output, gain),
        ):
            gradient = matmul.start(left, right).wait() * factor
            target = Head(self.outputs[part.array], part, tile.batch, tile.head)
            ByThreads().store(gradient, None, target, 0)
        shared.queue.ring.release(count)
        plgpu.commit_smem()  # No warp writes the next scores while another's matmul reads these.
        return bias_sum

    def _weights(self, scores: Scores, capped: score.Logits) -> Array:
        block, sinks = jnp.int32(0), self.operands.sinks
        logits = scores.masked(scores.biased(capped, block, None), block, full=None)
        seen, weights, _ = online.absorb(online.empty(), logits, first=True)
        sink = None if sinks is None else sinks[scores.batch, scores.head]
        factor, _, _ = softmax.finish(online.close(seen), logits.unit, sink)
        valid = spread(scores.rows.indices < scores.band.rows, weights.shape)
        return jnp.where(valid, weights * spread(factor, weights.shape), jnp.zeros_like(weights))

    def _logit_gradient(self, scores: Scores, weights: Array, d_weights: Array) -> Array:
        delta = fold(jnp.add, weights * d_weights).sum(1)
        if self.cotangent.residual is not None:
            d_residual = self.cotangent.residual.at[scores.batch, :, scores.head]
            delta -= guarded.load(d_residual, [0], delta.shape, ROWS, scores.band.rows)
        return softmax.logit_gradient(weights, d_weights, spread(delta, weights.shape))

    def _add(self, total: BiasSum, tile: Tile, d_logits: Array) -> BiasSum:
        row, head = map(jnp.int32, bias.plane(self.problem, self.operands, tile.batch, tile.head))
        moved_on = (row != total.row) | (head != total.head)
        when(moved_on)(lambda: self._flush(total))
        return BiasSum(cond(moved_on, lambda: d_logits, lambda: total.values + d_logits), row, head)

    def _flush(self, total: BiasSum) -> None:
        assert self.bias_sums is not None
        guarded.store(
            self.bias_sums.at[total.row, total.head], (0, 0), total.values, TILE, add=True
        )
