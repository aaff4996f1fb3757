"""The ONNX Attention operator, opsets 23 to 25. It does not need the `onnx` package."""

import numbers
import warnings
from dataclasses import replace
from typing import Any, NamedTuple, TypedDict, Unpack

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.lax import PrecisionLike
from jax.typing import ArrayLike

from rlx_jax import arguments, indices
from rlx_jax.attention import Call, describe_separate, run_compiled
from rlx_jax.backends import reference
from rlx_jax.core import softmax
from rlx_jax.options import Implementation, Options
from rlx_jax.problem import Operands

_FLOAT, _FLOAT16, _DOUBLE, _BFLOAT16 = 1, 10, 11, 16  # As in `onnx.TensorProto`.
_SCALED, _CAPPED, _BIASED, _WEIGHTS = range(4)  # The values of `qk_matmul_output_mode`.


class Attributes(TypedDict, total=False):
    """The attributes of an Attention node."""

    is_causal: int
    scale: float | None
    softcap: float
    q_num_heads: int | None
    kv_num_heads: int | None
    left_window_size: int
    right_window_size: int
    softmax_precision: int | None
    qk_matmul_output_mode: int


class Outputs(NamedTuple):
    Y: Array
    present_key: Array
    present_value: Array
    qk_matmul_output: Array | None


def attention(
    Q: ArrayLike,
    K: ArrayLike,
    V: ArrayLike,
    attn_mask: ArrayLike | None = None,
    past_key: ArrayLike | None = None,
    past_value: ArrayLike | None = None,
    nonpad_kv_seqlen: ArrayLike | None = None,
    *,
    return_scores: bool = False,
    implementation: Implementation | None = None,
    precision: PrecisionLike = None,
    **onnx_attributes: Unpack[Attributes],
) -> Outputs:
    """Runs an Attention node, given its inputs in order and its attributes by name.

    `qk_matmul_output` is None unless `return_scores`, which builds all `[B,H,Sq,Sk]` scores.
    `implementation` and `precision` are as in `dot_product_attention`.
    """
    arguments.check_names(onnx_attributes, Attributes)
    _check_attributes(onnx_attributes)
    if (past_key is None) != (past_value is None):
        raise ValueError("past_key and past_value must be given together, got only one")
    if nonpad_kv_seqlen is not None and past_key is not None:
        raise ValueError("nonpad_kv_seqlen describes a cache in K and V; drop it or past_key")
    query, key, value = jnp.asarray(Q), jnp.asarray(K), jnp.asarray(V)
    optional = (None if x is None else jnp.asarray(x) for x in (attn_mask, past_key, past_value))
    _check_ranks(query, key, value, onnx_attributes)
    if (lengths := nonpad_kv_seqlen) is not None:
        lengths = indices.integers("nonpad_kv_seqlen", lengths, "[B]", key.shape[:1])
        indices.check_range("nonpad_kv_seqlen", lengths, 0, key.shape[-2], "the length of K")
        lengths = indices.narrow_distances(lengths)
    static = (tuple(sorted(onnx_attributes.items())), bool(return_scores))
    if onnx_attributes.get("softmax_precision") == _DOUBLE:
        precision = "highest"
    options: Options = {"implementation": implementation, "precision": precision}
    outputs = run_compiled(_attend, (query, key, value, *optional, lengths), static, options)
    if outputs.present_key is None:
        return outputs._replace(present_key=key, present_value=value)
    return outputs


def _attend(
    query: Array,
    key: Array,
    value: Array,
    attn_mask: Array | None,
    past_key: Array | None,
    past_value: Array | None,
    lengths: Array | None,
    items: tuple,
    return_scores: bool,
    options: Options,
) -> Outputs:
    attributes, flat, dtype = dict(items), query.ndim == 3, query.dtype
    if flat:
        query = _heads_first("Q", query, attributes["q_num_heads"])
        key = _heads_first("K", key, attributes["kv_num_heads"])
        value = _heads_first("V", value, attributes["kv_num_heads"])
    key, value = _present("key", past_key, key), _present("value", past_value, value)
    past = 0 if past_key is None else past_key.shape[2]
    if past_value is not None and past_value.shape[2] != past:
        raise ValueError(f"past_value {past_value.shape} must be as long as past_key, {past}")
    options["query_offset"] = past if lengths is None else lengths - query.shape[2]
    bias, mask, options["key_value_seq_lengths"] = _masks(attn_mask, lengths, key.shape[2])

    # Flat inputs are read as they lie, since XLA cancels the two transposes.
    in_place = flat and past_key is None
    options |= _score_options(attributes) | {"layout": "BSHD" if in_place else "BHSD"}
    wide = _working_dtype(query, key, value, attributes)
    qkv = [(x.swapaxes(1, 2) if in_place else x).astype(wide) for x in (query, key, value)]
    call = describe_separate(qkv[0], qkv[1], qkv[2], bias, mask, options)
    output = call.run().astype(dtype)
    mode = attributes.get("qk_matmul_output_mode", _SCALED)
    scores = _scores(call, mode).astype(dtype) if return_scores else None
    if flat:
        output = jax.lax.collapse(output if in_place else output.swapaxes(1, 2), 2)
    # An input that passed through `jit` would be copied, and K and V may be a whole cache.
    present: Any = (key, value) if flat or past_key is not None else (None, None)
    return Outputs(output, present[0], present[1], scores)


