"""Gradients for values that share an offset, from a second forward pass on values without it.

cuDNN gives only a rounded output, and the offset would leave too few of its bits for `delta`; see
`core.rounding`.
"""

from dataclasses import replace

import jax.numpy as jnp
from jax import Array

from rlx_jax.backends.cudnn.binding import Binding
from rlx_jax.layout import Geometry
from rlx_jax.problem import Operands

# With no more of an output's energy in its mean, the rounding error grows by less than √3.
_HARMLESS_ENERGY = 2 / 3


def value_offset(geometry: Geometry, output: Array, d_output: Array, sees_keys: Array) -> Array:
    """`[B,1,Hkv,D]`, and zero where it is harmless. `sees_keys` is `[B,H,Sq]`.

    It is the mean output, weighted by the cotangents, so that neither hidden keys nor the rows of
    padding can move it: the other values would lose their bits to it.
    """

    def total(rows: Array) -> Array:
        groups = rows.sum(1, keepdims=True).reshape(len(rows), 1, -1, geometry.group, rows.shape[3])
        return groups.sum(3)

    output, d_output = (geometry.output.read([x]).astype(jnp.float32) for x in (output, d_output))
    weight = jnp.where(sees_keys.mT, (d_output**2).sum(3), 0)[..., None]
    mean = total(weight * output) / total(weight)
    in_mean = (mean**2 * total(weight)).sum(3, keepdims=True)
    is_harmful = in_mean > _HARMLESS_ENERGY * total(weight * output**2).sum(3, keepdims=True)
    return jnp.where(is_harmful, mean, 0).astype(geometry.dtype)


def is_removable(offset: Array) -> Array:
    """Whether no value can overflow without it: it is below half the last place of the largest."""
    limits = jnp.finfo(offset.dtype)
    return (abs(offset) < float(limits.max) * float(limits.eps) / 4).all()


def backward(
    call: Binding, offset: Array, sees_keys: Array, residual: Array, d_output: Array
) -> Operands:
    call = replace(call, value_offset=offset)
    output = jnp.where(sees_keys.mT[..., None], call.forward()[0], 0)
    return call.backward(call.store(output), residual, d_output)
