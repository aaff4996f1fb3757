"""Streams a bias that varies over queries and keys through shared memory."""

from typing import Any

from jax import Array
from jax.experimental.pallas import mosaic_gpu as plgpu

from rlx_jax.backends.hopper.intrinsics import Ref
from rlx_jax.backends.hopper.transfers import ByCopyEngine, Head, Load
from rlx_jax.core.integers import Integer
from rlx_jax.layout import Placement
from rlx_jax.problem import Operands, Problem

_SWIZZLE = 128


def is_streamed(operands: Operands) -> bool:
    """Any other bias is gathered from global memory as it is needed."""
    bias = operands.bias
    if bias is None or bias.dtype.itemsize not in (2, 4):
        return False
    return bias.shape[2] > 1 and bias.shape[3] * bias.dtype.itemsize % 16 == 0


def block_type(operands: Operands, stages: int, queries: int, keys: int) -> Any:
    if operands.bias is None or not is_streamed(operands):
        return None
    width = _SWIZZLE // operands.bias.dtype.itemsize
    shape = (stages, 1, keys // width, queries, width)
    return plgpu.SMEM(shape, operands.bias.dtype, transforms=(plgpu.SwizzleTransform(_SWIZZLE),))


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
    assert refs.bias is not None and problem.bias_rows is not None
    (rows, heads, queries, keys), (batch, head, query_block, key_block) = refs.bias.shape, place
    placement = Placement("BHSD", rows, heads, queries, keys, stored_heads=heads)
    source = Head(refs.bias, placement, problem.bias_rows(batch), head if heads > 1 else 0)
    ByCopyEngine().start([Load(block, source, query_block, key_block * block.shape[1])], barrier)
