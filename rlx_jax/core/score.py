"""From the products of queries and keys to logits: scale, softcap, bias, ALiBi and masks."""

from __future__ import annotations

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from rlx_jax.problem import Operands, Problem


class Logits(NamedTuple):
    """`values * unit`. A positive constant is left pending, for the exponential to absorb."""

    values: Array
    unit: float = 1.0

    def resolved(self) -> Array:
        return self.values if self.unit == 1.0 else self.values * self.unit

    def masked(self, visible: Array | None) -> Logits:
        if visible is None:
            return self
        hidden = jnp.full_like(self.values, -jnp.inf)
        return Logits(jnp.where(visible, self.values, hidden), self.unit)


def scaled(products: Array, scale: float | Array, softcap: float | None) -> Logits:
    """Applies the scale, then the softcap."""
    if softcap is not None:
        return Logits(jnp.tanh(products * (scale / softcap)), softcap)
    if isinstance(scale, float) and scale > 0:
        return Logits(products, scale)
    return Logits(products * scale)


def softcap_slope(capped: Logits) -> Array:
    """The derivative of the softcap, from what `scaled` returned."""
    return 1 - capped.values * capped.values


def biased(logits: Logits, *terms: Array | None) -> Logits:
    """Adds those of `terms` that are present."""
    for term in terms:
        if term is not None:
            logits = Logits(logits.resolved() + term.astype(logits.values.dtype))
    return logits


def pending_unit(problem: Problem, operands: Operands) -> float:
    """The `unit` of the logits that `scaled` and then `biased` give for this call."""
    if operands.bias is not None or operands.alibi_slopes is not None:
        return 1.0
    return scaled(jnp.float32(0), problem.scale or 0.0, problem.softcap).unit


def bias_gradient(problem: Problem, operands: Operands, terms: Array) -> Array:
    """Sums `[batch, heads, rows, columns]` wherever the bias broadcasts, in a fixed order."""
    assert operands.bias is not None and problem.bias_rows is not None
    shape, rows = operands.bias.shape, problem.bias_rows
    terms = terms.sum(tuple(axis for axis in (1, 2) if shape[axis] == 1), keepdims=True)
    sizes, strides = rows.flat_shape[::-1], rows.flat_strides[::-1]  # The slowest mode first.
    shared = tuple(axis for axis, stride in enumerate(strides) if stride == 0)
    summed = terms.reshape(*sizes, *terms.shape[1:]).sum(shared, keepdims=True)
    return lax.collapse(summed, 0, len(sizes))


def alibi(slope: Array, query_position: Array, key_index: Array) -> Array:
    """The ALiBi term."""
    return jnp.abs(query_position - key_index).astype(slope.dtype) * -slope
