"""cuDNN's flash attention, through `jax.nn.dot_product_attention`, for other NVIDIA GPUs.

The statistics are the row-wise path's, so that it can stand in for either pass.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import Primitive, jaxpr_as_fun
from jax.interpreters import mlir

from rlx_jax.backends import rowwise
from rlx_jax.backends.contract import Strategy
from rlx_jax.backends.rowwise.spans import is_gathered
from rlx_jax.core import softmax
from rlx_jax.core.integers import Integer, divide_up, minimum, select
from rlx_jax.core.mask import Band, visible_band
from rlx_jax.core.score import pending_unit
from rlx_jax.devices import Device
from rlx_jax.layout import Geometry
from rlx_jax.problem import Operands, Problem, Result

_HEAD_MULTIPLE = 8
_KEY_TILE = 128
_LARGEST_GRID_AXIS = 65_535
# The binding hides a key by adding this to its score, in a bfloat16 call.
_HIDDEN = -(2.0**41)


def refusal(problem: Problem, operands: Operands, device: Device) -> str | None:
    return (
        _refuse_device(problem.geometry, device)
        or _refuse_sizes(problem.geometry)
        or _refuse_options(problem, operands)
        or _refuse_band(problem, operands)
        or _refuse_mask_and_bias(problem, operands)
    )


def _refuse_device(geometry: Geometry, device: Device) -> str | None:
    if device.compute_capability is None or device.compute_capability < (8, 0):
        return f"it needs an NVIDIA GPU from Ampere on, not {device.name}"
    if device.ahead_of_time:
        return "it can be neither exported nor compiled for a GPU that is absent"
    largest = 256 if device.compute_capability == (9, 0) else 128
    if (size := max(geometry.head_dim, geometry.value_dim)) > largest:
        return f"it takes head sizes up to {largest} on {device.name}, not {size}"
    return None


def _refuse_sizes(geometry: Geometry) -> str | None:
    lengths = geometry.query_length, geometry.key_length
    if geometry.dtype not in (jnp.bfloat16, jnp.float16):
        return f"it takes bfloat16 and float16, not {geometry.dtype}"
    if min(lengths) == 1:
        return "it needs at least two queries and two keys"
    if max(geometry.batch, geometry.num_heads) > _LARGEST_GRID_AXIS:
        return f"it takes at most {_LARGEST_GRID_AXIS} batch rows and heads"
    if geometry.batch * max(lengths) * geometry.num_heads * _head_size(geometry) >= 2**31:
        return "it takes arrays of fewer than 2**31 elements"
    return None


def _refuse_options(problem: Problem, operands: Operands) -> str | None:
    used = {
        "softcap": problem.softcap is not None,
        "alibi_slopes": operands.alibi_slopes is not None,
        "dropout": operands.dropout_seeds is not None,
        "segment_ids": operands.query_segments is not None,
        "ragged batches": operands.query_positions is not None,
        "paged caches": operands.page_table is not None,
        "a traced scale": problem.scale is None,
        "a scale that is not positive": problem.scale is not None and problem.scale <= 0,
        "reproducible_grad": problem.reproducible_grad,
    }
    names = [name for name in used if used[name]]
    return f"it does not take {', '.join(names)}" if names else None


def _refuse_band(problem: Problem, operands: Operands) -> str | None:
    if problem.window == (None, None):
        return None
    if operands.query_offset is not None or problem.query_offset:
        return "it takes no query_offset"
    left, right = problem.window
    if right != 0 or (left or 0) < 0:
        return "its windows end at the query"
    if left is not None and problem.geometry.query_length > problem.geometry.key_length:
        return "its windows need at least as many keys as queries"
    return None


def _refuse_mask_and_bias(problem: Problem, operands: Operands) -> str | None:
    geometry = problem.geometry
    lengths = geometry.query_length, geometry.key_length
    for name in ("mask", "bias"):
        if (array := getattr(operands, name)) is None:
            continue
        if array.shape[2:] != lengths or is_gathered(array, getattr(problem, f"{name}_rows")):
            return f"it would have to expand the broadcast {name}"
        if math.prod(array.shape) >= 2**31:
            return f"it takes a {name} of fewer than 2**31 elements"
        if problem.window[0] is not None:
            return f"it takes no {name} beside a window"
    if operands.mask is not None and geometry.dtype == jnp.float16:
        return "its float16 mask lets large scores through"
    if operands.bias is not None:
        if operands.bias.dtype not in (geometry.dtype, jnp.float32):
            return "it takes a bias in float32 or the query's dtype"
        if operands.mask is not None or _has_lengths(operands):
            return "it takes no bias beside a mask or lengths"
    return None


def strategy(problem: Problem, operands: Operands, device: Device) -> Strategy:
    geometry = problem.geometry
    size = _head_size(geometry)
    reasons = {
        "as separate BSHD arrays": geometry.packed or geometry.layout != "BSHD",
        f"with heads padded to {size}": min(geometry.head_dim, geometry.value_dim) < size,
        "padded to even lengths": geometry.query_length % 2 or geometry.key_length % 2,
        "with zeros past the lengths": _has_lengths(operands),
    }
    copies = [f"Q, K and V, {reason}" for reason in reasons if reasons[reason]]
    copies += ["the mask, as a bias"] * (operands.mask is not None)
    return Strategy("chosen by cuDNN", tuple(copies))


def forward(problem: Problem, operands: Operands, device: Device) -> Result:
    call = _Call(problem, operands)
    output, own = _on_one_device(_Call.forward, call)
    empty = ~call.valid(call.rows, own.shape[2])[:, None, :, 0, 0]
    if operands.mask is not None:
        empty |= jnp.isclose(own, _HIDDEN)
    unit = pending_unit(problem, operands)
    seen = softmax.RowStatistics(
        jnp.where(empty, 0, own / unit), jnp.where(empty, 0, jnp.ones_like(own))
    )
    sink = None if operands.sinks is None else operands.sinks[..., None]
    factor, residual, log2_total = softmax.finish(seen, unit, sink)
    if sink is not None:
        output = output.astype(factor.dtype) * factor.swapaxes(1, 2)[..., None]
    if operands.mask is not None or _has_lengths(operands):
        output = jnp.where(empty.swapaxes(1, 2)[..., None], 0, output)
    statistics = jnp.stack([seen.maximum, jnp.where(empty, jnp.inf, log2_total)], axis=2)
    result = Result(
        call.store(output),
        residual.swapaxes(1, 2) if problem.return_residual else None,
        statistics if problem.return_statistics else None,
    )
    if operands.bias is None:
        return result
    # A row whose bias is all the lowest float overflows, and comes out as if it were empty.
    by_rows = partial(rowwise.forward, problem, operands, device, frugal=True)
    return lax.cond(_is_moderate(problem, own), lambda: result, by_rows)


def backward(
    problem: Problem, operands: Operands, device: Device, result: Result, cotangent: Result
) -> Operands:
    assert result.statistics is not None
    maximum, log2_total = result.statistics[:, :, 0], result.statistics[:, :, 1]
    residual = maximum * pending_unit(problem, operands) + log2_total / softmax.LOG2_E
    residual = jnp.where(log2_total == jnp.inf, 0, residual)
    bias = operands.bias if "bias" in problem.gradients else None

    def from_residual() -> Operands:
        # cuDNN takes no cotangent of the residual, and gets a float32 bias's gradient wrong.
        if cotangent.residual is not None or (bias is not None and bias.dtype == jnp.float32):
            return rowwise.backward(problem, operands, device, result, cotangent)
        call = _Call(problem, operands)
        return _on_one_device(_Call.backward, call, result.output, residual, cotangent.output)

    def afresh() -> Operands:
        saved = rowwise.forward(problem, operands, device, frugal=True)
        return rowwise.backward(problem, operands, device, saved, cotangent, frugal=True)

    return lax.cond(_is_moderate(problem, residual), from_residual, afresh)


def _is_moderate(problem: Problem, residual: Array) -> Array:
    """cuDNN keeps one float32 for each row, whose rounding must vanish beside the dtype's."""
    ratio = float(jnp.finfo(problem.geometry.dtype).eps) / float(jnp.finfo(jnp.float32).eps)
    return (abs(residual) < ratio / 8).all()


