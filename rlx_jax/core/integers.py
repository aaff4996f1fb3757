"""Index arithmetic that stays in Python where it can, so that static bounds cost nothing."""

from typing import Any

import jax.numpy as jnp
from jax import lax

type Integer = Any  # A Python integer or an int32 array.


def minimum(a: Integer, b: Integer) -> Integer:
    return min(a, b) if _static(a, b) else jnp.minimum(a, b)


def maximum(a: Integer, b: Integer) -> Integer:
    return max(a, b) if _static(a, b) else jnp.maximum(a, b)


def clamp(value: Integer, low: Integer, high: Integer) -> Integer:
    return minimum(maximum(value, low), high)


def select(condition: Any, a: Integer, b: Integer) -> Integer:
    if isinstance(condition, bool):
        return a if condition else b
    return jnp.where(condition, jnp.int32(a), jnp.int32(b))


def divide(a: Integer, b: Integer) -> Integer:
    """`a // b` for `a >= 0`, without the sign handling of floor division."""
    return a // b if _static(a, b) else lax.div(jnp.int32(a), jnp.int32(b))


def divide_up(a: Integer, b: Integer) -> Integer:
    return divide(a + (b - 1), b)


def split(a: Integer, b: Integer) -> tuple[Integer, Integer]:
    """`divmod` for `a >= 0`."""
    quotient = divide(a, b)
    return quotient, a - quotient * b


def _static(*values: Integer) -> bool:
    return all(isinstance(value, int) for value in values)
