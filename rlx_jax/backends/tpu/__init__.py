"""Flash attention for TPUs, in Pallas Mosaic."""

from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from rlx_jax.backends.contract import Strategy
from rlx_jax.backends.tpu import backward_kernel, bias_kernel, forward_kernel, tiles
from rlx_jax.backends.tpu.gradients import backward_inputs
from rlx_jax.backends.tpu.launch import Pass
from rlx_jax.backends.tpu.schedule import Schedule, smem_bytes
from rlx_jax.devices import Device
from rlx_jax.problem import Operands, Problem, Result

_LARGEST_HEAD = 256
_NATIVE_DTYPES = (jnp.bfloat16, jnp.float32)


def refusal(problem: Problem, operands: Operands, device: Device) -> str | None:
    geometry = problem.geometry
    dims = (geometry.head_dim, geometry.value_dim)
    if device.platform != "tpu" or tiles.chip(device).generation < 4:
        return f"it needs a TPU from v4 on, not {device.name}"
    if geometry.dtype.itemsize > 4:
        return f"it takes up to 32 bits, not {geometry.dtype}"
    if max(dims) > _LARGEST_HEAD:
        return f"it takes head sizes up to {_LARGEST_HEAD}, not {dims}"
    if operands.page_table is not None and (size := operands.qkv[1].shape[1]) % tiles.PAGE_STEP:
        return f"it takes page sizes that are multiples of {tiles.PAGE_STEP}, not {size}"
    smem = tiles.chip(device).smem_capacity_bytes * 3 // 4
    for call in _passes(problem, operands, device):
        if not call.tiles.fits:
            return f"its smallest tile is too large ({call.tiles})"
        if (needed := smem_bytes(call.problem, call.operands, call.tiles)) > smem:
            return f"its schedule takes {needed} bytes of scalar memory, of {smem}; split the batch"
    return None


def strategy(problem: Problem, operands: Operands, device: Device) -> Strategy:
    arrays = {"query, key and value": operands.qkv[0], "bias": operands.bias}
    copies = [
        f"{name}, to float32"
        for name, array in arrays.items()
        if array is not None and array.dtype not in _NATIVE_DTYPES
    ]
    copies += ["mask, to int8"] * (operands.mask is not None)
    copies += ["the gradient, joined from its three parts"] * problem.geometry.packed
    copies += ["any that XLA makes to view [B,S,H,D] as [B,S,H*D]"] * (
        problem.geometry.layout == "BSHD"
    )
    passes = _passes(problem, operands, device, both=operands.page_table is None)
    return Strategy("\n".join(str(call.tiles) for call in passes), tuple(copies))


def forward(problem: Problem, operands: Operands, device: Device) -> Result:
    with jax.enable_x64(False):  # Mosaic has no 64-bit indices.
        problem_run, arrays = _native_problem(problem), _native(operands)
        chosen = tiles.forward_tiles(problem_run, arrays, device)
        result = forward_kernel.forward(Pass(problem_run, arrays, chosen))
    return result._replace(output=result.output.astype(problem.geometry.dtype))


def backward(
    problem: Problem, operands: Operands, device: Device, result: Result, cotangent: Result
) -> Operands:
    with jax.enable_x64(False):
        problem, arrays = _native_problem(problem), _native(operands)
        call = Pass(problem, arrays, tiles.backward_tiles(problem, arrays, device))
        inputs = backward_inputs(call, result, _native(cotangent))
        schedule = Schedule.of(problem, arrays, call.tiles)
        found = backward_kernel.backward(call, inputs, schedule)
        bias = None
        if "bias" in problem.gradients:
            bias = bias_kernel.bias_gradient(call, inputs, schedule)
    return found._replace(
        qkv=tuple(array.astype(operands.qkv[0].dtype) for array in found.qkv),
        bias=None if bias is None or operands.bias is None else bias.astype(operands.bias.dtype),
    )


def _passes(problem: Problem, operands: Operands, device: Device, both: bool = False) -> list[Pass]:
    """The passes that the call runs, on shapes alone."""
    problem, shapes = _native_problem(problem), jax.eval_shape(_native, operands)
    rules = (tiles.forward_tiles, tiles.backward_tiles)[: 2 if both or problem.gradients else 1]
    return [Pass(problem, shapes, rule(problem, shapes, device)) for rule in rules]


def _native_dtype(dtype: Any) -> np.dtype:
    """A TPU computes in no other floats."""
    is_foreign = jnp.issubdtype(dtype, jnp.floating) and dtype not in _NATIVE_DTYPES
    return np.dtype(jnp.float32 if is_foreign else dtype)


def _native[T](arrays: T) -> T:
    return jax.tree.map(lambda array: array.astype(_native_dtype(array.dtype)), arrays)


def _native_problem(problem: Problem) -> Problem:
    geometry = problem.geometry
    return replace(problem, geometry=replace(geometry, dtype=_native_dtype(geometry.dtype)))
