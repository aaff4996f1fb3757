"""The main loop of the backward kernel.

Scores are transposed, with keys as rows, so that the weights and their gradient feed dV and dK
from registers. Each consumer owns 64 keys. A wide head's dK and dV do not fit that way, so there
both consumers share 64 keys, compute half of the scores each, and own half of the features.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from rlx_jax.backends.hopper import bias, buffers, intrinsics, matmul, swizzled
from rlx_jax.backends.hopper.buffers import Planes
from rlx_jax.backends.hopper.intrinsics import COLUMNS, WARPGROUP_ROWS, Ref
from rlx_jax.backends.hopper.matmul import Matrix, Pending
from rlx_jax.backends.hopper.persistent import Tile
from rlx_jax.backends.hopper.row_terms import DELTA, OFFSET, SHIFT
from rlx_jax.backends.hopper.scores import Scores, row_band, scale_of
from rlx_jax.backends.hopper.transfers import Head
from rlx_jax.core import dropout, score, softmax
from rlx_jax.core.integers import Integer, split
from rlx_jax.layout import Placement

if TYPE_CHECKING:
    from rlx_jax.backends.hopper.backward_kernel import Kernel
    from rlx_jax.backends.hopper.query_sums import QuerySums

type Gradients = tuple[Array, Array]  # dK and dV


def position(tile: Tile, step: Array, group: int) -> tuple[Array, Array]:
    """The query head and the block of queries of a step: last block first, heads fastest."""
    back, member = split(step, group)
    return tile.head * group + member, tile.blocks.stop - 1 - back


@dataclass(frozen=True)
class Walk:
    """One consumer's walk over the query blocks of a tile."""

    kernel: Kernel
    tile: Tile
    consumer: Array
    query_sums: QuerySums
    tiles_before: Array
    loads_before: Array
    steps_before: Array

    @property
    def steps(self) -> Array:
        return (self.tile.blocks.stop - self.tile.blocks.start) * self.kernel.problem.geometry.group

    def run(self) -> None:
        problem, shares_keys = self.kernel.problem, self.kernel.tiles.shares_keys
        zeros = tuple(matmul.zeros(self._owned(matrix).features) for matrix in self._streamed(0))
        d_key, d_value = lax.fori_loop(jnp.int32(0), self.steps, self._step, zeros)
        if not shares_keys:
            pl.when(self.steps > 0)(lambda: self._add_to_query(self.steps - 1))
        self.kernel.shared.queue.ring.release(self.tiles_before)
        gain = dropout.gain(problem.dropout_rate)
        self._store(
            d_key * (scale_of(problem, self.kernel.operands, self.tile.batch) * gain),
            problem.geometry.key,
        )
        self._store(d_value * gain, problem.geometry.value)

    def _step(self, step: Array, gradients: Gradients) -> Gradients:
        tiles, ring = self.kernel.tiles, self.kernel.shared.query_ring
        stage = ring.wait(self.loads_before + step)
        weights, score_gradient = self._weights(step, stage)
        queries, d_outputs = map(self._owned, self._streamed(stage))
        if tiles.shares_keys:
            multiply = self._through_shared_memory
        else:
            multiply = self._around_query if tiles.overlaps_query else self._from_registers
        gradients = multiply(step, gradients, weights, score_gradient, queries, d_outputs)
        ring.release(self.loads_before + step)
        if not (tiles.shares_keys or tiles.overlaps_query):
            pl.when(step > 0)(lambda: self._add_to_query(step - 1))
        return gradients

    def _from_registers(
        self,
        step: Array,
        gradients: Gradients,
        weights: Planes,
        score_gradient: Callable[[int], Planes],
        queries: Matrix,
        d_outputs: Matrix,
    ) -> Gradients:
        """dV and dK, for when a step's dQ is too small to split and consumers take it in turns."""
        d_key, d_value = gradients
        if self.kernel.tiles.spare_registers:
            pending_value = matmul.start(weights, d_outputs, d_value)
            d_scores = score_gradient(1)
        else:
            d_scores = score_gradient(0)
            pending_value = matmul.start(weights, d_outputs, d_value)
        pending_key = matmul.start(d_scores, queries, d_key)
        self._publish(step, (self.kernel.shared.d_scores, d_scores))
        return pending_key.wait(), pending_value.wait()

    def _around_query(
        self,
        step: Array,
        gradients: Gradients,
        weights: Planes,
        score_gradient: Callable[[int], Planes],
        queries: Matrix,
        d_outputs: Matrix,
    ) -> Gradients:
        """dV, half of the dQ of the step before, and dK, under which that dQ is added up."""
        d_key, d_value = gradients
        ring, previous = self.kernel.shared.score_ring, self.steps_before + step - 1
        pending_value = matmul.start(weights, d_outputs, d_value)
        d_scores = score_gradient(1)

        @pl.when(step > 0)
        def _() -> None:
            ring.wait(previous)

        # A matmul cannot start conditionally while others run, so a first step multiplies the
        # slot of the tile before once more, and discards the result.
        pending_query = self._start_query(ring.slot(previous))
        pending_key = matmul.start(d_scores, queries, d_key)
        self._publish(step, (self.kernel.shared.d_scores, d_scores))
        d_query = pending_query.wait(later=1)
        ring.release(previous)
        pl.when(step > 0)(lambda: self.query_sums.add(step - 1, self._position(step - 1), d_query))
        return pending_key.wait(), pending_value.wait()

    def _through_shared_memory(
        self,
        step: Array,
        gradients: Gradients,
        weights: Planes,
        score_gradient: Callable[[int], Planes],
        queries: Matrix,
        d_outputs: Matrix,
    ) -> Gradients:
        """Half of the features of dQ, dV and dK, from both consumers' scores."""
        d_key, d_value = gradients
        shared, count = self.kernel.shared, self.steps_before + step
        self._publish(step, (shared.weights, weights), (shared.d_scores, score_gradient(0)))
        slot = shared.score_ring.wait(count)
        pending_query = self._start_query(slot)
        pending_value = matmul.start(self._published(shared.weights, slot), d_outputs, d_value)
        pending_key = matmul.start(self._published(shared.d_scores, slot), queries, d_key)
        self.query_sums.add(step, self._position(step), pending_query.wait(later=2))
        gradients = pending_key.wait(), pending_value.wait()
        shared.score_ring.release(count)
        return gradients

    def _weights(self, step: Array, stage: Array) -> tuple[Planes, Callable[[int], Planes]]:
        """This consumer's weights after dropout, and a function for the gradient of its scores.

        That function takes the number of matmuls that were started in between.
        """
        problem, tiles = self.kernel.problem, self.kernel.tiles
        head, query_block = self._position(step)
        scores, terms = self._scores(head), self.query_sums.row_terms(stage, head, query_block)
        part = self.consumer if tiles.shares_keys else 0
        block = query_block * (tiles.queries // tiles.score_columns) + part

        def term(which: int) -> Array:
            columns = pl.ds(part * tiles.score_columns, tiles.score_columns)
            return scores.columns(block).spread(
                plgpu.load(terms.at[which, columns], layout=COLUMNS)
            )

        def without_offset(logits: score.Logits) -> score.Logits:
            return logits._replace(values=logits.values - term(OFFSET))

        (keys, values), (queries, d_outputs) = self._held(), self._streamed(stage)
        plain = self.tile.blocks.is_full(query_block) & ~intrinsics.any_nonzero(terms.at[OFFSET])
        products = self._start_products(keys, queries)
        d_weights = None if tiles.lean else self._start_products(values, d_outputs)
        capped = scores.scaled(products.wait(later=0 if tiles.lean else 1))
        logits = scores.masked(
            scores.biased(capped, block, self._bias(stage)), block, plain, without_offset
        )
        weights = jnp.exp2(logits.values * (logits.unit * softmax.LOG2_E) - term(SHIFT))
        kept, bias_sums = scores.kept(block), self.kernel.passed.bias_sums
        narrow = buffers.to_planes(dropout.drop(weights, kept), problem.geometry.dtype)
        slope = None if problem.softcap is None else score.softcap_slope(capped)
        if slope is not None and bias_sums is None:  # Frees the slope's registers.
            weights, slope = lax.optimization_barrier(weights * slope), None
        if tiles.lean:
            narrow = lax.optimization_barrier(narrow)
            weights, d_weights = None, self._start_products(values, d_outputs)
        # Loads queue behind matmuls, so this one goes first unless registers are short.
        delta = term(DELTA) if tiles.spare_registers else None

        def score_gradient(later: int) -> Planes:
            d_kept = dropout.drop(d_weights.wait(later), kept)
            wide = buffers.from_planes(narrow) if weights is None else weights
            d_logits = softmax.logit_gradient(wide, d_kept, term(DELTA) if delta is None else delta)
            if bias_sums is not None:
                staging = self.kernel.shared.staging[2].at[self.consumer]
                bias.add_gradient(bias_sums, scores, block, d_logits, staging)
            return buffers.to_planes(
                d_logits if slope is None else d_logits * slope, problem.geometry.dtype
            )

        return narrow, score_gradient

    def _bias(self, stage: Array) -> Array | None:
        if (biases := self.kernel.shared.bias) is None:
            return None
        block, tiles = biases.at[stage, 0], self.kernel.tiles
        if tiles.shares_keys:
            mine = block.at[:, pl.ds(self.consumer * tiles.score_columns, tiles.score_columns)]
        else:
            pieces = block.shape[0] // tiles.consumers
            mine = block.at[pl.ds(self.consumer * pieces, pieces)]
        return swizzled.read_transposed(mine)

    def _start_products(self, held: Matrix, streamed: Matrix) -> Pending:
        if self.kernel.tiles.shares_keys:
            return matmul.start(
                held, streamed.rows(self.consumer, self.kernel.tiles.score_columns).T
            )
        return matmul.start(held.rows(self.consumer, WARPGROUP_ROWS), streamed.T)

    def _publish(self, step: Array, *writes: tuple[Ref, Planes]) -> None:
        """Shares this consumer's half of a block of scores with the other."""
        ring = self.kernel.shared.score_ring
        slot = ring.acquire(self.steps_before + step)
        for buffer, values in writes:
            block = self._published(buffer, slot)
            if self.kernel.tiles.shares_keys:
                buffers.write(block.half_of_features(self.consumer).ref, values)
            else:
                buffers.write(block.rows(self.consumer, WARPGROUP_ROWS).ref, values)
        intrinsics.fence_writes()
        plgpu.barrier_arrive(ring.produced.at[slot])

    def _add_to_query(self, step: Array) -> None:
        ring, count = self.kernel.shared.score_ring, self.steps_before + step
        slot, place = ring.wait(count), self._position(step)

        def compute() -> None:
            d_query = self._start_query(slot).wait()
            if not self.kernel.tiles.overlaps_query:
                ring.release(count)
            self.query_sums.add(step, place, d_query)

        def leave() -> None:
            ring.release(count)
            self.query_sums.add(step, place, None)

        mine = self.query_sums.is_mine(*place)
        compute() if mine is True else lax.cond(mine, compute, leave)

    def _start_query(self, slot: Array) -> Pending:
        tiles, (keys, _) = self.kernel.tiles, self._held()
        d_scores = self._published(self.kernel.shared.d_scores, slot)
        if tiles.queries > WARPGROUP_ROWS:
            d_scores = d_scores.half_of_features(self.consumer)
        return matmul.start(
            d_scores.T, keys.half_of_features(self.consumer) if tiles.splits_features else keys
        )

    def _store(self, gradient: Array, placement: Placement) -> None:
        tile, staging = self.tile, self.kernel.shared.staging[0].at[self.consumer]
        target = Head(self.kernel.outputs[placement.array], placement, tile.batch, tile.head)
        if self.kernel.tiles.shares_keys:
            self.kernel.mover.store(
                gradient, staging, target, tile.row_block, self.consumer * gradient.shape[1]
            )
        else:
            self.kernel.mover.store(
                gradient,
                staging,
                target,
                tile.row_block * self.kernel.tiles.consumers + self.consumer,
            )

    def _scores(self, head: Integer) -> Scores:
        problem, operands, tiles = self.kernel.problem, self.kernel.operands, self.kernel.tiles
        first_key = self.tile.row_block * tiles.keys
        first_key += 0 if tiles.shares_keys else self.consumer * WARPGROUP_ROWS
        band = row_band(problem, operands, self.tile.batch, transposed=True)
        place = (self.tile.batch, head, first_key)
        return Scores(problem, operands, *place, tiles.score_columns, band, transposed=True)

    def _position(self, step: Array) -> tuple[Array, Array]:
        return position(self.tile, step, self.kernel.problem.geometry.group)

    def _held(self) -> list[Matrix]:
        """K and V."""
        shared = self.kernel.shared
        return self._matrices(shared.keys, shared.values, shared.queue.ring.slot(self.tiles_before))

    def _streamed(self, stage: Integer) -> list[Matrix]:
        """Q and dO."""
        return self._matrices(self.kernel.shared.queries, self.kernel.shared.d_outputs, stage)

    def _matrices(self, like_key: Ref, like_value: Ref, slot: Integer) -> list[Matrix]:
        geometry = self.kernel.problem.geometry
        return [
            Matrix(like_key.at[slot], geometry.head_dim),
            Matrix(like_value.at[slot], geometry.value_dim),
        ]

    def _published(self, buffer: Ref, slot: Array) -> Matrix:
        return Matrix(buffer.at[slot], self.kernel.tiles.queries)

    def _owned(self, matrix: Matrix) -> Matrix:
        """The features whose dK or dV this consumer holds."""
        return matrix.half_of_features(self.consumer) if self.kernel.tiles.shares_keys else matrix
