"""Makes, checks and writes to the arrays of a cache."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike, DTypeLike
from jaxtyping import Int32

from rlx_jax import indices


def empty_storage(
    leading: tuple[int, int], heads: int, head_dim: int, value_dim: int | None, dtype: DTypeLike
) -> tuple[Array, Array]:
    value_dim = head_dim if value_dim is None else value_dim
    indices.check_sizes(num_kv_heads=heads, head_dim=head_dim, value_dim=value_dim)
    key, value = (jnp.zeros((*leading, heads, dim), dtype) for dim in (head_dim, value_dim))
    return key, value


def checked_storage(key: ArrayLike, value: ArrayLike, axes: str) -> tuple[Array, Array]:
    key, value = jnp.asarray(key), jnp.asarray(value)
    alike = key.ndim == 4 and key.shape[:-1] == value.shape[:-1] and key.dtype == value.dtype
    if not (alike and key.size and jnp.issubdtype(key.dtype, jnp.floating)):
        raise ValueError(
            f"a cache's key and value must be {axes}, not empty and of one floating dtype, got "
            f"{key.dtype}{list(key.shape)} and {value.dtype}{list(value.shape)}"
        )
    return key, value


def initial_state(lengths: Any, batch: int, capacity: int) -> dict[str, Array]:
    """The fields of `Cache` beside the storage, each a new buffer that can be donated."""
    lengths = indices.integers("lengths", lengths, "[B]", (batch,))
    indices.check_range("lengths", lengths, 0, capacity, "the capacity")
    lengths = jnp.asarray(lengths, jnp.int32)
    return {
        "lengths": lengths.clip(0, capacity),
        "overflowed": (lengths < 0) | (lengths > capacity),
        "chunk_width": jnp.zeros_like(lengths),
        "chunk_lengths": jnp.zeros_like(lengths),
    }


def scatter(stored: Array, index: tuple[Array, ...], wanted: Array, values: Array) -> Array:
    first = jnp.where(wanted, index[0], len(stored))  # Outside, so not written.
    return stored.at[first, *index[1:]].set(
        values, mode="drop", unique_indices=True, wrap_negative_indices=False
    )


def scatter_steps(batch: int, count: int) -> Int32[Array, "1 steps"]:
    """From 0 to `count`, or further: XLA turns a scatter of a single index into several kernels."""
    return jnp.arange(2 if batch * count == 1 else count, dtype=jnp.int32)[None]


def keeping_sharding[T](function: Callable[..., T], updated: T, *arguments: Any) -> T:
    """`function(updated, *arguments)`, sharded as `updated` is."""
    mesh = jax.typeof(jax.tree.leaves(updated)[0]).sharding.mesh
    if mesh.explicit_axes:
        # A scatter has no rule for explicit shardings, so the compiler partitions it.
        before = jax.tree.map(
            lambda x: jax.NamedSharding(mesh, jax.typeof(x).sharding.spec), updated
        )
        function = jax.sharding.auto_axes(function, axes=mesh.explicit_axes, out_sharding=before)
    return function(updated, *arguments)
