"""Chooses the heads, queries and keys of a grid step, within the chip's vector memory (VMEM)."""

import bisect
import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from rlx_jax.devices import Device
from rlx_jax.layout import Geometry
from rlx_jax.layout.blocks import LANES, HeadBlocks
from rlx_jax.problem import Operands, Problem

MEBIBYTE = 2**20
LARGEST_BLOCK = 512
# Queries by keys. The keys shrink first, since K and V are read once for each block of queries.
_SHAPES = ((512, 512), (512, 256), (512, 128), (256, 256), (256, 128), (128, 128))
# With no more queries than this, the heads of a group share one matmul, and the keys set the pace.
FEW_QUERIES = 32
# Rows of a bfloat16 register, and so the finest step in which pages are joined.
PAGE_STEP = 16
_MOST_PAGES = 16  # Each is an operand of the kernel.

_CHIP_ALIASES = {"v4 lite": "v4i", "v5 lite": "v5e", "v5": "v5p", "v6 lite": "v6e", "v7x": "7x"}


@dataclass(frozen=True)
class Tiles:
    heads: int
    kv_heads: int
    queries: int
    keys: int
    span: int = 0  # Backward only: the keys whose gradients stay in VMEM through one launch.
    # K and V come as `[keys * heads, 128]`, which is how a TPU stores them. XLA would otherwise
    # copy a whole cache on every step, to view it as `[keys, heads * 128]`.
    interleaved: bool = False
    vmem_bytes: int = 0
    vmem_capacity: int = 0

    @property
    def vmem_budget(self) -> int:
        """The rest is left for what the estimate misses, such as spilled registers."""
        return self.vmem_capacity * 3 // 4

    @property
    def fits(self) -> bool:
        return self.vmem_bytes <= self.vmem_budget

    def __str__(self) -> str:
        return (
            f"{'backward' if self.span else 'forward'} {self.queries} queries x {self.keys} keys, "
            f"{self.heads} query heads on {self.kv_heads} key heads, "
            + (f"{self.span} keys a launch, " if self.span else "")
            + f"{self.vmem_bytes / MEBIBYTE:.1f} MiB of a VMEM budget of "
            f"{self.vmem_budget // MEBIBYTE}"
        )


def chip(device: Device) -> pltpu.TpuInfo:
    """A chip that JAX does not know is taken for a v4, which has the least VMEM."""
    name = device.name.lower().removeprefix("tpu").strip()
    known = {version.value: version for version in pltpu.ChipVersion}
    return pltpu.get_tpu_info_for_chip(known.get(_CHIP_ALIASES.get(name, name), known["v4"]), 1)


def forward_tiles(problem: Problem, operands: Operands, device: Device) -> Tiles:
    """The largest that fit, or else the smallest."""
    is_short = problem.geometry.query_length <= FEW_QUERIES
    options = [
        _sized(problem, operands, x) for x in _candidates(problem, operands, device, is_short)
    ]
    return next((tiles for tiles in options if tiles.fits), options[-1])


def backward_tiles(problem: Problem, operands: Operands, device: Device) -> Tiles:
    """Likewise. Each further launch reads and writes dQ again, so a long span comes first."""
    length = problem.geometry.key_length

    def with_longest_span(tiles: Tiles) -> Tiles:
        blocks = pl.cdiv(length, tiles.keys)

        def in_launches(count: int) -> Tiles:
            span = pl.cdiv(blocks, count) * tiles.keys
            return _sized(problem, operands, replace(tiles, span=span))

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


def page_rows(operands: Operands, keys: int) -> int:
    """The rows that one copy brings of a block of `keys` keys."""
    return keys if operands.page_table is None else math.gcd(operands.qkv[1].shape[1], keys)


def _candidates(
    problem: Problem, operands: Operands, device: Device, is_short: bool
) -> Iterator[Tiles]:
    geometry, capacity = problem.geometry, chip(device).vmem_capacity_bytes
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


def _sized(problem: Problem, operands: Operands, tiles: Tiles) -> Tiles:
    """With an estimate of the VMEM taken: two buffers a block, the sums, and live scores."""
    geometry, is_backward = problem.geometry, bool(tiles.span)
    itemsize = geometry.dtype.itemsize

    def blocks(rows: int, heads: int, *names: str, size: int = itemsize) -> int:
        shapes = (HeadBlocks(getattr(geometry, name), heads).block_shape(rows) for name in names)
        return sum(2 * padded_bytes(shape[1:], size) for shape in shapes)

    def sums(heads: int, rows: int, *dims: int) -> int:
        return sum(padded_bytes((heads, rows, dim), 4) for dim in dims)

    scores = padded_bytes((tiles.queries, tiles.keys), 4)
    total = blocks(tiles.queries, tiles.heads, "query", "output")
    total += blocks(tiles.keys, tiles.kv_heads, "key", "value")
    total += 2 * (sums(tiles.heads, 8, tiles.queries) + sums(1, 8, tiles.keys))  # Statistics, ids.
    for array in (operands.query_segments, operands.query_positions):
        total += 0 if array is None else 2 * sums(1, tiles.queries, LANES)
    for array in (operands.bias, operands.mask):
        if array is not None:
            shape = score_block_shape(array.shape, tiles)
            total += 2 * padded_bytes(shape, array.dtype.itemsize)
    if is_backward:
        is_split = tiles.span < geometry.key_length
        total += blocks(tiles.queries, tiles.heads, "query", size=8 if is_split else itemsize)
        total += blocks(tiles.span, tiles.kv_heads, "key", "value")
        total += sums(tiles.heads, tiles.queries, geometry.head_dim)
        total += sums(tiles.kv_heads, tiles.span, geometry.head_dim, geometry.value_dim)
        if operands.bias is not None and "bias" in problem.gradients:
            shape = score_block_shape(operands.bias.shape, tiles)
            total += padded_bytes(shape, 4 + 2 * operands.bias.dtype.itemsize)
    else:
        total += sums(tiles.heads, tiles.queries, geometry.value_dim, LANES, LANES)
        if itemsize < 4:  # What rounding takes from the output. Training then has the same tiles.
            total += blocks(tiles.queries, tiles.heads, "output")
        total += tiles.interleaved * sums(tiles.kv_heads, tiles.keys, LANES, LANES)
        scores *= tiles.heads // tiles.kv_heads if tiles.queries <= FEW_QUERIES else 1
    # One head's operands, widened to float32 to be masked, are live beside its scores.
    total += sums(1, tiles.queries + tiles.keys, geometry.head_dim, geometry.value_dim)
    return replace(tiles, vmem_bytes=total + (5 if is_backward else 4) * scores)


def score_block_shape(stored: tuple[int, ...], tiles: Tiles) -> tuple[int, ...]:
    """Heads, queries and keys of a block of a mask or bias."""
    sizes = (tiles.heads, tiles.queries, tiles.keys)
    return tuple(size if held > 1 else 1 for size, held in zip(sizes, stored[1:], strict=True))


def padded_bytes(shape: tuple, itemsize: int) -> int:
    """In VMEM the last two axes fill whole registers, of 128 lanes by 32 bytes."""
    *leading, rows, lanes = shape
    return math.prod(leading) * pl.cdiv(rows * itemsize, 32) * 32 * pl.cdiv(lanes, LANES) * LANES
