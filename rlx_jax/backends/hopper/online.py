"""The online softmax of `core.softmax`, arranged for a warpgroup's registers.

A row's maximum is raised only when a block exceeds it by far, so that most steps exchange nothing
between threads and rescale nothing. Until then it is a reference that weights may exceed.
"""

from __future__ import annotations

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.experimental.pallas import mosaic_gpu as plgpu

from rlx_jax.backends.hopper import intrinsics
from rlx_jax.backends.hopper.branches import cond
from rlx_jax.backends.hopper.intrinsics import ROWS, STRIP, TILE, WARPGROUP_ROWS, fold
from rlx_jax.core import softmax
from rlx_jax.core.score import Logits
from rlx_jax.core.softmax import LOG2_E, RowStatistics, spread

_LARGEST_EXPONENT = 8


class Shrink(NamedTuple):
    """What a step does to everything accumulated before it."""

    needed: Array
    factor: Array

    def __call__(self, output: Array) -> Array:
        return cond(self.needed, lambda: output * spread(self.factor, output.shape), lambda: output)


def is_large(maximum: Array, unit: float) -> Array:
    """Whether rounding `maximum * unit * LOG2_E` would show in a 16-bit weight."""
    return jnp.abs(maximum) > 2**10 / (unit * LOG2_E)


def empty() -> RowStatistics:
    """The total is one strip wide: threads add up their shares only once, in `close`."""
    maximum = RowStatistics.empty(jnp.zeros(WARPGROUP_ROWS, jnp.float32)).maximum
    total = jnp.zeros((WARPGROUP_ROWS, STRIP), jnp.float32)
    return RowStatistics(plgpu.layout_cast(maximum, ROWS), plgpu.layout_cast(total, TILE))


def absorb(seen: RowStatistics, logits: Logits, first: bool) -> tuple[RowStatistics, Array, Shrink]:
    """`softmax.absorb`, with one multiply-add for each exponent unless a maximum is large."""
    (values, unit), factor = logits, logits.unit * LOG2_E
    own_maxima = fold(jnp.maximum, values)

    def limit() -> Array:
        limit = seen.maximum + _LARGEST_EXPONENT / factor
        return jnp.where(is_large(seen.maximum, unit), jnp.full_like(limit, -jnp.inf), limit)

    def raise_maximum() -> tuple[RowStatistics, Array, Array, Array]:
        # A warp comes here as one, but each row decides alone, so that none rounds by another's.
        of_block = own_maxima.max(1)
        of_block = of_block if first else jnp.where(of_block >= limit(), of_block, seen.maximum)
        maximum, shrink = softmax.raise_maximum(seen.maximum, of_block, unit)
        large = is_large(maximum, unit)

        def lower() -> tuple[Array, Array]:
            offset = jnp.where(large, maximum, jnp.zeros_like(maximum))
            return values - spread(offset, values.shape), maximum - offset

        lowered, base = cond(intrinsics.any_in_warp(large, ROWS), lower, lambda: (values, maximum))
        return (
            RowStatistics(maximum, seen.total * spread(shrink, seen.total.shape)),
            lowered,
            base,
            shrink,
        )

    def keep_maximum() -> tuple[RowStatistics, Array, Array, Array]:
        return seen, values, seen.maximum, seen.maximum

    if first:
        raises, (seen, values, base, shrink) = jnp.bool(True), raise_maximum()
    else:
        raises = intrinsics.any_in_warp(own_maxima >= spread(limit(), own_maxima.shape), TILE)
        seen, values, base, shrink = cond(raises, raise_maximum, keep_maximum)
    weights = jnp.exp2(values * factor - spread(base * factor, values.shape))
    return seen._replace(total=seen.total + fold(jnp.add, weights)), weights, Shrink(raises, shrink)


def close(seen: RowStatistics) -> RowStatistics:
    return RowStatistics(seen.maximum, seen.total.sum(1))
