"""One tile of scores, `[batch, heads, queries, keys]`, as both passes see it."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from rlx_jax.backends.rowwise.matmuls import Matmuls
from rlx_jax.backends.rowwise.spans import HeadBlock, Span, all_of, take, zero_unless
from rlx_jax.core import dropout, score
from rlx_jax.core.mask import Band, query_offset, visible_band
from rlx_jax.devices import Device
from rlx_jax.layout import Placement
from rlx_jax.problem import Operands, Problem


class Tile(NamedTuple):
    """What a block of keys contributes to a strip."""

    key: Array
    value: Array
    products: Array
    capped: score.Logits
    logits: score.Logits
    keep: Array | None


@dataclass(frozen=True)
class Strip:
    """A block of batch rows, heads and queries, which meets the keys one block at a time."""

    problem: Problem
    operands: Operands
    device: Device
    batch: Span
    kv_heads: Span
    queries: Span

    @property
    def matmuls(self) -> Matmuls:
        return Matmuls(self.problem, self.device)

    @property
    def heads(self) -> Span:
        return self.kv_heads.moved(factor=self.problem.geometry.group)

    @property
    def spans(self) -> tuple[Span, Span, Span]:
        return self.batch, self.heads, self.queries

    @property
    def local(self) -> Operands:
        """The per-row scalars of this strip's batch rows, shaped to broadcast against a tile."""
        names = ("scale", "query_lengths", "key_lengths", "query_offset")
        present = {name: getattr(self.operands, name) for name in names}
        return Operands(
            (),
            **{
                name: take(array, [self.batch]).reshape(-1, 1, 1, 1)
                for name, array in present.items()
                if array is not None
            },
        )

    @property
    def band(self) -> Band:
        return visible_band(self.problem, self.local, ...)

    @property
    def scale(self) -> float | Array:
        scale = self.problem.scale if self.local.scale is None else self.local.scale
        assert scale is not None
        return scale

    @property
    def owned(self) -> Array | None:
        """The rows that no other strip computes."""
        return all_of(*(span.owned(axis, 4) for axis, span in enumerate(self.spans)))

    @property
    def within_length(self) -> Array | None:
        if self.operands.query_lengths is None:
            return None
        return self.queries.indices(2, 4) < self.band.rows

    @property
    def positions(self) -> Array:
        """Of the queries, before the query offset."""
        if self.operands.query_positions is None:
            return self.queries.indices(2, 4)
        return take(self.operands.query_positions, (self.batch, self.queries))[:, None, :, None]

    def per_head(self, array: Array) -> Array:
        """This strip's part of a `[batch, heads]` array."""
        return take(array, self.spans[:2])[:, :, None, None]

    def rows_of(self, placement: Placement) -> HeadBlock:
        return HeadBlock(placement, *self.spans)

    def keys_of(self, placement: Placement, keys: Span) -> HeadBlock:
        return HeadBlock(placement, self.batch, self.kv_heads, keys)

    def load(self, block: HeadBlock, array: Array, page_table: Array | None = None) -> Array:
        values = block.read(array) if page_table is None else block.read_pages(array, page_table)
        values = values.astype(self.matmuls.dtype)
        if self.device.platform != "cpu":
            return values
        # XLA's CPU compiler vectorises a strided copy only if it does some arithmetic.
        return values * lax.optimization_barrier(np.ones((), values.dtype))

    def load_query(self) -> Array:
        placement = self.problem.geometry.query
        block = self.load(self.rows_of(placement), self.operands.qkv[placement.array])
        return zero_unless(self.within_length, block)

    def tile(self, query: Array, keys: Span) -> Tile:
        problem, operands = self.problem, self.operands
        key = self._load_keys(problem.geometry.key, keys)
        value = self._load_keys(problem.geometry.value, keys)
        products = self.matmuls.pair(query, key)
        capped = score.scaled(products, self.scale, problem.softcap)
        bias = alibi = None
        if operands.bias is not None:
            bias = take(operands.bias, (*self.spans, keys), problem.bias_rows)
        if operands.alibi_slopes is not None:
            alibi = self.alibi(self.per_head(operands.alibi_slopes), keys)
        logits = score.biased(capped, bias, alibi).masked(self._visible(keys))
        return Tile(key, value, products, capped, logits, self._keep(keys))

    def alibi(self, slopes: Array, keys: Span) -> Array:
        positions = self.positions + query_offset(self.problem, self.local, ...)
        return score.alibi(slopes, positions, keys.indices(3, 4))

    def _load_keys(self, placement: Placement, keys: Span) -> Array:
        array = self.operands.qkv[placement.array]
        block = self.load(self.keys_of(placement, keys), array, self.operands.page_table)
        if self.operands.key_lengths is None:
            return block
        return zero_unless(keys.indices(2, 4) < self.band.columns, block)

    def _visible(self, keys: Span) -> Array | None:
        operands, band = self.operands, self.band
        positions, columns = self.positions, keys.indices(3, 4)
        if self.device.platform != "cpu":
            # If heads share a comparison, XLA's softmax runs across them, and at half the speed.
            shape = [span.size for span in (*self.spans, keys)]
            positions, columns = (jnp.broadcast_to(x, shape) for x in (positions, columns))
        conditions = [self.within_length, keys.owned(3, 4)]
        if band.low is not None:
            conditions.append(columns >= positions + band.low)
        if band.high is not None:
            conditions.append(columns <= positions + band.high)
        if operands.key_lengths is not None:
            conditions.append(columns < band.columns)
        if operands.mask is not None:
            conditions.append(take(operands.mask, (*self.spans, keys), self.problem.mask_rows))
        if ids := operands.segments:
            query_ids = take(ids[0], (self.batch, self.queries))
            key_ids = take(ids[1], (self.batch, keys))
            conditions.append(query_ids[:, None, :, None] == key_ids[:, None, None, :])
        return all_of(*conditions)

    def _keep(self, keys: Span) -> Array | None:
        if (seeds := self.operands.dropout_seeds) is None:
            return None
        query_hash = dropout.position_hash(self.per_head(seeds[..., 0]), self.queries.indices(2, 4))
        key_hash = dropout.position_hash(self.per_head(seeds[..., 1]), keys.indices(3, 4))
        return dropout.kept(query_hash, key_hash, self.problem.dropout_rate)
