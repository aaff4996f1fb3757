"""Dropout as a hash of the position, so that every pass and backend sees one pattern."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import UInt32


def seeds(rng: Array, batch: int, heads: int) -> UInt32[Array, "batch heads 2"]:
    """One seed for the queries and one for the keys of every head."""
    return jax.random.bits(rng, (batch, heads, 2), jnp.uint32)


def position_hash(seed: Array, index: Array) -> Array:
    """Computed once for each query and for each key, which leaves little work for each pair."""
    return _mix(_mix(index.astype(jnp.uint32) + seed, 0x9E3779B1) ^ seed, 0x85EBCA6B)


def kept(query_hash: Array, key_hash: Array, rate: float) -> Array:
    """Whether each pair survives, from position hashes that broadcast against each other."""
    bits = _mix((query_hash ^ key_hash) * np.uint32(0xC2B2AE35), 0x27D4EB2F)
    return bits > np.uint32(max(round(rate * 2**32) - 1, 0))


def drop(values: Array, keep: Array | None) -> Array:
    """Zeroes the dropped entries. `gain` is applied apart, where there are fewer elements."""
    return values if keep is None else jnp.where(keep, values, jnp.zeros_like(values))


def gain(rate: float) -> float:
    """The factor that keeps the expected output unchanged."""
    return 1 / (1 - rate) if rate < 1 else 1.0


def _mix(bits: Array, multiplier: int) -> Array:
    return (bits ^ (bits >> np.uint32(16))) * np.uint32(multiplier)
