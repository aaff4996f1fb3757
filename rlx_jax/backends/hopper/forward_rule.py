"""Chooses the tile of a `by_queries` kernel: of those in the budget, the fastest by an estimate."""

import itertools
import math
from collections.abc import Iterable, Iterator
from dataclasses import replace

from jax.experimental import pallas as pl

from rlx_jax.backends.hopper import bias, budget, transfers
from rlx_jax.backends.hopper.buffers import plane_count
from rlx_jax.backends.hopper.intrinsics import WARPGROUP_ROWS
from rlx_jax.backends.hopper.tiles import DecodeTiles, ForwardTiles, QueryTiles
from rlx_jax.devices import Device
from rlx_jax.problem import Operands, Problem

_FEW_QUERIES = 256
_FEW_STEPS = 4
# How full a cache is taken to be, so that its tiles do not follow its unused capacity.
_USUAL_KEYS = 2048
_USUAL_SEGMENT = 512
_USUAL_KEYS_OF_ALL_HEADS = 2**16
# Teams, and the consumers of each.
_WARPGROUPS = ((1, 4), (1, 3), (1, 2), (1, 1), (2, 1), (3, 1), (4, 1), (2, 2))
# With more on its way to one SM, memory serves the decode kernel more slowly.
_BYTES_IN_FLIGHT = 128 * 1024
_BYTES_PER_CYCLE = 1700
_MERGE_CYCLES = 2500


def choose(problem: Problem, operands: Operands, device: Device) -> ForwardTiles:
    shapes = [*_shapes(problem), *_decode_shapes(problem, operands, device)]
    tiles = _fastest(problem, operands, device, shapes)
    assert tiles is not None
    in_turns = replace(tiles, take_turns=True)
    if _stay_in_step(problem, operands, tiles, device):
        return in_turns if budget.of(problem, operands, in_turns).fits else tiles
    return tiles


def choose_for_query_gradient(
    problem: Problem, operands: Operands, device: Device
) -> QueryTiles | None:
    dim = problem.geometry.head_dim
    # Room for the next tile's Q and dO gains more than a wide block of keys.
    widths = (128, 64, 48, 32) if dim + problem.geometry.value_dim <= 128 else (64, 48, 32)
    shapes = [
        QueryTiles(consumers, keys, 2, 1, dim, take_turns=False, across_heads=across)
        for (consumers, across), keys in itertools.product(
            ((1, False), (2, True), (2, False)), widths
        )
    ]
    return _fastest(problem, operands, device, shapes)


def _fastest[T: ForwardTiles](
    problem: Problem, operands: Operands, device: Device, shapes: Iterable[T]
) -> T | None:
    shapes = [shape for shape in shapes if can_run(problem, operands, shape)]
    shapes.sort(key=lambda shape: _cycles(problem, operands, shape, device))
    # The fastest shape that leaves room for two stages, with whatever else then fits.
    fitting = (
        tiles
        for least_stages in (2, 1)
        for shape in shapes
        for tiles in _buffers(problem, shape, least_stages)
        if budget.of(problem, operands, tiles).fits
    )
    return next(fitting, None)


def can_run(problem: Problem, operands: Operands, tiles: ForwardTiles) -> bool:
    streams_bias = bias.is_streamed(operands) and not isinstance(tiles, DecodeTiles)
    if streams_bias and (tiles.keys % 64 or tiles.across_heads):
        return False
    per_head = any(x is not None and x.shape[1] > 1 for x in (operands.mask, operands.bias))
    if tiles.across_heads and (problem.geometry.group % tiles.consumers or per_head):
        return False
    return budget.launches(problem, tiles)


def _stay_in_step(
    problem: Problem, operands: Operands, tiles: ForwardTiles, device: Device
) -> bool:
    """Two consumers drift apart with no turns, unless all that they run is one short tile."""
    return (
        (tiles.teams, tiles.consumers) == (1, 2)
        and _count(problem, tiles) <= device.cores
        and average_steps(problem, operands, tiles) <= _FEW_STEPS
        and _steps_are_alike(problem, tiles.keys)
    )


def _steps_are_alike(problem: Problem, keys: int) -> bool:
    """Only then do turns pay. Under a narrow window they are not."""
    left, right = problem.window
    return left is None or right is None or left + right > 2 * keys


def _shapes(problem: Problem) -> Iterator[ForwardTiles]:
    geometry = problem.geometry
    for (teams, consumers), keys in itertools.product(_WARPGROUPS, (128, 96, 64, 32)):
        if teams > consumers and geometry.query_length > WARPGROUP_ROWS:
            continue
        take_turns = consumers > 2 and _steps_are_alike(problem, keys)
        tiles = ForwardTiles(consumers, keys, 2, 1, geometry.value_dim, take_turns, teams=teams)
        if consumers > 1:
            yield replace(tiles, across_heads=True)
        yield tiles


