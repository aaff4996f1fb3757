"""What the backward kernel keeps in global and in shared memory."""

from __future__ import annotations

from functools import partial
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from rlx_jax.backends.hopper import bias, row_terms, sums, transfers
from rlx_jax.backends.hopper.buffers import block_type
from rlx_jax.backends.hopper.intrinsics import STRIP, WARPGROUP_ROWS, Ref
from rlx_jax.backends.hopper.persistent import Queue
from rlx_jax.backends.hopper.rings import Ring
from rlx_jax.backends.hopper.row_terms import Saved, StoredTerms
from rlx_jax.backends.hopper.tiles import CONSUMERS, QUERIES, BackwardTiles
from rlx_jax.layout import Geometry
from rlx_jax.problem import Operands, Problem

_RefUnion = getattr(pl, "RefUnion", None) or plgpu.RefUnion  # It moved in JAX 0.12.
STAGED_BY_THREADS = 64  # The 16-bit features that fill one piece of their staging.


class Passed(NamedTuple):
    """Global memory beside the operands."""

    d_output: Ref
    saved: Saved | None = None  # A resident kernel works out the row terms itself.
    row_terms: StoredTerms | None = None  # Any other is given them.
    query_sums: Ref | None = None  # Zeroed, where dQ adds up in a float32 buffer.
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
        if transfers.by_threads(geometry) and features >= STAGED_BY_THREADS:
            gradient = transfers.ByThreads.staging_type(warpgroups, features // STAGED_BY_THREADS)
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
        query_sums, staging = sums.block_type((head_blocks,), pl.cdiv(dim, STRIP) * STRIP), None
        if tiles.staged_features:
            narrow = tiles.query_lags and keys.shape[-1] == 32  # Halves must fill whole pieces.
            staging = Staging.types(warpgroups, tiles.staged_features, geometry, narrow)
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
            staging=staging,
            query_sums=query_sums if tiles.resident else None,
            queue=Queue.types(tiles.key_slots, key_copies, warpgroups),
            query_ring=Ring.types(stages, stage_copies, CONSUMERS),
            score_ring=Ring.types(
                tiles.score_slots, tiles.keys // WARPGROUP_ROWS, tiles.query_shares
            ),
            keys_landed=transfers.landing(operands.key_lengths, key_copies),
            queries_landed=transfers.landing(operands.query_lengths, query_copies),
            consumers_met=plgpu.Barrier(num_arrivals=CONSUMERS) if tiles.resident else None,
        )
