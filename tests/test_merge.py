"""Merged partial results equal attention over all keys."""

import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from rlx_jax import dot_product_attention, merge_attention

pytestmark = pytest.mark.any_jax
# As many queries as heads, so that shapes cannot tell the layouts apart.
QUERY = np.random.default_rng(0).normal(size=(2, 4, 4, 3)).astype(np.float32)
KEY, VALUE = np.random.default_rng(1).normal(size=(2, 2, 9, 4, 3)).astype(np.float32)
PARTS = (slice(0, 1), slice(1, 1), slice(1, 6), slice(6, 9))

STORAGE = {
    "BSHD": (lambda x: x, {}),
    "BHSD": (lambda x: x.swapaxes(1, 2), {"layout": "BHSD"}),
    "flat": (lambda x: x.reshape(*x.shape[:2], 12), {"num_heads": 4}),
    "unbatched": (lambda x: x[0], {}),
    "unbatched HSD": (lambda x: x[0].swapaxes(0, 1), {"layout": "BHSD"}),
    "unbatched flat": (lambda x: x[0].reshape(x.shape[1], 12), {"num_heads": 4}),
}


def attend(query, key, value, keys=slice(0, 9), storage="BSHD", implementation="reference"):
    """The first query sees no key at all, and none sees the last part."""
    store, options = STORAGE[storage]
    return dot_product_attention(
        *map(store, (query, key[:, keys], value[:, keys])),
        is_causal=True,
        query_offset=-1 - keys.start,
        return_residual=True,
        implementation=implementation,
        **options,
    )


def in_parts(*qkv, storage="BSHD", **options):
    parts = [attend(*qkv, keys, storage, **options) for keys in PARTS]
    return merge_attention(*zip(*parts, strict=True), layout=STORAGE[storage][1].get("layout"))


@pytest.mark.parametrize("storage", STORAGE)
def test_equals_attention_over_all_keys(storage):
    both = jax.jit(lambda *qkv: [f(*qkv, storage=storage) for f in (in_parts, attend)])
    chex.assert_trees_all_close(*both(QUERY, KEY, VALUE), atol=1e-6)


def test_gradients_equal_those_over_all_keys():
    def gradient(function):
        def loss(qkv):
            output, residual = function(*qkv)
            return jnp.sin(output).sum() + jnp.exp(residual).sum()

        return jax.jit(jax.grad(loss))((QUERY, KEY, VALUE))

    merged = gradient(functools.partial(in_parts, implementation=None))
    chex.assert_tree_all_finite(merged)
    chex.assert_trees_all_close(merged, gradient(attend), atol=1e-5, rtol=1e-5)


def test_stacked_parts_with_garbage_in_an_empty_one():
    outputs = jnp.array([1, np.nan, 5], jnp.bfloat16).reshape(3, 1, 1, 1)
    residuals = jnp.array([1000 + np.log(3), -np.inf, 1000]).reshape(3, 1, 1)
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        (output, residual), pull_back = jax.vjp(merge_attention, outputs, residuals)
        chex.assert_tree_all_finite(pull_back((output, residual)))
    assert (output.dtype, residual.dtype) == (jnp.bfloat16, jnp.float32)
    assert (output.item(), residual.item()) == pytest.approx((2, 1000 + np.log(4)))


OUTPUT, RESIDUAL = np.zeros((2, 5, 4, 3), np.float32), np.zeros((2, 5, 4), np.float32)


@pytest.mark.parametrize(
    ("outputs", "residuals", "layout", "message"),
    [
        ([], [], None, "outputs must be one or more"),
        ([OUTPUT] * 2, [RESIDUAL], None, "2 outputs but 1 residuals"),
        ([OUTPUT, OUTPUT[:1]], [RESIDUAL] * 2, None, r"equal type.*float32\[1, 5, 4, 3\]"),
        ([OUTPUT], [RESIDUAL.astype(int)], None, "residuals must be floats"),
        ([OUTPUT.swapaxes(1, 2)], [RESIDUAL], None, "pass the layout"),
        ([RESIDUAL], [OUTPUT], None, "do not match residuals"),
        ([OUTPUT], [RESIDUAL], "SBHD", "layout must be"),
    ],
)
def test_bad_input(outputs, residuals, layout, message):
    with pytest.raises(ValueError, match=message):
        merge_attention(outputs, residuals, layout=layout)
