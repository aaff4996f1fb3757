"""How large a tile of scores is."""

import math
from typing import NamedTuple

from rlx_jax.backends.rowwise import whole_rows
from rlx_jax.backends.rowwise.spans import is_gathered
from rlx_jax.core.integers import clamp, divide_up
from rlx_jax.devices import Device
from rlx_jax.problem import Operands, Problem


class Tiles(NamedTuple):
    """A tile's extent along each axis. It holds every query head of its key heads."""

    batch: int
    kv_heads: int
    queries: int
    keys: int
    # Each block of queries is traced apart, and meets just the keys of its band, all at once.
    unrolled: bool = False
    # Each block of queries meets one block of keys, which moves along with a window.
    sliding: bool = False

    def __str__(self) -> str:
        walk = ", unrolled" if self.unrolled else ", sliding" if self.sliding else ""
        return (
            f"{self.queries} queries x {self.keys} keys, "
            f"{self.kv_heads} key heads, batch {self.batch}{walk}"
        )


class _Limits(NamedTuple):
    elements: int  # Of a tile's scores and its blocks of Q, K and V together.
    fewest_scores: int  # Below this, the cost of a loop step outweighs what skipping saves.
    shortest_side: int
    longest_side: int
    unrolled_length: int = 0  # The greatest length at which a static band is unrolled.
    unlooped_elements: int = 0  # With no loop, XLA shares the scores between the two passes.
    unlooped_bytes: int = 0  # A larger call has no loop either, if its scores take no more.


# A CPU's tile stays in cache.
_CPU = _Limits(
    elements=2**20,
    fewest_scores=2**16,
    shortest_side=64,
    longest_side=512,
    unrolled_length=512,
    unlooped_elements=3 * 2**20,
)
# An accelerator's cannot, so it takes few, large steps. Two heads of the longest side fit, since
# a matmul over one head's scores leaves half of a large GPU idle.
_ACCELERATOR = _Limits(
    elements=5 * 2**25,
    fewest_scores=2**24,
    shortest_side=1024,
    longest_side=8192,
    unrolled_length=8192,
    unlooped_elements=2**27,
    unlooped_bytes=2**29,
)
# For a branch that seldom runs, but whose memory and compile time are always spent.
_FRUGAL = _Limits(elements=2**23, fewest_scores=2**22, shortest_side=256, longest_side=2048)
_MOST_UNROLLED = 8  # Blocks of queries.


