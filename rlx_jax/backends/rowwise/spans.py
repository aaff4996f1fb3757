"""Reads and writes the part of an array that a tile covers, with no padded copy."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from rlx_jax.core import pages
from rlx_jax.core.integers import Integer, minimum
from rlx_jax.layout import Layout, Placement
from rlx_jax.layout.geometry import in_order


class Span(NamedTuple):
    """A block of one axis. A last block that would overhang moves back over its neighbour."""

    start: Integer
    size: int
    owned_from: Integer | None = None  # Earlier indices are the neighbour's. None if none can be.

    @classmethod
    def block(cls, index: Integer, size: int, length: int) -> Span:
        if size == length:
            return cls(0, size)
        if length % size == 0:
            return cls(index * size, size)
        return cls(minimum(index * size, length - size), size, index * size)

    def moved(self, offset: int = 0, factor: int = 1) -> Span:
        """The same block once index `i` has become the `factor` from `(i + offset) * factor`."""
        owned_from = None if self.owned_from is None else (self.owned_from + offset) * factor
        return Span((self.start + offset) * factor, self.size * factor, owned_from)

    def indices(self, axis: int = 0, rank: int = 1) -> Array:
        shape = [self.size if other == axis else 1 for other in range(rank)]
        return lax.broadcasted_iota(jnp.int32, shape, axis) + self.start

    def owned(self, axis: int, rank: int) -> Array | None:
        return None if self.owned_from is None else self.indices(axis, rank) >= self.owned_from


type Spans = Sequence[Span | None]  # One for each leading axis; None takes all of it.


def take(array: Array, spans: Spans, rows: Layout | None = None) -> Array:
    """Axes of size 1 broadcast. `rows` maps the first span to the array's first axis."""
    starts, sizes = _window(array, spans)
    if (picked := _picked_rows(array, spans, rows)) is None:
        return lax.dynamic_slice(array, starts, sizes, allow_negative_indices=False)
    return jax.vmap(lambda row: lax.dynamic_slice(array, [row, *starts[1:]], [1, *sizes[1:]])[0])(
        picked
    )


def put(array: Array, spans: Spans, values: Array) -> Array:
    """Overwrites what the spans own."""
    values = values.astype(array.dtype)
    owned = all_of(*(span.owned(axis, array.ndim) for axis, span in enumerate(spans) if span))
    if owned is not None:
        values = jnp.where(owned, values, take(array, spans))
    starts, _ = _window(array, spans)
    return lax.dynamic_update_slice(array, values, starts, allow_negative_indices=False)


def add(array: Array, spans: Spans, values: Array, rows: Layout | None = None) -> Array:
    """The transpose of `take`. `values` must be zero where the spans are not the owner."""
    starts, _ = _window(array, spans)
    broadcast = [axis for axis, size in enumerate(array.shape) if size == 1]
    values = values.sum(broadcast, keepdims=True).astype(array.dtype)
    if (picked := _picked_rows(array, spans, rows)) is None:
        total = take(array, spans) + values
        return lax.dynamic_update_slice(array, total, starts, allow_negative_indices=False)
    axes = tuple(range(array.ndim))
    corners = jnp.stack(jnp.broadcast_arrays(picked, *starts[1:]), axis=1)
    return lax.scatter_add(
        array, corners, values, lax.ScatterDimensionNumbers(axes[1:], (0,), axes)
    )


def buffer_dtype(dtype: np.dtype) -> np.dtype:
    """For a result that a loop fills. XLA would convert all of a float8 array at every update."""
    return np.dtype(dtype if np.dtype(dtype).itemsize > 1 else jnp.float32)


class HeadBlock(NamedTuple):
    """Where a block `[batch, heads, positions, dim]` of Q, K, V or the output is stored."""

    placement: Placement
    batch: Span
    heads: Span
    positions: Span

    def read(self, array: Array) -> Array:
        return self._reorder(take(array, self._spans))

    def read_pages(self, pool: Array, page_table: Array) -> Array:
        """Gathers key by key, so that a block need not start or end with a page."""
        keys = self.positions.indices(1, 2)
        page, slot = pages.locate(take(page_table, [self.batch]), keys, pool.shape[1])
        corners = jnp.stack([page, slot, jnp.full_like(page, self.heads.start)], axis=-1)
        axes = lax.GatherDimensionNumbers((2, 3), (0, 1), (0, 1, 2))
        sizes = (1, 1, self.heads.size, pool.shape[3])
        return self._reorder(lax.gather(pool, corners, axes, sizes, mode="clip"))

    def write(self, array: Array, block: Array) -> Array:
        return put(array, self._spans, self._reorder(block))

    def add_to(self, array: Array, block: Array) -> Array:
        return add(array, self._spans, self._reorder(block))

    def _reorder(self, block: Array) -> Array:
        return block.swapaxes(1, 2) if self.placement.order == "BSHD" else block

    @property
    def _spans(self) -> Spans:
        heads = self.heads.moved(self.placement.first_head)
        return in_order(self.placement.order, self.batch, heads, self.positions, None)


def all_of(*conditions: Array | None) -> Array | None:
    """The conjunction, where None is a condition known to hold."""
    result = None
    for condition in conditions:
        if condition is not None:
            result = condition if result is None else result & condition
    return result


def zero_unless(condition: Array | None, values: Array) -> Array:
    return values if condition is None else jnp.where(condition, values, jnp.zeros_like(values))


def is_gathered(array: Array, rows: Layout | None) -> bool:
    """Whether the first axis is neither the batch nor broadcast, as happens under `vmap`."""
    return rows is not None and array.shape[0] not in (1, rows.size)


def _picked_rows(array: Array, spans: Spans, rows: Layout | None) -> Array | None:
    if rows is None or spans[0] is None or not is_gathered(array, rows):
        return None
    return rows(spans[0].indices())


def _window(array: Array, spans: Spans) -> tuple[list[Array], list[int]]:
    padded = [*spans, *[None] * (array.ndim - len(spans))]
    covered = [
        Span(0, size) if span is None or size == 1 else span
        for span, size in zip(padded, array.shape, strict=True)
    ]
    return [jnp.int32(span.start) for span in covered], [span.size for span in covered]
