"""A cache whose sequences take pages from one pool."""

from dataclasses import dataclass, field, replace
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike, DTypeLike
from jaxtyping import Int32

from rlx_jax import indices
from rlx_jax.cache.base import Cache, checked_storage, empty_storage, initial_state
from rlx_jax.core import pages
from rlx_jax.core.integers import divide_up

NO_PAGE = -1


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class PagedKVCache(Cache):
    """`key` and `value` are pools `[num_pages,page_size,Hkv,D]`.

    Token `j` of sequence `b` lies in page `page_table[b, j // page_size]`; -1 is no page.
    """

    page_table: Int32[Array, "batch entries"]
    # A stack of `num_free_pages` unused pages. Both are None if the user manages the table.
    free_pages: Int32[Array, " pages"] | None
    num_free_pages: Int32[Array, ""] | None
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
        indices.check_sizes(
            batch=batch, capacity=capacity, page_size=page_size, num_pages=num_pages
        )
        entries = divide_up(int(capacity), int(page_size))
        num_pages = num_pages or batch * entries
        storage = empty_storage((num_pages, page_size), num_kv_heads, head_dim, value_dim, dtype)
        table, lengths = np.full((batch, entries), NO_PAGE), np.zeros(batch, np.int32)
        return replace(
            cls.from_arrays(*storage, table, lengths),
            free_pages=jnp.arange(num_pages - 1, -1, -1, dtype=jnp.int32),
            num_free_pages=jnp.array(num_pages, jnp.int32),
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
            num_free_pages=None,
            _capacity=entries * page_size,
        )
        missing = cache._holds_tokens(cache.lengths) & ~cache._in_pool(cache.page_table)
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

    def _locate(self, positions: Array) -> tuple[Array, Array]:
        return pages.locate(self.page_table, positions, self.page_size)

    def _reserve(self, lengths: Array, width: int) -> tuple[Self, Array]:
        if self.free_pages is None or self.num_free_pages is None:
            positions = self.lengths[:, None] + jnp.arange(width, dtype=jnp.int32)[None]
            mapped = self._in_pool(self._locate(positions)[0])
            return self, (mapped | (positions >= lengths[:, None])).all(1)

        held = divide_up(self.lengths, self.page_size)
        wanted = divide_up(lengths, self.page_size) - held
        # Served in batch order, but a request that could never be met holds up no other.
        possible = wanted <= self.num_free_pages
        served = jnp.cumsum(jnp.where(possible, wanted, 0))
        granted = (wanted == 0) | (possible & (served <= self.num_free_pages))
        taken = jnp.where(granted, wanted, 0)

        nth = jnp.arange(divide_up(width, self.page_size), dtype=jnp.int32)[None]
        top = self.num_free_pages - 1 - (served - wanted)
        new_pages = jnp.take(self.free_pages, top[:, None] - nth, mode="clip")
        entries = jnp.where(nth < taken[:, None], held[:, None] + nth, self.page_table.shape[1])
        rows = jnp.arange(self.batch, dtype=jnp.int32)[:, None]
        table = self.page_table.at[rows, entries].set(new_pages, mode="drop", unique_indices=True)
        remaining = self.num_free_pages - taken.sum(dtype=jnp.int32)
        return replace(self, page_table=table, num_free_pages=remaining), granted

    def _shortened(self, lengths: Array) -> Self:
        cache = super()._shortened(lengths)
        if self.free_pages is None or self.num_free_pages is None:
            return cache
        freed = self._holds_tokens(self.lengths) & ~self._holds_tokens(lengths)
        count = jnp.cumsum(freed, dtype=jnp.int32)
        places = jnp.where(freed.ravel(), self.num_free_pages + count - 1, self.num_pages)
        return replace(
            cache,
            page_table=jnp.where(freed, NO_PAGE, self.page_table),
            free_pages=self.free_pages.at[places].set(self.page_table.ravel(), mode="drop"),
            num_free_pages=self.num_free_pages + count[-1],
        )

    def _room(self) -> str:
        if self.num_free_pages is None:
            return f"{super()._room()} and page_table must name a page for every token"
        return (
            f"{super()._room()} and the batch shares {self.num_free_pages} free pages of "
            f"{self.page_size} tokens"
        )

    def _holds_tokens(self, lengths: Array) -> Array:
        """For each entry of the table."""
        entry = jnp.arange(self.page_table.shape[1], dtype=jnp.int32)[None]
        return entry * self.page_size < lengths[:, None]

    def _in_pool(self, page: Array) -> Array:
        return (page >= 0) & (page < self.num_pages)
