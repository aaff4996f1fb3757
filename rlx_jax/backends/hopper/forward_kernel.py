"""The forward kernel."""

from __future__ import annotations

from functools import partial

import jax
import jax.numpy as jnp
from jax import Array

from rlx_jax.backends.hopper import by_queries, guarded, intrinsics
from rlx_jax.backends.hopper.forward_walk import Walk
from rlx_jax.backends.hopper.intrinsics import ROWS, TILE
from rlx_jax.backends.hopper.order import forward_order
from rlx_jax.backends.hopper.persistent import Source, Tile
from rlx_jax.backends.hopper.rings import Turns
from rlx_jax.backends.hopper.scores import Scores
from rlx_jax.backends.hopper.tiles import ForwardTiles
from rlx_jax.backends.hopper.transfers import Head
from rlx_jax.core import dropout, rounding, softmax
from rlx_jax.core.score import pending_unit
from rlx_jax.core.softmax import RowStatistics, spread
from rlx_jax.devices import Device
from rlx_jax.problem import Operands, Problem, Result


def forward(problem: Problem, operands: Operands, device: Device, tiles: ForwardTiles) -> Result:
    geometry = problem.geometry
    batch, heads, length = geometry.batch, geometry.num_heads, geometry.query_length
    output, floats = geometry.output.stored_shape, partial(jax.ShapeDtypeStruct, dtype=jnp.float32)
    outputs = (
        jax.ShapeDtypeStruct(output, geometry.dtype),
        floats((batch, length, heads)) if problem.return_residual else None,
        floats((batch, heads, 2, length)) if problem.return_statistics else None,
        jax.ShapeDtypeStruct(output, jnp.int8) if problem.return_remainder else None,
    )
    call, order = (problem, operands, device), forward_order(problem, operands, tiles, device.cores)
    return _Kernel.launch("attention_forward", call, tiles, order, None, Result._make(outputs))


class _Kernel(by_queries.Kernel[ForwardTiles, None, Result]):
    def consume(self, source: Source, consumer: Array) -> None:
        problem, shared, turns = self.problem, self.shared, Turns(self.shared.turns, consumer)

        def compute(tile: Tile, count: Array, steps_before: Array) -> None:
            scores, (head, row_block) = self.scores(tile, consumer), self.share(tile, consumer)
            queries = shared.queries.at[shared.queue.ring.slot(count), consumer]

            def visit(own: Tile, first: Array) -> tuple[Array, RowStatistics]:
                return Walk(shared, turns, scores, queries, self.keys(own), count, first).run()

            output = self._finish(scores, *self.walk(tile, turns, steps_before, visit))
            target = Head(self.outputs.output, problem.geometry.output, tile.batch, head)
            self.store(output, consumer, target, row_block)
            if self.outputs.remainder is not None:
                rounded = intrinsics.widen(output.astype(problem.geometry.dtype))
                remainder = rounding.remainder(output, problem.geometry.dtype, rounded)
                rows = target._replace(ref=self.outputs.remainder).whole
                guarded.store(rows, (scores.first_row, 0), remainder, TILE)

        turns.open()
        shared.queue.consume_steps(compute)
        turns.close()

    def _finish(self, scores: Scores, output: Array, seen: RowStatistics) -> Array:
        """Writes what is kept for each row, and returns the normalised output."""
        problem, refs, outputs = self.problem, self.operands, self.outputs
        batch, head, corner = scores.batch, scores.head, [scores.first_row]
        if refs.query_lengths is not None:
            seen = seen.only(scores.rows.indices < scores.band.rows)
        sink = None if refs.sinks is None else refs.sinks[batch, head]
        factor, residual, log2_total = softmax.finish(seen, pending_unit(problem, refs), sink)
        if outputs.residual is not None:
            guarded.store(outputs.residual.at[batch, :, head], corner, residual, ROWS)
        if outputs.statistics is not None:
            for index, statistic in enumerate((seen.maximum, log2_total)):
                guarded.store(outputs.statistics.at[batch, head, index], corner, statistic, ROWS)
        factor *= dropout.gain(problem.dropout_rate)
        return scores.within_length(output * spread(factor, output.shape))
