"""What both caches share: the lengths, the record of overflows, and the steps of an append."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike
from jaxtyping import Bool, Int32

from rlx_jax import indices
from rlx_jax.cache.arrays import keeping_sharding, scatter_steps


@dataclass(frozen=True, eq=False)
class Cache(ABC):
    """An immutable pytree. Donate it to `jit` to have it updated in place."""

    key: Array
    value: Array
    lengths: Int32[Array, " batch"]
    # Set when an append does not fit, until the sequence is released.
    overflowed: Bool[Array, " batch"]
    # Of the last append: its padded width, and how many of its tokens were real.
    chunk_width: Int32[Array, " batch"]
    chunk_lengths: Int32[Array, " batch"]

    @property
    def batch(self) -> int:
        return len(self.lengths)

    @property
    @abstractmethod
    def capacity(self) -> int:
        """The most tokens that one sequence can hold."""

    def append(self, key: ArrayLike, value: ArrayLike, lengths: ArrayLike | None = None) -> Self:
        """Adds the first `lengths[b]` tokens (by default all) of `[B,S,Hkv,D]` to each sequence.

        A sequence without room raises. Under `jit` it keeps what it has and is marked
        `overflowed`: it takes no more tokens, and its attention is NaN, until it is released.
        """
        key, value = self._checked_chunk(key, value)
        width = key.shape[1]
        lengths = np.full(self.batch, width) if lengths is None else self._per_sequence(lengths)
        indices.check_range("lengths", lengths, 0, width, "the tokens in key and value")
        if not width:
            return self
        cache = _append(self, key, value, jnp.asarray(lengths, jnp.int32))
        if not indices.is_traced(cache.overflowed):
            self._check_append(np.asarray(lengths, np.int32), np.asarray(cache.overflowed))
        return cache

    def truncate(self, lengths: ArrayLike) -> Self:
        """Keeps at most `lengths[b]` tokens of each sequence, as after rejecting a draft."""
        lengths = self._per_sequence(lengths)
        indices.check_range("lengths", lengths, 0, self.capacity, "the capacity")
        return self._shortened(jnp.asarray(lengths, jnp.int32).clip(0, self.lengths))

    def release(self, sequences: ArrayLike) -> Self:
        """Empties sequences for reuse. Takes a boolean `[B]`, an index, or a list of indices."""
        chosen = self._chosen(sequences)
        cache = self._shortened(jnp.where(chosen, 0, self.lengths))
        return replace(cache, overflowed=self.overflowed & ~chosen)

    @abstractmethod
    def _grown(self, counts: Array, width: int) -> Self:
        """With room found for `counts` more tokens of a chunk of `width`, and them counted."""

    @abstractmethod
    def _written(self, stored: Array, positions: Array, wanted: Array, chunk: Array) -> Array:
        """`key` or `value` with the `wanted` tokens of `chunk` at `positions`, both `[B,S]`."""

    def _refuses(self, counts: Array, width: int) -> Bool[Array, " batch"]:
        invalid = (counts < 0) | (counts > width)
        return self.overflowed | invalid | (self.lengths + counts > self.capacity)

    def _counted(self, counts: Array, width: int, refused: Array) -> Self:
        """Each field follows from the one before, which makes one kernel even of a batch of 1."""
        chunk_width = jnp.where(refused, 0, jnp.int32(width))
        counts = counts.clip(0, chunk_width)
        return replace(
            self,
            lengths=self.lengths + counts,
            overflowed=refused,
            chunk_width=chunk_width,
            chunk_lengths=counts,
        )

    def _last_chunk(self) -> tuple[Int32[Array, "batch 1"], Int32[Array, "batch 1"]]:
        """Its first position and its end, for a scatter to read."""
        # Without the barrier XLA has each scatter work from the old state, which it then copies.
        stop, counts = lax.optimization_barrier((self.lengths, self.chunk_lengths))
        return (stop - counts)[:, None], stop[:, None]

    def _room(self) -> str:
        return f"the capacity is {self.capacity}"

    def _shortened(self, lengths: Array) -> Self:
        width = jnp.where(lengths == self.lengths, self.chunk_width, 0)
        return replace(self, lengths=lengths, chunk_width=width)

    def _per_sequence(self, lengths: Any) -> indices.Indices:
        return indices.integers("lengths", lengths, "[B]", (self.batch,))

    def _chosen(self, sequences: Any) -> Array:
        array = jnp.asarray(sequences) if indices.is_traced(sequences) else np.asarray(sequences)
        if array.dtype == bool and array.shape == (self.batch,):
            return jnp.asarray(array)
        listed = array.reshape(-1) if array.size else np.zeros(0, np.int32)
        listed = indices.integers("sequences", listed, "[n], or booleans of shape [B]", (None,))
        indices.check_range("sequences", listed, 0, self.batch - 1, "the last sequence")
        return jnp.isin(jnp.arange(self.batch, dtype=jnp.int32), jnp.asarray(listed, jnp.int32))

    def _checked_chunk(self, key: ArrayLike, value: ArrayLike) -> tuple[Array, Array]:
        key, value = jnp.asarray(key), jnp.asarray(value)
        for name, chunk, stored in (("key", key, self.key), ("value", value, self.value)):
            heads, dim = stored.shape[2:]
            if chunk.shape != (self.batch, *key.shape[1:2], heads, dim):
                raise ValueError(
                    f"{name} must be [B,S,Hkv,D] = [{self.batch},S,{heads},{dim}] for this cache, "
                    f"got key {key.shape} and value {value.shape}; one token has S = 1"
                )
            if chunk.dtype != stored.dtype:
                raise ValueError(
                    f"{name} is {chunk.dtype} but the cache holds {stored.dtype}; cast with astype"
                )
        return key, value

    def _check_append(self, counts: np.ndarray, refused: np.ndarray) -> None:
        for row in np.flatnonzero(refused & (counts > 0)):
            why = "it overflowed before" if self.overflowed[row] else self._room()
            raise ValueError(
                f"cache overflow: sequence {row} holds {self.lengths[row]} tokens and cannot take "
                f"{counts[row]} more, since {why}; release sequences or create a larger cache"
            )


def _appended[C: Cache](cache: C, key: Array, value: Array, counts: Array) -> C:
    width = key.shape[1]
    cache = cache._grown(counts, width)
    start, stop = cache._last_chunk()
    positions = start + scatter_steps(cache.batch, width)
    return replace(
        cache,
        key=cache._written(cache.key, positions, positions < stop, key),
        value=cache._written(cache.value, positions, positions < stop, value),
    )


_append = jax.jit(partial(keeping_sharding, _appended))
