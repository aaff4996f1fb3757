"""A workload through each interface of rlx_jax."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

import rlx_jax
from benchmarks.inputs import Indices, Inputs, Operands, unpack
from benchmarks.workloads import Workload


def attention(
    workload: Workload, operands: Operands, indices: Indices, **options: Any
) -> jax.Array:
    interface = {"ragged": _ragged, "onnx": _onnx, "flax": _flax}.get(workload.interface, _function)
    return interface(workload, operands, indices, **options)


def cached(workload: Workload, inputs: Inputs, **options: Any) -> jax.Array:
    assert inputs.cache is not None
    query, bias = inputs.operands["query"], inputs.operands.get("bias")
    options |= {"local_window_size": _window(workload), "softcap": workload.softcap}
    return rlx_jax.cached_attention(query, inputs.cache, bias, **options)


def plan(workload: Workload, inputs: Inputs, **options: Any) -> rlx_jax.Plan:
    """`inputs` may be abstract."""
    plans = []

    def explain(inputs: Inputs) -> None:
        arguments = {**options, **inputs.operands, **_options(workload, inputs.indices)}
        first = arguments.pop("qkv" if workload.packed else "query")
        plans.append(rlx_jax.explain(first, **arguments))

    jax.eval_shape(explain, inputs)  # A dense mask is computed from the indices.
    return plans[0]


def common_options(workload: Workload, indices: Indices) -> dict[str, Any]:
    """The keywords that jax.nn, tokamax and rlx_jax share."""
    pads_queries = workload.lengths and not workload.decode
    return {
        "is_causal": workload.causal and not workload.decode,
        "local_window_size": _window(workload),
        "query_seq_lengths": indices.query_lengths if pads_queries else None,
        "key_value_seq_lengths": indices.key_lengths if workload.lengths else None,
    }


def _function(workload: Workload, operands: Operands, indices: Indices, **options: Any) -> Any:
    call: Callable = rlx_jax.packed_attention if workload.packed else rlx_jax.dot_product_attention
    return call(**operands, **_options(workload, indices), **options)


def _flax(workload: Workload, operands: Operands, indices: Indices, **options: Any) -> jax.Array:
    from rlx_jax.flax import attention_fn

    query, key, value = unpack(operands)
    options |= _options(workload, indices)
    return attention_fn(query, key, value, operands.get("bias"), **options)


def _ragged(workload: Workload, operands: Operands, indices: Indices, **options: Any) -> jax.Array:
    query, key, value = (jax.lax.collapse(array, 0, 2) for array in unpack(operands))
    options |= {"is_causal": workload.causal, "local_window_size": _window(workload)}
    options |= {"softcap": workload.softcap, "reproducible_grad": workload.reproducible}
    output = rlx_jax.ragged_attention(query, key, value, indices.document_offsets, **options)
    return output.reshape(workload.output_shape)


def _onnx(workload: Workload, operands: Operands, indices: Indices, **options: Any) -> jax.Array:
    """With 3-D inputs, which lie in memory as the peers' do."""
    query, key, value = (jax.lax.collapse(array, 2) for array in unpack(operands))
    if workload.window:
        options |= {"left_window_size": workload.window - 1, "right_window_size": 0}
    return rlx_jax.onnx.attention(
        query,
        key,
        value,
        operands.get("bias"),
        nonpad_kv_seqlen=indices.key_lengths if workload.lengths or workload.decode else None,
        q_num_heads=workload.heads,
        kv_num_heads=workload.kv_heads,
        is_causal=int(workload.causal or workload.is_shifted),
        softcap=workload.softcap or 0.0,
        **options,
    ).Y.reshape(workload.output_shape)


def _options(workload: Workload, indices: Indices) -> dict[str, Any]:
    options = {**common_options(workload, indices), "softcap": workload.softcap}
    if workload.documents:
        options["segment_ids"] = indices.segment_ids
    if workload.is_shifted:
        options.update(is_causal=True, query_offset=indices.query_offset)
    if workload.dense_mask:
        keys = jnp.arange(workload.kv_len)[None]
        mask = (indices.key_start[0, :, None] <= keys) & (keys < indices.key_end[0, :, None])
        options = {"mask": jax.lax.optimization_barrier(mask), "softcap": workload.softcap}
    return options | {"reproducible_grad": workload.reproducible}


def _window(workload: Workload) -> tuple[int, int] | None:
    return (workload.window - 1, 0) if workload.window else None
