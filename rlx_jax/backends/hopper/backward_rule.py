"""Chooses the backward tile: the first within the budget, from the fastest to the leanest."""

import itertools
from collections.abc import Iterator
from dataclasses import replace

from jax.experimental import pallas as pl

from rlx_jax.backends.hopper import budget, transfers
from rlx_jax.backends.hopper.matmul import DEPTH
from rlx_jax.backends.hopper.tiles import (
    QUERIES,
    BackwardTiles,
    Registers,
    ShortTiles,
    Sums,
    allotment,
)
from rlx_jax.devices import Device
from rlx_jax.problem import Operands, Problem

_MOST_SPLITS = 32
# In steps of the kernel: what a tile costs beside its steps, and the launch that sums the splits.
_TILE_STEPS = 2
_SUM_STEPS = 5


def choose(
    problem: Problem, operands: Operands, device: Device
) -> BackwardTiles | ShortTiles | None:
    """None if even the smallest does not fit."""
    for short in _short_choices(problem, operands):
        if budget.launches(problem, short) and budget.of(problem, operands, short).fits:
            return short
    choices = _choices(problem, operands, device)
    if (tiles := next((x for x in choices if budget.of(problem, operands, x).fits), None)) is None:
        return None
    if not tiles.resident and _stores_whole(problem, tiles.keys):
        tiles = replace(tiles, sums=Sums.NONE)
    if not tiles.resident:
        tiles = replace(tiles, splits=_splits(problem, tiles, device))
    if tiles.registers == Registers.LEAN:
        return tiles
    linear = problem.softcap is None and problem.scale is not None and problem.scale > 0
    return replace(tiles, folds_shift=linear, folds_delta=not problem.dropout_rate)


def _short_choices(problem: Problem, operands: Operands) -> Iterator[ShortTiles]:
    geometry, gradients = problem.geometry, problem.gradients
    lengths = (geometry.query_length, geometry.key_length)
    if max(lengths) > QUERIES or geometry.group > 1 or gradients & {"scale", "alibi_slopes"}:
        return
    if max(geometry.head_dim, geometry.value_dim) > 128:
        return
    whole_bias = operands.bias is not None and operands.bias.shape[2:] == lengths
    if "bias" in gradients and (problem.reproducible_grad or not whole_bias):
        return
    for teams, slots in ((4, 2), (3, 2), (4, 1), (3, 1), (2, 2), (2, 1)):
        yield ShortTiles(pl.cdiv(geometry.key_length, DEPTH) * DEPTH, teams, slots)


def _choices(problem: Problem, operands: Operands, device: Device) -> Iterator[BackwardTiles]:
    geometry, by_threads = problem.geometry, transfers.for_geometry(problem.geometry).by_threads
    has_options = budget.has_extras(operands) or operands.bias is not None or problem.softcap
    plain = not (by_threads or has_options)
    tiles = BackwardTiles(128, Registers.SHORT, query_apart=True)
    if 2 * budget.accumulator(geometry.head_dim) <= allotment(tiles, by_threads).query:
        if _may_be_resident(problem, device):
            yield from _resident_choices(problem, operands, replace(tiles, sums=Sums.ON_CHIP))
        whole_sum = 2 * pl.cdiv(geometry.head_dim, 32) * 32
        for width, stages, slots in itertools.product((whole_sum, 64), (4, 3, 2), (2, 1)):
            yield replace(tiles, stages=stages, key_slots=slots, staged_features=width)
    for width in (128, 64):
        yield BackwardTiles(
            128, Registers.SPARE if plain else Registers.SHORT, staged_features=width
        )
    if plain:
        yield BackwardTiles(128, Registers.LEAN, staged_features=96)
    for stages, width in itertools.product((2, 1), (128, 64, 32)):
        yield BackwardTiles(
            64, Registers.SPARE, stages=stages, score_slots=1, staged_features=width
        )


def _resident_choices(
    problem: Problem, operands: Operands, tiles: BackwardTiles
) -> Iterator[BackwardTiles]:
    geometry = problem.geometry
    if transfers.for_geometry(geometry).by_threads:  # Their loads are slow, so they run far ahead.
        for stages, key_slots, score_slots in ((4, 2, 2), (3, 2, 1), (3, 1, 1)):
            yield replace(tiles, stages=stages, key_slots=key_slots, score_slots=score_slots)
    for stages, key_slots in ((4, 2), (2, 2), (2, 1)):
        yield replace(tiles, stages=stages, key_slots=key_slots)
    # Threads can store the gradients with no staging, but not add up those of a bias or slopes.
    # On a longer head, so lean a kernel loses more than the passes around it cost.
    adds = operands.bias is not None or "alibi_slopes" in problem.gradients
    if geometry.key_length <= 512 and not adds:
        yield from (replace(tiles, staged_features=0, score_slots=slots) for slots in (2, 1))


def _may_be_resident(problem: Problem, device: Device) -> bool:
    geometry = problem.geometry
    # A block then runs a whole head, which pays if that is one tile or there are many heads.
    pays = geometry.key_length <= 128 or geometry.batch * geometry.num_kv_heads >= device.cores // 2
    return pays and geometry.head_dim == geometry.value_dim and "scale" not in problem.gradients


def _splits(problem: Problem, tiles: BackwardTiles, device: Device) -> int:
    """The count with which the last SM finishes first, in steps."""
    geometry, (left, right) = problem.geometry, problem.window
    count = geometry.batch * geometry.num_kv_heads * pl.cdiv(geometry.key_length, tiles.keys)
    blocks = pl.cdiv(geometry.query_length, QUERIES)
    seen = blocks if left is None or right is None else pl.cdiv(left + right + tiles.keys, QUERIES)

    def steps(splits: int) -> float:
        longest = min(pl.cdiv(blocks, splits), max(seen, 1)) * geometry.group + _TILE_STEPS
        if problem.window == (None, None):
            busy: float = pl.cdiv(count * splits, device.cores) * longest
        else:  # Uneven tiles, longest first, fill in around each other.
            total = min(seen, blocks / 2) * geometry.group + _TILE_STEPS * splits
            busy = max(longest, count * total / device.cores + longest / 4)
        return busy + (splits > 1) * (_SUM_STEPS + 2 * splits * count / device.cores)

    return min(
        range(1, min(blocks, _MOST_SPLITS) + 1), key=lambda x: steps(x) * (1 + 0.1 * (x > 1))
    )


def _stores_whole(problem: Problem, keys: int) -> bool:
    """Whether dQ is one tile's work, and TMA can write it. Rounded parts of a sum may cancel."""
    geometry = problem.geometry
    possible = not (
        geometry.packed
        or transfers.for_geometry(problem.geometry).by_threads
        or "scale" in problem.gradients
    )
    return possible and geometry.key_length <= keys
