"""What the forward and decode kernels keep in shared memory."""

from __future__ import annotations

import math
from functools import partial
from typing import NamedTuple

from rlx_jax.backends.hopper import bias, transfers
from rlx_jax.backends.hopper.buffers import block_type
from rlx_jax.backends.hopper.intrinsics import WARPGROUP_ROWS, Ref
from rlx_jax.backends.hopper.persistent import Queue
from rlx_jax.backends.hopper.rings import Ring, Turns
from rlx_jax.backends.hopper.tiles import DecodeTiles, ForwardTiles
from rlx_jax.problem import Operands, Problem

_DECODE_TILES_AHEAD = 4
_DECODE_RUN = 16


def run_length(problem: Problem, operands: Operands, tiles: ForwardTiles) -> int:
    """The keys that one copy moves. Short runs keep the decode kernel's TMA within the length."""
    by_threads = transfers.for_geometry(problem.geometry).by_threads
    run = _DECODE_RUN if isinstance(tiles, DecodeTiles) and not by_threads else tiles.keys
    return run if operands.page_table is None else math.gcd(run, operands.qkv[1].shape[1])


class Shared(NamedTuple):
    queries: Ref
    keys: Ref
    values: Ref
    bias: Ref | None
    staging: Ref | None
    queue: Queue
    key_ring: Ring
    value_ring: Ring
    bias_ring: Ring | None
    landed: Ref | None
    turns: Ref | None

    @classmethod
    def types(cls, problem: Problem, operands: Operands, tiles: ForwardTiles) -> Shared:
        geometry, consumers, stages = problem.geometry, tiles.consumers, tiles.stages
        block, mover = partial(block_type, dtype=geometry.dtype), transfers.for_geometry(geometry)
        queries = block((tiles.query_slots, consumers), WARPGROUP_ROWS, geometry.head_dim)
        keys = block((stages,), tiles.keys, geometry.head_dim)
        values = block((stages,), tiles.keys, geometry.value_dim)
        runs = tiles.keys // run_length(problem, operands, tiles)
        biases = staging = None
        if isinstance(tiles, DecodeTiles):  # Its consumer moves all but keys and values itself.
            queue = Queue.types(_DECODE_TILES_AHEAD, 0, consumers)
        else:
            queue = Queue.types(
                tiles.query_slots, mover.arrivals(*[queries] * consumers), consumers
            )
            biases = bias.block_type(operands, stages, tiles.queries, tiles.keys)
            if not mover.by_threads:
                staging = block((consumers,), WARPGROUP_ROWS, tiles.staged_features)
            elif tiles.staged_features:
                staging = transfers.ByThreads.staging_type(consumers)
        return cls(
            queries,
            keys,
            values,
            biases,
            staging,
            queue,
            key_ring=Ring.types(stages, mover.arrivals(*[keys] * runs), consumers),
            value_ring=Ring.types(stages, mover.arrivals(*[values] * runs), consumers),
            bias_ring=biases and Ring.types(stages, bias.arrivals(biases), consumers),
            landed=transfers.landing(operands.key_lengths, mover.arrivals(*[values] * runs)),
            turns=Turns.types(consumers) if tiles.take_turns else None,
        )
