"""`attention_fn` alone and in Linen, and the Linen recipe. None of it needs NNX."""

import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen

from rlx_jax.flax import attention_fn

B, S, H, D, F = 2, 5, 4, 4, 16


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def float_mask(*shape):
    """Flax's kind, in which no row is empty."""
    mask = (normal(*shape, seed=7) > 0).astype(np.float32)
    mask[..., 0] = 1
    return mask


def assert_close(actual, expected, tolerance=2e-5):
    chex.assert_trees_all_close(actual, expected, atol=tolerance, rtol=tolerance)


def parameters():
    shapes = jax.eval_shape(linen.MultiHeadDotProductAttention(H).init, jax.random.key(0), X)
    leaves, tree = jax.tree.flatten(shapes["params"])
    return tree.unflatten(normal(*x.shape, seed=seed) * F**-0.5 for seed, x in enumerate(leaves))


X, Q = normal(B, S, F), normal(B, S, H, D)


def test_masks_and_options_broadcast_over_any_batch_axes():
    qkv = [normal(2, 3, 2, S, H, D, seed=seed) for seed in range(3)]
    mask, bias = float_mask(2, 1, 1, 1, S, S), normal(3, 1, H, S, S)
    lengths = np.arange(12).reshape(2, 3, 2) % S + 1
    within = np.arange(S) < lengths[..., None, None, None]
    expected = jax.jit(linen.dot_product_attention)(*qkv, bias, mask * within)
    assert_close(attention_fn(*qkv, bias, mask, key_value_seq_lengths=lengths), expected)


def test_dtype_is_that_of_flax():
    query = jax.ShapeDtypeStruct((B, S, H, D), jnp.bfloat16)
    key = jax.ShapeDtypeStruct((B, S, H, D), jnp.float32)
    for dtype, expected in ((None, jnp.float32), (jnp.float16, jnp.float16)):
        function = functools.partial(attention_fn, dtype=dtype)
        assert jax.eval_shape(function, query, key, key).dtype == expected


@pytest.mark.parametrize("broadcast", [True, False])
def test_dropout_is_shared_by_all_rows_and_heads_only_if_broadcast(broadcast):
    # With equal scores and one-hot values, the output is the pattern.
    zeros, values = np.zeros((2, 2, 16, 2, 16), np.float32), np.eye(16, dtype=np.float32)[:, None]
    drop = functools.partial(
        attention_fn, zeros, zeros, zeros + values, broadcast_dropout=broadcast, dropout_rate=0.25
    )
    weights = np.moveaxis(drop(dropout_rng=jax.random.key(0)), -2, -3).reshape(8, -1)
    assert_close(np.unique(weights.round(6)), np.array([0, 1 / 16 / 0.75], np.float32))
    assert len(np.unique(weights, axis=0)) == (1 if broadcast else 8)
    assert 0.15 < (weights == 0).mean() < 0.35
    assert_close(drop(deterministic=True), zeros + 1 / 16)


def test_linen_masks_and_sows():
    inputs, mask = normal(3, 2, S, F), linen.make_causal_mask(np.ones((3, 1, S)))
    variables = {"params": parameters()}

    @functools.partial(jax.jit, static_argnums=0)
    def run(function):
        module = linen.MultiHeadDotProductAttention(H, attention_fn=function)
        return module.apply(variables, inputs, mask=mask, sow_weights=True, mutable="intermediates")

    assert_close(run(attention_fn), run(linen.dot_product_attention))


def test_linen_decodes():
    variables, mask = {"params": parameters()}, linen.make_causal_mask(X[..., 0])
    expected = jax.jit(linen.MultiHeadDotProductAttention(H).apply)(variables, X, mask=mask)
    decoder = linen.MultiHeadDotProductAttention(H, attention_fn=attention_fn, decode=True)
    empty = jax.eval_shape(decoder.init, jax.random.key(0), X)["cache"]
    state = {"cache": jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), empty)}
    step = jax.jit(functools.partial(decoder.apply, mutable="cache"))
    for index in range(S):
        output, state = step(variables | state, X[:, index, None])
        assert_close(output[:, 0], expected[:, index])


BAD = {
    "did you mean 'softcap'": lambda: attention_fn(Q, Q, Q, soft_cap=1.0),
    "layout is no option": lambda: attention_fn(Q, Q, Q, layout="BHSD"),
    "same batch axes": lambda: attention_fn(Q, Q[0], Q[0]),
    "does not broadcast to the batch": lambda: attention_fn(*[Q[None]] * 3, mask=np.ones([3] * 5)),
    "needs a key": lambda: attention_fn(Q, Q, Q, dropout_rate=0.1),
    "qk_attn_weights_einsum": lambda: attention_fn(Q, Q, Q, qk_attn_weights_einsum=jnp.einsum),
    "query's position": lambda: attention_fn(Q[:, :1], Q, Q, mask=Q[0, :, 0, 0], is_causal=True),
}


@pytest.mark.parametrize("message", BAD)
def test_bad_input(message):
    with pytest.raises((TypeError, ValueError), match=message):
        BAD[message]()
