"""Each library's fastest spelling of a workload, and the two passes built on it."""

import importlib.util
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from benchmarks import ours
from benchmarks.inputs import Indices, Inputs, Operands, unpack
from benchmarks.ours import common_options
from benchmarks.workloads import Pass, Workload
from rlx_jax.splash_peer import splash_attention

OURS = "rlx_jax"
TORCH = "torch"  # Not a JAX peer: see torch_peer.py.

type Attention = Callable[..., jax.Array]  # (workload, operands, indices, **options)
type Outputs = tuple[jax.Array, Operands]  # the output, and the gradients of a train pass


def pass_function(
    workload: Workload, pass_name: Pass, contender: str = OURS, **options: Any
) -> Callable[[Inputs], Outputs]:
    """Returns a fresh function to jit and time. `options` go to rlx_jax's call."""

    def run(inputs: Inputs) -> Outputs:
        if contender == OURS and inputs.cache is not None:
            return ours.cached(workload, inputs, **options), {}

        def attend(operands: Operands) -> jax.Array:
            return CONTENDERS[contender](workload, operands, inputs.indices, **options)

        if pass_name == "forward":
            return attend(inputs.operands), {}
        output, pull_back = jax.vjp(attend, inputs.operands)
        return output, pull_back(inputs.cotangent)[0]

    return run


def installed_peers(platform: str) -> list[str]:
    peers = ["xla", *{"gpu": ["cudnn"], "tpu": ["splash"]}.get(platform, [])]
    if platform != "cpu" and importlib.util.find_spec("tokamax"):
        peers.append("tokamax")
    if platform == "gpu" and importlib.util.find_spec("flash_attn3_jax"):
        peers.append("fa3")
    return peers


def _refuse(**unsupported: object) -> None:
    if names := [name.replace("_", " ") for name, is_used in unsupported.items() if is_used]:
        raise NotImplementedError(f"does not support {', '.join(names)}")


def _xla(workload: Workload, operands: Operands, indices: Indices) -> jax.Array:
    _refuse(softcap=workload.softcap, unequal_head_sizes=workload.v_dim != workload.head_dim)
    options = common_options(workload, indices)
    if workload.documents or workload.is_shifted:
        index = jnp.arange(workload.kv_len)
        start, end = indices.key_start[:, None, :, None], indices.key_end[:, None, :, None]
        options = {"mask": (start <= index) & (index < end)}
    return jax.nn.dot_product_attention(
        *unpack(operands), operands.get("bias"), implementation="xla", **options
    )


def _cudnn(workload: Workload, operands: Operands, indices: Indices) -> jax.Array:
    _refuse(softcap=workload.softcap, query_offsets=workload.is_shifted)
    if workload.documents or workload.v_dim != workload.head_dim:
        return _cudnn_binding(workload, operands, indices)
    options = common_options(workload, indices)
    return jax.nn.dot_product_attention(
        *unpack(operands), operands.get("bias"), implementation="cudnn", **options
    )


def _cudnn_binding(workload: Workload, operands: Operands, indices: Indices) -> jax.Array:
    """Documents and unequal head sizes, which jax.nn does not pass on to cuDNN."""
    from jax._src.cudnn import fused_attention_stablehlo as cudnn

    _refuse(bias_with_documents=workload.bias and workload.documents)
    query, key, value = unpack(operands)
    padding = {}
    if workload.documents:
        query, key, value = (x.reshape(1, -1, *x.shape[2:]) for x in (query, key, value))
        lengths, offsets = indices.document_lengths, indices.document_offsets[None]
        padding = {"q_seqlen": lengths, "kv_seqlen": lengths}
        padding |= {"q_offsets": offsets, "kv_offsets": offsets}
    elif workload.lengths:
        padding = {"q_seqlen": indices.query_lengths, "kv_seqlen": indices.key_lengths}
    if (workload.causal or workload.window) and not workload.decode:
        mask_type = cudnn.MaskType.PADDING_CAUSAL if padding else cudnn.MaskType.CAUSAL
    else:
        mask_type = cudnn.MaskType.PADDING if padding else cudnn.MaskType.NO_MASK
    output = cudnn.dot_product_attention(
        query,
        key,
        value,
        operands.get("bias"),
        **padding,  # type: ignore[arg-type]
        scale=workload.head_dim**-0.5,
        mask_type=mask_type,
        sliding_window_length=workload.window,
    )
    return output.reshape(workload.output_shape)


def _tokamax(workload: Workload, operands: Operands, indices: Indices) -> jax.Array:
    from benchmarks import tokamax_peer

    _refuse(softcap_before_bias=workload.softcap and workload.bias)
    return tokamax_peer.attention(workload, operands, indices)


def _fa3(workload: Workload, operands: Operands, indices: Indices) -> jax.Array:
    _refuse(
        head_sizes_other_than_128=(workload.head_dim, workload.v_dim) != (128, 128),
        float32=workload.dtype == "float32",
        bias=workload.bias,
        softcap=workload.softcap,
        padded_queries=workload.lengths and not workload.decode,
    )
    import flash_attn3_jax as fa3

    query, key, value = unpack(operands)
    options = {
        "is_causal": workload.causal or workload.is_shifted,
        "window_size": (workload.window - 1, 0) if workload.window else (-1, -1),
    }
    if workload.decode:
        options |= {"cache_seqlens": indices.key_lengths, "num_splits": _fa3_splits(workload)}
        return fa3.flash_mha_with_kvcache(query, key, value, **options)
    if workload.documents:
        tokens = (x.reshape(-1, *x.shape[2:]) for x in (query, key, value))
        options |= dict.fromkeys(("max_seqlen_q", "max_seqlen_k"), max(workload.documents))
        output = fa3.flash_mha_varlen(*tokens, indices.document_offsets, **options)
        return output.reshape(workload.output_shape)
    is_masked = workload.causal or workload.window
    _refuse(top_left_causal_masks=is_masked and workload.q_len != workload.kv_len)
    return fa3.flash_mha(query, key, value, **options)


def _fa3_splits(workload: Workload) -> int:
    """An upper bound, which the kernel lowers for each sequence: one could fill an H100 alone."""
    return max(1, min(132 // workload.kv_heads, workload.kv_len // 256))


def _splash(workload: Workload, operands: Operands, indices: Indices, **blocks: Any) -> jax.Array:
    _refuse(
        bias=workload.bias, query_offsets=workload.is_shifted, float16=workload.dtype == "float16"
    )
    segments = None
    if workload.documents:
        segments = (indices.segment_ids, indices.segment_ids)
    elif workload.lengths:  # It takes no lengths, so the padding is a segment.
        segments = (
            jnp.int32(jnp.arange(workload.q_len) >= indices.query_lengths[:, None]),
            jnp.int32(jnp.arange(workload.kv_len) >= indices.key_lengths[:, None]),
        )
    return splash_attention(
        *unpack(operands),
        is_causal=workload.causal,
        window=workload.window,
        softcap=workload.softcap,
        segment_ids=segments,
        **blocks,
    )


CONTENDERS: dict[str, Attention] = {
    OURS: ours.attention,
    "xla": _xla,
    "cudnn": _cudnn,
    "tokamax": _tokamax,
    "fa3": _fa3,
    "splash": _splash,
}
COLUMNS = (*CONTENDERS, TORCH)
