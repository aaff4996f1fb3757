"""What the backward kernel keeps in global and in shared memory."""

from __future__ import annotations

from functools import partial
from typing import NamedTuple

import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from rlx_jax.backends.hopper import bias, sums, transfers
from rlx_jax.backends.hopper.buffers import block_type
from rlx_jax.backends.hopper.intrinsics import WARPGROUP_ROWS, Ref
from rlx_jax.backends.hopper.persistent import Queue
from rlx_jax.backends.hopper.rings import Ring
from rlx_jax.backends.hopper.tiles import BackwardTiles
from rlx_jax.problem import Operands, Problem, Result

_RefUnion = getattr(pl, "RefUnion", None) or plgpu.RefUnion  # It moved in JAX 0.12.


class Passed(NamedTuple):
    """Global memory beside the operands."""

    d_output: Ref
    # A resident kernel works out the row terms from these itself.
    result: Result | None = None
    d_residual: Ref | None = None
    # Any other is given them, and adds into a zeroed float32 dQ.
    row_terms: Ref | None = None
    query_sums: Ref | None = None
    progress: Ref | None = None  # Orders those additions, for a repeatable sum.
    bias_sums: Ref | None = None


class Shared(NamedTuple):
    """Shared memory."""

    keys: Ref
    values: Ref
    queries: Ref
    d_outputs: Ref
    bias: Ref | None
    row_terms: Ref
    d_scores: Ref
    weights: Ref | None
    staging: Ref  # For rows of a gradient, for float32 sums of dQ, or for those of the bias.
    query_sums: Ref | None
    queue: Queue
    query_ring: Ring
    score_ring: Ring
    keys_landed: Ref
    queries_landed: Ref
    terms_ready: Ref

    @classmethod
    def types(cls, problem: Problem, operands: Operands, tiles: BackwardTiles) -> Shared:
        geometry, stages, halved = problem.geometry, tiles.stages, tiles.shares_keys
        dim, value_dim = geometry.head_dim, geometry.value_dim
        block = partial(block_type, dtype=geometry.dtype)
        keys = block((tiles.key_slots,), tiles.keys, dim, halved=tiles.splits_features)
        values = block((tiles.key_slots,), tiles.keys, value_dim)
        queries = block((stages,), tiles.queries, dim, halved=halved)
        d_outputs = block((stages,), tiles.queries, value_dim, halved=halved)
        halved_scores = halved or tiles.queries > WARPGROUP_ROWS
        scores = block((tiles.score_slots,), tiles.keys, tiles.queries, halved=halved_scores)
        biases = bias.block_type(operands, stages, tiles.queries, tiles.keys)
        staging = block_type(
            (tiles.consumers,),
            WARPGROUP_ROWS,
            tiles.staged_features,
            jnp.float16 if geometry.dtype == jnp.float16 else jnp.bfloat16,
            narrow=tiles.shares_keys,
        )
        key_copies = transfers.for_geometry(geometry).arrivals(keys, values)
        query_copies = transfers.for_geometry(geometry).arrivals(queries, d_outputs)
        head_blocks = geometry.group * pl.cdiv(geometry.query_length, tiles.queries)
        terms = (head_blocks if tiles.resident else stages, 3)
        resident_sums = (head_blocks * tiles.queries // WARPGROUP_ROWS,)
        return cls(
            keys,
            values,
            queries,
            d_outputs,
            biases,
            row_terms=plgpu.SMEM((*terms, tiles.queries), jnp.float32),
            d_scores=scores,
            weights=scores if halved else None,
            staging=_RefUnion(
                staging,
                sums.block_type((tiles.consumers,), tiles.staged_features // 2),
                bias.staging_type(tiles.consumers, tiles.staged_features // 2),
            ),
            query_sums=sums.block_type(resident_sums, tiles.query_share(dim))
            if tiles.resident
            else None,
            queue=Queue.types(tiles.key_slots, key_copies, tiles.consumers),
            query_ring=Ring.types(
                stages, query_copies + bias.arrivals(biases) + (not tiles.resident), tiles.consumers
            ),
            score_ring=Ring.types(tiles.score_slots, tiles.consumers, tiles.consumers),
            keys_landed=plgpu.Barrier(num_arrivals=key_copies),
            queries_landed=plgpu.Barrier(num_arrivals=query_copies),
            terms_ready=plgpu.Barrier(num_arrivals=tiles.consumers),
        )
