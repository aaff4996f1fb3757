"""The pass before a backward kernel that is not resident: its row terms, and zeros to add dQ to."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from rlx_jax.backends.hopper import persistent, row_terms, sums
from rlx_jax.backends.hopper.branches import when
from rlx_jax.backends.hopper.intrinsics import Ref
from rlx_jax.backends.hopper.row_terms import Saved, StoredTerms
from rlx_jax.backends.hopper.tiles import QUERIES, BackwardTiles, Sums
from rlx_jax.core.integers import split
from rlx_jax.core.mask import visible_band
from rlx_jax.problem import Operands, Problem


class Prepared(NamedTuple):
    terms: StoredTerms
    query_sums: Ref | None


def prepare(problem: Problem, operands: Operands, tiles: BackwardTiles, saved: Saved) -> Prepared:
    geometry = problem.geometry
    heads, blocks = (geometry.batch, geometry.num_heads), pl.cdiv(geometry.query_length, QUERIES)

    def kernel(refs: Operands, saved: Saved, prepared: Prepared) -> None:
        rest, head = split(lax.axis_index("block"), geometry.num_heads)
        batch, block = split(rest, blocks)
        place = (batch, head, block)

        @when(jnp.int32(block * QUERIES) < visible_band(problem, refs, batch).rows)
        def _() -> None:
            terms = row_terms.compute(problem, refs, saved, place)
            prepared.terms.write(problem, tiles.folds_shift, place, terms)

        if (zeroed := prepared.query_sums) is not None:
            zeroed[place] = jnp.zeros(zeroed.shape[3:], jnp.float32)

    zeros = sums.stored_type((*heads, blocks), geometry.head_dim)
    (prepared,) = plgpu.kernel(
        kernel,
        out_type=(
            Prepared(StoredTerms.types(geometry), None if tiles.sums == Sums.NONE else zeros),
        ),
        grid=(geometry.batch * geometry.num_heads * blocks,),
        grid_names=("block",),
        kernel_name="attention_rows",
        compiler_params=persistent.COMPILER_PARAMETERS,
    )(operands._replace(qkv=(), mask=None), saved)
    return prepared
