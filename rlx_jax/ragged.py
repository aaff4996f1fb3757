"""Attention on sequences laid end to end, and conversions between the ways to describe them."""

from typing import Any, Unpack

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike
from jaxtyping import Int32, Shaped

from rlx_jax import arguments, indices
from rlx_jax.attention import describe_separate, run_compiled
from rlx_jax.options import Options, SharedOptions


def ragged_attention(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    query_offsets: ArrayLike,
    key_value_offsets: ArrayLike | None = None,
    **options: Unpack[SharedOptions],
) -> Any:
    """Attention within each of `N` unpadded sequences, at the cost of their real lengths.

    Args:
        query: `[Tq,H,D]`, or `[Tq,H*D]` with `num_heads`.
        key: `[Tk,Hkv,D]`.
        value: `[Tk,Hkv,Dv]`.
        query_offsets: `[N+1]`, rising from 0, and possibly traced. Sequence `n` has the queries
            `offsets[n] <= i < offsets[n+1]`. Queries after the last offset give zeros.
        key_value_offsets: The same for the keys; by default `query_offsets`. Where the two
            lengths of a sequence differ, its queries are its last positions.
        **options: As in `dot_product_attention`.

    Returns:
        The output `[Tq,H,Dv]`, or `(output, residual)` with `return_residual`.
    """
    arguments.check_names(options, SharedOptions)
    qkv = tuple(map(jnp.asarray, (query, key, value)))
    if any(array.ndim != (3 if options.get("num_heads") is None else 2) for array in qkv):
        raise ValueError(
            "ragged query, key and value must be [T,H,D], or [T,H*D] with num_heads, got "
            f"{[array.shape for array in qkv]}; rlx_jax.ragged.unpad flattens a padded batch"
        )
    shared = key_value_offsets is None or key_value_offsets is query_offsets
    queries = _checked_offsets("query_offsets", query_offsets, len(qkv[0]), "queries")
    name, keys = ("query_offsets", queries) if shared else ("key_value_offsets", key_value_offsets)
    keys = _checked_offsets(name, keys, len(qkv[1]), "keys")
    if len(keys) != len(queries):
        raise ValueError(
            "query_offsets and key_value_offsets must describe the same sequences, got shapes "
            f"{queries.shape} and {keys.shape}; repeat an offset for an empty sequence"
        )
    shared = shared or (not indices.is_traced((queries, keys)) and np.array_equal(queries, keys))
    return run_compiled(_attend, (*qkv, queries, None if shared else keys), (), options)


def _attend(
    query: Array,
    key: Array,
    value: Array,
    query_offsets: Array,
    key_offsets: Array | None,
    options: Options,
) -> Any:
    """One batch row, whose segments are the sequences and whose lengths are the last offsets."""
    queries = _inside(query_offsets, len(query))
    keys = _inside(query_offsets if key_offsets is None else key_offsets, len(key))
    query_ids = offsets_to_segment_ids(queries, len(query))
    key_ids = offsets_to_segment_ids(keys, len(key))
    as_one_row: Options = {
        "segment_ids": (query_ids, key_ids),
        "query_seq_lengths": queries[-1],
        "key_value_seq_lengths": keys[-1],
    }
    call = describe_separate(query, key, value, None, None, options | as_one_row)

    def spans(offsets: Array, ids: Array) -> Array:
        ends = jnp.arange(2, dtype=jnp.int32)[:, None]
        return jnp.take(offsets, ids[None] + ends, mode="clip")[None]

    operands = call.operands._replace(
        query_spans=spans(keys, query_ids), key_spans=spans(queries, key_ids)
    )
    positional = call.problem.window != (None, None) or operands.alibi_slopes is not None
    if key_offsets is not None and positional:
        shift = jnp.take(keys - queries, query_ids + 1, mode="clip")
        positions = jnp.arange(len(query), dtype=jnp.int32) + shift
        operands = operands._replace(query_positions=positions[None])
    return call._replace(operands=operands).run()


def lengths_to_offsets(lengths: ArrayLike) -> Int32[Array, " sequences+1"]:
    """`[3, 0, 2]` gives `[0, 3, 3, 5]`."""
    lengths = indices.integers("lengths", lengths, "[N]", (None,))
    for name, values in (("lengths", lengths), ("the sum of lengths", lengths.sum(keepdims=True))):
        indices.check_range(name, values, 0, 2**31 - 1, "the largest int32")
    return jnp.cumulative_sum(jnp.asarray(lengths, jnp.int32), include_initial=True)


