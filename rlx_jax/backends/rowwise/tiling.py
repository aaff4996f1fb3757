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


class _Limits(NamedTuple):
    elements: int  # Of a tile's scores and its blocks of Q, K and V together.
    unlooped_elements: int  # With no loop, XLA shares the scores between the two passes.
    fewest_scores: int  # Below this, the cost of a loop step outweighs what skipping saves.
    shortest_side: int
    longest_side: int
    unrolled_length: int  # The greatest length at which a static band is unrolled.
    unlooped_bytes: int = 0  # A larger call has no loop either, if its scores take no more.
    dims_per_query: float = math.inf  # Shorter strips would spend more on K and V than they skip.


# A CPU's tile stays in cache. An accelerator's cannot, so it takes few, large steps.
_CPU = _Limits(
    elements=2**20,
    unlooped_elements=3 * 2**20,
    fewest_scores=2**16,
    shortest_side=64,
    longest_side=512,
    unrolled_length=512,
)
_ACCELERATOR = _Limits(
    elements=2**27,
    unlooped_elements=2**27,
    fewest_scores=2**24,
    shortest_side=1024,
    longest_side=8192,
    unrolled_length=4096,
    unlooped_bytes=2**29,
    dims_per_query=1,
)
# For a branch that seldom runs, but whose memory and compile time are always spent.
_FRUGAL = _Limits(
    elements=2**23,
    unlooped_elements=0,
    fewest_scores=2**22,
    shortest_side=256,
    longest_side=2048,
    unrolled_length=0,
)


def choose_tiles(
    problem: Problem, operands: Operands, device: Device, frugal: bool = False
) -> Tiles:
    geometry = problem.geometry
    limits = _CPU if device.platform == "cpu" else _FRUGAL if frugal else _ACCELERATOR
    side, keys, unrolled = _sides(problem, operands, limits)
    dims = geometry.head_dim + geometry.value_dim
    per_query = geometry.group * (keys + dims)
    queries = _even(geometry.query_length, min(side, limits.elements // per_query))
    sliding = None
    if device.platform != "cpu" and not unrolled and _is_static(operands):
        sliding = _sliding_keys(problem, queries, limits)
        keys = sliding or keys
    per_head = queries * geometry.group * (keys + dims) + keys * dims
    head_count, all_heads = limits.elements // per_head, geometry.batch * geometry.num_kv_heads
    whole_heads = unrolled or (queries, keys) == (geometry.query_length, geometry.key_length)
    fits = all_heads * per_head <= limits.unlooped_elements or (
        all_heads * per_head <= 4 * limits.unlooped_elements
        and _shared_bytes(problem, operands, device) <= limits.unlooped_bytes
    )
    if whole_heads and fits:
        head_count = all_heads
    kv_heads = _even(geometry.num_kv_heads, head_count)
    batch = _even(geometry.batch, head_count // geometry.num_kv_heads)
    bias = operands.bias
    if problem.reproducible_grad and bias is not None and is_gathered(bias, problem.bias_rows):
        batch = 1  # A scatter adds the batch rows that share a bias in no fixed order.
    return Tiles(batch, kv_heads, queries, keys, unrolled, sliding is not None)


def _shared_bytes(problem: Problem, operands: Operands, device: Device) -> int:
    """Of the scores, or of the narrower weights where the two passes would share those."""
    geometry, size = problem.geometry, problem.accumulator_dtype.itemsize
    if problem.gradients and whole_rows.suits(problem, operands, device):
        size = max(geometry.dtype.itemsize, 2)
    return geometry.batch * geometry.num_heads * geometry.query_length * geometry.key_length * size


def _sliding_keys(problem: Problem, queries: int, limits: _Limits) -> int | None:
    """All that `queries` see through a window. A loop over fewer would wait for the host."""
    left, right = problem.window
    if left is None or right is None:
        return None
    keys = divide_up(max(queries + left + right, 1), 128) * 128
    return keys if keys < min(problem.geometry.key_length, limits.longest_side + 1) else None


def _sides(problem: Problem, operands: Operands, limits: _Limits) -> tuple[int, int, bool]:
    """The queries that a tile should have, its keys, and whether to unroll."""
    geometry, banded = problem.geometry, problem.window != (None, None)
    queries, keys = geometry.query_length, geometry.key_length
    all_heads = geometry.batch * geometry.num_heads
    fewest_per_head = limits.fewest_scores // all_heads
    if banded and _is_static(operands) and max(queries, keys) <= limits.unrolled_length:
        # Four blocks skip three eighths of a causal square. More would mostly add compile time.
        by_dims = int((geometry.head_dim + geometry.value_dim) / limits.dims_per_query)
        return max(queries // 4, fewest_per_head // keys, by_dims // geometry.group, 64), keys, True
    masks = operands.mask, operands.key_segments, operands.key_lengths, operands.query_lengths
    if banded or any(mask is not None for mask in masks):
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
    return rows, _even(keys, max(side, fewest_per_head // per_key)), False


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