def _decode_shapes(problem: Problem, operands: Operands, device: Device) -> Iterator[DecodeTiles]:
    geometry = problem.geometry
    if problem.dropout_rate or geometry.query_length > _FEW_QUERIES:
        return
    members = pl.cdiv(geometry.group, pl.cdiv(geometry.group, WARPGROUP_ROWS))
    for teams, keys in itertools.product((1, 2), (128, 64, 32)):
        tiles = DecodeTiles(1, keys, 2, 1, 0, take_turns=False, teams=teams, members=members)
        count, blocks = _count(problem, tiles), math.ceil(average_steps(problem, operands, tiles))
        waves = device.cores * teams / count
        # Sequences may differ in length, which several tiles for each SM even out.
        uneven = geometry.batch > 1 and operands.key_lengths is not None
        least = min(math.ceil(4 * waves), 4, geometry.key_length // _USUAL_KEYS) if uneven else 1
        for splits in {max(int(waves * rounds), least, 1) for rounds in (0.25, 0.5, 1, 2, 3)}:
            splits = min(splits, max(blocks, 1))
            tapered = uneven and splits > max(2 * waves, 1)
            if teams == 1 or not tapered:  # With two teams, the last tiles end further apart.
                yield replace(tiles, splits=splits, tapered=tapered)


def _buffers[T: ForwardTiles](problem: Problem, shape: T, least_stages: int) -> Iterator[T]:
    """From the most memory to the least."""
    if isinstance(shape, DecodeTiles):
        most = max(min(_BYTES_IN_FLIGHT // (shape.teams * shape.keys * _key_bytes(problem)), 4), 2)
        yield from (replace(shape, stages=stages) for stages in range(most, least_stages - 1, -1))
        return
    staged = [shape.staged_features] + [x for x in (128, 64) if x < shape.staged_features]
    if transfers.by_threads(problem.geometry):
        staged = [shape.staged_features, 0]
    elif isinstance(shape, QueryTiles):
        staged.append(0)
    for stages, slots, features in itertools.product((4, least_stages), (2, 1), staged):
        if stages <= 2 or (slots, features) == (2, shape.staged_features):
            yield replace(shape, stages=stages, query_slots=slots, staged_features=features)


def _cycles(problem: Problem, operands: Operands, tiles: ForwardTiles, device: Device) -> float:
    """An estimate, with constants fitted to an H100 at head sizes from 32 to 256."""
    geometry = problem.geometry
    count, steps, merge = _count(problem, tiles), average_steps(problem, operands, tiles), 0
    memory = geometry.batch * geometry.num_kv_heads * steps * tiles.keys * _key_bytes(problem)
    if isinstance(tiles, DecodeTiles):
        count, steps = count * tiles.splits, math.ceil(steps / tiles.splits)
        parts = geometry.batch * geometry.query_length * geometry.num_heads * tiles.splits
        merge = _MERGE_CYCLES + 8 * parts * geometry.value_dim // _BYTES_PER_CYCLE
    features = (geometry.head_dim + geometry.value_dim) * (2 * plane_count(geometry.dtype) - 1)
    fixed = 80 if budget.has_extras(operands) else 40  # What a step costs anyway, in keys.
    step = (tiles.keys + fixed) * (5.4 + tiles.teams * tiles.consumers * (1.4 + features / 58))
    step *= 1 + 0.15 * (tiles.teams > 1) / tiles.consumers**2  # Teams share no loads.
    work = pl.cdiv(count, device.cores * tiles.teams) * (steps + 1) * step
    if geometry.query_length <= WARPGROUP_ROWS:
        work = 0.8 * max(work, memory / _BYTES_PER_CYCLE) + 0.2 * work
    return work + merge


def _key_bytes(problem: Problem) -> int:
    geometry = problem.geometry
    return (geometry.head_dim + geometry.value_dim) * geometry.dtype.itemsize


def _count(problem: Problem, tiles: ForwardTiles) -> int:
    geometry = problem.geometry
    rows = pl.cdiv(geometry.query_length, tiles.queries)
    return geometry.batch * geometry.num_kv_heads * pl.cdiv(geometry.group, tiles.heads) * rows


def average_steps(problem: Problem, operands: Operands, tiles: ForwardTiles) -> float:
    """Queries at a traced offset are taken to be the last positions."""
    geometry, (left, right), offset = problem.geometry, problem.window, problem.query_offset
    if operands.query_offset is not None or operands.query_positions is not None:
        offset = geometry.key_length - geometry.query_length
    length = geometry.key_length
    if operands.key_lengths is not None and geometry.query_length <= _FEW_QUERIES:
        heads = geometry.batch * geometry.num_kv_heads
        length = min(length, max(_USUAL_KEYS, _USUAL_KEYS_OF_ALL_HEADS // heads))
    steps: float = pl.cdiv(length, tiles.keys)
    if operands.key_segments is not None or operands.key_spans is not None:
        steps = min(steps, (_USUAL_SEGMENT + tiles.queries) / tiles.keys + 0.5)
    if right is not None:
        average = max(offset + right, 0) + (geometry.query_length + tiles.queries) / 2
        steps = min(steps, average / tiles.keys + 0.25 * bool(tiles.queries % tiles.keys))
    if left is not None and right is not None:
        steps = min(steps, pl.cdiv(max(left + right, 0) + tiles.queries, tiles.keys))
    return steps
