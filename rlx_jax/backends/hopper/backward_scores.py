"""The first half of a backward step: a consumer's weights, and the gradient of its scores.

Scores are transposed, with keys as rows, so that both feed the next matmuls from registers.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from rlx_jax.backends.hopper import buffers, intrinsics, matmul, swizzled
from rlx_jax.backends.hopper.backward_memory import Kernel
from rlx_jax.backends.hopper.buffers import Planes
from rlx_jax.backends.hopper.intrinsics import COLUMNS, WARPGROUP_ROWS, Ref
from rlx_jax.backends.hopper.matmul import Matrix, Pending
from rlx_jax.backends.hopper.persistent import Tile
from rlx_jax.backends.hopper.row_terms import (
    DELTA,
    OFFSET,
    SHIFT,
    subtracting,
)
from rlx_jax.backends.hopper.score_sums import ScoreSums
from rlx_jax.backends.hopper.scores import Scores, row_band
from rlx_jax.backends.hopper.tiles import CONSUMERS, QUERIES, Registers
from rlx_jax.core import dropout, score, softmax

# Takes the number of matmuls that were started since the weights were returned.
type ScoreGradient = Callable[[int], Planes]


@dataclass(frozen=True)
class Step:
    """One consumer and one block of queries, which lies in `stage` of the ring."""

    kernel: Kernel
    tile: Tile
    consumer: Array
    step: Array
    stage: Array

    def weights(self, keys: Matrix, values: Matrix) -> tuple[Planes, ScoreGradient]:
        """The weights after dropout, and a function for the gradient of the scaled products."""
        problem, tiles = self.kernel.problem, self.kernel.tiles
        scores, block, lean = self._scores, self._column_block, tiles.registers == Registers.LEAN
        queries, d_outputs = self.kernel.streamed(self.stage)
        has_offset = intrinsics.any_nonzero(self._term_rows.at[OFFSET])
        products = self._start_products(keys, queries, SHIFT if tiles.folds_shift else None)
        start_d_weights = partial(
            self._start_products, values, d_outputs, DELTA if tiles.folds_delta else None
        )
        d_weights = None if lean else start_d_weights()

        capped = scores.scaled(products.wait(later=0 if lean else 1))
        logits = scores.biased(capped, block, self._bias())
        full = self.tile.blocks.is_full(self.kernel.visit(self.tile, self.step))
        logits = scores.masked(
            logits, block, full & ~has_offset, partial(self._without_offset, has_offset)
        )
        exponents = logits.values * (logits.unit * softmax.LOG2_E)
        weights = jnp.exp2(exponents if tiles.folds_shift else exponents - self._term(SHIFT))
        kept = scores.kept(block)
        narrow = buffers.to_planes(dropout.drop(weights, kept), problem.geometry.dtype)

        slope = None if problem.softcap is None else score.softcap_slope(capped)
        if slope is not None and not problem.gradients & {"bias", "alibi_slopes"}:
            # Frees the slope's registers.
            weights, slope = lax.optimization_barrier(weights * slope), None
        if lean:
            narrow = lax.optimization_barrier(narrow)
        pending = d_weights or start_d_weights()

        def score_gradient(later: int) -> Planes:
            d_kept = dropout.drop(pending.wait(later), kept)
            wide = buffers.from_planes(narrow) if lean else weights
            if tiles.folds_delta:
                d_logits = wide * d_kept
            else:
                d_logits = softmax.logit_gradient(wide, d_kept, self._term(DELTA))
            ScoreSums(self.kernel, self.tile, self.consumer).add(self.step, scores, block, d_logits)
            d_products = d_logits if slope is None else d_logits * slope
            return buffers.to_planes(d_products, problem.geometry.dtype)

        return narrow, score_gradient

    @property
    def _number(self) -> Array:
        return self.kernel.number(self.tile, self.step)

    @property
    def _scores(self) -> Scores:
        kernel, tile, tiles = self.kernel, self.tile, self.kernel.tiles
        first_key = tile.row_block * tiles.keys
        first_key += 0 if tiles.shares_keys else self.consumer * WARPGROUP_ROWS
        band = row_band(kernel.problem, kernel.operands, tile.batch, transposed=True)
        place = (tile.batch, kernel.place(tile, self._number).head, first_key)
        return Scores(kernel.problem, kernel.operands, *place, tiles.score_columns, band, True)

    @property
    def _column_block(self) -> Array:
        block = self.kernel.place(self.tile, self._number).block
        return block * CONSUMERS + self.consumer if self.kernel.tiles.shares_keys else block

    @property
    def _columns(self) -> pl.Slice:
        """This consumer's queries within the block."""
        width = self.kernel.tiles.score_columns
        return pl.ds(0 if width == QUERIES else self.consumer * width, width)

    @property
    def _term_slot(self) -> Array:
        return self._number if self.kernel.tiles.resident else self.stage

    @property
    def _term_rows(self) -> Ref:
        return self.kernel.shared.row_terms.at[self._term_slot]

    def _term(self, which: int) -> Array:
        values = plgpu.load(self._term_rows.at[which, self._columns], layout=COLUMNS)
        return self._scores.columns(0).spread(values)

    def _without_offset(self, has_offset: Array, logits: score.Logits) -> score.Logits:
        def subtract() -> Array:
            values = logits.values - self._term(OFFSET)
            if self.kernel.tiles.folds_shift:
                values -= self._term(SHIFT) * (1 / (logits.unit * softmax.LOG2_E))
            return values

        return logits._replace(values=lax.cond(has_offset, subtract, lambda: logits.values))

    def _bias(self) -> Array | None:
        if self.kernel.shared.bias is None:
            return None
        block = self.kernel.shared.bias.at[self.stage, 0, :, self._columns]
        if not self.kernel.tiles.shares_keys:
            pieces = block.shape[0] // CONSUMERS
            block = block.at[pl.ds(self.consumer * pieces, pieces)]
        return intrinsics.widen(swizzled.read_transposed(block))

    def _start_products(self, held: Matrix, streamed: Matrix, term: int | None) -> Pending:
        """Keys by queries, less a term of each query."""
        parts = Matrix(self.kernel.shared.row_parts.at[self._term_slot], QUERIES)
        if self.kernel.tiles.shares_keys:
            streamed = streamed.rows(self.consumer, QUERIES // CONSUMERS)
            parts = parts.half_of_features(self.consumer)
        else:
            held = held.rows(self.consumer, WARPGROUP_ROWS)
        products = matmul.start(held, streamed.T, commit=term is None)
        return (
            products if term is None else matmul.start(subtracting(term), parts, products.registers)
        )
