"""Which block of each array a step has in VMEM."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl

from rlx_jax.backends.tpu.step import Step
from rlx_jax.backends.tpu.tiles import Tiles, page_rows, score_block_shape
from rlx_jax.core.integers import clamp, minimum, split
from rlx_jax.layout import Layout, Placement
from rlx_jax.layout.blocks import LANES, HeadBlocks
from rlx_jax.problem import Operands, Problem


@dataclass(frozen=True)
class Window:
    """An array, or the shape of an output, and which block of it a step has in VMEM."""

    array: Any
    block_shape: tuple[int | None, ...]
    index: Callable[[Step], tuple]


class Inputs(NamedTuple):
    """What the scores are made from: windows outside a kernel, and refs inside."""

    query: Any
    key: tuple  # One block, or its pieces in several pages.
    value: tuple
    bias: Any
    mask: Any
    query_segments: Any
    key_segments: Any
    query_positions: Any


@dataclass(frozen=True)
class Pass:
    """One pass over a call, in given tiles."""

    problem: Problem
    operands: Operands
    tiles: Tiles

    @property
    def query_blocks(self) -> int:
        return pl.cdiv(self.problem.geometry.query_length, self.tiles.queries)

    @property
    def head_blocks(self) -> int:
        return self.problem.geometry.num_heads // self.tiles.heads

    def inputs(self) -> Inputs:
        problem, operands, geometry = self.problem, self.operands, self.problem.geometry
        return Inputs(
            self.query_rows(geometry.query, operands.qkv[0]),
            self._key_rows(geometry.key),
            self._key_rows(geometry.value),
            self.scores(operands.bias, problem.bias_rows),
            self.scores(
                None if operands.mask is None else operands.mask.astype(jnp.int8),
                problem.mask_rows,
                lambda step: step.mask_block,
            ),
            self._per_query(operands.query_segments),
            self._per_key(operands.key_segments),
            self._per_query(operands.query_positions),
        )

    def query_rows(self, placement: Placement, array: Any, is_output: bool = False) -> Window:
        """`array` may be a dtype for an output."""
        blocks = HeadBlocks(placement, self.tiles.heads)
        return Window(
            viewed(blocks, array),
            blocks.block_shape(self.tiles.queries),
            lambda step: blocks.block_index(step.batch, step.head_block, step.rows(is_output)),
        )

    def per_head_and_query(self, array: Any, is_output: bool = False) -> Window:
        """Of `[batch, heads, a few, queries in whole blocks and whole runs of lanes]`."""
        return Window(
            array,
            (None, self.tiles.heads, array.shape[2], max(self.tiles.queries, LANES)),
            lambda step: (step.batch, step.head_block, 0, step.rows(is_output)),
        )

    def scores(
        self,
        array: Any,
        rows: Layout | None,
        key_block: Callable = lambda step: step.key_block,
        is_output: bool = False,
    ) -> Window | None:
        """Of a mask, a bias or its gradient, which stays put along the axes that broadcast."""
        if array is None or rows is None:
            return None
        _, heads, queries, keys = array.shape
        return Window(
            array,
            (None, *score_block_shape(array.shape, self.tiles)),
            lambda step: (
                rows(step.batch),
                step.head_block if heads > 1 else 0,
                step.rows(is_output) if queries > 1 else 0,
                key_block(step) if keys > 1 else 0,
            ),
        )

    def _key_rows(self, placement: Placement) -> tuple[Window, ...]:
        array, table = self.operands.qkv[placement.array], self.operands.page_table
        if table is not None:
            placement = replace(placement, batch=array.shape[0], length=array.shape[1])
        blocks = HeadBlocks(placement, self.tiles.kv_heads)
        rows = stored_rows = page_rows(self.operands, self.tiles.keys)
        if self.tiles.interleaved:
            length, stored_rows = placement.length * placement.heads, rows * placement.heads
            blocks = HeadBlocks(replace(placement, heads=1, stored_heads=1, length=length), 1)
        pieces, view = self.tiles.keys // rows, viewed(blocks, array)

        def piece(number: int) -> Window:
            def index(step: Step) -> tuple:
                if table is None:
                    return blocks.block_index(step.batch, step.kv_head_block, step.key_block)
                entry, within = split(step.key_block * pieces + number, placement.length // rows)
                entry = minimum(entry, table.shape[1] - 1)
                page = step.scalars.operands.page_table[step.batch, entry]
                page = clamp(page, 0, placement.batch - 1)
                return blocks.block_index(page, step.kv_head_block, within)

            return Window(view, blocks.block_shape(stored_rows), index)

        return tuple(map(piece, range(pieces)))

    def _per_query(self, array: Array | None) -> Window | None:
        """As a column, the same in every lane."""
        if array is None:
            return None
        size = self.tiles.queries
        columns = in_whole_blocks(array, size)[..., None].repeat(LANES, -1)
        return Window(columns, (None, size, LANES), lambda step: (step.batch, step.rows(), 0))

    def _per_key(self, array: Array | None) -> Window | None:
        if array is None:
            return None
        rows = in_whole_blocks(array, self.tiles.keys)[:, None]
        return Window(
            rows, (None, 1, self.tiles.keys), lambda step: (step.batch, 0, step.key_block)
        )


def viewed(blocks: HeadBlocks, array_or_dtype: Any) -> Any:
    if isinstance(array_or_dtype, Array):
        return array_or_dtype.reshape(blocks.view_shape)
    return jax.ShapeDtypeStruct(blocks.view_shape, array_or_dtype)


def in_whole_blocks(array: Array, block: int, fill: float = 0) -> Array:
    """Pads the last axis."""
    padding = [(0, 0)] * (array.ndim - 1) + [(0, -array.shape[-1] % block)]
    return jnp.pad(array, padding, constant_values=fill)
