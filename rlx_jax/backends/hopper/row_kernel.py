"""The pass before a backward kernel that is not resident: its row terms, and zeros to add dQ to."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from rlx_jax.backends.hopper import buffers, persistent, row_terms, sums, transfers
from rlx_jax.backends.hopper.intrinsics import Ref
from rlx_jax.backends.hopper.row_terms import PART_ROWS, Saved
from rlx_jax.backends.hopper.tiles import QUERIES, BackwardTiles, Sums
from rlx_jax.backends.hopper.transfers import Head, Load
from rlx_jax.core.integers import split
from rlx_jax.core.mask import visible_band
from rlx_jax.problem import Operands, Problem


class Prepared(NamedTuple):
    terms: Ref  # `[B, H, blocks * 3, 64]`
    parts: Ref  # `[B, H, blocks * 8, 64]`
    query_sums: Ref | None


def prepare(
    problem: Problem, operands: Operands, tiles: BackwardTiles, saved: Saved, d_output: Array
) -> Prepared:
    geometry, mover = problem.geometry, transfers.for_geometry(problem.geometry)
    heads, blocks = (geometry.batch, geometry.num_heads), pl.cdiv(geometry.query_length, QUERIES)
    rows = buffers.block_type((2,), QUERIES, geometry.value_dim, geometry.dtype)
    landed = plgpu.Barrier(num_arrivals=mover.arrivals(rows, rows))

    def kernel(
        refs: Operands, saved: Saved, d_output: Ref, prepared: Prepared, scratch: Any
    ) -> None:
        rows, landed, terms, parts = scratch
        rest, head = split(lax.axis_index("block"), geometry.num_heads)
        batch, block = split(rest, blocks)
        length = visible_band(problem, refs, batch).rows

        def arrived() -> list[Ref]:
            plgpu.barrier_wait(landed)
            return [rows.at[0], rows.at[1]]

        @pl.when(jnp.int32(block * QUERIES) < length)
        def _() -> None:
            sources = (Head(x, geometry.output, batch, head) for x in (saved.output, d_output))
            mover.load([Load(rows.at[i], x, block) for i, x in enumerate(sources)], landed, length)
            place, targets = (batch, head, block), (terms.at[0], parts.at[0])
            row_terms.write(problem, refs, tiles, saved, place, arrived, targets)
            plgpu.commit_smem()
            plgpu.copy_smem_to_gmem(
                terms.at[0], prepared.terms.at[batch, head, pl.ds(block * 3, 3)]
            )
            target = Head.of_matrices(prepared.parts, batch, head)
            for piece in range(parts.shape[2]):
                plgpu.copy_smem_to_gmem(
                    parts.at[0, 0, piece], target.window(parts.shape, block, piece)
                )

        if (zeroed := prepared.query_sums) is not None:
            zeroed[batch, head, block] = jnp.zeros(zeroed.shape[3:], jnp.float32)
        plgpu.wait_smem_to_gmem(0, wait_read_only=True)

    types = Prepared(
        jax.ShapeDtypeStruct((*heads, blocks * 3, QUERIES), jnp.float32),
        jax.ShapeDtypeStruct((*heads, blocks * PART_ROWS, QUERIES), jnp.bfloat16),
        None if tiles.sums == Sums.NONE else sums.stored_type((*heads, blocks), geometry.head_dim),
    )
    (prepared,) = plgpu.kernel(
        kernel,
        out_type=(types,),
        scratch_types=((rows, landed, *row_terms.scratch(1, tiles)),),
        grid=(geometry.batch * geometry.num_heads * blocks,),
        grid_names=("block",),
        kernel_name="attention_rows",
        compiler_params=persistent.COMPILER_PARAMETERS,
    )(operands._replace(qkv=(), mask=None), saved, d_output)
    return prepared
