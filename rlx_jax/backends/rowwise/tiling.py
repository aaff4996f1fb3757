"""How large a tile of scores is."""

import math
from typing import NamedTuple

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


class _Limits(NamedTuple):
    elements: int  # Of a tile's scores and its blocks of Q, K and V together.
    fewest_scores: int  # Below this, the cost of a loop step outweighs what skipping saves.
    shortest_side: int
    longest_side: int
    unrolled: int  # The greatest length at which a static band is unrolled.


# A CPU's tile stays in cache. An accelerator's cannot, so it takes few, large steps.
_CPU = _Limits(2**20, fewest_scores=2**16, shortest_side=64, longest_side=512, unrolled=512)
_ACCELERATOR = _Limits(
    2**27, fewest_scores=2**24, shortest_side=1024, longest_side=2**15, unrolled=4096
)


def choose_tiles(problem: Problem, operands: Operands, device: Device) -> Tiles:
    geometry = problem.geometry
    limits = _CPU if device.platform == "cpu" else _ACCELERATOR
    unrolled = (
        problem.window != (None, None)
        and operands.query_offset is None
        and max(geometry.query_length, geometry.key_length) <= limits.unrolled
    )
    all_heads = geometry.batch * geometry.num_heads
    if unrolled:
        keys = geometry.key_length
        # Four blocks skip three eighths of a causal square. More would mostly add compile time.
        side = max(geometry.query_length // 4, limits.fewest_scores // (all_heads * keys), 64)
    else:
        side = _side(problem, operands, limits)
        # With few queries, as in decoding, only more keys can fill a step.
        filling = limits.fewest_scores // (all_heads * min(side, geometry.query_length))
        keys = _even(geometry.key_length, max(side, filling))
    dims = geometry.head_dim + geometry.value_dim
    per_query = geometry.group * (keys + dims)
    queries = _even(geometry.query_length, min(side, limits.elements // per_query))
    head_count = limits.elements // (queries * per_query + keys * dims)
    kv_heads = _even(geometry.num_kv_heads, head_count)
    batch = _even(geometry.batch, head_count // geometry.num_kv_heads)
    bias = operands.bias
    if problem.reproducible_grad and bias is not None and is_gathered(bias, problem.bias_rows):
        batch = 1  # A scatter adds the batch rows that share a bias in no fixed order.
    return Tiles(batch, kv_heads, queries, keys, unrolled)


def _side(problem: Problem, operands: Operands, limits: _Limits) -> int:
    """Shorter sides follow the edge of a mask more closely, but make slower matmuls."""
    geometry, (left, right) = problem.geometry, problem.window
    width = geometry.key_length
    masks = operands.mask, operands.key_segments, operands.key_lengths, operands.query_lengths
    if left is not None or right is not None:
        width = width if left is None or right is None else min(width, left + right + 1)
        wanted = width // 4
    elif any(mask is not None for mask in masks):
        wanted = max(width // 4, 4 * limits.shortest_side)
    else:
        return limits.longest_side
    filling = math.isqrt(limits.fewest_scores // (geometry.batch * geometry.num_heads))
    side = clamp(max(wanted, filling), limits.shortest_side, limits.longest_side)
    return 2 ** round(math.log2(side))


def _even(length: int, target: int) -> int:
    """A block near `target` that covers `length` with little overlap, or with none if it can."""
    count = max(round(length / max(target, 1)), 1)
    exact = (other for other in (count, count + 1) if length % other == 0)
    return divide_up(length, next(exact, count))
