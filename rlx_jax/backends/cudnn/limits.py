"""The calls that cuDNN cannot run, or would get wrong."""

import math

import jax.numpy as jnp

from rlx_jax.backends.cudnn.binding import has_lengths, head_size
from rlx_jax.backends.rowwise.spans import is_gathered
from rlx_jax.devices import Device
from rlx_jax.layout import Geometry
from rlx_jax.problem import Operands, Problem

_LARGEST_GRID_AXIS = 65_535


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
    if geometry.batch * max(lengths) * geometry.num_heads * head_size(geometry) >= 2**31:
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
        if operands.mask is not None or has_lengths(operands):
            return "it takes no bias beside a mask or lengths"
    return None
