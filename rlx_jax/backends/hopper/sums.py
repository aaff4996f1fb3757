"""Float32 sums of 64-row blocks, kept as `[columns / 8, 64, 8]`.

That is the order in which a warp holds an accumulator, so its accesses are contiguous.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from rlx_jax.backends.hopper.intrinsics import STRIP, TILE, WARPGROUP_ROWS, Ref, strips
from rlx_jax.core.integers import Integer, divide

_TMA_ROW = 256
_STRIP_ROWS = WARPGROUP_ROWS * STRIP // _TMA_ROW


def block_type(leading: tuple[int, ...], columns: int) -> Any:
    return plgpu.SMEM((*leading, columns // STRIP, WARPGROUP_ROWS, STRIP), jnp.float32)


def stored_type(leading: tuple[int, ...], columns: int) -> jax.ShapeDtypeStruct:
    """Blocks in global memory."""
    shape = (*leading, pl.cdiv(columns, STRIP) * _STRIP_ROWS, _TMA_ROW)
    return jax.ShapeDtypeStruct(shape, jnp.float32)


def columns(sums: Ref) -> int:
    return sums.shape[-2] // _STRIP_ROWS * STRIP


def read(sums: Ref) -> Array:
    """After the kernel: `[..., rows, columns]`, with the blocks of the last leading axis joined."""
    leading = sums.shape[:-2]
    parts = jax.freeze(sums).reshape(*leading, -1, WARPGROUP_ROWS, STRIP)
    return parts.swapaxes(-2, -3).reshape(*leading[:-1], leading[-1] * WARPGROUP_ROWS, -1)


def add(target: Ref, column: Integer, values: Array, staging: Ref) -> None:
    """Adds atomically to a block in global memory, in several rounds if `staging` is narrower."""
    parts = strips(values)
    for first in range(0, len(parts), staging.shape[0]):
        this_round = parts[first : first + staging.shape[0]]
        plgpu.wait_smem_to_gmem(0, wait_read_only=True)
        for index, strip in enumerate(this_round):
            staging[index] = strip
        plgpu.commit_smem()
        rows = len(this_round) * _STRIP_ROWS
        source = staging.at[: len(this_round)].reshape(rows, _TMA_ROW)
        window = target.at[pl.ds((divide(column, STRIP) + first) * _STRIP_ROWS, rows)]
        plgpu.copy_smem_to_gmem(source, window, reduction_op="add")


def write(block: Ref, values: Array) -> None:
    for index, strip in enumerate(strips(values)):
        block[index] = strip


def load(block: Ref) -> Array:
    parts = [
        plgpu.load(block.at[index], layout=TILE, optimized=False) for index in range(block.shape[0])
    ]
    return jnp.concatenate(parts, axis=1)
