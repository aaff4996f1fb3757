"""Attention from the newest positions to everything in a cache."""

from collections.abc import Callable
from functools import partial
from typing import Any, Unpack

import jax
import jax.numpy as jnp
from jax import Array
from jax.custom_batching import sequential_vmap
from jax.typing import ArrayLike

from rlx_jax import arguments, transforms
from rlx_jax.attention import Call, describe_separate, run_compiled
from rlx_jax.cache.base import Cache
from rlx_jax.cache.paged import PagedKVCache
from rlx_jax.core import pages
from rlx_jax.options import CachedOptions, Options
from rlx_jax.problem import Operands, Problem, Result
from rlx_jax.storage import as_batch_sequence_heads


def cached_attention(
    query: ArrayLike,
    cache: Cache,
    bias: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    **options: Unpack[CachedOptions],
) -> Any:
    """Causal attention over a cache that already holds the queries' own keys and values.

    Args:
        query: `[B,Sq,H,D]`, the newest positions of each sequence. If `Sq` is the width of the
            last append, the queries are that chunk's, padded on the right as it was.
        cache: A `KVCache` or a `PagedKVCache`.
        bias: Broadcasts to `[B,H,Sq,capacity]`.
        mask: Likewise; for example the tree of a speculative step.
        **options: As in `dot_product_attention`, but `is_causal` is True by default.
            `query_seq_lengths` says outright how many of each row's first queries are real.

    Returns:
        The output, or `(output, residual)`. Padding gives zeros, and a sequence that has
        overflowed gives NaN.
    """
    if not isinstance(cache, Cache):
        raise TypeError(f"cache must be a KVCache or a PagedKVCache, got {type(cache).__name__}")
    return run_compiled(_attend, (query, cache, bias, mask), (), options)


def _attend(query: Array, cache: Cache, bias: Any, mask: Any, options: Options) -> Any:
    call, restore = describe_cached(query, cache, bias, mask, options)
    _, problem, operands = call
    attend = transforms.attend if operands.page_table is None else _attend_paged

    def poison(array: Array) -> Array:
        overflowed = jnp.expand_dims(cache.overflowed, range(1, array.ndim))
        return jnp.where(overflowed, jnp.nan, array)

    output, residual, *_ = jax.tree.map(poison, attend(problem, operands))
    return restore(output) if residual is None else (restore(output), residual)


def describe_cached(
    query: Array, cache: Cache, bias: Any, mask: Any, options: Options
) -> tuple[Call, Callable[[Array], Array]]:
    """The call in `[B,S,H,D]`, and what gives its output the query's storage."""
    arguments.check_names(options, CachedOptions)
    options = {"is_causal": True, **options}
    layout, num_heads = options.pop("layout", None), options.pop("num_heads", None)
    query, restore = as_batch_sequence_heads(jnp.asarray(query), layout, num_heads)
    # The call is checked against the rows that a page table stands for. They are never built.
    rows = (
        jnp.zeros((cache.batch, cache.capacity, *stored.shape[2:]), stored.dtype)
        for stored in (cache.key, cache.value)
    )
    call = describe_separate(query, next(rows), next(rows), bias, mask, options)
    width = query.shape[1]
    if (real := call.operands.query_lengths) is None:
        real = jnp.where(cache.chunk_width == width, cache.chunk_lengths, width)
    operands = call.operands._replace(
        qkv=(query, cache.key, cache.value),
        query_lengths=real,
        key_lengths=cache.lengths,
        query_offset=cache.lengths - real.clip(0, width),
        page_table=cache.page_table if isinstance(cache, PagedKVCache) else None,
    )
    return call._replace(operands=operands), restore


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _attend_paged(problem: Problem, operands: Operands) -> Result:
    """A pool has no batch axis to fold a `vmap` into, so that becomes a loop."""
    return sequential_vmap(partial(transforms.attend, problem))(operands)


@_attend_paged.defjvp
def _through_gathered_pages(problem: Problem, primals: Any, tangents: Any) -> Any:
    """Spares every backend a paged backward pass."""
    return jax.jvp(
        lambda operands: transforms.attend(problem, pages.gathered(problem, operands)),
        primals,
        tangents,
    )
