"""One step of a grid, which reads from prefetched scalars what to fetch and to compute."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl

from rlx_jax.backends.tpu.tiles import Tiles
from rlx_jax.core.integers import Integer, divide, maximum, minimum
from rlx_jax.core.mask import Interval
from rlx_jax.core.schedule import (
    Blocks,
)
from rlx_jax.problem import Operands, Problem


@partial(jax.tree_util.register_dataclass, data_fields=["flat"], meta_fields=["shape"])
@dataclass(frozen=True)
class Table:
    """An array in scalar memory (SMEM), kept flat because that pads every axis."""

    flat: Any
    shape: tuple[int, ...]

    @classmethod
    def of(cls, array: Array) -> Table:
        signed = array.view(jnp.int32) if array.dtype == jnp.uint32 else array
        return cls(signed.reshape(-1), array.shape)

    def __getitem__(self, index: Any) -> Array:
        """An axis of size 1 broadcasts."""
        offset: Integer = 0
        for each, size in zip(jax.tree.leaves(index), self.shape, strict=True):
            offset = offset * size + (each if size > 1 else 0)
        return self.flat[offset]


class Scalars(NamedTuple):
    operands: Any  # `Operands` that hold tables.
    blocks: Table  # [batch, head blocks, query blocks, the four of `Blocks`]
    # [batch, head blocks, query blocks, key blocks]: the next block that a dense mask and segment
    # ids do not hide wholly, which skips the holes inside a range.
    next_shown: Table | None
    nearest_busy: Table | None  # [batch, head blocks, query blocks]: a query block with work.
    steps: Table  # The most key blocks that any query block visits.
    first: Table | None = None  # The first query block and key block of a backward launch.


@dataclass(frozen=True)
class Step:
    """One point of a grid, as its index maps and its kernel both see it."""

    problem: Problem
    tiles: Tiles
    scalars: Scalars
    batch: Integer
    head_block: Integer
    query_block: Integer
    column: Integer
    # A walk ends on the last column. Its idle steps then come first and already point at its first
    # block, which is therefore fetched under the previous walk's last matmul.
    walks: bool = True

    @property
    def kv_head_block(self) -> Integer:
        heads_served = self.tiles.kv_heads * self.problem.geometry.group
        return divide(self.head_block, heads_served // self.tiles.heads)

    @property
    def scale(self) -> float | Array:
        static = self.problem.scale
        return self.scalars.operands.scale[self.batch] if static is None else static

    def rows(self, is_output: bool = False) -> Integer:
        """The query block to store or fetch. One with no work keeps a neighbour's inputs."""
        if is_output or self.scalars.nearest_busy is None:
            return self.query_block
        return self.scalars.nearest_busy[self.batch, self.head_block, self.query_block]

    @property
    def key_block(self) -> Array:
        """The block to fetch. An idle step repeats a neighbour's, which costs no copy."""
        return self._nearest_shown(Interval(self._entry(0), self._entry(3)))

    @property
    def mask_block(self) -> Array:
        """Full blocks do not read the mask, so they point at the block that follows them."""
        blocks = self._blocks()
        block = self._nearest_shown(blocks)
        return jnp.where(blocks.is_full(block), minimum(blocks.full_stop, blocks.stop - 1), block)

    def visit(self, operands: Operands, compute: Callable[[Array, bool], None]) -> None:
        """Unless this step is idle, calls `compute(key_block, is_masked)`."""
        blocks = self._blocks()
        block = self._nearest_shown(blocks)
        is_active = (self._wanted(blocks) == block) & (blocks.start < blocks.stop)
        is_full = jnp.int32(blocks.is_full(block))
        for is_masked in _kinds_of_block(self.problem, operands, self.tiles):
            pl.when(is_active & (is_full != int(is_masked)))(partial(compute, block, is_masked))

    def _blocks(self) -> Blocks:
        return Blocks(*map(self._entry, range(4)))

    def _entry(self, field: int) -> Array:
        return self.scalars.blocks[self.batch, self.head_block, self.query_block, field]

    def _wanted(self, blocks: Blocks | Interval) -> Array:
        """The key block of this column, whether or not it has work."""
        return blocks.stop - self.scalars.steps[0] + self.column if self.walks else self.column

    def _nearest_shown(self, blocks: Blocks | Interval) -> Array:
        def inside(block: Array) -> Array:
            return maximum(minimum(block, blocks.stop - 1), blocks.start)

        block = inside(self._wanted(blocks))
        if (shown := self.scalars.next_shown) is None:
            return block
        return inside(shown[self.batch, self.head_block, self.query_block, block])


def _kinds_of_block(problem: Problem, operands: Operands, tiles: Tiles) -> tuple[bool, ...]:
    """The values of `is_masked` that can occur, since each is a copy of the kernel's body."""
    queries, keys = problem.geometry.query_length, problem.geometry.key_length
    if queries < tiles.queries or keys < tiles.keys:
        return (True,)
    arrays = (operands.query_lengths, operands.key_lengths, operands.mask, operands.key_segments)
    is_plain = problem.window == (None, None) and all(array is None for array in arrays)
    has_edges = queries % tiles.queries or keys % tiles.keys
    return (False,) if is_plain and not has_edges else (False, True)
