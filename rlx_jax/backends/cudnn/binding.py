"""Calls JAX's cuDNN binding, with the padding and clearing that it needs."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import Primitive, jaxpr_as_fun
from jax.interpreters import mlir

from rlx_jax.core.integers import Integer, divide_up, minimum, select
from rlx_jax.core.mask import Band, visible_band
from rlx_jax.layout import Geometry
from rlx_jax.layout.geometry import reordered
from rlx_jax.problem import Operands, Problem

_HEAD_MULTIPLE = 8
_KEY_TILE = 128
# The binding hides a key by adding this to its score, in a bfloat16 call.
HIDDEN = -(2.0**41)


def has_lengths(operands: Operands) -> bool:
    return operands.query_lengths is not None or operands.key_lengths is not None


def _padded(array: Array, multiples: tuple[int, ...]) -> Array:
    sizes = zip(array.shape, multiples, strict=True)
    return jnp.pad(array, [(0, -size % multiple) for size, multiple in sizes])


def head_size(geometry: Geometry) -> int:
    """The binding takes one size for all of Q, K and V."""
    return divide_up(max(geometry.head_dim, geometry.value_dim), _HEAD_MULTIPLE) * _HEAD_MULTIPLE


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Binding:
    """A call as the binding takes it: `[B,S,H,D]` arrays that hold nothing past the lengths."""

    problem: Problem = field(metadata={"static": True})
    operands: Operands
    value_offset: Array | None = None  # Subtracted from V; see `centring`.

    @property
    def band(self) -> Band:
        return visible_band(self.problem, self.operands, ...)

    @property
    def rows(self) -> Integer:
        """How many queries the lengths and the window leave a key. They are the first ones."""
        band, left = self.band, self.problem.window[0]
        rows = band.rows if left is None else minimum(band.rows, band.columns + left)
        return select(band.columns > 0, rows, 0)

    def valid(self, lengths: Integer, stored: int) -> Array:
        indices = jnp.arange(stored, dtype=jnp.int32).reshape(1, -1, 1, 1)
        return indices < jnp.int32(lengths).reshape(-1, 1, 1, 1)

    def cleared(self, array: Array, lengths: Integer) -> Array:
        """Past a length, cuDNN multiplies what it finds by zero, and may write nothing."""
        if not has_lengths(self.operands):
            return array
        return jnp.where(self.valid(lengths, array.shape[1]), array, 0)

    def load(self, array: Array, lengths: Integer) -> Array:
        """When it is differentiated, the binding refuses odd lengths, even with no bias."""
        return _padded(self.cleared(array, lengths), (1, 2, 1, head_size(self.problem.geometry)))

    def store(self, array: Array) -> Array:
        geometry = self.problem.geometry
        return reordered(geometry.layout, array).astype(geometry.dtype)

    def forward(self) -> tuple[Array, Array]:
        """The output and the `[B,H,Sq]` log-sum-exp."""
        output, pull_back = self._linearise()
        # The binding rounds the residual that it returns, but saves it in float32.
        (residual,) = filter(_is_residual, jax.tree.leaves(pull_back))
        queries, dim = self.problem.geometry.query_length, self.problem.geometry.value_dim
        return output[:, :queries, :, :dim], residual[..., :queries]

    def backward(self, output: Array, residual: Array, d_output: Array) -> Operands:
        geometry, band = self.problem.geometry, self.band
        output, d_output = (
            self.load(geometry.output.read([array]), self.rows) for array in (output, d_output)
        )
        residual = _padded(residual, (1, 1, 2))
        # With what it saved replaced, the binding's second forward pass is dead code.
        unused, pull_back = self._linearise()
        pull_back = jax.tree.map(
            lambda saved: output if saved is unused else residual if _is_residual(saved) else saved,
            pull_back,
        )
        *d_qkv, d_bias = pull_back(d_output)
        parts = geometry.query, geometry.key, geometry.value
        lengths = self.rows, *[select(self.rows > 0, band.columns, 0)] * 2
        d_qkv = [
            self.store(self.cleared(gradient[:, : part.length, :, : part.dim], length))
            for gradient, part, length in zip(d_qkv, parts, lengths, strict=True)
        ]
        if geometry.packed:
            d_qkv = [jnp.concatenate(d_qkv, axis=geometry.layout.index("H"))]
        if "bias" not in self.problem.gradients:
            return Operands(tuple(d_qkv))
        return Operands(tuple(d_qkv), d_bias[..., : geometry.query_length, : geometry.key_length])

    def _linearise(self) -> tuple[Array, Callable]:
        problem, operands, columns = self.problem, self.operands, self.band.columns
        geometry, (left, right) = problem.geometry, problem.window
        options: dict[str, Any] = {"scale": problem.scale, "is_causal": right == 0}
        if left is not None:
            options["local_window_size"] = (min(left, geometry.key_length), 0)
        # Unless given lengths, cuDNN lets the keys that fill its last tile overflow in dQ.
        if has_lengths(operands) or geometry.query_length % 2 or geometry.key_length % _KEY_TILE:
            # A length of 0 becomes one position, which `load` has cleared.
            for name, length in (("query", self.rows), ("key_value", columns)):
                at_least_one = jnp.maximum(jnp.int32(length), 1)
                options[f"{name}_seq_lengths"] = jnp.broadcast_to(at_least_one, geometry.batch)

        bias, mask = jax.tree.map(
            lambda x: _padded(x, (1, 1, 2, 2)), (operands.bias, operands.mask)
        )
        attend = partial(jax.nn.dot_product_attention, mask=mask, implementation="cudnn", **options)
        query = self.load(geometry.query.read(operands.qkv), self.rows)
        key = self.load(geometry.key.read(operands.qkv), columns)
        value = geometry.value.read(operands.qkv)
        if self.value_offset is not None:
            value -= self.value_offset
        return jax.vjp(attend, query, key, self.load(value, columns), bias)


def _is_residual(saved: Array) -> bool:
    return saved.dtype == jnp.float32 and saved.ndim == 3


def on_one_device(function: Callable, *arguments: Any) -> Any:
    """Lowers `function` unpartitioned. The binding would ask for devices that JAX did not pass."""
    traced, results = jax.make_jaxpr(function, return_shape=True)(*arguments)
    outputs = _one_device_p.bind(*jax.tree.leaves(arguments), traced=traced)
    return jax.tree.unflatten(jax.tree.structure(results), outputs)


def _lower_on_one_device(context: mlir.LoweringRuleContext, *values: Any, traced: Any) -> Any:
    alone = mlir.ShardingContext(1, (jax.devices()[0],))  # Which device it is has no effect.
    module = context.module_context.replace(axis_context=alone)
    lower = mlir.lower_fun(jaxpr_as_fun(traced))
    return lower(context.replace(module_context=module), *values)


_one_device_p = Primitive("rlx_on_one_device")
_one_device_p.multiple_results = True
_one_device_p.def_abstract_eval(lambda *_, traced: traced.out_avals)
mlir.register_lowering(_one_device_p, _lower_on_one_device)
