"""A cache whose sequences take pages from one pool."""

from dataclasses import dataclass, field, replace
from functools import partial
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike, DTypeLike
from jaxtyping import Int32

from rlx_jax import indices
from rlx_jax.cache.arrays import (
    checked_storage,
    empty_storage,
    initial_state,
    keeping_sharding,
    scatter,
    scatter_steps,
)
from rlx_jax.cache.base import Cache
from rlx_jax.core import pages
from rlx_jax.core.integers import divide_up

NO_PAGE = -1
# Up to this batch, comparing all pairs of rows launches fewer GPU kernels than sorting them.
_PAIRWISE_BATCH = 512


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class PagedKVCache(Cache):
    """`key` and `value` are pools `[num_pages,page_size,Hkv,D]`.

    Token `j` of sequence `b` lies in page `page_table[b, j // page_size]`; -1 is no page.
    """

    page_table: Int32[Array, "batch entries"]
    # A stack: its first `num_free_pages` are unused. None if the user manages the table.
    free_pages: Int32[Array, " pages"] | None
    _capacity: int = field(metadata={"static": True})

    @classmethod
    def create(
        cls,
        batch: int,
        capacity: int,
        num_kv_heads: int,
        head_dim: int,
        dtype: DTypeLike,
        page_size: int = 16,
        num_pages: int | None = None,
        *,
        value_dim: int | None = None,
    ) -> Self:
        """An empty cache that takes and frees pages itself. By default all sequences can fill."""
        indices.check_sizes(batch=batch, capacity=capacity, page_size=page_size)
        entries = divide_up(int(capacity), int(page_size))
        num_pages = batch * entries if num_pages is None else num_pages
        indices.check_sizes(num_pages=num_pages)
        storage = empty_storage((num_pages, page_size), num_kv_heads, head_dim, value_dim, dtype)
        table, lengths = np.full((batch, entries), NO_PAGE), np.zeros(batch, np.int32)
        return replace(
            cls.from_arrays(*storage, table, lengths),
            free_pages=jnp.arange(num_pages - 1, -1, -1, dtype=jnp.int32),
            _capacity=int(capacity),
        )

    @classmethod
    def from_arrays(
        cls, key: ArrayLike, value: ArrayLike, page_table: ArrayLike, lengths: ArrayLike
    ) -> Self:
        """A cache over existing pools, with a `[B,entries]` table that it never changes.

        Sequences may share the pages that they only read. Entries past a length may be -1. Any
        other page outside the pool raises, or if it is traced marks its sequence `overflowed`.
        """
        key, value = checked_storage(key, value, "[num_pages,page_size,Hkv,D]")
        table = indices.integers("page_table", page_table, "[B,entries]", (None, None))
        (batch, entries), (num_pages, page_size) = table.shape, key.shape[:2]
        indices.check_sizes(**{"each axis of page_table": min(batch, entries)})
        indices.check_range("page_table", table, NO_PAGE, num_pages - 1, "the pool's last page")
        state = initial_state(lengths, batch, entries * page_size)
        if not indices.is_traced((table, lengths)):
            used = table[np.arange(entries) * page_size < np.asarray(lengths)[:, None]]
            indices.check_range("page_table within the lengths", used, 0, num_pages - 1, "the pool")
        cache = cls(
            key,
            value,
            **state,
            page_table=jnp.array(table, jnp.int32),
            free_pages=None,
            _capacity=entries * page_size,
        )
        used = np.arange(entries, dtype=np.int32)[None] < cache._pages_for(cache.lengths)[:, None]
        missing = used & ~cache._in_pool(cache.page_table)
        return replace(cache, overflowed=cache.overflowed | missing.any(1))

    @property
    def capacity(self) -> int:
        return self._capacity

    @property
    def num_pages(self) -> int:
        return self.key.shape[0]

    @property
    def page_size(self) -> int:
        return self.key.shape[1]

    @property
    def num_free_pages(self) -> Int32[Array, ""] | None:
        """None if the user manages the table."""
        if self.free_pages is None:
            return None
        return self.num_pages - self._pages_for(self.lengths).sum(dtype=jnp.int32)

    def _locate(self, positions: Array) -> tuple[Array, Array]:
        return pages.locate(self.page_table, positions, self.page_size)

    def _written(self, stored: Array, positions: Array, wanted: Array, chunk: Array) -> Array:
        return scatter(stored, self._locate(positions), wanted, chunk)

    def _grown(self, counts: Array, width: int) -> Self:
        refused = self._refuses(counts, width)
        lengths = self.lengths + jnp.where(refused, 0, counts)
        # The barriers keep reads of the table and of other rows out of the update in place.
        if self.free_pages is None:
            refused |= lax.optimization_barrier(self._lacks_pages(lengths, width))
            return self._counted(counts, width, refused)
        held = self._pages_for(self.lengths)
        wanted = self._pages_for(lengths) - held
        left = self.num_pages - lax.optimization_barrier(_used_after_each(held, wanted))
        cache = self._counted(counts, width, refused | (left < 0))

        start, stop = map(self._pages_for, cache._last_chunk())
        nth = scatter_steps(self.batch, divide_up(width, self.page_size))
        taken = jnp.take(self.free_pages, left[:, None] + nth, mode="clip")
        table = jax.vmap(scatter)(self.page_table, (stop - 1 - nth,), nth < stop - start, taken)
        return replace(cache, page_table=table)

    def _lacks_pages(self, lengths: Array, width: int) -> Array:
        """Whether the table names no page for some new token before `lengths`."""
        start, stop = self.lengths[:, None], lengths[:, None]
        step = jnp.arange(divide_up(width - 1, self.page_size) + 1, dtype=jnp.int32)[None]
        page, _ = self._locate(jnp.minimum(start + step * self.page_size, stop - 1))
        return ((start < stop) & ~self._in_pool(page)).any(1)

    def _shortened(self, lengths: Array) -> Self:
        cache = super()._shortened(lengths)
        if self.free_pages is None:
            return cache
        counts = self._pages_for(self.lengths), self._pages_for(lengths)
        table, free_pages = _give_back((self.page_table, self.free_pages), *counts)
        return replace(cache, page_table=table, free_pages=free_pages)

    def _pages_for(self, lengths: Array) -> Array:
        return divide_up(lengths, self.page_size)

    def _check_append(self, counts: np.ndarray, refused: np.ndarray) -> None:
        super()._check_append(counts, refused)
        if self.free_pages is not None:
            return
        table, start = np.asarray(self.page_table), np.asarray(self.lengths)[:, None]
        first = np.arange(table.shape[1]) * self.page_size
        used = first < start + counts[:, None]
        written = used & (first + self.page_size > start) & (counts[:, None] > 0)
        named, uses = np.unique(table[used], return_counts=True)
        for row, entry in np.argwhere(written & np.isin(table, named[uses > 1])):
            raise ValueError(
                f"sequence {row} would write to page {table[row, entry]}, which another entry of "
                "page_table also uses; give it a page of its own, and put -1 in unused entries"
            )

    def _room(self) -> str:
        if self.free_pages is None:
            return f"{super()._room()} and page_table must name a page for every token"
        return (
            f"{super()._room()} and the batch shares {self.num_free_pages} free pages of "
            f"{self.page_size} tokens"
        )

    def _in_pool(self, page: Array) -> Array:
        return (page >= 0) & (page < self.num_pages)


