"""The loops of both passes: over strips, and over the key blocks that a strip can see."""

from collections.abc import Callable
from functools import reduce

import jax.numpy as jnp
import numpy as np
from jax import lax

from rlx_jax.backends.rowwise import whole_rows
from rlx_jax.backends.rowwise.spans import Span, take
from rlx_jax.backends.rowwise.tile import Strip
from rlx_jax.backends.rowwise.tiling import choose_tiles
from rlx_jax.core.integers import Integer, divide_up, minimum, split
from rlx_jax.core.mask import Interval, query_bounds, visible_band
from rlx_jax.core.schedule import band_blocks, bounds_blocks, mask_blocks, segment_blocks
from rlx_jax.devices import Device
from rlx_jax.problem import Operands, Problem


class Walk:
    def __init__(self, problem: Problem, operands: Operands, device: Device, frugal: bool) -> None:
        self._call = problem, operands, device
        self._problem = problem
        self._tiles = tiles = choose_tiles(problem, operands, device, frugal)
        key_length = problem.geometry.key_length
        self.query_blocks = divide_up(problem.geometry.query_length, tiles.queries)
        self._key_blocks = 1 if tiles.sliding else divide_up(key_length, tiles.keys)
        self._by_bounds = self._by_segments = self._by_mask = None
        if self._key_blocks == 1:
            return
        if operands.query_positions is not None:
            bounds = query_bounds(problem, operands)
            self._by_bounds = bounds_blocks(bounds, key_length, tiles.queries, tiles.keys)
        if ids := operands.segments:
            self._by_segments = segment_blocks(*ids, tiles.queries, tiles.keys)
        if operands.mask is not None:
            self._by_mask = mask_blocks(operands.mask, key_length, tiles.queries, tiles.keys)

    def over_strips[T](self, step: Callable[[Strip, T], T], carry: T) -> T:
        geometry, tiles = self._problem.geometry, self._tiles
        head_blocks = divide_up(geometry.num_kv_heads, tiles.kv_heads)
        count = divide_up(geometry.batch, tiles.batch) * head_blocks
        looped = 1 if tiles.unrolled else self.query_blocks

        def visit(index: Integer, carry: T) -> T:
            index, query_block = split(index, looped)
            batch_block, head_block = split(index, head_blocks)
            batch = Span.block(batch_block, tiles.batch, geometry.batch)
            kv_heads = Span.block(head_block, tiles.kv_heads, geometry.num_kv_heads)
            for block in range(self.query_blocks) if tiles.unrolled else [query_block]:
                queries = Span.block(block, tiles.queries, geometry.query_length)
                carry = step(Strip(*self._call, batch, kv_heads, queries), carry)
            return carry

        return _loop(Interval(0, count * looped), visit, carry)

    def over_keys[T](self, strip: Strip, step: Callable[[Span, T], T], carry: T) -> T:
        if (keys := self._only_keys(strip)) is not None:
            return step(keys, carry)

        def visit(block: Integer, carry: T) -> T:
            keys = Span.block(block, self._tiles.keys, self._problem.geometry.key_length)
            return step(keys, carry)

        return _loop(self._visible_blocks(strip), visit, carry)

    def whole_rows(self, strip: Strip) -> Span | None:
        """The keys of a strip that takes a plain softmax."""
        return self._only_keys(strip) if whole_rows.suits(*self._call) else None

    def _only_keys(self, strip: Strip) -> Span | None:
        """The keys of a strip that needs just one tile."""
        if self._key_blocks > 1:
            return None
        length = self._problem.geometry.key_length
        if not (self._tiles.unrolled or self._tiles.sliding):
            return Span(0, length)
        band, (first, size, _) = visible_band(self._problem, Operands(()), ...), strip.queries
        if self._tiles.sliding:
            keys = self._tiles.keys
            return Span(minimum(band.diagonals(first).start, length - keys), keys)
        start = min(band.diagonals(first).start, length - 1)
        return Span(start, max(band.diagonals(first + size - 1).stop - start, 1))

    def _visible_blocks(self, strip: Strip) -> Interval:
        """From the first key block that any row of the strip sees to the last."""
        tiles, band = self._tiles, strip.band
        query_block = divide_up(strip.queries.start, tiles.queries)
        schedules = []
        whole = all(isinstance(side, int) for side in band[:2]) and band[2:] == (None, None)
        if not whole and self._by_bounds is None:
            by_band = band_blocks(band, query_block, tiles.queries, tiles.keys)
            schedules.append(Interval(by_band.start, by_band.stop))
        for blocks, heads, rows in (
            (self._by_bounds, (), None),
            (self._by_segments, (), None),
            (self._by_mask, (strip.heads,), self._problem.mask_rows),
        ):
            if blocks is not None:
                spans = (strip.batch, *heads, Span(query_block, 1))
                ends = (take(end, spans, rows) for end in (blocks.start, blocks.stop))
                schedules.append(Interval(*ends))
        return reduce(Interval.intersect, map(self._hull, schedules), Interval(0, self._key_blocks))

    def _hull(self, intervals: Interval) -> Interval:
        start, stop = intervals
        if isinstance(start, int) and isinstance(stop, int):
            return intervals
        return Interval(jnp.where(start < stop, start, self._key_blocks).min(), jnp.max(stop))


def _loop[T](interval: Interval, visit: Callable[[Integer, T], T], carry: T) -> T:
    start, stop = interval
    if not (isinstance(start, int) and isinstance(stop, int)):
        return lax.fori_loop(jnp.int32(start), jnp.int32(stop), visit, carry)
    if stop - start <= 1:
        return visit(start, carry) if start < stop else carry
    return lax.fori_loop(np.int32(start), np.int32(stop), visit, carry)
