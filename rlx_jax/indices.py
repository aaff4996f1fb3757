"""Checks the integers that locate tokens: their type always, their values when they are known."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

type Indices = np.ndarray | Array  # NumPy unless traced.


def is_traced(value: Any) -> bool:
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(value))


def integers(name: str, value: Any, axes: str, shape: tuple[int | None, ...]) -> Indices:
    """An integer array of `shape`, where None is any size."""
    array = jnp.asarray(value) if is_traced(value) else np.asarray(value)
    fits = array.ndim == len(shape) and all(
        want in (None, size) for size, want in zip(array.shape, shape, strict=True)
    )
    if not fits or not jnp.issubdtype(array.dtype, jnp.integer):
        wanted = axes if None in shape else f"{axes} = {list(shape)}"
        raise ValueError(
            f"{name} must be integers of shape {wanted}, got {array.dtype}{list(array.shape)}"
        )
    return array


def check_range(name: str, array: Indices, low: int, high: int, meaning: str) -> None:
    """Raises if `array` is known to leave `low..high`. `meaning` says what `high` is."""
    if not is_traced(array) and (outside := array[(array < low) | (array > high)]).size:
        raise ValueError(f"{name} must lie from {low} to {high} ({meaning}), got {outside[0]}")


def check_sizes(**sizes: Any) -> None:
    for name, size in sizes.items():
        if size is not None and (not isinstance(size, int | np.integer) or size < 1):
            raise ValueError(f"{name} must be a positive Python int (static in jit), got {size}")
