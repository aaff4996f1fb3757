"""Paged keys and values: key `j` of batch row `b` is `pool[page_table[b, j // size], j % size]`.

Entries past a length, and all of an overflowed sequence, are arbitrary, so backends clamp them.
"""

import jax.numpy as jnp
from jax import Array
from jaxtyping import Int32

from rlx_jax.core.integers import split
from rlx_jax.problem import Operands, Problem


def locate(
    page_table: Int32[Array, "batch pages"], keys: Int32[Array, "#batch keys"], page_size: int
) -> tuple[Array, Array]:
    """The page of each key, and its slot there."""
    entry, slot = split(keys, page_size)
    page = jnp.take_along_axis(page_table, entry, axis=1, mode="clip")
    return page, jnp.broadcast_to(slot, page.shape)


def gathered(problem: Problem, operands: Operands) -> Operands:
    """The same call with no page table, at the cost of copying the whole capacity."""
    if (table := operands.page_table) is None:
        return operands

    def gather(pool: Array) -> Array:
        rows = jnp.take(pool, table, axis=0, mode="clip")
        rows = rows.reshape(len(table), table.shape[1] * pool.shape[1], *pool.shape[2:])
        return rows[:, : problem.geometry.key_length]

    query, *pools = operands.qkv
    return operands._replace(qkv=(query, *map(gather, pools)), page_table=None)
