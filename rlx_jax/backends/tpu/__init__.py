"""Flash attention for TPUs, in Pallas Mosaic."""

import jax
import jax.numpy as jnp

from rlx_jax.backends.contract import Strategy
from rlx_jax.backends.tpu import (
    backward_pass,
    bias_kernel,
    conversion,
    forward_kernel,
    memory,
    tile_rule,
)
from rlx_jax.backends.tpu.conversion import converted, in_layout, planned, prepared
from rlx_jax.backends.tpu.gradients import backward_inputs
from rlx_jax.backends.tpu.schedule import Schedule, smem_bytes
from rlx_jax.backends.tpu.tiles import PAGE_STEP
from rlx_jax.backends.tpu.windows import Pass
from rlx_jax.core import rounding
from rlx_jax.devices import Device
from rlx_jax.problem import Operands, Problem, Result

_LARGEST_HEAD = 256


def refusal(problem: Problem, operands: Operands, device: Device) -> str | None:
    geometry = problem.geometry
    dims = (geometry.head_dim, geometry.value_dim)
    if device.platform != "tpu" or memory.chip(device).generation < 4:
        return f"it needs a TPU from v4 on, not {device.name}"
    if geometry.dtype.itemsize > 4:
        return f"it takes up to 32 bits, not {geometry.dtype}"
    if max(dims) > _LARGEST_HEAD:
        return f"it takes head sizes up to {_LARGEST_HEAD}, not {dims}"
    if operands.page_table is not None:
        if (size := operands.qkv[1].shape[1]) % PAGE_STEP:
            return f"it takes page sizes that are multiples of {PAGE_STEP}, not {size}"
        # The row-wise path reads only the pages in use, so this copy must be asked for by name.
        if geometry.dtype not in conversion.NATIVE_DTYPES and problem.implementation is None:
            return f"it would copy a whole pool of {geometry.dtype} pages to float32"
    if geometry.is_empty:
        return None
    smem = memory.chip(device).smem_capacity_bytes * 3 // 4
    for call in _passes(problem, operands, device, with_backward=bool(problem.gradients)):
        if not call.tiles.fits:
            return f"its smallest tile is too large ({call.tiles})"
        if (needed := smem_bytes(call.problem, call.operands, call.tiles)) > smem:
            return f"its schedule takes {needed} bytes of scalar memory, of {smem}; split the batch"
    return None


def strategy(problem: Problem, operands: Operands, device: Device) -> Strategy:
    passes = _passes(problem, operands, device, with_backward=operands.page_table is None)
    described = "\n".join(str(call.tiles) for call in passes)
    return Strategy(described, conversion.copies(problem, operands, passes))


def forward(problem: Problem, operands: Operands, device: Device) -> Result:
    given = problem.geometry
    call = prepared(problem, operands, device, tile_rule.forward_tiles)
    with jax.enable_x64(False):  # Mosaic has no 64-bit indices.
        result, lost = forward_kernel.forward(call)
    used = call.problem.geometry
    if problem.return_remainder:
        remainder = conversion.remainder(result.output, lost, given)
        result = result._replace(remainder=in_layout(remainder, used, given))
    return result._replace(output=converted(result.output, used, given))


def backward(
    problem: Problem, operands: Operands, device: Device, result: Result, cotangent: Result
) -> Operands:
    given = problem.geometry
    call = prepared(problem, operands, device, tile_rule.backward_tiles)
    used = call.problem.geometry
    output = rounding.widened(result.output, result.remainder, jnp.float32)
    result = result._replace(output=in_layout(output, given, used), remainder=None)
    cotangent = cotangent._replace(output=converted(cotangent.output, given, used))
    with jax.enable_x64(False):
        inputs = backward_inputs(call, result, cotangent)
        schedule = Schedule.of(call.problem, call.operands, call.tiles)
        found = backward_pass.backward(call, inputs, schedule)
        if operands.bias is not None and "bias" in problem.gradients:
            bias = bias_kernel.bias_gradient(call, inputs, schedule)
            found = found._replace(bias=bias.astype(operands.bias.dtype))
    qkv = tuple(converted(array, used, given) for array in found.qkv)
    return found._replace(qkv=(jnp.concatenate(qkv, axis=2),) if given.packed else qkv)


def _passes(
    problem: Problem, operands: Operands, device: Device, with_backward: bool
) -> list[Pass]:
    rules = (tile_rule.forward_tiles, tile_rule.backward_tiles)[: 2 if with_backward else 1]
    return [planned(problem, operands, device, rule) for rule in rules]
