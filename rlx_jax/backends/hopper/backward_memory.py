"""What the backward kernel keeps in global and in shared memory."""

from __future__ import annotations

from functools import partial
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from rlx_jax.backends.hopper import bias, row_terms, sums, transfers
from rlx_jax.backends.hopper.buffers import block_type
from rlx_jax.backends.hopper.intrinsics import WARPGROUP_ROWS, Ref
from rlx_jax.backends.hopper.matmul import Matrix
from rlx_jax.backends.hopper.order import TileOrder
from rlx_jax.backends.hopper.persistent import Queue, Tile
from rlx_jax.backends.hopper.rings import Ring
from rlx_jax.backends.hopper.row_terms import Saved, StoredTerms
from rlx_jax.backends.hopper.scores import scale_of
from rlx_jax.backends.hopper.tables import Tables
from rlx_jax.backends.hopper.tiles import CONSUMERS, QUERIES, BackwardTiles
from rlx_jax.backends.hopper.transfers import Head
from rlx_jax.core import dropout
from rlx_jax.core.integers import Integer, divide, maximum, split
from rlx_jax.layout import Geometry, Placement
from rlx_jax.problem import Operands, Problem

_RefUnion = getattr(pl, "RefUnion", None) or plgpu.RefUnion  # It moved in JAX 0.12.
_STAGED_BY_THREADS = 64  # The 16-bit features that fill one piece of their staging.


class Passed(NamedTuple):
    """Global memory beside the operands."""

    d_output: Ref
    saved: Saved | None = None  # A resident kernel works out the row terms itself.
    # Any other is given them, and adds into a zeroed dQ.
    row_terms: StoredTerms | None = None
    query_sums: Ref | None = None
    begun: Ref | None = None  # dQ or a packed gradient, where an earlier pass has written to it.
    bias_sums: Ref | None = None
    slope_sums: Ref | None = None
    # These order the additions to a bias's sums, to make them repeatable.
    bias_progress: Ref | None = None
    bias_predecessors: Ref | None = None


class Outputs(NamedTuple):
    qkv: list[Ref | None]  # None for what a later pass writes.
    # With splits, dK and then dV in float32, as `[2 * splits * batch, heads, keys, features]`.
    parts: Ref | None


class Staging(NamedTuple):
    """One warpgroup's way out to global memory: three views of the same bytes."""

    gradient: Ref
    query_sums: Ref
    bias_sums: Ref

    @staticmethod
    def types(warpgroups: int, features: int, geometry: Geometry, narrow: bool) -> Any:
        """Each view gives a warpgroup equally many bytes, or their parts would overlap."""
        dtype = jnp.float16 if geometry.dtype == jnp.float16 else jnp.bfloat16
        gradient = block_type((warpgroups,), WARPGROUP_ROWS, features, dtype, narrow=narrow)
        if transfers.for_geometry(geometry).by_threads and features >= _STAGED_BY_THREADS:
            gradient = transfers.ByThreads.staging_type(warpgroups, features // _STAGED_BY_THREADS)
        return _RefUnion(
            gradient,
            sums.block_type((warpgroups,), features // 2),
            bias.staging_type(warpgroups, features // 2),
        )


def keeps_slope(problem: Problem) -> bool:
    """Whether a gradient is needed from before the softcap's slope is applied."""
    return problem.softcap is not None and bool(problem.gradients & {"bias", "alibi_slopes"})


class Shared(NamedTuple):
    """Shared memory."""

    keys: Ref
    values: Ref
    queries: Ref
    d_outputs: Ref
    bias: Ref | None
    row_terms: Ref
    row_parts: Ref
    d_scores: Ref | None
    factors: Ref | None
    staging: Ref | None
    query_sums: Ref | None
    queue: Queue
    query_ring: Ring
    score_ring: Ring
    keys_landed: Ref | None
    queries_landed: Ref | None
    consumers_met: Ref | None

    @classmethod
    def types(cls, problem: Problem, operands: Operands, tiles: BackwardTiles) -> Shared:
        geometry, stages = problem.geometry, tiles.stages
        dim, value_dim = geometry.head_dim, geometry.value_dim
        block, mover = partial(block_type, dtype=geometry.dtype), transfers.for_geometry(geometry)
        keys = block((tiles.key_slots,), tiles.keys, dim, halved=tiles.query_lags)
        values = block((tiles.key_slots,), tiles.keys, value_dim)
        queries = block((stages,), QUERIES, dim)
        d_outputs = block((stages,), QUERIES, value_dim)
        scores = block((tiles.score_slots,), tiles.keys, QUERIES)
        factors = sums.block_type((tiles.score_slots, 1 + keeps_slope(problem)), QUERIES)
        biases = bias.block_type(operands, stages, QUERIES, tiles.keys)
        key_copies, query_copies = mover.arrivals(keys, values), mover.arrivals(queries, d_outputs)
        head_blocks = geometry.group * pl.cdiv(geometry.query_length, QUERIES)
        terms, parts = row_terms.scratch(head_blocks if tiles.resident else stages)
        term_copies = 0 if tiles.resident else 1 + transfers.ByCopyEngine().arrivals(parts)
        stage_copies = query_copies + bias.arrivals(biases) + term_copies
        warpgroups = CONSUMERS + tiles.query_apart
        # Halves must fill whole pieces.
        narrow = tiles.query_lags and keys.shape[-1] == 32
        return cls(
            keys,
            values,
            queries,
            d_outputs,
            biases,
            terms,
            parts,
            d_scores=scores if tiles.sums_query else None,
            factors=factors if tiles.shares_keys else None,
            staging=Staging.types(warpgroups, tiles.staged_features, geometry, narrow)
            if tiles.staged_features
            else None,
            query_sums=sums.block_type((head_blocks,), tiles.query_share(dim))
            if tiles.resident
            else None,
            queue=Queue.types(tiles.key_slots, key_copies, warpgroups),
            query_ring=Ring.types(stages, stage_copies, CONSUMERS),
            score_ring=Ring.types(
                tiles.score_slots, tiles.keys // WARPGROUP_ROWS, tiles.query_shares
            ),
            keys_landed=transfers.landing(operands.key_lengths, key_copies),
            queries_landed=transfers.landing(operands.query_lengths, query_copies),
            consumers_met=plgpu.Barrier(num_arrivals=CONSUMERS) if tiles.resident else None,
        )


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
        least = _STAGED_BY_THREADS if self.mover.by_threads else 1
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
            early = jnp.int32(blocks.stop * group < self.head_blocks)
            _, turned = split(blocks.start * group * early + step, maximum(self.steps(tile), 1))
        return blocks.stop * group - 1 - turned

    def _matrices(self, like_key: Ref, like_value: Ref) -> tuple[Matrix, Matrix]:
        geometry = self.problem.geometry
        return Matrix(like_key, geometry.head_dim), Matrix(like_value, geometry.value_dim)
