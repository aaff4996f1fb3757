"""Moves a bias that varies over queries and keys through shared memory."""

from typing import Any

import jax.numpy as jnp
from jax import Array

from rlx_jax.backends.hopper import swizzled
from rlx_jax.backends.hopper.intrinsics import WARPGROUP_ROWS, Ref
from rlx_jax.backends.hopper.transfers import ByCopyEngine, Head, Load
from rlx_jax.core.integers import Integer
from rlx_jax.problem import Operands, Problem

_SWIZZLE = 128


def is_streamed(operands: Operands) -> bool:
    """Any other bias is gathered from global memory as it is needed."""
    bias = operands.bias
    if bias is None or bias.dtype.itemsize not in (2, 4):
        return False
    return bias.shape[2] > 1 and bias.shape[3] * bias.dtype.itemsize % 16 == 0


def is_shared(problem: Problem, operands: Operands) -> bool:
    """Whether several tiles of the backward kernel add to one element of the gradient."""
    geometry, bias = problem.geometry, operands.bias
    if bias is None or "bias" not in problem.gradients or bias.shape[2] == 1:
        return False
    return bias.shape[:2] != (geometry.batch, geometry.num_heads)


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
    source = Head.of_matrices(refs.bias, *plane(problem, refs, batch, head))
    ByCopyEngine().start([Load(block, source, query_block, key_block * block.shape[1])], barrier)


def staging_type(consumers: int, queries: int) -> Any:
    shape = (consumers, 2, queries, WARPGROUP_ROWS // 2)
    return swizzled.scratch(shape, jnp.float32)


def plane(problem: Problem, refs: Operands, batch: Array, head: Integer) -> tuple[Integer, Integer]:
    """Indices into the bias's first two axes."""
    assert problem.bias_rows is not None and refs.bias is not None
    return problem.bias_rows(batch), head if refs.bias.shape[1] > 1 else 0
