"""Each library's fastest spelling of a workload, and the two passes built on it."""

import importlib.util
import logging
import math
import sys
from collections.abc import Callable
from typing import Any
from unittest import mock

import jax
import jax.numpy as jnp

import rlx_jax
from benchmarks.inputs import Indices, Inputs, Operands, unpack
from benchmarks.workloads import Pass, Workload

OURS = "rlx_jax"

type Attention = Callable[..., jax.Array]  # (workload, operands, indices, **options)
type Outputs = tuple[jax.Array, Operands]  # the output, and the gradients of a train pass


def pass_function(
    workload: Workload, pass_name: Pass, contender: str = OURS, **options: Any
) -> Callable[[Inputs], Outputs]:
    """Returns a fresh function to jit and time. `options` go to rlx_jax's call."""

    def run(inputs: Inputs) -> Outputs:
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


def our_implementation(workload: Workload, inputs: Inputs, **options: Any) -> str:
    """Names the implementation that rlx_jax chooses. `inputs` may be abstract."""
    names = []

    def explain(inputs: Inputs) -> None:
        arguments = {**options, **inputs.operands, **_our_options(workload, inputs.indices)}
        first = arguments.pop("qkv" if workload.packed else "query")
        names.append(rlx_jax.explain(first, **arguments).implementation)

    jax.eval_shape(explain, inputs)  # A dense mask is computed from the indices.
    return names[0]


def _ours(workload: Workload, operands: Operands, indices: Indices, **options: Any) -> jax.Array:
    attention: Callable = (
        rlx_jax.packed_attention if workload.packed else rlx_jax.dot_product_attention
    )
    return attention(**operands, **_our_options(workload, indices), **options)


def _our_options(workload: Workload, indices: Indices) -> dict[str, Any]:
    options = {**_common_options(workload, indices), "softcap": workload.softcap}
    if workload.documents:
        options["segment_ids"] = indices.segment_ids
    if _is_shifted(workload):
        options.update(is_causal=True, query_offset=indices.query_offset)
    if workload.dense_mask:
        keys = jnp.arange(workload.kv_len)[None]
        mask = (indices.key_start[0, :, None] <= keys) & (keys < indices.key_end[0, :, None])
        options = {"mask": jax.lax.optimization_barrier(mask), "softcap": workload.softcap}
    return options | {"reproducible_grad": workload.reproducible}


def _common_options(workload: Workload, indices: Indices) -> dict[str, Any]:
    """The keywords that jax.nn, tokamax and rlx_jax share."""
    pads_queries = workload.lengths and not workload.decode
    return {
        "is_causal": workload.causal and not workload.decode,
        "local_window_size": (workload.window - 1, 0) if workload.window else None,
        "query_seq_lengths": indices.query_lengths if pads_queries else None,
        "key_value_seq_lengths": indices.key_lengths if workload.lengths else None,
    }


def _is_shifted(workload: Workload) -> bool:
    """Whether the queries' place at the end of the cache changes what they see."""
    return workload.decode and (workload.q_len > 1 or workload.window is not None)


def _refuse(**unsupported: object) -> None:
    if names := [name.replace("_", " ") for name, is_used in unsupported.items() if is_used]:
        raise NotImplementedError(f"does not support {', '.join(names)}")


def _xla(workload: Workload, operands: Operands, indices: Indices) -> jax.Array:
    _refuse(softcap=workload.softcap, unequal_head_sizes=workload.v_dim != workload.head_dim)
    options = _common_options(workload, indices)
    if workload.documents or _is_shifted(workload):
        index = jnp.arange(workload.kv_len)
        start, end = indices.key_start[:, None, :, None], indices.key_end[:, None, :, None]
        options = {"mask": (start <= index) & (index < end)}
    return jax.nn.dot_product_attention(
        *unpack(operands), operands.get("bias"), implementation="xla", **options
    )