def _score_options(attributes: dict[str, Any]) -> Options:
    left, right = (attributes.get(f"{side}_window_size", -1) for side in ("left", "right"))
    return {
        "scale": attributes.get("scale"),
        "is_causal": bool(attributes.get("is_causal")),
        "softcap": attributes.get("softcap") or None,
        "local_window_size": (None if left == -1 else left, None if right == -1 else right),
    }


def _masks(
    attn_mask: Array | None, lengths: Array | None, keys: int
) -> tuple[Array | None, Array | None, ArrayLike | None]:
    """The bias, the mask and the key lengths. A short mask ends the keys where it ends."""
    if attn_mask is None:
        return None, None, lengths
    if attn_mask.ndim and (width := attn_mask.shape[-1]) < keys:
        attn_mask = jnp.pad(attn_mask, [(0, 0)] * (attn_mask.ndim - 1) + [(0, keys - width)])
        lengths = jnp.int32(width) if lengths is None else jnp.minimum(lengths, width)
    return (None, attn_mask, lengths) if attn_mask.dtype == bool else (attn_mask, None, lengths)


def _scores(call: Call, mode: int) -> Array:
    problem, operands = call.problem, call.operands
    if mode == _WEIGHTS:
        return softmax.dense(reference.logits(problem, operands))[0]
    if mode != _BIASED:
        softcap = problem.softcap if mode == _CAPPED else None
        problem = replace(problem, window=(None, None), softcap=softcap)
        operands = Operands(operands.qkv, scale=operands.scale)
    return reference.logits(problem, operands)


def _working_dtype(query: Array, key: Array, value: Array, attributes: dict[str, Any]) -> Any:
    """Softmax is never narrower than float32, which covers every request but float64."""
    if query.dtype != key.dtype or not all(
        jnp.issubdtype(array.dtype, jnp.floating) for array in (query, value)
    ):
        raise ValueError(
            "Q and K must share a floating dtype and V must be floating, got "
            f"{query.dtype}, {key.dtype} and {value.dtype}; cast with astype"
        )
    if attributes.get("softmax_precision") != _DOUBLE:
        widest = max(query.dtype, value.dtype, key=lambda dtype: dtype.itemsize)
        return query.dtype if query.dtype == value.dtype else np.promote_types(widest, np.float32)
    if jax.config.jax_enable_x64:
        return jnp.float64
    warnings.warn(
        "softmax_precision asks for float64, which JAX has only under jax_enable_x64; "
        "computing in float32 at the highest precision",
        stacklevel=1,
    )
    return jnp.float32


def _heads_first(name: str, array: Array, heads: int) -> Array:
    if array.shape[2] % heads:
        raise ValueError(
            f"the last axis of {name} {array.shape} does not split into {heads} heads; "
            "check q_num_heads and kv_num_heads"
        )
    return array.reshape(*array.shape[:2], heads, array.shape[2] // heads).swapaxes(1, 2)


def _present(name: str, past: Array | None, new: Array) -> Array:
    if past is None:
        return new
    batch, heads, _, dim = new.shape
    if past.shape != (batch, heads, *past.shape[2:3], dim) or past.dtype != new.dtype:
        raise ValueError(
            f"past_{name} must be {new.dtype}[{batch},{heads},past,{dim}] like the new {name}s, "
            f"got {past.dtype}{list(past.shape)}"
        )
    return jnp.concatenate([past, new], axis=2)


def _check_ranks(query: Array, key: Array, value: Array, attributes: Attributes) -> None:
    seen = f"Q {query.shape}, K {key.shape} and V {value.shape}"
    if not query.ndim == key.ndim == value.ndim or query.ndim not in (3, 4):
        raise ValueError(f"Q, K and V must all be [B,H,S,D] or all be [B,S,H*D], got {seen}")
    for name, array in (("q_num_heads", query), ("kv_num_heads", key)):
        heads = attributes.get(name)
        if query.ndim == 3 and heads is None:
            raise ValueError(f"3-D inputs need {name}, got {seen} without it")
        if query.ndim == 4 and heads not in (None, array.shape[1]):
            raise ValueError(f"{name}={heads} contradicts {seen}; drop it for 4-D inputs")


def _check_attributes(attributes: Attributes) -> None:
    if indices.is_traced(attributes):
        raise ValueError("ONNX attributes must be Python numbers; make them static in jit")
    heads = {name: attributes.get(name) for name in ("q_num_heads", "kv_num_heads")}
    indices.check_optional_sizes(**heads)
    for name, allowed in {
        "is_causal": (0, 1),
        "qk_matmul_output_mode": (_SCALED, _CAPPED, _BIASED, _WEIGHTS),
        "softmax_precision": (None, _FLOAT, _FLOAT16, _DOUBLE, _BFLOAT16),
    }.items():
        if attributes.get(name, allowed[0]) not in allowed:
            raise ValueError(f"{name} must be one of {allowed}, got {attributes.get(name)!r}")
    for name in ("left_window_size", "right_window_size"):
        size = attributes.get(name, -1)
        if not isinstance(size, numbers.Integral) or size < -1:
            raise ValueError(f"{name} must be an int from 0 up, or -1 for no limit, got {size!r}")
