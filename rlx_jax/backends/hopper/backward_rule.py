"""Chooses the backward tile: the first within the budget, from the fastest to the leanest."""

import itertools
from collections.abc import Iterator
from dataclasses import replace

from jax.experimental import pallas as pl

from rlx_jax.backends.hopper import bias, budget, forward_rule, tables, transfers
from rlx_jax.backends.hopper.intrinsics import WARPGROUP_ROWS
from rlx_jax.backends.hopper.matmul import DEPTH
from rlx_jax.backends.hopper.tiles import (
    KEYS,
    QUERIES,
    BackwardTiles,
    QueryTiles,
    Registers,
    ShortTiles,
    Sums,
    allotment,
)
from rlx_jax.devices import Device
from rlx_jax.problem import Operands, Problem

_MOST_SPLITS = 32
_FEW_KEYS = 1024
# In steps of the kernel: what a tile costs beside its steps, and the launch that sums the splits.
_TILE_STEPS = 2
_SUM_STEPS = 5
_KEYS_PER_FEATURE = 5  # Where queries see fewer, the passes around a float32 dQ cost the most.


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
    if tiles.sums == Sums.IN_FLOAT32 and _stores_whole(problem):
        tiles = replace(tiles, sums=Sums.NONE)
    if not tiles.resident:
        tiles = replace(tiles, splits=_splits(problem, tiles, device))
    tiles = replace(tiles, skips=_skips(problem, operands, tiles))
    if tiles.registers == Registers.LEAN:
        return tiles
    linear = problem.softcap is None and problem.scale is not None and problem.scale > 0
    if tiles.query_tiles is not None:
        tiles = replace(tiles, query_tiles=replace(tiles.query_tiles, folds_shift=linear))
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
    geometry, by_threads = problem.geometry, transfers.by_threads(problem.geometry)
    has_options = budget.has_extras(operands) or operands.bias is not None or problem.softcap
    apart = BackwardTiles(KEYS, Registers.SHORT, query_apart=True)
    is_narrow = 2 * budget.accumulator(geometry.head_dim) <= allotment(apart, by_threads).query
    plain = not (by_threads or has_options)
    if is_narrow and _may_be_resident(problem, device):
        yield from _resident_choices(problem, operands, replace(apart, sums=Sums.ON_CHIP))
    query_tiles = forward_rule.choose_for_query_gradient(problem, operands, device)
    if query_tiles is None:
        return
    if not _prefers_two_kernels(problem, operands, query_tiles):
        if is_narrow:
            whole_sum = 2 * pl.cdiv(geometry.head_dim, 32) * 32
            for width, stages, slots in itertools.product((whole_sum, 64), (4, 3, 2), (2, 1)):
                yield replace(apart, stages=stages, key_slots=slots, staged_features=width)
        registers = Registers.SPARE if plain else Registers.SHORT
        yield from (BackwardTiles(KEYS, registers, staged_features=width) for width in (128, 64))
        if plain:
            yield BackwardTiles(KEYS, Registers.LEAN, staged_features=96)
    tiles = BackwardTiles(KEYS, Registers.SPARE, sums=Sums.ELSEWHERE, query_tiles=query_tiles)
    yield from _choices_without_query(tiles, plain, is_narrow)


def _prefers_two_kernels(problem: Problem, operands: Operands, tiles: QueryTiles) -> bool:
    """Whether adding up dQ in float32 would cost more than computing the scores twice."""
    if _stores_whole(problem):
        return False
    if problem.reproducible_grad:
        return True
    if transfers.by_threads(problem.geometry):  # They would load everything twice.
        return False
    # The gradient of a bias takes all the additions that L2 can do.
    adds_bias = "bias" in problem.gradients and bias.is_streamed(operands)
    keys = forward_rule.average_steps(problem, operands, tiles) * tiles.keys
    return adds_bias or keys <= _KEYS_PER_FEATURE * problem.geometry.head_dim


def _choices_without_query(
    tiles: BackwardTiles, plain: bool, is_narrow: bool
) -> Iterator[BackwardTiles]:
    shapes = [tiles if plain or is_narrow else replace(tiles, registers=Registers.SHORT)]
    shapes += [replace(tiles, registers=Registers.LEAN)] * plain
    shapes.append(replace(tiles, keys=WARPGROUP_ROWS))
    for buffers in (((4, 2), (2, 2), (2, 1)), ((1, 1),)):
        for shape, (stages, key_slots) in itertools.product(shapes, buffers):
            shape = replace(shape, stages=stages, key_slots=key_slots)
            yield from (replace(shape, staged_features=width) for width in (128, 64))
            if shape.shares_keys:
                shape = replace(shape, score_slots=1)
                yield shape
            yield replace(shape, staged_features=32)


def _resident_choices(
    problem: Problem, operands: Operands, tiles: BackwardTiles
) -> Iterator[BackwardTiles]:
    geometry = problem.geometry
    if transfers.by_threads(geometry):  # Their loads are slow, so they run far ahead.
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
    many_heads = geometry.batch * geometry.num_kv_heads >= device.cores // 2
    pays = geometry.key_length <= KEYS or many_heads
    return pays and "scale" not in problem.gradients


def _splits(problem: Problem, tiles: BackwardTiles, device: Device) -> int:
    """The count with which the last SM finishes first, in steps."""
    geometry, (left, right) = problem.geometry, problem.window
    count = geometry.batch * geometry.num_kv_heads * pl.cdiv(geometry.key_length, tiles.keys)
    blocks = pl.cdiv(geometry.query_length, QUERIES)
    seen = blocks if left is None or right is None else pl.cdiv(left + right + tiles.keys, QUERIES)

    converts_anyway = geometry.packed and tiles.sums == Sums.IN_FLOAT32

    def steps(splits: int) -> float:
        longest = min(pl.cdiv(blocks, splits), max(seen, 1)) * geometry.group + _TILE_STEPS
        if problem.window == (None, None):
            busy: float = pl.cdiv(count * splits, device.cores) * longest
        else:  # Uneven tiles, longest first, fill in around each other.
            total = min(seen, blocks / 2) * geometry.group + _TILE_STEPS * splits
            busy = max(longest, count * total / device.cores + longest / 4)
        return busy + (splits > 1) * (
            _SUM_STEPS * (not converts_anyway) + 2 * splits * count / device.cores
        )

    return min(
        range(1, min(blocks, _MOST_SPLITS) + 1), key=lambda x: steps(x) * (1 + 0.1 * (x > 1))
    )


def _skips(problem: Problem, operands: Operands, tiles: BackwardTiles) -> bool:
    """Whether a consumer has no work in so many steps that looking for them pays."""
    (left, right), length = problem.window, problem.geometry.key_length
    width = length if left is None or right is None else min(left + right, length)
    if tiles.query_lags or tiles.shares_keys or width > _FEW_KEYS:
        return False
    half_empty = 0 < length % KEYS <= WARPGROUP_ROWS
    return half_empty or problem.window != (None, None) or tables.depends_on_data(operands)


def _stores_whole(problem: Problem) -> bool:
    """Whether dQ is one tile's work, and TMA can write it. Rounded parts of a sum may cancel."""
    geometry = problem.geometry
    possible = not (
        geometry.packed or transfers.by_threads(geometry) or "scale" in problem.gradients
    )
    return possible and geometry.key_length <= KEYS
