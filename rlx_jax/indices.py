"""Checks the integers that locate tokens, and narrows them to int32 with their meaning kept."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

type Indices = np.ndarray | Array  # NumPy unless traced.

# Sums of a position, an offset and a window side must fit int32.
FARTHEST = 2**29


def is_traced(value: Any) -> bool:
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(value))


def integers(name: str, value: Any, axes: str, shape: tuple[int | None, ...]) -> Indices:
    """An integer array of `shape`, where None is any size. A traced one comes as int32."""
    array = jnp.asarray(value) if is_traced(value) else np.asarray(value)
    fits = array.ndim == len(shape) and all(
        want in (None, size) for size, want in zip(array.shape, shape, strict=True)
    )
    if not fits or not jnp.issubdtype(array.dtype, jnp.integer):
        wanted = axes if None in shape else f"{axes} = {list(shape)}"
        raise ValueError(
            f"{name} must be integers of shape {wanted}, got {array.dtype}{list(array.shape)}"
        )
    return narrow_distances(array) if is_traced(array) else array


def check_range(name: str, array: Indices, low: int, high: int, meaning: str) -> None:
    """Raises if `array` is known to leave `low..high`. `meaning` says what `high` is."""
    if not is_traced(array) and (outside := array[(array < low) | (array > high)]).size:
        raise ValueError(f"{name} must lie from {low} to {high} ({meaning}), got {outside[0]}")


def check_optional_sizes(**sizes: Any) -> None:
    """Those that are None are left to their defaults."""
    check_sizes(**{name: size for name, size in sizes.items() if size is not None})


def check_sizes(least: int = 1, /, **sizes: Any) -> None:
    for name, size in sizes.items():
        is_known = not is_traced(size) and not np.ndim(size)
        if not (is_known and is_host_integers(np.asarray(size)) and size >= least):
            kind = "a positive" if least else "0 or a positive"
            raise ValueError(f"{name} must be {kind} Python int (static in jit), got {size}")


def narrow_distances(array: Any) -> Any:
    """Lengths or offsets as int32. Clips first where the cast would wrap."""
    limits = jnp.iinfo(array.dtype)
    if limits.max >= 2**31:
        array = array.clip(max(limits.min, -FARTHEST), FARTHEST)
    return array.astype(np.int32)


def narrow_ids(query_ids: Array, key_ids: Array) -> tuple[Array, Array]:
    """`[B,Sq]` and `[B,Sk]` ids as int32, equal within a batch row exactly where they were."""
    if max(query_ids.dtype.itemsize, key_ids.dtype.itemsize) <= 4:
        return query_ids.astype(jnp.int32), key_ids.astype(jnp.int32)
    parts = [query_ids.astype(jnp.int64), key_ids.astype(jnp.int64)]
    if any(any(jax.typeof(part).sharding.spec) for part in parts):  # Sorting needs whole rows.
        parts = jax.sharding.reshard(parts, jax.P(jax.typeof(query_ids).sharding.spec[0]))
    ids = jnp.concatenate(parts, axis=1)
    low = ids.astype(jnp.int32)
    ranks = _ranks(ids)
    # The low halves stay wherever they suffice, for unlike ranks they agree between shards.
    merges = (_ranks(low).max(1, initial=0) < ranks.max(1, initial=0))[:, None]
    query_ids, key_ids = jnp.split(jnp.where(merges, ranks, low), [query_ids.shape[1]], axis=1)
    return query_ids, key_ids


def _ranks(ids: Array) -> Array:
    """For each id, the number of distinct smaller ones in its row."""
    places = jnp.ones_like(ids, jnp.int32).cumsum(1, jnp.int32)
    ordered, places = lax.sort_key_val(ids, places)
    rises = ordered > jnp.roll(ordered, 1, axis=1)
    return lax.sort_key_val(places, rises.cumsum(1, jnp.int32))[1]


def narrow_host_ids(parts: tuple[Any, ...]) -> tuple[Any, ...]:
    """Makes int32 of the 64-bit NumPy arrays among ids that are compared with each other."""
    wide = [part for part in parts if is_host_integers(part) and part.itemsize > 4]
    if all((part == part.astype(np.int32)).all() for part in wide):
        return tuple(x.astype(np.int32) if any(x is y for y in wide) else x for x in parts)
    if is_traced(parts) and not jax.config.jax_enable_x64:
        raise ValueError("segment_ids pairs traced ids with ids beyond int32; renumber them")
    if is_traced(parts) or not all(
        isinstance(part, np.ndarray | Array) and jnp.issubdtype(part.dtype, jnp.integer)
        for part in parts
    ):
        return parts
    ids = np.concatenate([np.asarray(part).astype(np.int64).ravel() for part in parts])
    ranks = np.unique(ids, return_inverse=True)[1].astype(np.int32)
    pieces = np.split(ranks, np.cumsum([part.size for part in parts[:-1]], dtype=int))
    return tuple(piece.reshape(part.shape) for piece, part in zip(pieces, parts, strict=True))


def is_host_integers(value: Any) -> bool:
    return isinstance(value, np.ndarray) and np.issubdtype(value.dtype, np.integer)