def offsets_to_lengths(offsets: ArrayLike) -> Int32[Array, " sequences"]:
    """`[0, 3, 3, 5]` gives `[3, 0, 2]`."""
    return jnp.diff(jnp.asarray(_checked_offsets("offsets", offsets), jnp.int32))


def offsets_to_segment_ids(offsets: ArrayLike, total: int) -> Int32[Array, " total"]:
    """The sequence of each of `total` tokens, and `N` for those after the last offset."""
    indices.check_sizes(0, total=total)
    offsets = _inside(_checked_offsets("offsets", offsets, total), total)
    tokens = jnp.arange(total, dtype=jnp.int32)
    # On a GPU the first is one kernel, and the second one for every two halvings.
    method = "compare_all" if len(offsets) <= 64 else "scan_unrolled"
    return jnp.searchsorted(offsets, tokens, side="right", method=method) - 1


def segment_ids_to_offsets(segment_ids: ArrayLike, count: int) -> Int32[Array, " count+1"]:
    """The offsets of `count` sequences from ascending ids. Ids from `count` on are padding."""
    ids = indices.integers("segment_ids", segment_ids, "[T]", (None,))
    indices.check_sizes(count=count)
    if not indices.is_traced(ids) and ((ids[1:] < ids[:-1]).any() or (ids < 0).any()):
        raise ValueError(f"segment_ids must ascend and not be negative, got {ids}; sort the tokens")
    return jnp.searchsorted(indices.narrow_distances(ids), jnp.arange(count + 1, dtype=jnp.int32))


def pad(tokens: ArrayLike, offsets: ArrayLike, length: int) -> Shaped[Array, "N length ..."]:
    """From `[T,...]` to a batch padded with zeros. Traced sequences are cut at `length`."""
    tokens = jnp.asarray(tokens)
    if not tokens.ndim:
        raise ValueError("tokens must be [T,...], got a scalar")
    indices.check_sizes(0, length=length)
    offsets = _checked_offsets("offsets", offsets, len(tokens))
    lengths = offsets[1:] - offsets[:-1]
    indices.check_range("each sequence's length", lengths, 0, length, "the padded length")
    if not len(tokens):
        return jnp.zeros((len(lengths), length, *tokens.shape[1:]), tokens.dtype)
    offsets = _inside(offsets, len(tokens))
    source = offsets[:-1, None] + jnp.arange(length, dtype=jnp.int32)[None]
    source = jnp.where(source < offsets[1:, None], source, len(tokens))
    return tokens.at[source].get(mode="fill", fill_value=0)


def unpad(
    padded: ArrayLike, lengths: ArrayLike, total: int | None = None
) -> tuple[Shaped[Array, "total ..."], Int32[Array, " N+1"]]:
    """From `[N,S,...]` to `total` tokens (by default `N*S`, zeros last) and their offsets."""
    padded = jnp.asarray(padded)
    if padded.ndim < 2:
        raise ValueError(f"padded must be [N,S,...], got {padded.shape}")
    count, length = padded.shape[:2]
    total = count * length if total is None else total
    indices.check_sizes(0, total=total)
    lengths = indices.integers("lengths", lengths, "[N]", (count,))
    indices.check_range("lengths", lengths, 0, length, "the padded length")
    indices.check_range("the sum of lengths", lengths.sum(keepdims=True), 0, total, "total")
    offsets = _inside(lengths_to_offsets(_inside(lengths, length)), total)
    if not count * length:
        return jnp.zeros((total, *padded.shape[2:]), padded.dtype), offsets
    ids = offsets_to_segment_ids(offsets, total)
    within = jnp.arange(total, dtype=jnp.int32) - offsets[ids]
    return padded.at[ids, within].get(mode="fill", fill_value=0), offsets


def _checked_offsets(
    name: str, value: Any, total: int = 2**31 - 1, of: str = "tokens"
) -> indices.Indices:
    offsets = indices.integers(name, value, "[N+1]", (None,))
    if not len(offsets):
        raise ValueError(f"{name} must be [N+1] and start with 0, got no entries")
    if not indices.is_traced(offsets) and (offsets[0] != 0 or (offsets[1:] < offsets[:-1]).any()):
        raise ValueError(
            f"{name} must start at 0 and never decrease, got {offsets}; "
            "rlx_jax.ragged.lengths_to_offsets makes them from lengths"
        )
    indices.check_range(name, offsets, 0, total, f"the number of {of}")
    return offsets


def _inside(values: indices.Indices, total: int) -> Array:
    return jnp.asarray(values, jnp.int32).clip(0, total)
