"""Flash attention for TPUs, in Pallas Mosaic."""

import jax
import jax.numpy as jnp

from rlx_jax.backends.contract import Strategy
from rlx_jax.backends.tpu import backward_kernel, bias_kernel, conversion, forward_kernel, tiles
from rlx_jax.backends.tpu.conversion import converted, planned, reordered, with_arrays
from rlx_jax.backends.tpu.gradients import backward_inputs
from rlx_jax.backends.tpu.launch import Pass
from rlx_jax.backends.tpu.schedule import Schedule, smem_bytes
from rlx_jax.core import rounding
from rlx_jax.devices import Device
from rlx_jax.problem import Operands, Problem, Result

_LARGEST_HEAD = 256


def refusal(problem: Problem, operands: Operands, device: Device) -> str | None:
    geometry = problem.geometry
    dims = (geometry.head_dim, geometry.value_dim)
    if device.platform != "tpu" or tiles.chip(device).generation < 4:
        return f"it needs a TPU from v4 on, not {device.name}"
    if geometry.dtype.itemsize > 4:
        return f"it takes up to 32 bits, not {geometry.dtype}"
    if max(dims) > _LARGEST_HEAD:
        return f"it takes head sizes up to {_LARGEST_HEAD}, not {dims}"
    if operands.page_table is not None:
        if (size := operands.qkv[1].shape[1]) % tiles.PAGE_STEP:
            return f"it takes page sizes that are multiples of {tiles.PAGE_STEP}, not {size}"
        # The row-wise path reads only the pages in use, so this copy must be asked for by name.
        if geometry.dtype not in conversion.NATIVE_DTYPES and problem.implementation is None:
            return f"it would copy a whole pool of {geometry.dtype} pages to float32"
    if geometry.is_empty:
        return None
    smem = tiles.chip(device).smem_capacity_bytes * 3 // 4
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
    call = with_arrays(planned(problem, operands, device, tiles.forward_tiles), given, operands)
    with jax.enable_x64(False):  # Mosaic has no 64-bit indices.
        result, lost = forward_kernel.forward(call)
    used = call.problem.geometry
    if problem.return_remainder:
        wide = result.output.astype(jnp.float32)
        if lost is None:  # The kernel ran in float32.
            remainder = rounding.remainder(wide, given.dtype)
        else:
            remainder = rounding.remainder(wide + lost.astype(jnp.float32), given.dtype, wide)
        result = result._replace(remainder=reordered(remainder, used, given))
    return result._replace(output=converted(result.output, used, given))


def backward(
    problem: Problem, operands: Operands, device: Device, result: Result, cotangent: Result
) -> Operands:
    given = problem.geometry
    call = with_arrays(planned(problem, operands, device, tiles.backward_tiles), given, operands)
    used = call.problem.geometry
    output = rounding.widened(result.output, result.remainder, jnp.float32)
    result = result._replace(output=reordered(output, given, used), remainder=None)
    cotangent = cotangent._replace(output=converted(cotangent.output, given, used))
    with jax.enable_x64(False):
        inputs = backward_inputs(call, result, cotangent)
        schedule = Schedule.of(call.problem, call.operands, call.tiles)
        found = backward_kernel.backward(call, inputs, schedule)
        if operands.bias is not None and "bias" in problem.gradients:
            bias = bias_kernel.bias_gradient(call, inputs, schedule)
            found = found._replace(bias=bias.astype(operands.bias.dtype))
    qkv = tuple(converted(array, used, given) for array in found.qkv)
    return found._replace(qkv=(jnp.concatenate(qkv, axis=2),) if given.packed else qkv)


def _passes(
    problem: Problem, operands: Operands, device: Device, with_backward: bool
) -> list[Pass]:
    rules = (tiles.forward_tiles, tiles.backward_tiles)[: 2 if with_backward else 1]
    return [planned(problem, operands, device, rule) for rule in rules]
