"""A cache in which each sequence owns one row."""

from dataclasses import dataclass
from typing import Self

import jax
import numpy as np
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from rlx_jax import indices
from rlx_jax.cache.arrays import checked_storage, empty_storage, initial_state, scatter
from rlx_jax.cache.base import Cache


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class KVCache(Cache):
    """`key` and `value` are `[B,capacity,Hkv,D]`, filled up to `lengths`."""

    @classmethod
    def create(
        cls,
        batch: int,
        capacity: int,
        num_kv_heads: int,
        head_dim: int,
        dtype: DTypeLike,
        *,
        value_dim: int | None = None,
    ) -> Self:
        """An empty cache for `batch` sequences of up to `capacity` tokens."""
        indices.check_sizes(batch=batch, capacity=capacity)
        storage = empty_storage((batch, capacity), num_kv_heads, head_dim, value_dim, dtype)
        return cls.from_arrays(*storage, np.zeros(batch, np.int32))

    @classmethod
    def from_arrays(cls, key: ArrayLike, value: ArrayLike, lengths: ArrayLike) -> Self:
        """A cache over existing `[B,capacity,Hkv,D]` arrays, which are not copied."""
        key, value = checked_storage(key, value, "[B,capacity,Hkv,D]")
        return cls(key, value, **initial_state(lengths, *key.shape[:2]))

    @property
    def capacity(self) -> int:
        return self.key.shape[1]

    def _grown(self, counts: Array, width: int) -> Self:
        return self._counted(counts, width, self._refuses(counts, width))

    def _written(self, stored: Array, positions: Array, wanted: Array, chunk: Array) -> Array:
        # Unlike an index for the row, `vmap` tells XLA that a sharded batch needs no exchange.
        return jax.vmap(scatter)(stored, (positions,), wanted, chunk)
