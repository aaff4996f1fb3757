"""Moves values within vector registers, which hold 8 rows by 128 lanes of 32 bits.

A number for each row is kept as a column: `[rows, 128]`, the same in every lane.
"""

from collections.abc import Iterable
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from rlx_jax.layout.blocks import ALL_ROWS, LANES, HeadBlocks

SUBLANES = 8


def iota(shape: tuple[int, ...], axis: int) -> Array:
    return lax.broadcasted_iota(jnp.int32, shape, axis)


def column(vector: Array) -> Array:
    return jnp.broadcast_to(vector[:, None], (len(vector), LANES))


def across(column: Array, width: int) -> Array:
    return jnp.tile(column, (1, pl.cdiv(width, LANES)))[:, :width]


def row_sums(values: Array) -> Array:
    """As `[1, rows]`."""
    return column(values.sum(1)).T[:1]


def zero_where(condition: Array, values: Array) -> Array:
    """Selects in float32, as chips before v6e have no narrower vector arithmetic."""
    return jnp.where(condition, 0.0, values.astype(jnp.float32)).astype(values.dtype)


def read_head(ref: Any, blocks: HeadBlocks, head: int) -> Array:
    """Loads whole runs of lanes and cuts them in float32: narrower types take only some slices."""
    if blocks.placement.order == "BHSD":
        return ref[head]
    _, lanes = blocks.head(head)
    start, stop = lanes.start // LANES * LANES, pl.cdiv(lanes.stop, LANES) * LANES
    runs = ref[:, start : min(stop, ref.shape[1])]
    if runs.shape[1] == blocks.placement.dim:
        return runs
    return runs.astype(jnp.float32)[:, lanes.start - start : lanes.stop - start].astype(ref.dtype)


def write_heads(ref: Any, heads: Iterable[Array], rows: Any = ALL_ROWS, lost: Any = None) -> None:
    """Fills a block from its heads in float32, likewise with stores of whole runs.

    The ref `lost`, of the same shape, takes what rounding took from them.
    """

    def store(index: tuple, values: Array) -> None:
        ref[index] = values.astype(ref.dtype)
        if lost is not None:  # Read back, since a compiler may cancel a cast and its inverse.
            lost[index] = (values - ref[index].astype(jnp.float32)).astype(lost.dtype)

    if len(ref.shape) == 3:  # BHSD
        for head, values in enumerate(heads):
            store((head, rows), values)
        return
    stored = 0
    unstored: list[Array] = []
    for values in heads:
        joined = jnp.concatenate([*unstored, values], 1)
        width = joined.shape[1]
        whole = width if stored + width == ref.shape[1] else width // LANES * LANES
        if whole:
            store((rows, pl.ds(stored, whole)), joined[:, :whole])
        stored, unstored = stored + whole, [joined[:, whole:]] if whole < width else []
