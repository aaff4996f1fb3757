"""Blocks of one head in shared memory, copied from and to any row.

A block is `[pieces, rows, width]`: the head cut into pieces one swizzle wide. Each piece is one
untiled TMA copy, which fills what lies past the length or the head size with zeros on the way in,
and drops it on the way out.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from rlx_jax.backends.hopper import intrinsics
from rlx_jax.backends.hopper.intrinsics import Ref
from rlx_jax.core.integers import Integer, divide
from rlx_jax.layout import Placement, block_slices, block_spec


def block_type(
    leading: tuple[int, ...],
    rows: int,
    features: int,
    dtype: Any,
    halved: bool = False,
    narrow: bool = False,
) -> Any:
    """Scratch with the widest pieces that pad least. A `halved` block has an even number."""
    parts = 2 if halved else 1
    narrow_pieces = pl.cdiv(features, 32 * parts)
    width = 32 if narrow or narrow_pieces % 2 else 64
    shape = (*leading, parts * narrow_pieces * 32 // width, rows, width)
    return plgpu.SMEM(shape, dtype, transforms=(plgpu.SwizzleTransform(2 * width),))


def copies(*blocks: Ref) -> int:
    """How many arrivals it takes to load one of each of these blocks."""
    return sum(block.shape[-3] for block in blocks)


class Head(NamedTuple):
    """One head of an operand in global memory."""

    ref: Ref
    placement: Placement
    batch: Integer
    head: Integer

    def window(self, row_block: Integer, piece: Integer, shape: tuple[int, ...]) -> Ref:
        spec = block_spec(self.placement, *shape[-2:])
        blocks = jnp.int32(row_block), jnp.int32(piece)  # Only traced slices may overhang.
        return self.ref.at[block_slices(spec, self.batch, self.head, *blocks)]


def load(block: Ref, head: Head, row_block: Integer, barrier: Ref) -> None:
    """Starts one copy a piece. Each arrives at `barrier`."""
    for piece in range(block.shape[0]):
        source = head.window(row_block, piece, block.shape)
        plgpu.copy_gmem_to_smem(source, block.at[piece], barrier)


def store(
    values: Array, staging: Ref, head: Head, row_block: Integer, first_feature: Integer = 0
) -> None:
    """Writes rows of a head through `staging`, in several rounds if that is narrower."""
    staged, _, width = staging.shape
    pieces = range(pl.cdiv(values.shape[1], width))
    for first in pieces[::staged]:
        plgpu.wait_smem_to_gmem(0, wait_read_only=True)
        write(staging, values[:, first * width : (first + staged) * width])
        plgpu.commit_smem()
        for piece in pieces[first : first + staged]:
            target = head.window(row_block, divide(first_feature, width) + piece, staging.shape)
            plgpu.copy_smem_to_gmem(staging.at[piece - first], target)


def write(block: Ref, values: Array) -> None:
    """Registers to shared memory. Features that `values` lacks are written as zeros."""
    width = block.shape[-1]
    values = values.astype(block.dtype)
    if missing := -values.shape[1] % width:
        zeros = plgpu.layout_cast(jnp.zeros((len(values), missing), block.dtype), intrinsics.TILE)
        values = jnp.concatenate([values, zeros], axis=1)
    for piece in range(values.shape[1] // width):
        block[piece] = values[:, piece * width : (piece + 1) * width]


def read(block: Ref) -> Array:
    """Shared memory to registers."""
    pieces = [
        plgpu.load(block.at[piece], layout=intrinsics.TILE) for piece in range(block.shape[0])
    ]
    return jnp.concatenate(pieces, axis=1).astype(jnp.float32)
