"""Attention and its gradients in NumPy, from the definitions. Uses neither rlx_jax nor JAX."""

from typing import NamedTuple

import numpy as np


class Answer(NamedTuple):
    # "output", "residual", and "d_<argument>" for each differentiable argument.
    arrays: dict
    # For the gradients that are sums over rows, what was summed: [B,H,Sq,1] or [B,H,Sq,Sk].
    terms: dict


def attention(query, key, value, d_output, d_residual, options, dtype=np.float64, rounded=None):
    """Takes `[B,S,H,D]` arrays and the keywords of `dot_product_attention`.

    Dropout follows the boolean `options["keep"]`. The arithmetic is in `dtype`, and `rounded` is
    applied to the operands of every matmul, which makes this plain attention in a narrower type.
    """
    rounded = rounded or (lambda array: array)
    (batch, queries, heads, dim), (_, keys, kv_heads, _) = query.shape, key.shape
    real = {
        name: np.asarray(options[name]).astype(dtype)
        for name in ("bias", "scale", "sinks", "alibi_slopes")
        if options.get(name) is not None
    }
    scale, softcap = real.get("scale", dtype(dim**-0.5)), options.get("softcap")
    valid_queries = np.arange(queries)[:, None] < _each_row(options, "query_seq_lengths", queries)
    valid_keys = np.arange(keys)[:, None] < _each_row(options, "key_value_seq_lengths", keys)
    position = np.arange(queries)[:, None] + _each_row(options, "query_offset", 0)
    ahead = np.arange(keys) - position

    def heads_first(array, valid):
        array = np.where(valid, array.astype(dtype).swapaxes(1, 2), 0)
        return rounded(array).repeat(heads // array.shape[1], axis=1)

    query, d_output = heads_first(query, valid_queries), heads_first(d_output, valid_queries)
    key, value = heads_first(key, valid_keys), heads_first(value, valid_keys)

    products = query @ key.mT
    logits = capped = softcap * np.tanh(products * scale / softcap) if softcap else products * scale
    if "bias" in real:
        logits = logits + real["bias"]
    if "alibi_slopes" in real:
        logits = logits - real["alibi_slopes"][:, None, None] * abs(ahead).astype(dtype)
    logits = np.where(valid_queries & valid_keys.mT & _visible(ahead, options), logits, -np.inf)
    sinks = real.get("sinks", np.full(heads, -np.inf, dtype))[:, None, None]
    weights, sink_weight, residual = _softmax(logits, sinks)
    dropout = dtype(1)
    if rate := options.get("dropout_rate"):
        dropout = options["keep"] * dtype(1 / (1 - rate) if rate < 1 else 0)
    used_weights = rounded(weights * dropout)
    output = used_weights @ value

    # Where one key has all the weight, `delta` cancels `d_output @ value.T`: exactly in theory, but
    # only to a few ulps in sums of another order. Plain attention is charged those too.
    slack = 1 if dtype is np.float64 else 1 + 4 * np.finfo(dtype).eps
    delta = (d_output * output).sum(-1, keepdims=True) * slack
    if d_residual is not None:
        delta = delta - d_residual.astype(dtype).swapaxes(1, 2)[..., None]
    d_logits = rounded(weights * (d_output @ value.mT * dropout - delta))
    d_scaled = rounded(d_logits * (1 - (capped / softcap) ** 2)) if softcap else d_logits

    def per_key_head(gradient):
        return gradient.reshape(batch, kv_heads, -1, *gradient.shape[2:]).sum(2)

    arrays = {
        "output": output,
        "residual": residual[..., 0],
        "d_query": d_scaled @ key * scale,
        "d_key": per_key_head(d_scaled.mT @ query * scale),
        "d_value": per_key_head(used_weights.mT @ d_output),
    }
    arrays = {name: array.swapaxes(1, 2) for name, array in arrays.items()}
    summands = {
        "bias": lambda: d_logits,
        "scale": lambda: (d_scaled * products).sum(-1, keepdims=True),
        "sinks": lambda: -sink_weight * delta,
        "alibi_slopes": lambda: -(d_logits * abs(ahead)).sum(-1, keepdims=True),
    }
    terms = {f"d_{name}": summands[name]() for name in real}
    for name, array in real.items():
        arrays[f"d_{name}"] = total(f"d_{name}", terms[f"d_{name}"], array.shape)
    return Answer(arrays, terms)


def total(name, terms, shape):
    """Sums `terms` over the axes along which an argument of `shape` is broadcast."""
    aligned = shape if name == "d_bias" else (*shape, 1, 1)
    aligned = (1,) * (4 - len(aligned)) + aligned
    return terms.sum(tuple(axis for axis in range(4) if aligned[axis] == 1)).reshape(shape)


def _each_row(options, name, default):
    value = options.get(name)
    return np.reshape(default if value is None else value, (-1, 1, 1, 1))


def _visible(ahead, options):
    """`ahead` is how far each key lies after each query's position."""
    window = options.get("local_window_size")
    left, right = window if isinstance(window, tuple) else (window, window)
    visible = np.ones(ahead.shape, bool)
    if left is not None:
        visible &= ahead >= -left
    if right is not None:
        visible &= ahead <= right
    if options.get("is_causal"):
        visible &= ahead <= 0
    if (ids := options.get("segment_ids")) is not None:
        query_ids, key_ids = map(np.atleast_2d, ids if isinstance(ids, tuple) else (ids, ids))
        visible = visible & (query_ids[:, None, :, None] == key_ids[:, None, None, :])
    return visible if options.get("mask") is None else visible & options["mask"]


def _softmax(logits, sinks):
    top = np.maximum(logits.max(-1, keepdims=True, initial=-np.inf), sinks)
    empty = top == -np.inf
    top = np.where(empty, 0, top)
    weights, sink_weight = np.exp(logits - top), np.exp(sinks - top)
    denominator = np.where(empty, 1, weights.sum(-1, keepdims=True) + sink_weight)
    residual = np.where(empty, -np.inf, top + np.log(denominator))
    return weights / denominator, sink_weight / denominator, residual
