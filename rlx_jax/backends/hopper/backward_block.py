"""What the warpgroups of a backward block share: a tile's steps, and the way to each buffer."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from jax import Array
from jax.experimental import pallas as pl

from rlx_jax.backends.hopper import transfers
from rlx_jax.backends.hopper.backward_memory import (
    STAGED_BY_THREADS,
    Outputs,
    Passed,
    Shared,
    Staging,
)
from rlx_jax.backends.hopper.intrinsics import Ref
from rlx_jax.backends.hopper.matmul import Matrix
from rlx_jax.backends.hopper.order import TileOrder
from rlx_jax.backends.hopper.persistent import Tile
from rlx_jax.backends.hopper.scores import scale_of
from rlx_jax.backends.hopper.tables import Tables
from rlx_jax.backends.hopper.tiles import CONSUMERS, QUERIES, BackwardTiles
from rlx_jax.backends.hopper.transfers import Head
from rlx_jax.core import dropout
from rlx_jax.core.integers import Integer, divide, maximum, select, split
from rlx_jax.layout import Placement
from rlx_jax.problem import Operands, Problem


class Place(NamedTuple):
    """A block of queries."""

    head: Array
    block: Array


class Kernel(NamedTuple):
    """All that the warpgroups of a block can reach, and how they number the queries of a tile."""

    problem: Problem
    tiles: BackwardTiles
    order: TileOrder
    operands: Operands
    tables: Tables
    passed: Passed
    outputs: Outputs
    shared: Shared

    @property
    def mover(self) -> transfers.Mover:
        return transfers.for_geometry(self.problem.geometry)

    @property
    def head_blocks(self) -> int:
        """The blocks of queries that a key head has."""
        geometry = self.problem.geometry
        return geometry.group * pl.cdiv(geometry.query_length, QUERIES)

    def consume(self, compute: Callable[[Tile, Array, Array], None]) -> Array:
        return self.shared.queue.consume_steps(compute, self.problem.geometry.group)

    def steps(self, tile: Tile) -> Array:
        return (tile.blocks.stop - tile.blocks.start) * self.problem.geometry.group

    def visit(self, tile: Tile, step: Integer) -> Array:
        """Where a step stands in `tile.blocks`."""
        return divide(self._position(tile, step), self.problem.geometry.group)

    def number(self, tile: Tile, step: Integer) -> Array:
        """Which of the `head_blocks` a step visits."""
        group, visit = self.problem.geometry.group, self.visit(tile, step)
        skipped = self.tables.column_block(self.problem, tile.rows, visit) - visit
        return self._position(tile, step) + skipped * group

    def finished(self, tile: Tile, step: Integer) -> Array:
        """How many of the `head_blocks` lie behind a step."""
        return self.head_blocks - 1 - self.number(tile, step)

    def place(self, tile: Tile, number: Array) -> Place:
        block, member = split(number, self.problem.geometry.group)
        return Place(tile.head * self.problem.geometry.group + member, block)

    def held(self, tiles_before: Array) -> tuple[Matrix, Matrix]:
        """K and V."""
        slot = self.shared.queue.ring.slot(tiles_before)
        return self._matrices(self.shared.keys.at[slot], self.shared.values.at[slot])

    def streamed(self, stage: Integer) -> tuple[Matrix, Matrix]:
        """Q and dO."""
        return self._matrices(self.shared.queries.at[stage], self.shared.d_outputs.at[stage])

    def gradient(self, placement: Placement) -> Ref:
        output = self.outputs.qkv[placement.array]
        return self.passed.begun if output is None else output

    def scores(self, slot: Array) -> Matrix:
        """A block of the scores' gradient."""
        assert self.shared.d_scores is not None
        return Matrix(self.shared.d_scores.at[slot], QUERIES)

    def factors(self, slot: Array) -> list[Ref]:
        """The blocks that `wide_walk` hands from one consumer to the other."""
        factors = self.shared.factors
        assert factors is not None
        return [factors.at[slot, index] for index in range(factors.shape[1])]

    def staging(self, warpgroup: Integer) -> Staging:
        assert self.shared.staging is not None
        return Staging(*(view.at[warpgroup] for view in self.shared.staging))

    def store(self, gradient: Array, warpgroup: Integer, target: Head, *corner: Integer) -> None:
        least = STAGED_BY_THREADS if self.mover.by_threads else 1
        if self.tiles.staged_features < least:
            return transfers.ByThreads().store(gradient, None, target, *corner)
        self.mover.store(gradient, self.staging(warpgroup).gradient, target, *corner)

    def key_block(self, tile: Tile, consumer: Array) -> Array:
        """A consumer's block of 64 keys."""
        return tile.row_block if self.tiles.shares_keys else tile.row_block * CONSUMERS + consumer

    def store_keys(self, total: Array, tile: Tile, consumer: Array, *, is_key: bool) -> None:
        """Scales dK or dV, and stores it."""
        problem, block = self.problem, self.key_block(tile, consumer)
        placement = problem.geometry.key if is_key else problem.geometry.value
        factor = dropout.gain(problem.dropout_rate)
        total *= factor * scale_of(problem, self.operands, tile.batch) if is_key else factor
        if self.outputs.parts is None:
            target = Head(self.gradient(placement), placement, tile.batch, tile.head)
            return self.store(total, consumer, target, block)
        row = ((0 if is_key else self.tiles.splits) + tile.split) * placement.batch + tile.batch
        return self.mover.store(
            total, None, Head.of_matrices(self.outputs.parts, row, tile.head), block
        )

    def _position(self, tile: Tile, step: Integer) -> Array:
        """Steps run downwards.

        Under a window they start at a multiple of their count and wrap around, so that neighbouring
        tiles are at the same queries at the same time and find them in L2.
        """
        group = self.problem.geometry.group
        turned, blocks = step, tile.blocks
        if None not in self.problem.window and not self.problem.reproducible_grad:
            # Tiles that reach the last query are in step as they are.
            early = select(blocks.stop * group < self.head_blocks, 1, 0)
            _, turned = split(blocks.start * group * early + step, maximum(self.steps(tile), 1))
        return blocks.stop * group - 1 - turned

    def _matrices(self, like_key: Ref, like_value: Ref) -> tuple[Matrix, Matrix]:
        geometry = self.problem.geometry
        return Matrix(like_key, geometry.head_dim), Matrix(like_value, geometry.value_dim)
