"""Moves a bias that varies over queries and keys, and its gradient, through shared memory."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from rlx_jax.backends.hopper import swizzled
from rlx_jax.backends.hopper.intrinsics import STRIP, WARPGROUP_ROWS, Ref, fold
from rlx_jax.backends.hopper.scores import Scores
from rlx_jax.backends.hopper.transfers import ByCopyEngine, Head, Load
from rlx_jax.core.integers import Integer, divide
from rlx_jax.problem import Operands, Problem

_SWIZZLE = 128


def is_streamed(operands: Operands) -> bool:
    """Any other bias is gathered from global memory as it is needed."""
    bias = operands.bias
    if bias is None or bias.dtype.itemsize not in (2, 4):
        return False
    return bias.shape[2] > 1 and bias.shape[3] * bias.dtype.itemsize % 16 == 0


def is_shared(problem: Problem, operands: Operands) -> bool:
    """Whether several steps of the backward kernel add to one element of the gradient."""
    geometry = problem.geometry
    assert operands.bias is not None
    *leading, keys = operands.bias.shape
    return keys == geometry.key_length and leading != [
        geometry.batch,
        geometry.num_heads,
        geometry.query_length,
    ]


def block_type(operands: Operands, stages: int, queries: int, keys: int) -> Any:
    if operands.bias is None or not is_streamed(operands):
        return None
    width = _SWIZZLE // operands.bias.dtype.itemsize
    shape = (stages, 1, keys // width, queries, width)
    return swizzled.scratch(shape, operands.bias.dtype)


def arrivals(block: Ref | None) -> int:
    return 0 if block is None else ByCopyEngine().arrivals(block)


def load(
    problem: Problem,
    refs: Operands,
    block: Ref,
    place: tuple[Array, Integer, Array, Array],
    barrier: Ref,
) -> None:
    """`place` is the batch row, the head, the block of queries and the block of keys."""
    batch, head, query_block, key_block = place
    source = _head(problem, refs.bias, batch, head)
    ByCopyEngine().start([Load(block, source, query_block, key_block * block.shape[1])], barrier)


def staging_type(consumers: int, queries: int) -> Any:
    shape = (consumers, 2, queries, WARPGROUP_ROWS // 2)
    return swizzled.scratch(shape, jnp.float32)


def zero_gradient(bias: Array) -> Ref:
    """Float32 sums. A bias for all queries has a row for each column of a strip."""
    rows, heads, queries, keys = bias.shape
    shape = (rows, heads, STRIP if queries == 1 else queries, pl.cdiv(keys, 4) * 4)
    return jax.new_ref(jnp.zeros(shape, jnp.float32))


def add_gradient(summed: Ref, scores: Scores, block: Array, d_logits: Array, staging: Ref) -> None:
    """Adds a block of transposed scores, in several rounds if `staging` is narrower."""
    problem, refs = scores.problem, scores.refs
    assert refs.bias is not None
    target, (pieces, staged, _) = _head(problem, summed, scores.batch, scores.head), staging.shape
    d_logits = d_logits if refs.bias.shape[2] > 1 else fold(jnp.add, d_logits)
    staged = math.gcd(staged, d_logits.shape[1])
    staging = staging.at[:, :staged]
    for index, first in enumerate(range(0, d_logits.shape[1], staged)):
        plgpu.wait_smem_to_gmem(0, wait_read_only=True)
        swizzled.write_transposed(staging, d_logits[:, first : first + staged])
        plgpu.commit_smem()
        row_block = block * (scores.width // staged) + index if refs.bias.shape[2] > 1 else 0
        for piece in range(pieces):
            window = target.window(
                staging.shape, row_block, divide(scores.first_row, staging.shape[2]) + piece
            )
            plgpu.copy_smem_to_gmem(staging.at[piece], window, reduction_op="add")


def read_gradient(bias: Array, summed: Ref) -> Array:
    gradient = jax.freeze(summed)[..., : bias.shape[3]]
    return gradient.sum(2, keepdims=True) if bias.shape[2] == 1 else gradient


def _head(problem: Problem, ref: Ref, batch: Array, head: Integer) -> Head:
    assert problem.bias_rows is not None
    return Head.of_matrices(ref, problem.bias_rows(batch), head if ref.shape[1] > 1 else 0)
