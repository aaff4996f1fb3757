"""The backward kernel's warpgroups: four matmuls a step for dK and dV, and usually a fifth for dQ.

A tile is a block of keys of one key head. Two consumers keep its dK and dV in registers while the
producer streams the visible blocks of queries of every head in the group. Unless `query_kernel`
has done so, the consumers compute half of dQ each, or where registers allow a third warpgroup does.
"""

from functools import partial

import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from rlx_jax.backends.hopper import bias, intrinsics, matmul, query_sums, resident, wide_walk
from rlx_jax.backends.hopper.backward_block import Kernel, Place
from rlx_jax.backends.hopper.backward_walk import Walk
from rlx_jax.backends.hopper.intrinsics import Ref
from rlx_jax.backends.hopper.persistent import Role, Source, Tile
from rlx_jax.backends.hopper.row_terms import TERMS
from rlx_jax.backends.hopper.scores import row_band, row_blocks
from rlx_jax.backends.hopper.tiles import CONSUMERS, QUERIES, BackwardTiles, allotment
from rlx_jax.backends.hopper.transfers import ByCopyEngine, Head, Load
from rlx_jax.core.integers import divide
from rlx_jax.core.mask import visible_band
from rlx_jax.core.schedule import Blocks


def roles(tiles: BackwardTiles, loads_by_threads: bool) -> list[Role]:
    consumer, producer, query = allotment(tiles, loads_by_threads)
    if tiles.shares_keys:
        walks = (wide_walk.sum_values, wide_walk.sum_keys)
        return [*(Role(walk, 1, consumer) for walk in walks), Role(_produce, 1, producer)]
    apart = [Role(_sum_queries, 1, query)] if tiles.query_apart else []
    return [Role(_consume, CONSUMERS, consumer), *apart, Role(_produce, 1, producer)]


def _consume(kernel: Kernel, _: Source, consumer: Array) -> None:
    def compute(tile: Tile, count: Array, steps_before: Array) -> None:
        if kernel.tiles.resident:
            resident.write_row_terms(kernel, tile, consumer)
        Walk(kernel, tile, consumer, count, steps_before, steps_before + lags).run()

    # Where each step frees the scores of the step before, the first frees an unused slot.
    lags = int(kernel.tiles.overlaps_query)
    steps = kernel.consume(compute) + lags
    if lags:
        kernel.shared.score_ring.release(steps - 1)
    if kernel.tiles.sums_query:
        kernel.shared.score_ring.drain(steps)


def _sum_queries(kernel: Kernel, *_: object) -> None:
    shared = kernel.shared

    def compute(tile: Tile, count: Array, steps_before: Array) -> None:
        sums = query_sums.of(kernel, tile, share=0, warpgroup=CONSUMERS)
        sums.open()

        @pl.loop(jnp.int32(0), kernel.steps(tile))
        def _(step: Array) -> None:
            so_far = sums.so_far(step)
            d_scores = kernel.scores(shared.score_ring.wait(steps_before + step))
            d_query = matmul.start(d_scores.T, kernel.held(count)[0], so_far).wait()
            shared.score_ring.release(steps_before + step)
            sums.add(step, d_query)

        shared.queue.ring.release(count)
        sums.close()

    kernel.consume(compute)


def _produce(kernel: Kernel, source: Source, _: Array) -> None:
    shared = kernel.shared
    schedule, load_keys = partial(_schedule, kernel), partial(_load_keys, kernel)
    arrivals = kernel.mover.arrivals(shared.keys, shared.values)
    loaded = shared.queue.produce(source, schedule, load_keys, arrivals, partial(_stream, kernel))
    shared.query_ring.drain(loaded)


def _schedule(kernel: Kernel, batch: Array, head: Array, key_block: Array, part: Array) -> Blocks:
    problem, keys = kernel.problem, kernel.tiles.keys
    band = row_band(problem, kernel.operands, batch, transposed=True)
    blocks = row_blocks(problem, kernel.operands, batch, key_block, (keys, QUERIES), True)
    if (splits := kernel.tiles.splits) > 1:
        count = pl.cdiv(problem.geometry.query_length, QUERIES)
        start, stop = (divide(count * edge, splits) for edge in (part, part + 1))
        blocks = blocks.within(start, stop)
    blocks = kernel.tables.schedule(problem, blocks, (batch, head, key_block))
    # Keys past the length would reach dQ, unless every step masks them.
    whole = (key_block + 1) * keys <= band.rows
    return blocks._replace(full_stop=jnp.where(whole, blocks.full_stop, blocks.full_start))


def _load_keys(kernel: Kernel, tile: Tile, slot: Array) -> None:
    geometry, shared, qkv = kernel.problem.geometry, kernel.shared, kernel.operands.qkv
    loads = [
        Load(block.at[slot], Head(qkv[part.array], part, tile.batch, tile.head), tile.row_block)
        for block, part in ((shared.keys, geometry.key), (shared.values, geometry.value))
    ]
    length = visible_band(kernel.problem, kernel.operands, tile.batch).columns
    kernel.mover.load(loads, shared.queue.ring.produced.at[slot], length, shared.keys_landed)


def _stream(kernel: Kernel, tile: Tile, loaded: Array) -> Array:
    geometry, shared, passed = kernel.problem.geometry, kernel.shared, kernel.passed
    length = visible_band(kernel.problem, kernel.operands, tile.batch).rows
    produced = shared.query_ring.produced
    if kernel.tiles.resident:
        resident.prefetch(kernel, tile)

    @pl.loop(jnp.int32(0), kernel.steps(tile))
    def _(step: Array) -> None:
        stage = shared.query_ring.acquire(loaded + step)
        if not kernel.tiles.sums_query:
            intrinsics.fence_writes()  # Orders the copies after the consumers' reads.
        place = kernel.place(tile, kernel.number(tile, step))
        if passed.row_terms is not None:
            _load_row_terms(kernel, *passed.row_terms, tile.batch, place, stage)
        if shared.bias is not None:
            where = (tile.batch, place.head, place.block, tile.row_block)
            bias.load(
                kernel.problem, kernel.operands, shared.bias.at[stage], where, produced.at[stage]
            )
        loads = [
            Load(blocks.at[stage], Head(array, placement, tile.batch, place.head), place.block)
            for blocks, array, placement in (
                (shared.queries, kernel.operands.qkv[0], geometry.query),
                (shared.d_outputs, passed.d_output, geometry.output),
            )
        ]
        kernel.mover.load(loads, produced.at[stage], length, shared.queries_landed)

    return loaded + kernel.steps(tile)


def _load_row_terms(
    kernel: Kernel, loaded: Ref, parts: Ref, batch: Array, place: Place, stage: Array
) -> None:
    shared, produced = kernel.shared, kernel.shared.query_ring.produced.at[stage]
    terms = loaded.at[batch, place.head, pl.ds(place.block * TERMS, TERMS)]
    plgpu.copy_gmem_to_smem(
        terms, shared.row_terms.at[stage], produced, oob_mode=plgpu.OOBFillMode.PROMISE_IN_BOUNDS
    )
    source = Head.of_matrices(parts, batch, place.head)
    ByCopyEngine().start([Load(shared.row_parts.at[stage], source, place.block)], produced)
