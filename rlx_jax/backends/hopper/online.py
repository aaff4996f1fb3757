"""The online softmax of `core.softmax`, arranged for a warpgroup's registers."""

from __future__ import annotations

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental.pallas import mosaic_gpu as plgpu

from rlx_jax.backends.hopper import intrinsics
from rlx_jax.backends.hopper.intrinsics import ROWS, STRIP, TILE, WARPGROUP_ROWS, fold
from rlx_jax.core import softmax
from rlx_jax.core.score import Logits
from rlx_jax.core.softmax import LOG2_E, RowStatistics, spread


def is_large(maximum: Array, unit: float) -> Array:
    """Whether rounding `maximum * unit * LOG2_E` would show in a 16-bit weight."""
    return jnp.abs(maximum) > 2**10 / (unit * LOG2_E)


def empty() -> RowStatistics:
    """The total is one strip wide: threads add up their shares only once, in `close`."""
    maximum = RowStatistics.empty(jnp.zeros(WARPGROUP_ROWS, jnp.float32)).maximum
    total = jnp.zeros((WARPGROUP_ROWS, STRIP), jnp.float32)
    return RowStatistics(plgpu.layout_cast(maximum, ROWS), plgpu.layout_cast(total, TILE))


def absorb(seen: RowStatistics, logits: Logits) -> tuple[RowStatistics, Array, Array]:
    """`softmax.absorb`, with one multiply-add for each exponent unless a maximum is large."""
    values, unit = logits
    maximum, shrink = softmax.raise_maximum(seen.maximum, fold(jnp.maximum, values).max(1), unit)
    values, base = lax.cond(
        intrinsics.any_in_warp(is_large(maximum, unit)),
        lambda: (values - spread(maximum, values.shape), maximum - maximum),
        lambda: (values, maximum),
    )
    factor = unit * LOG2_E
    weights = jnp.exp2(values * factor - spread(base * factor, values.shape))
    total = seen.total * spread(shrink, seen.total.shape) + fold(jnp.add, weights)
    return RowStatistics(maximum, total), weights, shrink


def close(seen: RowStatistics) -> RowStatistics:
    return RowStatistics(seen.maximum, seen.total.sum(1))