def _has_lengths(operands: Operands) -> bool:
    return operands.query_lengths is not None or operands.key_lengths is not None


def _padded(array: Array, multiples: tuple[int, ...]) -> Array:
    sizes = zip(array.shape, multiples, strict=True)
    return jnp.pad(array, [(0, -size % multiple) for size, multiple in sizes])


def _head_size(geometry: Geometry) -> int:
    """The binding takes one size for all of Q, K and V."""
    return divide_up(max(geometry.head_dim, geometry.value_dim), _HEAD_MULTIPLE) * _HEAD_MULTIPLE


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class _Call:
    """A call as the binding takes it: `[B,S,H,D]` arrays that hold nothing past the lengths."""

    problem: Problem = field(metadata={"static": True})
    operands: Operands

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
        if not _has_lengths(self.operands):
            return array
        return jnp.where(self.valid(lengths, array.shape[1]), array, 0)

    def load(self, array: Array, lengths: Integer) -> Array:
        """When it is differentiated, the binding refuses odd lengths, even with no bias."""
        return _padded(self.cleared(array, lengths), (1, 2, 1, _head_size(self.problem.geometry)))

    def store(self, array: Array) -> Array:
        geometry = self.problem.geometry
        return (array if geometry.layout == "BSHD" else array.swapaxes(1, 2)).astype(geometry.dtype)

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
        if _has_lengths(operands) or geometry.query_length % 2 or geometry.key_length % _KEY_TILE:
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
        value = self.load(geometry.value.read(operands.qkv), columns)
        return jax.vjp(attend, query, key, value, bias)


def _is_residual(saved: Array) -> bool:
    return saved.dtype == jnp.float32 and saved.ndim == 3


def _on_one_device(function: Callable, *arguments: Any) -> Any:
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
