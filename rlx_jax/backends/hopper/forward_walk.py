"""The main loop of the forward and decode kernels' consumers."""

from __future__ import annotations

from dataclasses import dataclass

import jax.numpy as jnp
from jax import Array, lax

from rlx_jax.backends.hopper import buffers, matmul, online
from rlx_jax.backends.hopper.branches import cond, when
from rlx_jax.backends.hopper.buffers import Planes
from rlx_jax.backends.hopper.forward_memory import Shared
from rlx_jax.backends.hopper.intrinsics import Ref
from rlx_jax.backends.hopper.key_stream import KeyStream
from rlx_jax.backends.hopper.matmul import Matrix, Pending
from rlx_jax.backends.hopper.rings import Turns
from rlx_jax.backends.hopper.scores import Scores
from rlx_jax.core import dropout
from rlx_jax.core.integers import Integer
from rlx_jax.core.softmax import RowStatistics

type _Carry = tuple[Array, RowStatistics, Planes]


@dataclass(frozen=True)
class Walk:
    """One consumer's walk over the key blocks of a tile."""

    shared: Shared
    turns: Turns
    scores: Scores
    queries: Ref
    keys: KeyStream
    tiles_before: Array
    steps_before: Array

    def run(self) -> tuple[Array, RowStatistics]:
        """The unnormalised output, and the statistics of its rows."""
        output, seen = cond(self.keys.steps > 0, self._visit, self._skip)
        return output, online.close(seen)

    def _visit(self) -> tuple[Array, RowStatistics]:
        output, seen = self._nothing()
        self.shared.key_ring.wait(self.steps_before)
        self.turns.wait()
        products = self._start_products(0)
        self.turns.hand_on()
        seen, weights, _ = self._softmax(0, products.wait(), seen)

        carry = (output, seen, self._narrow(0, weights))
        output, seen, weights = lax.fori_loop(jnp.int32(1), self.keys.steps, self._step, carry)

        self.shared.queue.ring.release(self.tiles_before)
        output = self._start_output(self.keys.steps - 1, weights, output).wait()
        self.shared.value_ring.release(self.steps_before + self.keys.steps - 1)
        return output, seen

    def _skip(self) -> tuple[Array, RowStatistics]:
        self.shared.queue.ring.release(self.tiles_before)
        return self._nothing()

    def _step(self, step: Array, carry: _Carry) -> _Carry:
        """The softmax of this step runs under the matmul with the values of the step before."""
        output, seen, previous = carry
        self.turns.wait()
        products = self._start_products(step)
        pending = self._start_output(step - 1, previous, output)
        self.turns.hand_on()
        seen, weights, shrink = self._softmax(step, products.wait(later=1), seen)
        output = pending.wait()
        self.shared.value_ring.release(self.steps_before + step - 1)
        return shrink(output), seen, self._narrow(step, weights)

    def _start_products(self, step: Integer) -> Pending:
        shared, dim = self.shared, self.scores.problem.geometry.head_dim
        keys = shared.keys.at[shared.key_ring.slot(self.steps_before + step)]
        return matmul.start(Matrix(self.queries, dim), Matrix(keys, dim).T)

    def _softmax(
        self, step: Integer, products: Array, seen: RowStatistics
    ) -> tuple[RowStatistics, Array, online.Shrink]:
        block, count = self.keys.block_at(step), self.steps_before + step
        self.shared.key_ring.release(count)
        bias = self.shared.take_bias(self.turns.consumer, count)
        logits = self.scores.biased(self.scores.scaled(products), block, bias)
        logits = self.scores.masked(logits, block, self.keys.is_full(step))
        # Compilers move this arithmetic past the next matmul wait, unless a branch stands between.
        seen, weights, shrink = online.absorb(seen, logits, first=isinstance(step, int))
        seen, weights = lax.optimization_barrier((seen, weights))

        @when(step + 1 < self.keys.steps)
        def _() -> None:
            self.shared.key_ring.wait(count + 1)

        return seen, weights, shrink

    def _narrow(self, step: Integer, weights: Array) -> Planes:
        kept = self.scores.kept(self.keys.block_at(step))
        return buffers.to_planes(dropout.drop(weights, kept), self.scores.problem.geometry.dtype)

    def _start_output(self, step: Array, weights: Planes, output: Array) -> Pending:
        stage = self.shared.value_ring.wait(self.steps_before + step)
        return matmul.start(weights, Matrix(self.shared.values.at[stage], output.shape[1]), output)

    def _nothing(self) -> tuple[Array, RowStatistics]:
        return matmul.zeros(self.scores.problem.geometry.value_dim), online.empty()
