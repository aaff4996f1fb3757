"""The main loop of the backward kernel's consumers.

Each owns 64 keys. A wide head's dK and dV do not fit that way, so there both share 64 keys,
compute half of the scores each, and own half of the features.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from rlx_jax.backends.hopper import buffers, intrinsics, matmul, query_sums
from rlx_jax.backends.hopper.backward_memory import Kernel
from rlx_jax.backends.hopper.backward_scores import ScoreGradient, Step
from rlx_jax.backends.hopper.buffers import Planes
from rlx_jax.backends.hopper.intrinsics import WARPGROUP_ROWS, Ref
from rlx_jax.backends.hopper.matmul import Matrix, Pending
from rlx_jax.backends.hopper.persistent import Tile
from rlx_jax.backends.hopper.score_sums import ScoreSums
from rlx_jax.backends.hopper.scores import scale_of
from rlx_jax.backends.hopper.tiles import CONSUMERS, QUERIES
from rlx_jax.backends.hopper.transfers import ByThreads, Head
from rlx_jax.core import dropout
from rlx_jax.core.integers import Integer
from rlx_jax.layout import Placement


class Gradient(NamedTuple):
    """dK or dV so far, and what this step's scores multiply to add to it: Q or dO."""

    total: Array
    streamed: Matrix

    def start(self, scores: Planes | Matrix) -> Pending:
        return matmul.start(scores, self.streamed, self.total)


type Totals = tuple[Array, Array]  # dK and dV


