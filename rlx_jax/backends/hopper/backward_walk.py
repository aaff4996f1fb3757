"""The main loop of the backward kernel's consumers, each of which holds dK and dV of 64 keys."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental.pallas import mosaic_gpu as plgpu

from rlx_jax.backends.hopper import buffers, intrinsics, matmul, query_sums
from rlx_jax.backends.hopper.backward_block import Kernel
from rlx_jax.backends.hopper.backward_scores import Step
from rlx_jax.backends.hopper.branches import cond, when
from rlx_jax.backends.hopper.buffers import Planes
from rlx_jax.backends.hopper.intrinsics import WARPGROUP_ROWS
from rlx_jax.backends.hopper.matmul import Matrix, Pending
from rlx_jax.backends.hopper.persistent import Tile
from rlx_jax.backends.hopper.score_sums import ScoreSums
from rlx_jax.backends.hopper.scores import row_blocks
from rlx_jax.backends.hopper.tiles import QUERIES, Registers


class Gradient(NamedTuple):
    """dK or dV so far, and what this step's scores multiply to add to it: Q or dO."""

    total: Array
    streamed: Matrix

    def start(self, scores: Planes) -> Pending:
        return matmul.start(scores, self.streamed, self.total)


type Totals = tuple[Array, Array]  # dK and dV
# Takes the number of matmuls that were started since the weights were returned.
type ScoreGradient = Callable[[int], Planes]


@dataclass(frozen=True)
class Walk:
    """One consumer's walk over the query blocks of a tile."""

    kernel: Kernel
    tile: Tile
    consumer: Array
    tiles_before: Array
    steps_before: Array
    scores_before: Array

    def run(self) -> None:
        kernel, steps = self.kernel, self.kernel.steps(self.tile)
        zeros = tuple(matmul.zeros(matrix.features) for matrix in kernel.streamed(0))
        d_key, d_value = lax.fori_loop(jnp.int32(0), steps, self._step_if_seen(), zeros)
        if kernel.tiles.query_lags:
            when(steps > 0)(lambda: self._add_to_query(steps - 1))
        kernel.shared.queue.ring.release(self.tiles_before)
        ScoreSums(kernel, self.tile, self.consumer).close()
        kernel.store_keys(d_key, self.tile, self.consumer, is_key=True)
        kernel.store_keys(d_value, self.tile, self.consumer, is_key=False)

    def _step_if_seen(self) -> Callable[[Array, Totals], Totals]:
        """`_step`, but a block that only the other consumer's keys see is let pass."""
        kernel, tile, ring = self.kernel, self.tile, self.kernel.shared.query_ring
        if not kernel.tiles.skips:
            return self._step
        row_block, shape = kernel.key_block(tile, self.consumer), (WARPGROUP_ROWS, QUERIES)
        own = row_blocks(kernel.problem, kernel.operands, tile.batch, row_block, shape, True)

        def let_pass(step: Array, totals: Totals) -> Totals:
            ring.wait(self.steps_before + step)
            ring.release(self.steps_before + step)
            if kernel.tiles.sums_query:
                zeros = buffers.to_planes(matmul.zeros(QUERIES), kernel.problem.geometry.dtype)
                self._publish(step, zeros)
            return totals

        def step_if_seen(step: Array, totals: Totals) -> Totals:
            block = kernel.place(tile, kernel.number(tile, step)).block
            seen = (own.start <= block) & (block < own.stop)
            return cond(seen, self._step, let_pass, step, totals)

        return step_if_seen

    def _step(self, step: Array, totals: Totals) -> Totals:
        kernel, tiles, ring = self.kernel, self.kernel.tiles, self.kernel.shared.query_ring
        block = Step.begin(kernel, self.tile, self.consumer, step, self.steps_before + step)
        weights, score_gradient = self._weights(block)
        key, value = map(Gradient, totals, kernel.streamed(block.stage))
        multiply = self._around_query if tiles.overlaps_query else self._from_registers
        totals = multiply(step, weights, score_gradient, key, value)
        ring.release(self.steps_before + step)
        if tiles.query_lags and not tiles.overlaps_query:
            when(step > 0)(lambda: self._add_to_query(step - 1))
        return totals

    def _weights(self, block: Step) -> tuple[Planes, ScoreGradient]:
        """The weights after dropout, with their gradient on its way."""
        products = block.start_products(self.tiles_before)
        if self.kernel.tiles.registers == Registers.LEAN:
            used = lax.optimization_barrier(block.weights(products.wait())[0])
            pending = block.start_d_weights(self.tiles_before)

            def from_rounded(later: int) -> Planes:
                d_weights = pending.wait(later)
                return block.score_gradient([buffers.from_planes(used)], d_weights)

            return used, from_rounded
        pending = block.start_d_weights(self.tiles_before)
        used, factors = block.weights(products.wait(later=1))
        return used, lambda later: block.score_gradient(factors, pending.wait(later))

    def _from_registers(
        self,
        step: Array,
        weights: Planes,
        score_gradient: ScoreGradient,
        key: Gradient,
        value: Gradient,
    ) -> Totals:
        """dV and dK."""
        early = value.start(weights) if self.kernel.tiles.registers == Registers.SPARE else None
        d_scores = score_gradient(int(early is not None))
        pending_value, pending_key = early or value.start(weights), key.start(d_scores)
        if self.kernel.tiles.sums_query:
            self._publish(step, d_scores)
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
        ring, previous = self.kernel.shared.score_ring, self.scores_before + step - 1
        pending_value = value.start(weights)
        d_scores = score_gradient(1)

        @when(step > 0)
        def _() -> None:
            ring.wait(previous)

        # A matmul cannot start conditionally while others run, so a first step multiplies the
        # slot of the tile before once more, and discards the result.
        pending_query = self._start_query(ring.slot(previous))
        pending_key = key.start(d_scores)
        self._publish(step, d_scores)
        d_query = pending_query.wait(later=1)
        ring.release(previous)
        when(step > 0)(lambda: self._query_sums.add(step - 1, d_query))
        return pending_key.wait(), pending_value.wait()

    def _publish(self, step: Array, d_scores: Planes) -> None:
        """Shares this consumer's half of a block of the scores' gradient."""
        ring = self.kernel.shared.score_ring
        slot = ring.acquire(self.scores_before + step)
        buffers.write(self.kernel.scores(slot).rows(self.consumer, WARPGROUP_ROWS).ref, d_scores)
        intrinsics.fence_writes()
        plgpu.barrier_arrive(ring.produced.at[slot])

    def _add_to_query(self, step: Array) -> None:
        ring, count = self.kernel.shared.score_ring, self.scores_before + step
        d_query = self._start_query(ring.wait(count)).wait()
        if not self.kernel.tiles.overlaps_query:
            ring.release(count)
        self._query_sums.add(step, d_query)

    def _start_query(self, slot: Array) -> Pending:
        keys, _ = self.kernel.held(self.tiles_before)
        return matmul.start(self.kernel.scores(slot).T, keys.half_of_features(self.consumer))

    @property
    def _query_sums(self) -> query_sums.QuerySums:
        return query_sums.of(self.kernel, self.tile, share=self.consumer, warpgroup=self.consumer)
