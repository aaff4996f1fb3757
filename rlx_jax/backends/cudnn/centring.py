"""Gradients for values that share an offset, from a second forward pass on values without it.

cuDNN gives only a rounded output, and the offset would leave too few of its bits for `delta`; see
`core.rounding`. Below, `share` is the `[B,S,H,1]` weight of a row's keys: 1, less that of a sink.
"""

from dataclasses import replace

import jax.numpy as jnp
from jax import Array

from rlx_jax.backends.cudnn.binding import Binding
from rlx_jax.layout import Geometry
from rlx_jax.problem import Operands

# With no more of an output's energy in its mean, the rounding error grows by less than √3.
_HARMLESS_ENERGY = 2 / 3


def value_offset(geometry: Geometry, output: Array, share: Array) -> Array:
    """`[B,1,Hkv,D]`, and zero where it is harmless. Taken from the outputs, to omit hidden keys."""

    def total(rows: Array) -> Array:
        groups = rows.sum(1, keepdims=True).reshape(len(rows), 1, -1, geometry.group, rows.shape[3])
        return groups.sum(3)

    output = geometry.output.read([output]).astype(jnp.float32)
    mean = total(share * output) / total(share**2)
    in_mean = (mean**2 * total(share**2)).sum(3, keepdims=True)
    is_harmful = in_mean > _HARMLESS_ENERGY * total(output**2).sum(3, keepdims=True)
    return jnp.where(is_harmful, mean, 0).astype(geometry.dtype)


def is_removable(offset: Array) -> Array:
    """Whether no value can overflow without it: it is below half the last place of the largest."""
    limits = jnp.finfo(offset.dtype)
    return (abs(offset) < float(limits.max) * float(limits.eps) / 4).all()


def backward(
    call: Binding, offset: Array, share: Array, residual: Array, d_output: Array
) -> Operands:
    call, group = replace(call, value_offset=offset), call.problem.geometry.group
    # A sink's value, which is zero, moves with the others.
    output = share * call.forward()[0] - (1 - share) * offset.repeat(group, axis=2)
    return call.backward(call.store(jnp.where(share == 0, 0, output)), residual, d_output)
