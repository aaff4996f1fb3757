"""The public attention functions."""

import numbers
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple, Unpack

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from rlx_jax import arguments, dispatch, transforms
from rlx_jax.options import Options
from rlx_jax.problem import Operands, Problem
from rlx_jax.storage import Storage, packed_storage, separate_storage

_ARRAY_OPTIONS = frozenset(
    {"scale", "query_seq_lengths", "key_value_seq_lengths", "query_offset"}
    | {"segment_ids", "sinks", "alibi_slopes", "dropout_rng"}
)


def dot_product_attention(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    bias: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    **options: Unpack[Options],
) -> Any:
    """`softmax(scale * query @ key.T + bias) @ value`, with memory linear in the length.

    Takes the calls that `jax.nn.dot_product_attention` takes, but refuses a `scale` that is not
    a scalar (as for each head), a boolean `bias` and a traced window. Unlike there, a query that
    sees no key gives zeros, the residual is float32 and differentiable, and data past the
    lengths is never used.

    Args:
        query: `[B,Sq,H,D]` or `[Sq,H,D]`; see `layout` and `num_heads` for other storage.
        key: `[B,Sk,Hkv,D]`. Query head `h` reads key head `h // (H // Hkv)`.
        value: `[B,Sk,Hkv,Dv]`.
        bias: Added to the scores; broadcasts to `[B,H,Sq,Sk]`. `-inf` masks.
        mask: Boolean, True where a query sees a key; broadcasts to `[B,H,Sq,Sk]`.
        scale: Multiplies the scores; `D**-0.5` by default. May be traced.
        is_causal: A query at position `p` sees the keys `j <= p`.
        query_seq_lengths: `[B]` valid queries. The others give zeros.
        key_value_seq_lengths: `[B]` valid keys.
        local_window_size: `(left, right)` keeps `p - left <= j <= p + right`. An int means both
            sides, and None leaves a side open.
        implementation: By default the fastest that can run the call; see `explain`.
        return_residual: Also return each query's log-sum-exp, `[B,Sq,H]`.
        layout: "BSHD" (default) or "BHSD".
        num_heads: Reads rank 3 as `[B,S,H*D]` and rank 2 as `[S,H*D]`, and infers the layout
            of rank 4.
        query_offset: Query `i` stands at position `p = i + query_offset`. An int or `[B]`.
        segment_ids: `[B,S]` or a `(query_ids, key_ids)` pair, as a tuple or a list of two
            arrays. A query sees keys of equal id.
        softcap: Replaces each scaled score `s` by `softcap * tanh(s / softcap)`.
        sinks: `[H]` logits that join the softmax denominator.
        alibi_slopes: `[H]`; adds `-slope * abs(p - j)` to the scores.
        dropout_rate: The share of weights that are dropped.
        dropout_rng: The key that fixes which.
        precision: For float32; follows `jax.default_matmul_precision` by default.
        reproducible_grad: Makes gradients bitwise repeatable.

    Returns:
        The output, stored like the query, or `(output, residual)` with `return_residual`.
    """
    return run_compiled(_attend, (query, key, value, bias, mask), (), options)


def packed_attention(
    qkv: ArrayLike,
    bias: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    *,
    num_kv_heads: int | None = None,
    **options: Unpack[Options],
) -> Any:
    """Self-attention that reads a fused QKV projection in place. Its gradient is one array.

    `qkv` is `[B,S,3,H,D]`, or `[B,S,3*H*D]` with `num_heads`, or `[B,S,H+2*Hkv,D]` with
    `num_kv_heads`; the batch axis may be left out. The output is `[B,S,H,D]`, or `[B,S,H*D]`
    for flat input. Everything else is as in `dot_product_attention`.
    """
    return run_compiled(_attend_packed, (qkv, bias, mask), (num_kv_heads,), options)


def _attend(*arguments: Any) -> Any:
    return describe_separate(*arguments).run()


def _attend_packed(qkv: Any, bias: Any, mask: Any, kv_heads: int | None, options: Options) -> Any:
    return describe_packed(qkv, kv_heads, bias, mask, options).run()


def run_compiled(
    function: Callable[..., Any], arrays: tuple, constants: tuple, options: Mapping[str, Any]
) -> Any:
    """`function(*arrays, *constants, options)` under `jit`: checked and compiled only once."""
    static: dict[str, Any] = {"implementation": dispatch.requested(options.get("implementation"))}
    traced = {}
    for name, value in arguments.before_tracing(options).items():
        if name in _ARRAY_OPTIONS and not isinstance(value, numbers.Real):
            traced[name] = jnp.asarray(value) if isinstance(value, list) else value
        else:
            static.setdefault(name, tuple(value) if isinstance(value, list) else value)
    settings = (function, constants, tuple(static.items()))
    try:
        hash(settings)
    except TypeError:  # An array for a static option: `function` accepts it, or says what is wrong.
        return _attention(settings, arrays, traced)
    return _compiled(settings, arrays, traced)


def _attention(settings: tuple, arrays: tuple, traced: dict[str, Any]) -> Any:
    function, constants, static = settings
    return function(*arrays, *constants, dict(static) | traced)


_compiled = jax.jit(_attention, static_argnums=0)


class Call(NamedTuple):
    """A call whose arguments have been checked."""

    storage: Storage
    problem: Problem
    operands: Operands

    def run(self) -> Any:
        result = transforms.attend(self.problem, self.operands)
        output = result.output.reshape(self.storage.output_shape)
        if result.residual is None:
            return output
        return output, result.residual.reshape(self.storage.residual_shape)


def describe_separate(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    bias: ArrayLike | None,
    mask: ArrayLike | None,
    options: Options,
) -> Call:
    arguments.check_names(options)
    arrays = (jnp.asarray(query), jnp.asarray(key), jnp.asarray(value))
    storage = separate_storage(*arrays, options.get("layout"), options.get("num_heads"))
    return _describe(storage, bias, mask, options)


def describe_packed(
    qkv: ArrayLike,
    num_kv_heads: int | None,
    bias: ArrayLike | None,
    mask: ArrayLike | None,
    options: Options,
) -> Call:
    arguments.check_names(options)
    layout, num_heads = options.get("layout"), options.get("num_heads")
    storage = packed_storage(jnp.asarray(qkv), layout, num_heads, num_kv_heads)
    return _describe(storage, bias, mask, options)


def _describe(
    storage: Storage, bias: ArrayLike | None, mask: ArrayLike | None, options: Options
) -> Call:
    problem, operands = arguments.describe(storage, bias, mask, options)
    implementation = dispatch.requested(problem.implementation)
    return Call(storage, replace(problem, implementation=implementation), operands)
