"""Blocks of one head in shared memory, as the tensor cores read them.

A block is `[planes, pieces, rows, width]`: the head cut into pieces one swizzle wide, with zeros
past its last feature. 16-bit data has one plane. Float32 has two, of bfloat16, that add up to it:
they keep all of its range and 16 bits of each value, where TF32 keeps 11.
"""

from collections.abc import Sequence
from functools import reduce
from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from rlx_jax.backends.hopper import swizzled
from rlx_jax.backends.hopper.intrinsics import TILE, Ref, widen

type Planes = tuple[Array, ...]


def plane_count(dtype: Any) -> int:
    return 2 if dtype == jnp.float32 else 1


def piece_width(features: int) -> int:
    """The widest that pads least."""
    return 32 if pl.cdiv(features, 32) % 2 else 64


def block_type(
    leading: tuple[int, ...],
    rows: int,
    features: int,
    dtype: Any,
    halved: bool = False,
    narrow: bool = False,
) -> Any:
    """Scratch for blocks. A `halved` one has an even number of pieces."""
    parts = 2 if halved else 1
    part = pl.cdiv(features, parts)
    width = 32 if narrow else piece_width(part)
    shape = (*leading, plane_count(dtype), parts * pl.cdiv(part, width), rows, width)
    dtype = jnp.bfloat16 if dtype == jnp.float32 else dtype
    return swizzled.scratch(shape, dtype)


def to_planes(values: Array, dtype: Any, layout: Any = TILE) -> Planes:
    """`values` as the tensor cores take data of `dtype`."""
    if dtype != jnp.float32:
        return (values.astype(dtype),)
    high = values.astype(jnp.bfloat16)
    return high, (values - widen(high, layout)).astype(jnp.bfloat16)


def from_planes(planes: Sequence[Array]) -> Array:
    return reduce(jnp.add, map(widen, planes))


def write(block: Ref, planes: Planes) -> None:
    """Registers to shared memory. Features that the planes lack are written as zeros."""
    width = block.shape[-1]
    for plane, values in enumerate(planes):
        if missing := -values.shape[1] % width:
            zeros = plgpu.layout_cast(jnp.zeros((len(values), missing), values.dtype), TILE)
            values = jnp.concatenate([values, zeros], axis=1)
        for piece in range(values.shape[1] // width):
            block[plane, piece] = values[:, piece * width : (piece + 1) * width]


def read(block: Ref, layout: Any = TILE) -> Planes:
    """Shared memory to registers."""

    def plane(index: int) -> Array:
        pieces = (block.at[index, piece] for piece in range(block.shape[1]))
        return jnp.concatenate(
            [plgpu.load(x, layout=layout, optimized=False) for x in pieces], axis=1
        )

    return tuple(map(plane, range(block.shape[0])))