def choose_tiles(
    problem: Problem, operands: Operands, device: Device, frugal: bool = False
) -> Tiles:
    geometry = problem.geometry
    limits = _CPU if device.platform == "cpu" else _FRUGAL if frugal else _ACCELERATOR
    tiles = _one_head(problem, operands, limits)
    heads = _head_count(problem, operands, device, limits, tiles)
    if limits is _ACCELERATOR and geometry.head_dim > 256 and not problem.return_statistics:
        # Trade queries for heads: a block with every head is not copied. In a backward pass the
        # sums over more strips would cost more than that saves.
        rows = tiles.queries * heads // geometry.num_kv_heads
        if limits.shortest_side <= rows < tiles.queries and not (tiles.unrolled or tiles.sliding):
            tiles = tiles._replace(queries=_even(geometry.query_length, rows))
            heads = geometry.num_kv_heads
    batch = _even(geometry.batch, heads // geometry.num_kv_heads)
    bias = operands.bias
    if problem.reproducible_grad and bias is not None and is_gathered(bias, problem.bias_rows):
        batch = 1  # A scatter adds the batch rows that share a bias in no fixed order.
    return tiles._replace(batch=batch, kv_heads=_even(geometry.num_kv_heads, heads))


def may_share_weights(problem: Problem, operands: Operands, device: Device) -> bool:
    """Whether they are small enough to keep from the forward pass to the backward pass."""
    is_small = _shared_bytes(problem, operands, device) <= _ACCELERATOR.unlooped_bytes
    return is_small or device.platform == "cpu"  # There only short rows have no loop.


def _one_head(problem: Problem, operands: Operands, limits: _Limits) -> Tiles:
    geometry = problem.geometry
    static_band = problem.window != (None, None) and _is_static(operands)
    longest = max(geometry.query_length, geometry.key_length)

    def within_limit(rows: int, keys: int) -> Tiles:
        per_query = geometry.group * (keys + geometry.head_dim + geometry.value_dim)
        queries = _even(geometry.query_length, min(rows, limits.elements // per_query))
        return Tiles(1, 1, queries, keys)

    if static_band and longest <= limits.unrolled_length:
        tiles = within_limit(_unrolled_rows(problem, limits), geometry.key_length)
        if divide_up(geometry.query_length, tiles.queries) <= _MOST_UNROLLED:
            return tiles._replace(unrolled=True)
    tiles, (left, right) = within_limit(*_looped_sides(problem, operands, limits)), problem.window
    if static_band and limits is not _CPU and left is not None and right is not None:
        # One tile for all that the queries see: a loop over smaller ones would wait for the host.
        seen = divide_up(max(tiles.queries + left + right, 1), 128) * 128
        if seen < geometry.key_length and seen <= limits.longest_side:
            return tiles._replace(keys=seen, sliding=True)
    return tiles


def _head_count(
    problem: Problem, operands: Operands, device: Device, limits: _Limits, tiles: Tiles
) -> int:
    """How many key heads a tile should hold, over all of its batch rows."""
    geometry = problem.geometry
    dims, all_heads = geometry.head_dim + geometry.value_dim, geometry.batch * geometry.num_kv_heads
    per_head = tiles.queries * geometry.group * (tiles.keys + dims) + tiles.keys * dims
    sides = geometry.query_length, geometry.key_length
    whole_heads = tiles.unrolled or (tiles.queries, tiles.keys) == sides
    fits = all_heads * per_head <= limits.unlooped_elements or (
        all_heads * per_head <= 4 * limits.unlooped_elements
        and _shared_bytes(problem, operands, device) <= limits.unlooped_bytes
    )
    return all_heads if whole_heads and fits else limits.elements // per_head


def _shared_bytes(problem: Problem, operands: Operands, device: Device) -> int:
    """Of the scores, or of the narrower weights where the two passes would share those."""
    geometry, size = problem.geometry, problem.accumulator_dtype.itemsize
    if problem.gradients and whole_rows.suits(problem, operands, device):
        size = max(geometry.dtype.itemsize, 2)
    return geometry.batch * geometry.num_heads * geometry.query_length * geometry.key_length * size


def _unrolled_rows(problem: Problem, limits: _Limits) -> int:
    """Four blocks skip three eighths of a causal square. More would mostly add compile time."""
    geometry, keys = problem.geometry, problem.geometry.key_length
    filling = limits.fewest_scores // (geometry.batch * geometry.num_heads * keys)
    rows = max(geometry.query_length // 4, filling, 64)
    if limits is not _CPU:  # Shorter strips would spend more on copying K and V than they skip.
        rows = max(rows, (geometry.head_dim + geometry.value_dim) // geometry.group)
    return rows


def _looped_sides(problem: Problem, operands: Operands, limits: _Limits) -> tuple[int, int]:
    geometry = problem.geometry
    queries, keys = geometry.query_length, geometry.key_length
    all_heads = geometry.batch * geometry.num_heads
    fewest_per_head = limits.fewest_scores // all_heads
    masks = operands.mask, operands.key_segments, operands.key_lengths, operands.query_lengths
    if problem.window != (None, None) or any(mask is not None for mask in masks):
        rows = side = _skipping_side(problem, limits, math.isqrt(fewest_per_head))
        if operands.key_segments is not None or _is_cache(operands):
            # The stored length says nothing of the real ones, and must not set their cost.
            rows = side = min(side, 4 * limits.shortest_side)
    else:
        side = limits.longest_side
        rows = max(side, limits.elements // (all_heads * min(side, keys)))
    # With few queries, as in decoding, only more keys can fill a step.
    per_key = min(rows, queries)
    if _is_cache(operands):  # Loading counts as work too, which keeps the unused part short.
        per_key += geometry.head_dim // (4 * geometry.group)
    return rows, _even(keys, max(side, fewest_per_head // per_key))


def _is_static(operands: Operands) -> bool:
    return operands.query_offset is None and operands.query_positions is None


def _is_cache(operands: Operands) -> bool:
    return operands.key_lengths is not None and operands.query_offset is not None


def _skipping_side(problem: Problem, limits: _Limits, filling: int) -> int:
    """Shorter sides follow the edge of a mask more closely, but make slower matmuls."""
    (left, right), width = problem.window, problem.geometry.key_length
    if left is not None and right is not None:
        width = min(width, left + right + 1)
    # A mask that is data may hide nothing, and then short sides would only cost.
    shortest = limits.shortest_side * (4 if left is None and right is None else 1)
    side = clamp(max(width // 4, filling), shortest, limits.longest_side)
    return 2 ** round(math.log2(side))


def _even(length: int, target: int) -> int:
    """A block near `target` that covers `length` with little overlap, or with none if it can."""
    count = max(round(length / max(target, 1)), 1)
    exact = (other for other in range(count, 2 * count) if length % other == 0)
    return divide_up(length, next(exact, count))