def _given_back(books: tuple[Array, Array], held: Array, kept: Array) -> tuple[Array, Array]:
    """The table and the stack of free pages, once each row has only its first `kept` pages."""
    table, stack = books
    top = len(stack) - _used_after_each(held, kept - held)
    entry = jnp.arange(table.shape[1], dtype=jnp.int32)[None]
    freed = (kept[:, None] <= entry) & (entry < held[:, None])
    places = (top + kept - 1)[:, None] - entry
    return jnp.where(freed, NO_PAGE, table), scatter(stack, (places,), freed, table)


_give_back = jax.jit(partial(keeping_sharding, _given_back))


def _used_after_each(held: Array, changes: Array) -> Array:
    """The pages in use once each row has had its change, the smallest first and then in order.

    In that order a request that the pool cannot meet holds up none that it can.
    """
    if len(held) > _PAIRWISE_BATCH:
        order = jnp.argsort(changes, stable=True)
        used = held.sum(dtype=jnp.int32) + changes[order].cumsum(dtype=jnp.int32)
        return used[jnp.argsort(order)]
    row, own, other = jnp.arange(len(held), dtype=jnp.int32), changes[:, None], changes[None]
    served = jnp.where(row[None] <= row[:, None], other <= own, other < own)
    return (held[None] + jnp.where(served, other, 0)).sum(1, dtype=jnp.int32)
