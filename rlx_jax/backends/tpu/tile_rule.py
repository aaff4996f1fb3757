"""Chooses the tiles of each pass, within the chip's vector memory."""

import bisect
import itertools
from collections.abc import Iterator
from dataclasses import replace

from jax.experimental import pallas as pl

from rlx_jax.backends.tpu import memory
from rlx_jax.backends.tpu.tiles import FEW_QUERIES, Tiles, page_rows
from rlx_jax.devices import Device
from rlx_jax.layout import Geometry
from rlx_jax.layout.blocks import LANES, HeadBlocks
from rlx_jax.problem import Operands, Problem

LARGEST_BLOCK = 512
# Queries by keys. The keys shrink first, since K and V are read once for each block of queries.
_SHAPES = ((512, 512), (512, 256), (512, 128), (256, 256), (256, 128), (128, 128))
_MOST_PAGES = 16  # Each is an operand of the kernel.


def forward_tiles(problem: Problem, operands: Operands, device: Device) -> Tiles:
    """The largest that fit, or else the smallest."""
    is_short = problem.geometry.query_length <= FEW_QUERIES
    options = [
        memory.sized(problem, operands, x) for x in _candidates(problem, operands, device, is_short)
    ]
    return next((tiles for tiles in options if tiles.fits), options[-1])


def backward_tiles(problem: Problem, operands: Operands, device: Device) -> Tiles:
    """Likewise. Each further launch reads and writes dQ again, so a long span comes first."""
    length = problem.geometry.key_length

    def with_longest_span(tiles: Tiles) -> Tiles:
        blocks = pl.cdiv(length, tiles.keys)

        def in_launches(count: int) -> Tiles:
            span = pl.cdiv(blocks, count) * tiles.keys
            return memory.sized(problem, operands, replace(tiles, span=span))

        if (whole := in_launches(1)).fits:  # It needs no float32 dQ, so it may fit where 2 do not.
            return whole
        fewest = bisect.bisect(range(blocks), False, lo=1, key=lambda x: in_launches(x).fits)
        return in_launches(fewest)

    options = list(map(with_longest_span, _candidates(problem, operands, device, is_short=False)))
    fitting = [tiles for tiles in options if tiles.fits] or options[-1:]
    long_enough = min(length, 4 * LARGEST_BLOCK, max(tiles.span for tiles in fitting))
    return next(tiles for tiles in fitting if tiles.span >= long_enough)


def is_crowded(tiles: Tiles, geometry: Geometry) -> bool:
    """Whether so many heads share a block that it overflows, or that dQ's trips outweigh a copy."""
    has_short_span = 0 < tiles.span < min(geometry.key_length, LARGEST_BLOCK)
    return not tiles.fits or (has_short_span and tiles.kv_heads > 1)


def _candidates(
    problem: Problem, operands: Operands, device: Device, is_short: bool
) -> Iterator[Tiles]:
    geometry, capacity = problem.geometry, memory.chip(device).vmem_capacity_bytes
    largest = LARGEST_BLOCK
    if (left := problem.window[0]) is not None and (right := problem.window[1]) is not None:
        # A block much wider than the window is mostly masked, but a step must be worth its start.
        smallest = LANES if geometry.group >= 4 else 2 * LANES
        largest = min(largest, max(pl.next_power_of_2(max(left + right, 1)), smallest))
    # Whole registers, which hold 16 rows of bfloat16 and 32 of an int8 mask.
    few = 16 if geometry.query_length <= 16 and operands.mask is None else FEW_QUERIES
    shapes = [shape for shape in _SHAPES if shape[0] <= largest]
    counts = _head_counts(geometry, most=32 if is_short else 8)
    choices = list(itertools.product([False], shapes, counts))
    if is_short and _can_interleave(geometry):
        narrowest = (LANES, LANES // 2)  # Doubled below.
        all_heads = (geometry.num_heads, geometry.num_kv_heads)
        choices[:0] = [(True, shape, all_heads) for shape in (*shapes, narrowest)]
    for interleaved, (rows, columns), (heads, kv_heads) in choices:
        keys = _even_block(geometry.key_length, 2 * columns if is_short else columns)
        if operands.page_table is not None:
            keys = min(keys, _MOST_PAGES * page_rows(operands, keys))
        queries = few if is_short else _even_block(geometry.query_length, rows)
        yield Tiles(heads, kv_heads, queries, keys, interleaved=interleaved, vmem_capacity=capacity)


def _can_interleave(geometry: Geometry) -> bool:
    """Strided loads need rows of exactly 128 lanes, and the kernel unrolls over all heads."""
    is_apart = geometry.layout == "BSHD" and not geometry.packed and geometry.num_kv_heads > 1
    return (
        is_apart and geometry.head_dim == geometry.value_dim == LANES and geometry.num_heads <= 64
    )


def _even_block(length: int, largest: int) -> int:
    """The smallest multiple of 128 that needs no more blocks than `largest` does."""
    return pl.cdiv(length, pl.cdiv(length, largest) * LANES) * LANES


def _head_counts(geometry: Geometry, most: int) -> list[tuple[int, int]]:
    """The query and key heads that a step may take, best first. The kernel unrolls over them.

    The heads of a group share the copy of their keys. Several groups only save steps, which
    matters where a step is short.
    """

    def divisors(number: int) -> list[int]:
        return [each for each in range(1, number + 1) if number % each == 0]

    def is_legal(counts: tuple[int, int]) -> bool:
        sides = ((geometry.query, geometry.output), (geometry.key, geometry.value))
        pairs = zip(sides, counts, strict=True)
        return all(HeadBlocks(each, count).is_legal for side, count in pairs for each in side)

    counts = [(heads, 1) for heads in divisors(geometry.group)]
    counts += [(each * geometry.group, each) for each in divisors(geometry.num_kv_heads)[1:]]
    fewest, *others = filter(is_legal, counts)
    joins_groups = geometry.query_length <= LARGEST_BLOCK // 2
    others = [x for x in others if x[0] <= most and (joins_groups or x[1] == 1)]
    return [*others[::-1], fewest]
