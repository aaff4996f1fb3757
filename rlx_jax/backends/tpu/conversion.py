"""The copies that bring a call into a form that the kernels take. Most calls need none."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from rlx_jax.backends.tpu.tile_rule import is_crowded
from rlx_jax.backends.tpu.tiles import Tiles
from rlx_jax.backends.tpu.windows import Pass
from rlx_jax.core import rounding
from rlx_jax.devices import Device
from rlx_jax.layout import Geometry
from rlx_jax.problem import Operands, Problem

NATIVE_DTYPES = (jnp.bfloat16, jnp.float32)

type TileRule = Callable[[Problem, Operands, Device], Tiles]


def planned(problem: Problem, operands: Operands, device: Device, rule: TileRule) -> Pass:
    """The pass that runs, with shapes for operands.

    Heads that end inside a run of lanes come many to a block. Where VMEM is too small for that,
    the call is transposed to BHSD, in which any one head is a block.
    """
    shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, _native(x.dtype)), operands)
    geometry = replace(problem.geometry, dtype=_native(problem.geometry.dtype))
    problem = replace(problem, geometry=geometry)
    if is_crowded(tiles := rule(problem, shapes, device), geometry) and operands.page_table is None:
        problem = replace(problem, geometry=replace(geometry, layout="BHSD", packed=False))
        tiles = rule(problem, shapes, device)
    return Pass(problem, shapes, tiles)


def prepared(problem: Problem, operands: Operands, device: Device, rule: TileRule) -> Pass:
    """Likewise, with the arrays."""
    given, call = problem.geometry, planned(problem, operands, device, rule)
    if call.problem.geometry.layout != given.layout:
        parts = (given.query, given.key, given.value)
        operands = operands._replace(qkv=tuple(x.read(operands.qkv).swapaxes(1, 2) for x in parts))
    return replace(call, operands=jax.tree.map(lambda x: x.astype(_native(x.dtype)), operands))


def in_layout(array: Array, source: Geometry, target: Geometry) -> Array:
    """An output or a gradient, in the layout of `target`."""
    return array if source.layout == target.layout else array.swapaxes(1, 2)


def converted(array: Array, source: Geometry, target: Geometry) -> Array:
    """Likewise, and in its dtype."""
    return in_layout(array, source, target).astype(target.dtype)


def remainder(output: Array, lost: Array | None, given: Geometry) -> Array:
    """From a kernel's output and what it `lost` in rounding, if it rounded."""
    wide = output.astype(jnp.float32)
    if lost is None:
        return rounding.remainder(wide, given.dtype)
    return rounding.remainder(wide + lost.astype(jnp.float32), given.dtype, rounded=wide)


def copies(problem: Problem, operands: Operands, passes: list[Pass]) -> tuple[str, ...]:
    geometry, bias = problem.geometry, operands.bias
    is_transposed = any(call.problem.geometry.layout != geometry.layout for call in passes)
    viewed = "the query's" if passes[0].tiles.interleaved else "an input's"
    made = {
        "query, key and value, to float32": geometry.dtype not in NATIVE_DTYPES,
        "query, key and value, to BHSD in a pass whose heads would crowd VMEM": is_transposed,
        "bias, to float32": bias is not None and bias.dtype not in NATIVE_DTYPES,
        "mask, to int8": operands.mask is not None,
        "the gradient, joined from its three parts": geometry.packed,
        f"any that XLA makes to view {viewed} [B,S,H,D] as [B,S,H*D]": geometry.layout == "BSHD",
    }
    return tuple(copy for copy, is_made in made.items() if is_made)


def _native(dtype: Any) -> np.dtype:
    is_foreign = jnp.issubdtype(dtype, jnp.floating) and dtype not in NATIVE_DTYPES
    return np.dtype(jnp.float32 if is_foreign else dtype)
