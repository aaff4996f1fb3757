"""A call's block schedule, to print or draw. It reads calls, so `layout` does not import it."""

from dataclasses import dataclass
from typing import Any, Unpack

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from rlx_jax.attention import describe_separate, run_compiled
from rlx_jax.core.integers import divide_up
from rlx_jax.core.mask import visible_band
from rlx_jax.core.schedule import (
    Blocks,
    band_blocks,
    mask_summary,
    segment_blocks,
    visits,
)
from rlx_jax.layout.grid import Cell, Drawable, Grid
from rlx_jax.options import Options

_SKIPPED, _PARTIAL, _FULL = Cell(".", "#f0f0f0"), Cell("/", "#fdbf6f"), Cell("#", "#6baed6")


@dataclass(frozen=True, eq=False)
class BlockSchedule(Drawable):
    """Which blocks of scores are computed. Both arrays are `[query blocks, key blocks]`."""

    block: tuple[int, int]
    visited: np.ndarray
    full: np.ndarray  # Visited, and with no need for a mask.

    def grid(self) -> Grid:
        def cell(row: int, column: int) -> Cell:
            if not self.visited[row, column]:
                return _SKIPPED
            return _FULL if self.full[row, column] else _PARTIAL

        title = (
            f"blocks of {self.block[0]} queries x {self.block[1]} keys\n"
            f"{self.full.sum()} full (#), {(self.visited & ~self.full).sum()} partly masked (/), "
            f"{(~self.visited).sum()} skipped (.)"
        )
        rows, columns = self.visited.shape
        return Grid(title, ("query block", "key block"), (rows, columns), cell)


def block_schedule(
    query: Any,
    key: Any,
    value: Any,
    bias: Any = None,
    mask: ArrayLike | None = None,
    *,
    block: tuple[int, int] = (128, 128),
    batch: int = 0,
    head: int = 0,
    **options: Unpack[Options],
) -> BlockSchedule:
    """The forward schedule of one head of one batch row of a `dot_product_attention` call.

    The query, key, value and bias may be `jax.ShapeDtypeStruct`s. `block` is the queries and the
    keys of a block; `explain` says which a device would use.
    """
    if np.shape(block) != (2,) or not all(isinstance(side, int) and side > 0 for side in block):
        raise ValueError(f"block must be two positive ints, (queries, keys), got {block}")
    types = jax.tree.map(
        lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), (query, key, value, bias)
    )
    arrays = run_compiled(_blocks, (mask,), (types, tuple(block), batch, head), options)
    return BlockSchedule(block, *map(np.asarray, arrays))


def _blocks(
    mask: Any, types: tuple, block: tuple[int, int], batch: int, head: int, options: Options
) -> tuple[Array, Array]:
    query, key, value, bias = jax.tree.map(jnp.zeros_like, types)
    _, problem, operands = describe_separate(query, key, value, bias, mask, options)
    geometry = problem.geometry
    if not (0 <= batch < geometry.batch and 0 <= head < geometry.num_heads):
        raise IndexError(
            f"batch={batch} and head={head} must index {geometry.batch} batch rows and "
            f"{geometry.num_heads} heads"
        )
    rows, columns = (
        jnp.arange(divide_up(length, side), dtype=jnp.int32)
        for length, side in zip((geometry.query_length, geometry.key_length), block, strict=True)
    )
    shape = (len(rows), len(columns))
    if 0 in shape:
        return jnp.zeros(shape, bool), jnp.zeros(shape, bool)
    blocks = band_blocks(visible_band(problem, operands, batch), rows, *block)
    if ids := operands.segments:
        by_segment = segment_blocks(*ids, *block)
        blocks = blocks.intersect(Blocks(*(x[batch] for x in by_segment)))
    blocks = Blocks(*(jnp.broadcast_to(x, rows.shape)[:, None] for x in blocks))
    visited = (blocks.start <= columns[None]) & (columns[None] < blocks.stop)
    full = blocks.is_full(columns[None])
    if operands.mask is None:
        return visited, full
    summary = mask_summary(operands.mask, *block)
    some, every = (jnp.broadcast_to(x[batch % len(x), head % x.shape[1]], shape) for x in summary)
    return visited & some, full & _unmasked(some, every)


def _unmasked(some: Array, every: Array) -> Array:
    """The kernels leave out a mask's empty blocks, and spare one run of the others the mask."""
    blocks, before, _ = visits(some, every)
    return some & Blocks(*(x[:, None] for x in blocks)).is_full(before[:, :-1])
