"""Chooses tile shapes from what fits in registers and shared memory, and what is fastest."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl

from rlx_jax.backends.hopper import (
    backward_memory,
    bias,
    forward_kernel,
    persistent,
    transfers,
)
from rlx_jax.backends.hopper.tiles import BackwardTiles, ForwardTiles, Registers, Sums
from rlx_jax.devices import Device
from rlx_jax.problem import Operands, Problem

SHARED_BYTES = 227 * 1024
_BOOKKEEPING_REGISTERS = 28


def shared_bytes(scratch: Any) -> int:
    """Mosaic GPU aligns each buffer to 1 KB. A barrier takes 8 bytes."""

    def size(leaf: Any) -> int:
        if hasattr(leaf, "num_barriers"):
            return 8 * math.prod(leaf.num_barriers)
        if hasattr(leaf, "refs"):
            return max(map(shared_bytes, leaf.refs))
        return pl.cdiv(math.prod(leaf.shape) * jnp.dtype(leaf.dtype).itemsize, 1024) * 1024

    return sum(map(size, jax.tree.leaves(scratch)))


def forward_tiles(problem: Problem, operands: Operands, device: Device) -> ForwardTiles:
    shapes = sorted(
        _forward_shapes(problem, operands), key=lambda x: _forward_cycles(problem, x, device)
    )
    # The fastest shape that leaves room for two stages, with whatever else then fits.
    return next(
        tiles
        for least_stages in (2, 1)
        for shape in shapes
        for tiles in _forward_buffers(shape, least_stages)
        if shared_bytes(forward_kernel.Shared.types(problem, operands, tiles)) <= SHARED_BYTES
    )


def _forward_shapes(problem: Problem, operands: Operands) -> Iterator[ForwardTiles]:
    geometry = problem.geometry
    per_head = any(x is not None and x.shape[1] > 1 for x in (operands.mask, operands.bias))
    # A thread holds half a register for each score, and a quarter for each plane of its weight.
    per_key = 0.5 + 0.25 * _planes(problem) + (0.25 if _has_extras(operands) else 0)
    for consumers, keys in itertools.product((4, 3, 2, 1), (128, 96, 64, 32)):
        registers = geometry.value_dim / 2 + per_key * keys + _BOOKKEEPING_REGISTERS
        if registers > persistent.registers(consumers, _by_threads(problem))[0]:
            continue
        if bias.is_streamed(operands) and keys % 64:
            continue
        take_turns = consumers > 2
        tiles = ForwardTiles(consumers, keys, 2, 1, geometry.value_dim, take_turns)
        if (
            geometry.group % consumers == 0
            and consumers > 1
            and not per_head
            and not bias.is_streamed(operands)
        ):
            yield replace(tiles, across_heads=True)
        yield tiles


def _forward_cycles(problem: Problem, tiles: ForwardTiles, device: Device) -> float:
    """An estimate, with constants fitted to an H100 at head sizes from 32 to 256."""
    geometry, (left, right) = problem.geometry, problem.window
    steps: float = pl.cdiv(geometry.key_length, tiles.keys)
    if right is not None:
        average = max(problem.query_offset + right, 0) + (geometry.query_length + tiles.queries) / 2
        steps = min(steps, average / tiles.keys + 0.25 * bool(tiles.queries % tiles.keys))
    if left is not None and right is not None:
        steps = min(steps, pl.cdiv(max(left + right, 0) + tiles.queries, tiles.keys))
    features = (geometry.head_dim + geometry.value_dim) * (2 * _planes(problem) - 1)
    step = (tiles.keys + 40) * (5.4 + tiles.consumers * (1.4 + features / 58))
    row_blocks = pl.cdiv(geometry.query_length, tiles.queries)
    count = (
        geometry.batch
        * geometry.num_heads
        * row_blocks
        // (tiles.consumers if tiles.across_heads else 1)
    )
    return pl.cdiv(count, device.cores) * (steps + 1) * step


def _forward_buffers(shape: ForwardTiles, least_stages: int) -> Iterator[ForwardTiles]:
    """From the most memory to the least."""
    staged = [shape.staged_features] + [x for x in (128, 64) if x < shape.staged_features]
    for stages, slots, features in itertools.product((4, least_stages), (2, 1), staged):
        if stages <= 2 or (slots, features) == (2, shape.staged_features):
            yield replace(shape, stages=stages, query_slots=slots, staged_features=features)


def backward_tiles(problem: Problem, operands: Operands, device: Device) -> BackwardTiles | None:
    """None if even the smallest does not fit."""
    fitting = (
        tiles
        for tiles in _backward_choices(problem, operands, device)
        if shared_bytes(backward_memory.Shared.types(problem, operands, tiles)) <= SHARED_BYTES
    )
    if (tiles := next(fitting, None)) is None:
        return None
    if not tiles.resident and _adds_in_place(problem, tiles.keys):
        tiles = replace(tiles, sums=Sums.IN_PLACE)
    if tiles.registers == Registers.LEAN:
        return tiles
    linear = problem.softcap is None and problem.scale is not None and problem.scale > 0
    return replace(tiles, folds_shift=linear, folds_delta=not problem.dropout_rate)


def _backward_choices(
    problem: Problem, operands: Operands, device: Device
) -> Iterator[BackwardTiles]:
    """From the fastest to the leanest."""
    geometry, by_threads = problem.geometry, _by_threads(problem)
    plain = not (
        by_threads or _has_extras(operands) or operands.bias is not None or problem.softcap
    )
    # dK and dV take half a register for each feature.
    features = geometry.head_dim + geometry.value_dim
    if features <= (128 if by_threads else 160) and geometry.head_dim <= (64 if by_threads else 96):
        tiles = BackwardTiles(128, Registers.SHORT, query_apart=True)
        if _may_be_resident(problem, device):
            yield from _resident_choices(problem, operands, replace(tiles, sums=Sums.ON_CHIP))
        whole_sum = 2 * pl.cdiv(geometry.head_dim, 32) * 32
        for width, stages, slots in itertools.product((whole_sum, 64), (4, 3, 2), (2, 1)):
            yield replace(tiles, stages=stages, key_slots=slots, staged_features=width)
    if features <= (192 // _planes(problem) if by_threads else 256):
        for width in (128, 64):
            yield BackwardTiles(
                128, Registers.SPARE if plain else Registers.SHORT, staged_features=width
            )
    elif plain and features <= 320:
        yield BackwardTiles(128, Registers.LEAN, staged_features=96)
    for stages, width in itertools.product((2, 1), (128, 64, 32)):
        yield BackwardTiles(
            64, Registers.SPARE, stages=stages, score_slots=1, staged_features=width
        )


def _resident_choices(
    problem: Problem, operands: Operands, tiles: BackwardTiles
) -> Iterator[BackwardTiles]:
    # Threads can store the gradients with no staging, but not add up that of a bias.
    unstaged, has_bias = replace(tiles, staged_features=0), operands.bias is not None
    if _by_threads(problem) and not has_bias:
        for key_slots, score_slots in ((2, 2), (1, 2), (1, 1)):
            yield replace(unstaged, stages=4, key_slots=key_slots, score_slots=score_slots)
    for stages, key_slots in ((4, 2), (2, 2), (2, 1)):
        yield replace(tiles, stages=stages, key_slots=key_slots)
    # On a longer head, so lean a kernel loses more than the passes around it cost.
    if problem.geometry.key_length <= 512 and not has_bias:
        yield from (replace(unstaged, score_slots=slots) for slots in (2, 1))


def _may_be_resident(problem: Problem, device: Device) -> bool:
    geometry = problem.geometry
    # A block then runs a whole head, which pays if that is one tile or there are many heads.
    pays = geometry.key_length <= 128 or geometry.batch * geometry.num_kv_heads >= device.cores // 2
    return pays and geometry.head_dim == geometry.value_dim and "scale" not in problem.gradients


def _adds_in_place(problem: Problem, keys: int) -> bool:
    """Whether dQ is one tile's work, and TMA can write it. Rounded parts of a sum may cancel."""
    geometry = problem.geometry
    possible = not (geometry.packed or _by_threads(problem) or "scale" in problem.gradients)
    return possible and geometry.key_length <= keys


def _planes(problem: Problem) -> int:
    return 2 if problem.geometry.dtype == jnp.float32 else 1


def _by_threads(problem: Problem) -> bool:
    return transfers.for_geometry(problem.geometry).by_threads


def _has_extras(operands: Operands) -> bool:
    """Whether an option needs registers for each score."""
    gathers_bias = operands.bias is not None and not bias.is_streamed(operands)
    return gathers_bias or operands.alibi_slopes is not None or operands.dropout_seeds is not None
