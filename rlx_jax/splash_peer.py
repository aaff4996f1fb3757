"""JAX's splash attention on `[B,S,H,D]`, which the demo and the benchmarks time on a TPU."""

import math
from typing import Any

import jax
from jax import Array
from jax.experimental.pallas.ops.tpu import splash_attention as splash

from rlx_jax.layout.blocks import LANES


def splash_attention(
    query: Array,
    key: Array,
    value: Array,
    *,
    is_causal: bool = False,
    window: int | None = None,
    softcap: float | None = None,
    segment_ids: tuple[Array, Array] | None = None,
    forward: tuple[int, int] = (512, 512),
    backward: tuple[int, int] = (512, 512),
    fused: bool = True,
) -> Array:
    """Raises `NotImplementedError` for lengths that splash does not take.

    With `window`, a query sees itself and the `window - 1` keys before it. `forward` and `backward`
    are each pass's block of queries by keys, and `fused` is the one-kernel backward pass.
    """
    shape = (query.shape[1], key.shape[1])
    if any(length % LANES for length in shape):
        raise NotImplementedError(f"does not support lengths not divisible by {LANES}")
    mask: Any = splash.CausalMask(shape) if is_causal else splash.FullMask(shape)
    if window:
        mask = splash.LocalMask(shape, (window - 1, 0), offset=0)
    fused = fused and not window  # Its grid would not shrink to the window.
    sizes: dict[str, Any] = {"use_fused_bwd_kernel": fused}
    for kernel in ("", "_dkv") if fused else ("", "_dkv", "_dq"):
        blocks = backward if kernel else forward
        for axis, length, block in zip(("q", "kv"), shape, blocks, strict=True):
            sizes[f"block_{axis}{kernel}"] = math.gcd(length, block) if length > block else length
    attention = splash.make_splash_mha_single_device(
        splash.MultiHeadMask([mask] * query.shape[2]),
        block_sizes=splash.BlockSizes(**sizes),
        attn_logits_soft_cap=softcap,
    )
    segments = None if segment_ids is None else splash.SegmentIds(*segment_ids)
    arrays = (x.swapaxes(1, 2) for x in (query * query.shape[3] ** -0.5, key, value))
    return jax.vmap(attention)(*arrays, segments).swapaxes(1, 2)