def _cudnn(workload: Workload, operands: Operands, indices: Indices) -> jax.Array:
    _refuse(softcap=workload.softcap, query_offsets=_is_shifted(workload))
    if workload.documents or workload.v_dim != workload.head_dim:
        return _cudnn_binding(workload, operands, indices)
    options = _common_options(workload, indices)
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
    # tokamax imports this large profiler for its own benchmarks only.
    sys.modules.setdefault("xprof.cli.tools", mock.Mock())
    from tokamax._src.ops.attention import api, base

    logging.getLogger("absl").setLevel(logging.ERROR)  # It warns at length of every untuned shape.
    _refuse(softcap_before_bias=workload.softcap and workload.bias)
    arguments = unpack(operands)
    options = {"bias": operands.get("bias"), "logits_soft_cap": workload.softcap}
    if workload.documents or _is_shifted(workload):
        # Only the operation behind the public call takes a range of keys for each query.
        is_causal = workload.causal and not workload.decode
        key_end = None if is_causal else indices.key_end[:, None]
        mask = base.Mask(k_start=indices.key_start[:, None], k_end=key_end, is_causal=is_causal)
        name = "mosaic_tpu" if jax.default_backend() == "tpu" else "mosaic_gpu"
        return api.IMPLEMENTATIONS[name](*arguments, mask=mask, **options)
    # Query lengths would become a dense mask, and padded queries are not checked.
    options |= {**_common_options(workload, indices), "query_seq_lengths": None}
    return api.dot_product_attention(*arguments, implementation="mosaic", **options)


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
        "is_causal": workload.causal or _is_shifted(workload),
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


def _splash(
    workload: Workload,
    operands: Operands,
    indices: Indices,
    forward: tuple[int, int] = (512, 512),
    backward: tuple[int, int] = (512, 512),
    fused: bool = True,
) -> jax.Array:
    """Takes each pass's block of queries by keys. `fused` is its one-kernel backward pass."""
    from jax.experimental.pallas.ops.tpu import splash_attention as splash

    shape = (workload.q_len, workload.kv_len)
    _refuse(
        bias=workload.bias,
        query_offsets=_is_shifted(workload),
        float16=workload.dtype == "float16",
        lengths_not_divisible_by_128=any(length % 128 for length in shape),
    )
    mask: Any = splash.FullMask(shape)
    if workload.window:
        mask = splash.LocalMask(shape, (workload.window - 1, 0), offset=0)
    elif workload.causal:
        mask = splash.CausalMask(shape)
    fused = fused and not workload.window  # Its grid would not shrink to the window.
    sizes: dict[str, Any] = {"use_fused_bwd_kernel": fused}
    for kernel in ("", "_dkv") if fused else ("", "_dkv", "_dq"):
        blocks = backward if kernel else forward
        for axis, length, block in zip(("q", "kv"), shape, blocks, strict=True):
            sizes[f"block_{axis}{kernel}"] = math.gcd(length, block) if length > block else length
    attention = splash.make_splash_mha_single_device(
        splash.MultiHeadMask([mask] * workload.heads),
        block_sizes=splash.BlockSizes(**sizes),
        attn_logits_soft_cap=workload.softcap,
    )
    segments = None
    if workload.documents:
        segments = splash.SegmentIds(indices.segment_ids, indices.segment_ids)
    elif workload.lengths:  # It takes no lengths, so the padding is a segment.
        pairs = zip(shape, (indices.query_lengths, indices.key_lengths), strict=True)
        segments = splash.SegmentIds(*(jnp.int32(jnp.arange(n) >= x[:, None]) for n, x in pairs))
    query, key, value = (array.swapaxes(1, 2) for array in unpack(operands))
    return jax.vmap(attention)(query * workload.head_dim**-0.5, key, value, segments).swapaxes(1, 2)


CONTENDERS: dict[str, Attention] = {
    OURS: _ours,
    "xla": _xla,
    "cudnn": _cudnn,
    "tokamax": _tokamax,
    "fa3": _fa3,
    "splash": _splash,
}
