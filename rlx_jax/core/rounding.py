"""Eight more bits of a rounded output, for the backward pass.

A row's `delta` is subtracted from each of its weights' gradients. Where the values share an offset
the two nearly cancel, and the rounding of a 16-bit output would be most of what is left.
"""

from typing import Any

import jax.numpy as jnp
from jax import Array, lax


def remainder(exact: Array, dtype: Any, rounded: Array | None = None) -> Array:
    """What rounding takes from float32 values, as int8 in 256ths of the last place of `dtype`.

    A kernel passes them `rounded` and widened again, which XLA would take for `exact`.
    """
    if rounded is None:
        # A subnormal keeps none: it may round to 0, and the bits just below 0 are a NaN.
        exact = jnp.where(abs(exact) < float(jnp.finfo(dtype).smallest_normal), 0, exact)
        rounded = _rounded(exact, dtype)
    shift = _shift(dtype)
    lost = _bits(exact) - _bits(rounded) + 2 ** (shift - 1)
    return (jnp.minimum(lost, 127 * 2**shift) >> shift).astype(jnp.int8)


def restored(rounded: Array, remainder: Array | None, dtype: Any) -> Array:
    """The inverse, in a kernel, on a `rounded` that has been widened already."""
    if remainder is None:
        return rounded
    bits = _bits(rounded) + (remainder.astype(jnp.int32) << _shift(dtype))
    return lax.bitcast_convert_type(bits, jnp.float32)


def widened(output: Array, remainder: Array | None, dtype: Any) -> Array:
    """The inverse outside kernels, in `dtype`. It has the derivative of `output`."""
    wide = output.astype(dtype)
    if remainder is None:
        return wide
    # XLA may have skipped rounding the output, and then the remainder would count twice.
    lost = restored(_rounded(wide, output.dtype), remainder, output.dtype) - wide
    return wide + lax.stop_gradient(jnp.where(jnp.isfinite(lost), lost, 0))


def _rounded(values: Array, dtype: Any) -> Array:
    """With float32's exponents, since XLA gives a narrower range no subnormals."""
    return lax.reduce_precision(values, jnp.finfo(jnp.float32).nexp, jnp.finfo(dtype).nmant)


def _shift(dtype: Any) -> int:
    return jnp.finfo(jnp.float32).nmant - jnp.finfo(dtype).nmant - 8


def _bits(values: Array) -> Array:
    return lax.bitcast_convert_type(values, jnp.int32)
