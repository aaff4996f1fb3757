"""A workload's arrays, made on the device."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.workloads import Workload
from rlx_jax import KVCache, PagedKVCache
from rlx_jax.cache.base import Cache

type Operands = dict[str, jax.Array]


class Indices(NamedTuple):
    """The mask in each form that some library takes, so that none is timed converting it."""

    query_lengths: jax.Array  # [B]
    key_lengths: jax.Array  # [B]
    query_offset: jax.Array  # [B], for decode
    key_start: jax.Array  # [B, Sq]
    key_end: jax.Array  # [B, Sq]
    segment_ids: jax.Array  # [B, Sq]
    document_lengths: jax.Array  # [1, N], over the batch rows laid end to end
    document_offsets: jax.Array  # [N + 1], likewise


class Inputs(NamedTuple):
    operands: Operands  # "qkv", or "query", "key" and "value"; perhaps "bias"
    cotangent: jax.Array  # zero on padded queries, whose output differs between libraries
    indices: Indices
    cache: Cache | None = None  # The keys and values again, for rlx_jax's "cache" interface.


def make_inputs(workload: Workload) -> Inputs:
    """Standard normal inputs, the same on every call. Jit it to compile one program only."""
    indices = _make_indices(workload)
    shapes = {**workload.operand_shapes(), "cotangent": workload.output_shape}
    # Drawn flat and in float32: a bfloat16 draw has only 128 distinct values.
    operands = {
        name: jax.random.normal(jax.random.key(seed), (math.prod(shape),), "float32")
        .astype(workload.dtype)
        .reshape(shape)
        for seed, (name, shape) in enumerate(shapes.items())
    }
    is_unpadded = (indices.key_start < indices.key_end)[:, :, None, None]
    cotangent = operands.pop("cotangent") * is_unpadded
    cache = _make_cache(workload, operands, indices) if workload.interface == "cache" else None
    return Inputs(operands, cotangent, indices, cache)


def unpack(operands: Operands) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Returns the query, key and value, slicing them out if they are packed."""
    if "qkv" in operands:
        query, key, value = jnp.unstack(operands["qkv"], axis=2)
        return query, key, value
    return operands["query"], operands["key"], operands["value"]


def _make_cache(workload: Workload, operands: Operands, indices: Indices) -> Cache:
    """Pages lie in the pool in a random order."""
    key, value = operands["key"], operands["value"]
    if workload.page_size is None:
        return KVCache.from_arrays(key, value, indices.key_lengths)
    order = np.random.default_rng(0).permutation(key.size // key[0, : workload.page_size].size)
    key, value = (x.reshape(len(order), workload.page_size, *x.shape[2:]) for x in (key, value))
    table = order.argsort().reshape(workload.batch, -1)
    return PagedKVCache.from_arrays(key[order], value[order], table, indices.key_lengths)


def _make_indices(workload: Workload) -> Indices:
    document_lengths = np.tile(workload.documents or workload.q_len, workload.batch)
    arrays = (
        workload.query_lengths(),
        workload.key_lengths(),
        workload.key_lengths() - workload.q_len,
        *workload.key_bounds(),
        np.tile(workload.segment_ids(), (workload.batch, 1)),
        document_lengths[None],
        np.cumsum([0, *document_lengths]),
    )
    return Indices(*(jnp.asarray(array, "int32") for array in arrays))
