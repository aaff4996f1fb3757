"""Feeds the shared score maths with the blocks, index arrays and scalars of one grid step."""

from __future__ import annotations

from functools import reduce
from operator import and_
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from rlx_jax.backends.tpu.registers import across, iota, read_head, zero_where
from rlx_jax.backends.tpu.spelling import respelt
from rlx_jax.backends.tpu.step import Step
from rlx_jax.backends.tpu.windows import Inputs, Pass
from rlx_jax.core import dropout, score
from rlx_jax.core.mask import query_offset, visible_band
from rlx_jax.layout import Placement
from rlx_jax.layout.blocks import LANES, HeadBlocks


class Scores(NamedTuple):
    """Of one head, `[queries, keys]`."""

    capped: score.Logits
    logits: score.Logits
    keep: Array | None


class Tile:
    """A block of queries against a block of keys. Heads are numbered within the step."""

    def __init__(
        self, call: Pass, step: Step, refs: Inputs, key_block: Array, is_masked: bool
    ) -> None:
        self.step, self.refs, self.is_masked = step, refs, is_masked
        self.problem, self.tiles, self.scalars = call.problem, call.tiles, step.scalars.operands
        self.shape = (self.tiles.queries, self.tiles.keys)
        self.first_key = key_block * self.tiles.keys
        self.queries = step.query_block * self.tiles.queries + iota((self.shape[0], LANES), 0)
        self.keys = self.first_key + iota((1, self.shape[1]), 1)
        placed = refs.query_positions
        self.positions = self.queries if placed is None else placed[...]
        self.band = visible_band(self.problem, self.scalars, step.batch) if is_masked else None
        self._visible = self._visible_to_all_heads()

    def heads_of(self, kv_head: int) -> range:
        count = self.tiles.heads // self.tiles.kv_heads
        return range(kv_head * count, (kv_head + 1) * count)

    def query_rows(self, placement: Placement, ref: Any, head: int) -> Array:
        return read_head(ref, HeadBlocks(placement, self.tiles.heads), head)

    def key_rows(
        self, placement: Placement, refs: tuple, kv_head: int, cleaned: bool = True
    ) -> Array:
        """K or V. If `cleaned`, with zeros past the length: a weight of 0 does not cancel NaN."""
        if self.tiles.interleaved:  # `refs` then holds one copy in float32.
            rows = refs[0][kv_head :: self.tiles.kv_heads, :].astype(self.problem.geometry.dtype)
        else:
            blocks = HeadBlocks(placement, self.tiles.kv_heads)
            rows = jnp.concatenate([read_head(ref, blocks, kv_head) for ref in refs])
        has_tail = self.scalars.key_lengths is not None or placement.length % self.tiles.keys
        if self.band is None or not (cleaned and has_tail):
            return rows
        return zero_where(iota(rows.shape, 0) >= self.band.columns - self.first_key, rows)

    def matmul(self, left: Array, right: Array, right_axis: int) -> Array:
        """Contracts the last axis of `left`, which is rounded to the dtype of `right`."""
        # The default would round float32 to bfloat16.
        precision = lax.Precision.HIGHEST if right.dtype == jnp.float32 else lax.Precision.DEFAULT
        axes = (((1,), (right_axis,)), ((), ()))
        return lax.dot_general(left.astype(right.dtype), right, axes, precision, jnp.float32)

    def scores(self, head: int, products: Array) -> Scores:
        scale = self.step.scale
        if self.problem.scale is None:  # Keeps float arithmetic off the scalar unit.
            scale = jnp.full(self.keys.shape, scale)
        capped = score.scaled(products, scale, self.problem.softcap)
        bias = alibi = None
        if self.refs.bias is not None:
            bias = self._read(self.refs.bias, head)
        if (slopes := self.scalars.alibi_slopes) is not None:
            alibi = self.alibi(slopes[head_index(self.step, head)])
        visible = self._visible
        if visible is not None and self.refs.mask is not None:
            visible &= self._read(self.refs.mask, head) == 1
        return Scores(capped, score.biased(capped, bias, alibi).masked(visible), self._keep(head))

    def alibi(self, slope: Array) -> Array:
        positions = self.positions + query_offset(self.problem, self.scalars, self.step.batch)
        slopes = jnp.full(self.keys.shape, slope)
        return respelt(score.alibi, slopes, self.across(positions), self.keys)

    def across(self, column: Array) -> Array:
        return across(column, self.tiles.keys)

    def _visible_to_all_heads(self) -> Array | None:
        if self.band is None:
            return None
        start, stop = respelt(self.band.bounds, self.queries, self.positions)
        conditions = [self.keys < self.across(stop)]
        if self.band.low is not None:
            conditions.append(self.across(start) <= self.keys)
        if (ids := self.refs.query_segments) is not None:
            conditions.append(self.across(ids[...]) == self.refs.key_segments[...])
        return reduce(and_, conditions)

    def _keep(self, head: int) -> Array | None:
        if (seeds := self.scalars.dropout_seeds) is None:
            return None

        def hashed(side: int, index: Array) -> Array:
            seed = jnp.full(index.shape, seeds[*head_index(self.step, head), side])
            return dropout.position_hash(seed.astype(jnp.uint32), index)

        hashes = self.across(hashed(0, self.queries)), hashed(1, self.keys)
        return respelt(dropout.kept, *hashes, self.problem.dropout_rate)

    def _read(self, ref: Any, head: int) -> Array:
        block = ref[head if ref.shape[0] > 1 else 0]
        return jnp.broadcast_to(block.astype(jnp.float32), self.shape)


def head_index(step: Step, head: int) -> tuple[Array, Array]:
    """Where a head of this step is in a `[batch, heads]` table."""
    return step.batch, step.head_block * step.tiles.heads + head
