"""Float32 sums of 64-row blocks, kept as `[columns / 8, 64, 8]`.

That is the order in which a warp holds an accumulator, so its accesses are contiguous.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental.pallas import mosaic_gpu as plgpu

from rlx_jax.backends.hopper.intrinsics import STRIP, TILE, WARPGROUP_ROWS, Ref, strips

_TMA_ROW = 256


def block_type(leading: tuple[int, ...], columns: int) -> Any:
    return plgpu.SMEM((*leading, columns // STRIP, WARPGROUP_ROWS, STRIP), jnp.float32)


def zeros(leading: tuple[int, ...], columns: int) -> Ref:
    """Blocks in global memory, for `add`."""
    shape = (*leading, columns * WARPGROUP_ROWS // _TMA_ROW, _TMA_ROW)
    return jax.new_ref(jnp.zeros(shape, jnp.float32))


def read(sums: Ref) -> Array:
    """After the kernel: `[..., 64, columns]`."""
    leading = sums.shape[:-2]
    parts = jax.freeze(sums).reshape(*leading, -1, WARPGROUP_ROWS, STRIP)
    return parts.swapaxes(-2, -3).reshape(*leading, WARPGROUP_ROWS, -1)


def add(target: Ref, values: Array, staging: Ref) -> None:
    """Adds atomically to a block in global memory, in several rounds if `staging` is narrower."""
    parts = strips(values)
    rows = WARPGROUP_ROWS * STRIP // _TMA_ROW
    for first in range(0, len(parts), staging.shape[0]):
        this_round = parts[first : first + staging.shape[0]]
        plgpu.wait_smem_to_gmem(0, wait_read_only=True)
        for index, strip in enumerate(this_round):
            staging[index] = strip
        plgpu.commit_smem()
        source = staging.at[: len(this_round)].reshape(len(this_round) * rows, _TMA_ROW)
        window = target.at[first * rows : (first + len(this_round)) * rows]
        plgpu.copy_smem_to_gmem(source, window, reduction_op="add")


def write(block: Ref, values: Array) -> None:
    for index, strip in enumerate(strips(values)):
        block[index] = strip


def load(block: Ref) -> Array:
    parts = [
        plgpu.load(block.at[index], layout=TILE, optimized=False) for index in range(block.shape[0])
    ]
    return jnp.concatenate(parts, axis=1)
