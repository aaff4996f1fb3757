"""Adds up the gradient of the scores, in float32, into those of the bias and of ALiBi's slopes.

A bias that varies over the queries has sums of its own shape. Otherwise each head has sums
*by key*, with a row for each column of a strip, which XLA then reduces.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from rlx_jax.backends.hopper import bias, chains, swizzled
from rlx_jax.backends.hopper.backward_block import Kernel
from rlx_jax.backends.hopper.backward_memory import Passed
from rlx_jax.backends.hopper.intrinsics import STRIP, Ref, fold
from rlx_jax.backends.hopper.persistent import Tile
from rlx_jax.backends.hopper.scores import Scores
from rlx_jax.backends.hopper.tiles import CONSUMERS, BackwardTiles
from rlx_jax.backends.hopper.transfers import Head
from rlx_jax.core import dropout
from rlx_jax.core.integers import Integer, divide, divide_up
from rlx_jax.core.score import bias_gradient
from rlx_jax.problem import Operands, Problem


def prepared(problem: Problem, operands: Operands, tiles: BackwardTiles, passed: Passed) -> Passed:
    """With the zeroed sums that the call needs."""
    geometry = problem.geometry
    # Each split has rows of its own.
    by_key = (geometry.batch, geometry.num_heads, STRIP * tiles.splits)

    def zeros(leading: tuple[int, ...]) -> Ref:
        return jax.new_ref(jnp.zeros((*leading, pl.cdiv(geometry.key_length, 4) * 4), jnp.float32))

    if "alibi_slopes" in problem.gradients:
        passed = passed._replace(slope_sums=zeros(by_key))
    if operands.bias is not None and "bias" in problem.gradients:
        shape = operands.bias.shape
        passed = passed._replace(bias_sums=zeros(by_key if shape[2] == 1 else shape[:3]))
    if problem.reproducible_grad and bias.is_shared(problem, operands):
        before = _predecessors(problem, operands)
        progress = chains.counters(
            tiles.splits, pl.cdiv(geometry.key_length, tiles.keys), CONSUMERS, len(before)
        )
        passed = passed._replace(bias_progress=progress, bias_predecessors=jnp.asarray(before))
    return passed


def gradients(problem: Problem, operands: Operands, passed: Passed) -> dict[str, Array]:
    """After the kernel."""

    def read(sums: Ref) -> Array:
        summed = jax.freeze(sums)[..., : problem.geometry.key_length]
        return summed * dropout.gain(problem.dropout_rate)

    found = {}
    if passed.slope_sums is not None:
        found["alibi_slopes"] = read(passed.slope_sums).sum((2, 3))
    if operands.bias is not None and passed.bias_sums is not None:
        summed = read(passed.bias_sums)
        by_key = operands.bias.shape[2] == 1
        found["bias"] = bias_gradient(problem, operands, summed) if by_key else summed
    return found


class ScoreSums(NamedTuple):
    """One consumer during one tile."""

    kernel: Kernel
    tile: Tile
    consumer: Array

    def add(self, step: Array, scores: Scores, block: Array, d_logits: Array) -> None:
        """`d_logits` is transposed, and `block` is its block of queries."""
        kernel, passed, group = self.kernel, self.kernel.passed, self.kernel.problem.geometry.group
        if passed.slope_sums is not None:
            self._add_by_key(
                passed.slope_sums, scores, d_logits * scores.alibi(jnp.float32(1), block)
            )
        if passed.bias_sums is None or kernel.operands.bias is None:
            return
        if kernel.operands.bias.shape[2] == 1:
            return self._add_by_key(passed.bias_sums, scores, d_logits)
        finished = kernel.finished(self.tile, step)
        self._advance(divide_up(finished + 1, group) * group, finished)
        plane = bias.plane(kernel.problem, kernel.operands, scores.batch, scores.head)
        target = Head.of_matrices(passed.bias_sums, *plane)
        return self._add(target, scores, block, d_logits)

    def close(self) -> None:
        self._advance(self.kernel.head_blocks, self.kernel.head_blocks)

    def _advance(self, awaited: Integer, finished: Integer) -> None:
        passed, tile = self.kernel.passed, self.tile
        if passed.bias_progress is not None and passed.bias_predecessors is not None:
            own = tile.batch * self.kernel.problem.geometry.num_kv_heads + tile.head
            progress = passed.bias_progress.at[tile.split, tile.row_block, self.consumer]
            chains.Chain(progress, own, passed.bias_predecessors[own]).advance(awaited, finished)

    def _add_by_key(self, sums: Ref, scores: Scores, values: Array) -> None:
        target = Head.of_matrices(sums, scores.batch, scores.head)
        self._add(target, scores, self.tile.split, fold(jnp.add, values))

    def _add(self, target: Head, scores: Scores, block: Integer, values: Array) -> None:
        """In several rounds if the staging memory is narrower than `values`."""
        staging, width = self.kernel.staging(self.consumer).bias_sums, values.shape[1]
        pieces, staged = staging.shape[0], math.gcd(staging.shape[1], width)
        staging, first_piece = staging.at[:, :staged], divide(scores.first_row, staging.shape[2])
        for index, first in enumerate(range(0, width, staged)):
            # Two additions in flight may land in either order.
            plgpu.wait_smem_to_gmem(0, wait_read_only=not self.kernel.problem.reproducible_grad)
            swizzled.write_transposed(staging, values[:, first : first + staged])
            plgpu.commit_smem()
            row_block = block * (width // staged) + index
            for piece in range(pieces):
                window = target.window(staging.shape, row_block, first_piece + piece)
                plgpu.copy_smem_to_gmem(staging.at[piece], window, reduction_op="add")


def _predecessors(problem: Problem, operands: Operands) -> np.ndarray:
    """For each key head of each batch row, the last one before it with the same bias, or -1."""
    assert problem.bias_rows is not None and operands.bias is not None
    geometry, by_head = problem.geometry, operands.bias.shape[1] > 1
    batch, head = np.divmod(
        np.arange(geometry.batch * geometry.num_kv_heads), geometry.num_kv_heads
    )
    plane = problem.bias_rows(batch) * geometry.num_kv_heads + head * by_head
    order = np.argsort(plane, kind="stable")
    before = np.full(len(plane), -1, np.int32)
    before[order[1:]] = np.where(plane[order[1:]] == plane[order[:-1]], order[:-1], -1)
    return before
