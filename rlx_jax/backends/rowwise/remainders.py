"""`core.rounding` for code that XLA optimises and JAX differentiates."""

from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from rlx_jax.core import rounding


def remainder(exact: Array, dtype: Any) -> Array:
    # Below this an output may round to zero, and a step down from the bits of zero is NaN.
    exact = jnp.where(abs(exact) < float(jnp.finfo(dtype).smallest_normal), 0, exact)
    return rounding.remainder(exact, dtype, _rounded(exact, dtype))


def restored(widened: Array, remainder: Array | None, dtype: Any) -> Array:
    """Has the derivative of `widened`, which arithmetic on its bits would lose."""
    if remainder is None:
        return widened
    # XLA may have skipped rounding the output, and then the remainder would count twice.
    exact = rounding.restored(_rounded(widened, dtype), remainder, dtype)
    return widened + lax.stop_gradient(exact - widened)


def _rounded(values: Array, dtype: Any) -> Array:
    """With float32's exponents, since XLA gives a narrower range no subnormals."""
    return lax.reduce_precision(values, jnp.finfo(jnp.float32).nexp, jnp.finfo(dtype).nmant)
