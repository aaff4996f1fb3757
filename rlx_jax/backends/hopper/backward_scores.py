"""The first half of a backward step: a consumer's weights, and the gradient of its scores.

Scores are transposed, with keys as rows, so that both feed the next matmuls from registers.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from rlx_jax.backends.hopper import buffers, intrinsics, matmul, swizzled
from rlx_jax.backends.hopper.backward_block import Kernel
from rlx_jax.backends.hopper.backward_memory import keeps_slope
from rlx_jax.backends.hopper.branches import cond
from rlx_jax.backends.hopper.buffers import Planes
from rlx_jax.backends.hopper.intrinsics import COLUMNS, WARPGROUP_ROWS, Ref
from rlx_jax.backends.hopper.matmul import Matrix, Pending
from rlx_jax.backends.hopper.persistent import Tile
from rlx_jax.backends.hopper.row_terms import DELTA, OFFSET, SHIFT, subtracting
from rlx_jax.backends.hopper.score_sums import ScoreSums
from rlx_jax.backends.hopper.scores import Scores, row_band
from rlx_jax.backends.hopper.tiles import CONSUMERS, QUERIES
from rlx_jax.core import dropout, score, softmax


@dataclass(frozen=True)
class Step:
    """One consumer and one block of queries, which lies in `stage` of the ring."""

    kernel: Kernel
    tile: Tile
    consumer: Array
    step: Array
    stage: Array
    has_offset: Array

    @classmethod
    def begin(cls, kernel: Kernel, tile: Tile, consumer: Array, step: Array, count: Array) -> Step:
        """Waits for the block, which is the ring's `count`th."""
        stage = kernel.shared.query_ring.wait(count)
        block = cls(kernel, tile, consumer, step, stage, jnp.bool(False))
        return replace(block, has_offset=intrinsics.any_nonzero(block._term_rows.at[OFFSET]))

    def start_products(self, tiles_before: Array) -> Pending:
        keys, queries = self.kernel.held(tiles_before)[0], self.kernel.streamed(self.stage)[0]
        return self._start(keys, queries, SHIFT if self.kernel.tiles.folds_shift else None)

    def start_d_weights(self, tiles_before: Array) -> Pending:
        values, d_outputs = self.kernel.held(tiles_before)[1], self.kernel.streamed(self.stage)[1]
        return self._start(values, d_outputs, DELTA if self.kernel.tiles.folds_delta else None)

    def weights(self, products: Array) -> tuple[Planes, list[Array]]:
        """The weights after dropout, and the factors that `score_gradient` takes."""
        problem, scores, block = self.kernel.problem, self._scores, self._block
        capped = scores.scaled(products)
        logits = scores.biased(capped, block, self._bias())
        full = self.tile.blocks.is_full(self.kernel.visit(self.tile, self.step))
        logits = scores.masked(logits, block, full & ~self.has_offset, self._without_offset)
        exponents = logits.values * (logits.unit * softmax.LOG2_E)
        folded = self.kernel.tiles.folds_shift
        weights = jnp.exp2(exponents if folded else exponents - self._term(SHIFT))
        used = buffers.to_planes(dropout.drop(weights, self._kept), problem.geometry.dtype)
        if problem.softcap is None:
            return used, [weights]
        if keeps_slope(problem):
            return used, [weights, score.softcap_slope(capped)]
        return used, [lax.optimization_barrier(weights * score.softcap_slope(capped))]

    def score_gradient(self, factors: Sequence[Array], d_weights: Array) -> Planes:
        """Of the scaled products."""
        (weights, *slope), d_kept = factors, dropout.drop(d_weights, self._kept)
        if self.kernel.tiles.folds_delta:
            d_logits = weights * d_kept
        else:
            d_logits = softmax.logit_gradient(weights, d_kept, self._term(DELTA))
        sums = ScoreSums(self.kernel, self.tile, self.consumer)
        sums.add(self.step, self._scores, self._block, d_logits)
        d_products = d_logits * slope[0] if slope else d_logits
        return buffers.to_planes(d_products, self.kernel.problem.geometry.dtype)

    @cached_property
    def _kept(self) -> Array | None:
        return self._scores.kept(self._block)

    @property
    def _number(self) -> Array:
        return self.kernel.number(self.tile, self.step)

    @property
    def _scores(self) -> Scores:
        kernel, tile = self.kernel, self.tile
        first_key = kernel.key_block(tile, self.consumer) * WARPGROUP_ROWS
        band = row_band(kernel.problem, kernel.operands, tile.batch, transposed=True)
        place = (tile.batch, kernel.place(tile, self._number).head, first_key)
        return Scores(kernel.problem, kernel.operands, *place, QUERIES, band, True)

    @property
    def _block(self) -> Array:
        return self.kernel.place(self.tile, self._number).block

    @property
    def _term_slot(self) -> Array:
        return self._number if self.kernel.tiles.resident else self.stage

    @property
    def _term_rows(self) -> Ref:
        return self.kernel.shared.row_terms.at[self._term_slot]

    def _term(self, which: int) -> Array:
        values = plgpu.load(self._term_rows.at[which], layout=COLUMNS)
        return self._scores.columns(0).spread(values)

    def _without_offset(self, logits: score.Logits) -> score.Logits:
        def subtract() -> Array:
            values = logits.values - self._term(OFFSET)
            if self.kernel.tiles.folds_shift:
                values -= self._term(SHIFT) * (1 / (logits.unit * softmax.LOG2_E))
            return values

        return logits._replace(values=cond(self.has_offset, subtract, lambda: logits.values))

    def _bias(self) -> Array | None:
        if self.kernel.shared.bias is None:
            return None
        block = self.kernel.shared.bias.at[self.stage, 0]
        if not self.kernel.tiles.shares_keys:
            pieces = block.shape[0] // CONSUMERS
            block = block.at[pl.ds(self.consumer * pieces, pieces)]
        return intrinsics.widen(swizzled.read_transposed(block))

    def _start(self, held: Matrix, streamed: Matrix, term: int | None) -> Pending:
        """Keys by queries, less a term of each query."""
        parts = Matrix(self.kernel.shared.row_parts.at[self._term_slot], QUERIES)
        if not self.kernel.tiles.shares_keys:
            held = held.rows(self.consumer, WARPGROUP_ROWS)
        products = matmul.start(held, streamed.T, commit=term is None)
        return (
            products if term is None else matmul.start(subtracting(term), parts, products.registers)
        )
