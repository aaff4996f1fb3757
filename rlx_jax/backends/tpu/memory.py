"""What a chip has of vector memory (VMEM), and an estimate of what tiles take."""

import math
from dataclasses import replace

from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from rlx_jax.backends.tpu.tiles import FEW_QUERIES, Tiles, score_block_shape
from rlx_jax.devices import Device
from rlx_jax.layout import Geometry
from rlx_jax.layout.blocks import LANES, HeadBlocks
from rlx_jax.problem import Operands, Problem

_CHIP_ALIASES = {"v4 lite": "v4i", "v5 lite": "v5e", "v5": "v5p", "v6 lite": "v6e", "v7x": "7x"}


def chip(device: Device) -> pltpu.TpuInfo:
    """A chip that JAX does not know is taken for a v4, which has the least VMEM."""
    name = device.name.lower().removeprefix("tpu").strip()
    known = {version.value: version for version in pltpu.ChipVersion}
    return pltpu.get_tpu_info_for_chip(known.get(_CHIP_ALIASES.get(name, name), known["v4"]), 1)


def sized(problem: Problem, operands: Operands, tiles: Tiles) -> Tiles:
    """With `vmem_bytes` filled in."""
    own = _backward_bytes if tiles.span else _forward_bytes
    total = _common_bytes(problem, operands, tiles) + own(problem, operands, tiles)
    return replace(tiles, vmem_bytes=total)


def _common_bytes(problem: Problem, operands: Operands, tiles: Tiles) -> int:
    geometry = problem.geometry
    total = _blocks(geometry, tiles.queries, tiles.heads, "query", "output")
    total += _blocks(geometry, tiles.keys, tiles.kv_heads, "key", "value")
    total += 2 * (_floats(tiles.heads, 8, tiles.queries) + _floats(1, 8, tiles.keys))  # Rows, ids.
    for array in (operands.query_segments, operands.query_positions):
        total += 0 if array is None else 2 * _floats(1, tiles.queries, LANES)
    for array in (operands.bias, operands.mask):
        if array is not None:
            total += 2 * padded_bytes(score_block_shape(array.shape, tiles), array.dtype.itemsize)
    # One head's operands, widened to float32 to be masked, are live beside its scores.
    return total + _floats(1, tiles.queries + tiles.keys, geometry.head_dim, geometry.value_dim)


def _forward_bytes(problem: Problem, operands: Operands, tiles: Tiles) -> int:
    geometry = problem.geometry
    total = _floats(tiles.heads, tiles.queries, geometry.value_dim, LANES, LANES)
    # What rounding takes from the output. It always counts, so that training has the same tiles.
    if geometry.dtype != problem.accumulator_dtype:
        total += _blocks(geometry, tiles.queries, tiles.heads, "output")
    if tiles.interleaved:
        total += _floats(tiles.kv_heads, tiles.keys, LANES, LANES)
    folded = tiles.heads // tiles.kv_heads if tiles.queries <= FEW_QUERIES else 1
    return total + _floats(4 * folded, tiles.queries, tiles.keys)  # Live scores.


def _backward_bytes(problem: Problem, operands: Operands, tiles: Tiles) -> int:
    geometry = problem.geometry
    if tiles.span < geometry.key_length:  # dQ comes in and goes out, in float32.
        wide = replace(geometry, dtype=problem.accumulator_dtype)
        total = 2 * _blocks(wide, tiles.queries, tiles.heads, "query")
    else:
        total = _blocks(geometry, tiles.queries, tiles.heads, "query")
    total += _blocks(geometry, tiles.span, tiles.kv_heads, "key", "value")
    total += _floats(tiles.heads, tiles.queries, geometry.head_dim)
    total += _floats(tiles.kv_heads, tiles.span, geometry.head_dim, geometry.value_dim)
    if (bias := operands.bias) is not None and "bias" in problem.gradients:
        total += padded_bytes(score_block_shape(bias.shape, tiles), 4 + 2 * bias.dtype.itemsize)
    return total + _floats(5, tiles.queries, tiles.keys)  # Live scores.


def _blocks(geometry: Geometry, rows: int, heads: int, *names: str) -> int:
    """The pipeline keeps two buffers for each."""
    shapes = (HeadBlocks(getattr(geometry, name), heads).block_shape(rows) for name in names)
    return sum(2 * padded_bytes(shape[1:], geometry.dtype.itemsize) for shape in shapes)


def _floats(count: int, rows: int, *widths: int) -> int:
    return sum(padded_bytes((count, rows, width), 4) for width in widths)


def padded_bytes(shape: tuple, itemsize: int) -> int:
    """In VMEM the last two axes fill whole registers, of 128 lanes by 32 bytes."""
    *leading, rows, lanes = shape
    return math.prod(leading) * pl.cdiv(rows * itemsize, 32) * 32 * pl.cdiv(lanes, LANES) * LANES
