"""dQ on its own: three matmuls a step, in the forward kernel's tiles.

That repeats two of the backward kernel's matmuls, but needs no float32 sum and no pass before or
after it. It leaves the row terms for the backward kernel, which then computes dK and dV alone.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from rlx_jax.backends.hopper import buffers, by_queries, intrinsics, matmul, row_terms
from rlx_jax.backends.hopper.buffers import Planes
from rlx_jax.backends.hopper.forward_memory import Shared
from rlx_jax.backends.hopper.intrinsics import ROWS, Ref
from rlx_jax.backends.hopper.key_stream import KeyStream
from rlx_jax.backends.hopper.matmul import Matrix, Pending
from rlx_jax.backends.hopper.order import forward_order
from rlx_jax.backends.hopper.persistent import Source, Tile
from rlx_jax.backends.hopper.rings import Turns
from rlx_jax.backends.hopper.row_terms import RowTerms, Saved, StoredTerms
from rlx_jax.backends.hopper.scores import Scores, scale_of
from rlx_jax.backends.hopper.tiles import QueryTiles
from rlx_jax.backends.hopper.transfers import Head
from rlx_jax.core import dropout, score, softmax
from rlx_jax.core.integers import Integer
from rlx_jax.core.softmax import spread
from rlx_jax.devices import Device
from rlx_jax.layout import Placement
from rlx_jax.problem import Operands, Problem


class Outputs(NamedTuple):
    # dQ, or a packed gradient with only dQ in it. If the scale has a gradient too, then dQ before
    # the scale and dropout's gain, as `[B,H,S,D]` in float32.
    gradient: Ref
    terms: StoredTerms


def backward(
    problem: Problem, operands: Operands, device: Device, saved: Saved, tiles: QueryTiles
) -> Outputs:
    geometry, call = problem.geometry, (problem, operands, device)
    gradient = jax.ShapeDtypeStruct(operands.qkv[0].shape, geometry.dtype)
    if "scale" in problem.gradients:
        shape = (geometry.batch, geometry.num_heads, geometry.query_length, geometry.head_dim)
        gradient = jax.ShapeDtypeStruct(shape, jnp.float32)
    order = forward_order(problem, operands, tiles, device.cores)
    outputs = Outputs(gradient, StoredTerms.types(geometry))
    return _Kernel.launch("attention_query_backward", call, tiles, order, saved, outputs)


class _Kernel(by_queries.Kernel[QueryTiles, Saved, Outputs]):
    def loaded_rows(self) -> list[tuple[Ref, Ref, Placement]]:
        d_output = (self.shared.d_outputs, self.inputs.d_output, self.problem.geometry.output)
        return [*super().loaded_rows(), d_output]

    def load_rows(self, tile: Tile, slot: Array) -> None:
        super().load_rows(tile, slot)
        for consumer in range(self.tiles.consumers):
            self.inputs.prefetch(self.problem, (tile.batch, *self.share(tile, consumer)))

    def consume(self, source: Source, consumer: Array) -> None:
        problem, shared = self.problem, self.shared

        def compute(tile: Tile, count: Array, steps_before: Array) -> None:
            scores, place = self.scores(tile, consumer), (tile.batch, *self.share(tile, consumer))
            terms = row_terms.compute(problem, self.operands, self.inputs, place)
            self.outputs.terms.write(problem, self.tiles.folds_shift, place, terms)
            slot = shared.queue.ring.slot(count)
            query, d_output = (
                Matrix(blocks.at[slot, consumer], x.dim) for blocks, _, x in self.loaded_rows()
            )

            def visit(own: Tile, first: Array) -> Array:
                keys = self.keys(own)
                return _Walk(shared, consumer, scores, terms, query, d_output, keys, first).run()

            d_query = self.walk(tile, Turns(None, consumer), steps_before, visit)
            shared.queue.ring.release(count)
            self._store(scores.within_length(d_query), consumer, place)

        shared.queue.consume_steps(compute)

    def _store(self, d_query: Array, consumer: Array, place: row_terms.Place) -> None:
        (batch, head, row_block), problem, gradient = place, self.problem, self.outputs.gradient
        if "scale" in problem.gradients:
            return self.mover.store(
                d_query, None, Head.of_matrices(gradient, batch, head), row_block
            )
        d_query *= scale_of(problem, self.operands, batch) * dropout.gain(problem.dropout_rate)
        target = Head(gradient, problem.geometry.query, batch, head)
        return self.store(d_query, consumer, target, row_block)


@dataclass(frozen=True)
class _Walk:
    """One consumer's walk over the key blocks of a tile."""

    shared: Shared
    consumer: Array
    scores: Scores
    terms: RowTerms
    query: Matrix
    d_output: Matrix
    keys: KeyStream
    steps_before: Array

    def run(self) -> Array:
        zeros = matmul.zeros(self.query.features)
        return lax.fori_loop(jnp.int32(0), self.keys.steps, self._step, zeros)

    def _step(self, step: Array, d_query: Array) -> Array:
        shared, count = self.shared, self.steps_before + step
        key = Matrix(shared.keys.at[shared.key_ring.wait(count)], self.query.features)
        value = Matrix(shared.values.at[shared.value_ring.wait(count)], self.d_output.features)
        pending = matmul.start(self.query, key.T), matmul.start(self.d_output, value.T)
        d_query = matmul.start(self._gradient(step, *pending), key, d_query).wait()
        shared.key_ring.release(count)
        return d_query

    def _gradient(self, step: Integer, products: Pending, d_weights: Pending) -> Planes:
        """Of the scaled products."""
        scores, count, block = self.scores, self.steps_before + step, self.keys.block_at(step)
        capped = scores.scaled(products.wait(later=1))
        logits = scores.biased(capped, block, self.shared.take_bias(self.consumer, count))
        shift, delta, offset = (spread(term, logits.values.shape) for term in self.terms)
        plain = ~intrinsics.any_in_warp(self.terms.offset != 0, ROWS) & self.keys.is_full(step)
        logits = scores.masked(logits, block, plain, lambda x: x._replace(values=x.values - offset))
        weights = jnp.exp2(logits.values * (logits.unit * softmax.LOG2_E) - shift)
        if scores.problem.softcap is not None:
            weights *= score.softcap_slope(capped)
        d_kept = dropout.drop(d_weights.wait(), scores.kept(block))
        self.shared.value_ring.release(count)
        d_scores = softmax.logit_gradient(weights, d_kept, delta)
        return buffers.to_planes(d_scores, scores.problem.geometry.dtype)