@dataclass(frozen=True)
class Walk:
    """One consumer's walk over the query blocks of a tile."""

    kernel: Kernel
    tile: Tile
    consumer: Array
    tiles_before: Array
    loads_before: Array
    steps_before: Array

    def run(self) -> None:
        kernel, problem, steps = self.kernel, self.kernel.problem, self.kernel.steps(self.tile)
        zeros = tuple(matmul.zeros(self._owned(matrix).features) for matrix in kernel.streamed(0))
        d_key, d_value = lax.fori_loop(jnp.int32(0), steps, self._step, zeros)
        if kernel.tiles.query_lags:
            pl.when(steps > 0)(lambda: self._add_to_query(steps - 1))
        kernel.shared.queue.ring.release(self.tiles_before)
        if not kernel.tiles.query_apart:
            self._query_sums.close()
        ScoreSums(kernel, self.tile, self.consumer).close()
        gain = dropout.gain(problem.dropout_rate)
        scale = scale_of(problem, kernel.operands, self.tile.batch)
        self._store(d_key * (scale * gain), problem.geometry.key, 0)
        self._store(d_value * gain, problem.geometry.value, 1)

    def _step(self, step: Array, totals: Totals) -> Totals:
        kernel, tiles, ring = self.kernel, self.kernel.tiles, self.kernel.shared.query_ring
        stage = ring.wait(self.loads_before + step)
        block = Step(kernel, self.tile, self.consumer, step, stage)
        weights, score_gradient = block.weights(*kernel.held(self.tiles_before))
        key, value = map(Gradient, totals, map(self._owned, kernel.streamed(stage)))
        if tiles.shares_keys:
            multiply = self._through_shared_memory
        else:
            multiply = self._around_query if tiles.overlaps_query else self._from_registers
        totals = multiply(step, weights, score_gradient, key, value)
        ring.release(self.loads_before + step)
        if tiles.query_lags and not tiles.overlaps_query:
            pl.when(step > 0)(lambda: self._add_to_query(step - 1))
        return totals

    def _from_registers(
        self,
        step: Array,
        weights: Planes,
        score_gradient: ScoreGradient,
        key: Gradient,
        value: Gradient,
    ) -> Totals:
        """dV and dK."""
        d_scores = score_gradient(0)
        pending_value, pending_key = value.start(weights), key.start(d_scores)
        self._publish(step, (self.kernel.shared.d_scores, d_scores))
        return pending_key.wait(), pending_value.wait()

    def _around_query(
        self,
        step: Array,
        weights: Planes,
        score_gradient: ScoreGradient,
        key: Gradient,
        value: Gradient,
    ) -> Totals:
        """dV, half of the dQ of the step before, and dK, under which that dQ is added up."""
        ring, previous = self.kernel.shared.score_ring, self.steps_before + step - 1
        pending_value = value.start(weights)
        d_scores = score_gradient(1)

        @pl.when(step > 0)
        def _() -> None:
            ring.wait(previous)

        # A matmul cannot start conditionally while others run, so a first step multiplies the
        # slot of the tile before once more, and discards the result.
        pending_query = self._start_query(ring.slot(previous))
        pending_key = key.start(d_scores)
        self._publish(step, (self.kernel.shared.d_scores, d_scores))
        d_query = pending_query.wait(later=1)
        ring.release(previous)
        pl.when(step > 0)(lambda: self._query_sums.add(step - 1, d_query))
        return pending_key.wait(), pending_value.wait()

    def _through_shared_memory(
        self,
        step: Array,
        weights: Planes,
        score_gradient: ScoreGradient,
        key: Gradient,
        value: Gradient,
    ) -> Totals:
        """Half of the features of dQ, dV and dK, from both consumers' scores."""
        shared, count = self.kernel.shared, self.steps_before + step
        assert shared.weights is not None
        self._publish(step, (shared.weights, weights), (shared.d_scores, score_gradient(0)))
        slot = shared.score_ring.wait(count)
        pending_query = self._start_query(slot)
        pending_value = value.start(Matrix(shared.weights.at[slot], QUERIES))
        pending_key = key.start(Matrix(shared.d_scores.at[slot], QUERIES))
        self._query_sums.add(step, pending_query.wait(later=2))
        totals = pending_key.wait(), pending_value.wait()
        shared.score_ring.release(count)
        return totals

    def _publish(self, step: Array, *writes: tuple[Ref, Planes]) -> None:
        """Shares this consumer's half of a block of scores."""
        ring = self.kernel.shared.score_ring
        slot = ring.acquire(self.steps_before + step)
        for buffer, values in writes:
            block = Matrix(buffer.at[slot], QUERIES)
            if self.kernel.tiles.shares_keys:
                buffers.write(block.half_of_features(self.consumer).ref, values)
            else:
                buffers.write(block.rows(self.consumer, WARPGROUP_ROWS).ref, values)
        intrinsics.fence_writes()
        plgpu.barrier_arrive(ring.produced.at[slot])

    def _add_to_query(self, step: Array) -> None:
        ring, count = self.kernel.shared.score_ring, self.steps_before + step
        d_query = self._start_query(ring.wait(count)).wait()
        if not self.kernel.tiles.overlaps_query:
            ring.release(count)
        self._query_sums.add(step, d_query)

    def _start_query(self, slot: Array) -> Pending:
        keys, _ = self.kernel.held(self.tiles_before)
        d_scores = Matrix(self.kernel.shared.d_scores.at[slot], QUERIES)
        return matmul.start(d_scores.T, keys.half_of_features(self.consumer))

    @property
    def _query_sums(self) -> query_sums.Unordered:
        return query_sums.of(self.kernel, self.tile, share=self.consumer, warpgroup=self.consumer)

    def _store(self, gradient: Array, placement: Placement, index: int) -> None:
        kernel, tile = self.kernel, self.tile
        if kernel.tiles.shares_keys:
            corner: tuple[Integer, Integer] = (tile.row_block, self.consumer * gradient.shape[1])
        else:
            corner = (tile.row_block * CONSUMERS + self.consumer, 0)
        if kernel.outputs.parts is None:
            target = Head(kernel.outputs.qkv[placement.array], placement, tile.batch, tile.head)
            return kernel.store(gradient, self.consumer, target, *corner)
        row = tile.split * placement.batch + tile.batch
        target = Head.of_matrices(kernel.outputs.parts[index], row, tile.head)
        return ByThreads().store(gradient, None, target, *corner)

    def _owned(self, matrix: Matrix) -> Matrix:
        """The features whose dK or dV this consumer holds."""
        return matrix.half_of_features(self.consumer) if self.kernel.tiles.shares_keys else matrix
