"""Attention with Flax's conventions: float masks, any batch axes, broadcast dropout and sowing."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple, Unpack

import jax
import jax.numpy as jnp
from flax import linen
from jax import Array
from jax.lax import PrecisionLike
from jax.typing import DTypeLike

from rlx_jax import arguments, transforms
from rlx_jax.attention import Call, describe_packed, describe_separate, run_compiled
from rlx_jax.layout import Layout
from rlx_jax.options import Options

if TYPE_CHECKING:
    from flax import nnx

# The number of axes after the batch axes, for each argument that may have those.
_RANKS = {"qkv": 3, "bias": 3, "mask": 3, "segment_ids": 1} | dict.fromkeys(
    ("query_seq_lengths", "key_value_seq_lengths", "query_offset"), 0
)


def attention_fn(
    query: Array,
    key: Array,
    value: Array,
    bias: Array | None = None,
    mask: Array | None = None,
    broadcast_dropout: bool = True,
    dropout_rng: Array | None = None,
    dropout_rate: float = 0.0,
    deterministic: bool = False,
    dtype: DTypeLike | None = None,
    precision: PrecisionLike = None,
    module: nnx.Module | linen.Module | None = None,
    *,
    # Linen passes only the keywords that are named here, and silently drops the others.
    force_fp32_for_softmax: bool = True,
    qk_attn_weights_einsum: None = None,
    attn_weights_value_einsum: None = None,
    **options: Any,
) -> Array:
    """The `attention_fn` of `nnx.MultiHeadAttention` or `linen.MultiHeadDotProductAttention`.

    Takes what Flax's `dot_product_attention` takes: `[batch...,S,H,D]` arrays, and a mask of any
    dtype whose non-zero entries attend. Bind `options` of `rlx_jax.dot_product_attention` with
    `functools.partial`. The softmax is always float32 or wider, and a query that sees no key gives
    zeros. Given a `module`, it also builds the dense weights and sows them there.
    """
    if qk_attn_weights_einsum or attn_weights_value_einsum:
        raise ValueError(
            "attention_fn fuses both matmuls, so it cannot use qk_attn_weights_einsum or "
            "attn_weights_value_einsum; leave them unset, or keep Flax's own attention_fn"
        )
    if mask is not None and query.shape[-3:-2] == (1,) != key.shape[-3:-2]:
        _check_needs_no_position(options)
    options["precision"] = precision
    if not deterministic:
        options |= {"dropout_rate": dropout_rate, "dropout_rng": dropout_rng}
    settings = Settings(dtype, broadcast_dropout)
    return attend((query, key, value), bias, mask, settings, options, module)


def _check_needs_no_position(options: dict[str, Any]) -> None:
    names = [x for x in ("local_window_size", "alibi_slopes") if options.get(x) is not None]
    names += ["is_causal"] if options.get("is_causal") else []
    if names and "query_offset" not in options:
        raise ValueError(
            f"{names[0]} needs the query's position, which Flax's decode mode does not pass on; "
            "use rlx_jax.flax.MultiHeadAttention, or a mask, or bind query_offset"
        )


class Settings(NamedTuple):
    """What is static in a call, beside its options."""

    dtype: DTypeLike | None
    broadcast_dropout: bool
    num_kv_heads: int | None = None  # Of a packed `[batch...,S,H+2*Hkv,D]`.


def check_options(options: dict[str, Any]) -> None:
    arguments.check_names(options)
    for name in options.keys() & {"layout", "num_heads", "return_residual"}:
        raise TypeError(f"Flax fixes the shapes, so {name} is no option; use dot_product_attention")


def attend(
    qkv: tuple[Array, ...],
    bias: Array | None,
    mask: Array | None,
    settings: Settings,
    options: Any,
    module: nnx.Module | linen.Module | None,
) -> Array:
    """Attention on Q, K and V or on one packed array. Sows the weights if there is a `module`."""
    static = (settings, module is not None)
    output, weights = run_compiled(_attend, (qkv, bias, mask), static, options)
    if isinstance(module, linen.Module):
        module.sow("intermediates", "attention_weights", weights)
    elif module is not None:
        from flax.nnx import Intermediate  # Late, so that Linen needs no NNX.

        module.sow(Intermediate, "attention_weights", weights)
    return output


def _attend(
    qkv: tuple[Array, ...],
    bias: Array | None,
    mask: Array | None,
    settings: Settings,
    with_weights: bool,
    options: dict[str, Any],
) -> tuple[Array, Array | None]:
    check_options(options)
    if qkv[0].ndim < 3 or len({array.shape[:-3] for array in qkv}) > 1:
        raise ValueError(
            "query, key and value must be [batch...,S,H,D] with the same batch axes, got "
            f"{[array.shape for array in qkv]}"
        )
    qkv = tuple(linen.dtypes.promote_dtype(*qkv, dtype=settings.dtype))
    mask = None if mask is None else mask.astype(bool)

    def run(named: dict[str, Any]) -> tuple[Array, Array | None]:
        if named["qkv"][0].ndim > 4:
            return _map_first_axis(run, named, own_dropout=not settings.broadcast_dropout)
        call = _describe(settings, **named)
        return call.run(), _weights(call) if with_weights else None

    return run(options | {"qkv": qkv, "bias": bias, "mask": mask})


def _describe(
    settings: Settings, qkv: Any, bias: Any, mask: Any, **options: Unpack[Options]
) -> Call:
    if settings.num_kv_heads is None:
        call = describe_separate(qkv[0], qkv[1], qkv[2], bias, mask, options)
    else:
        call = describe_packed(qkv[0], settings.num_kv_heads, bias, mask, options)
    seeds = call.operands.dropout_seeds
    if seeds is None or not settings.broadcast_dropout:
        return call
    shared = jnp.broadcast_to(seeds[:1, :1], seeds.shape)
    return call._replace(operands=call.operands._replace(dropout_seeds=shared))


def _map_first_axis(run: Any, named: dict[str, Any], own_dropout: bool) -> Any:
    """Unlike a reshape, `vmap` never repeats a mask or bias along the axes that it lacks."""
    shape = named["qkv"][0].shape
    size, batch_rank = shape[0], len(shape) - 3
    shared, mapped = dict(named), {}
    for name in named.keys() & _RANKS.keys():
        arrays = jax.tree.leaves(named[name])
        if not arrays or any(jnp.ndim(x) != batch_rank + _RANKS[name] for x in arrays):
            continue
        if all(len(x) == size for x in arrays):
            mapped[name] = shared.pop(name)
        elif all(len(x) == 1 for x in arrays):
            shared[name] = jax.tree.map(lambda x: x[0], named[name])
        else:
            shapes = [x.shape for x in arrays]
            raise ValueError(f"{name} {shapes} does not broadcast to the batch axes {shape[:-3]}")
    if own_dropout and named.get("dropout_rng") is not None:
        mapped["dropout_rng"] = jax.random.split(shared.pop("dropout_rng"), size)
    return jax.vmap(lambda mapped: run(shared | mapped))(mapped)


def _weights(call: Call) -> Array:
    """`[B,H,Sq,Sk]`, before dropout: a softmax is the gradient of its log-sum-exp."""
    sizes, operands = call.problem.geometry, call.operands
    dense = replace(call.problem, implementation="reference", return_residual=True)
    biased = replace(dense, bias_rows=Layout(sizes.batch, 1))

    def total(bias: Array) -> Array:
        return Call(call.storage, biased, operands._replace(bias=bias)).run()[1].sum()

    # Spread over devices like the scores, or its gradient would be gathered or summed over them.
    residual: Any = transforms.attend(dense, operands).residual
    bias = jnp.zeros_like(residual).swapaxes(1, 2)[..., None].repeat(sizes.key_length, -1)
    if operands.bias is not None:
        bias += operands.bias.astype(bias.dtype)
    weights = jax.grad(total)(bias)
    return weights.astype(sizes.dtype).reshape(*call.storage.output_shape[:-3], *weights.shape[1:])
