"""What the kernels of `by_queries` keep in shared memory."""

from __future__ import annotations

import math
from functools import partial
from typing import NamedTuple

from jax import Array
from jax.experimental import pallas as pl

from rlx_jax.backends.hopper import bias, buffers, transfers
from rlx_jax.backends.hopper.buffers import block_type
from rlx_jax.backends.hopper.intrinsics import WARPGROUP_ROWS, Ref
from rlx_jax.backends.hopper.persistent import Queue
from rlx_jax.backends.hopper.rings import Ring, Turns
from rlx_jax.backends.hopper.tiles import DecodeTiles, ForwardTiles, QueryTiles
from rlx_jax.problem import Operands, Problem

_DECODE_TILES_AHEAD = 4
_DECODE_RUN = 16


def run_length(problem: Problem, operands: Operands, tiles: ForwardTiles) -> int:
    """The keys that one copy moves. Short runs keep the decode kernel's TMA within the length."""
    by_threads = transfers.by_threads(problem.geometry)
    run = _DECODE_RUN if isinstance(tiles, DecodeTiles) and not by_threads else tiles.keys
    return run if operands.page_table is None else math.gcd(run, operands.qkv[1].shape[1])


class Shared(NamedTuple):
    queries: Ref
    d_outputs: Ref | None
    keys: Ref
    values: Ref
    bias: Ref | None
    staging: Ref | None
    queue: Queue
    key_ring: Ring
    value_ring: Ring
    bias_ring: Ring | None
    keys_landed: Ref | None
    values_landed: Ref | None
    turns: Ref | None

    @classmethod
    def types(cls, problem: Problem, operands: Operands, tiles: ForwardTiles) -> Shared:
        geometry, consumers, stages = problem.geometry, tiles.consumers, tiles.stages
        block, mover = partial(block_type, dtype=geometry.dtype), transfers.for_geometry(geometry)
        queries = block((tiles.query_slots, consumers), WARPGROUP_ROWS, geometry.head_dim)
        keys = block((stages,), tiles.keys, geometry.head_dim)
        values = block((stages,), tiles.keys, geometry.value_dim)
        runs = tiles.keys // run_length(problem, operands, tiles)
        key_copies, value_copies = (mover.arrivals(*[x] * runs) for x in (keys, values))
        biases = staging = d_outputs = keys_landed = None
        if isinstance(tiles, QueryTiles):
            d_outputs = block(queries.shape[:2], WARPGROUP_ROWS, geometry.value_dim)
            keys_landed = transfers.landing(operands.key_lengths, key_copies)
        if isinstance(tiles, DecodeTiles):  # Its consumer moves all but keys and values itself.
            queue = Queue.types(_DECODE_TILES_AHEAD, 0, consumers)
        else:
            rows = [queries] if d_outputs is None else [queries, d_outputs]
            queue = Queue.types(tiles.query_slots, mover.arrivals(*rows * consumers), consumers)
            biases = bias.block_type(operands, stages, tiles.queries, tiles.keys)
            if tiles.staged_features and mover.by_threads:
                staging = transfers.ByThreads.staging_type(consumers)
            elif tiles.staged_features:
                staging = block((consumers,), WARPGROUP_ROWS, tiles.staged_features)
        return cls(
            queries,
            d_outputs,
            keys,
            values,
            biases,
            staging,
            queue,
            key_ring=Ring.types(stages, key_copies, consumers),
            value_ring=Ring.types(stages, value_copies, consumers),
            bias_ring=biases and Ring.types(stages, bias.arrivals(biases), consumers),
            keys_landed=keys_landed,
            values_landed=transfers.landing(operands.key_lengths, value_copies),
            turns=Turns.types(consumers) if tiles.take_turns else None,
        )

    def let_pass(self, turns: Turns, count: Array) -> None:
        """A consumer's part in a step that it does not need."""
        turns.wait()
        turns.hand_on()
        for ring in filter(None, (self.key_ring, self.bias_ring, self.value_ring)):
            ring.wait(count)
            ring.release(count)

    def take_bias(self, consumer: Array, count: Array) -> Array | None:
        """A consumer's rows of the next block of a streamed bias."""
        if self.bias is None or (ring := self.bias_ring) is None:
            return None
        rows = pl.ds(consumer * WARPGROUP_ROWS, WARPGROUP_ROWS)
        values = buffers.read(self.bias.at[ring.wait(count), :, :, rows])
        ring.release(count)
        return buffers.from_planes(values)
