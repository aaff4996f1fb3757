"""Bad input raises at trace time, naming the argument and what was seen; odd input works."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import rlx_jax

B, SQ, SK, H, D = 2, 5, 7, 4, 8


def array(*shape, dtype="float32"):
    return jax.ShapeDtypeStruct(shape, dtype)


def trace(function, **arguments):
    """Arrays are traced, and everything else is static."""
    traced = {
        name: value
        for name, value in arguments.items()
        if any(isinstance(leaf, jax.ShapeDtypeStruct) for leaf in jax.tree.leaves(value))
    }
    return jax.eval_shape(lambda traced: function(**arguments | traced), traced)


def qkv(query, key=None, value=None, dtype="float32"):
    shapes = {"query": query, "key": key or query, "value": value or key or query}
    return {name: array(*shape, dtype=dtype) for name, shape in shapes.items()}


GOOD = qkv((B, SQ, H, D), (B, SK, H, D))
IDS = array(B, SQ, dtype="int32")

# Each row: what replaces the good arguments, then what the message must contain.
BAD_CALLS = {
    "batch": ({"key": array(3, SK, H, D)}, "batch", "(3, 7, 4, 8)"),
    "length": ({"value": array(B, 6, H, D)}, "key and value", "length", "(2, 6, 4, 8)"),
    "value_heads": ({"value": array(B, SK, 2, D)}, "heads", "(2, 7, 2, 8)"),
    "head_size": ({"key": array(B, SK, H, 9)}, "head size", "(2, 7, 4, 9)"),
    "heads_do_not_divide": (qkv((B, SQ, H, D), (B, SK, 3, D)), "3 key heads", "4 query heads"),
    "no_heads": (qkv((B, SQ, 0, D)), "at least one head", "(2, 5, 0, 8)"),
    "rank_5": (qkv((1, B, SQ, H, D)), "(1, 2, 5, 4, 8)", "vmap"),
    "mixed_dtypes": ({"key": array(B, SK, H, D, dtype="bfloat16")}, "key bfloat16", "astype"),
    "integers": (qkv((B, SQ, H, D), dtype="int32"), "floating", "int32"),
    "length_equals_heads": (qkv((B, H, H, D)) | {"num_heads": H}, "ambiguous", "both", "layout="),
    "no_axis_has_the_heads": ({"num_heads": 3}, "neither", "num_heads=3", "layout="),
    "layout_against_heads": ({"num_heads": H, "layout": "BHSD"}, "'BHSD'", "num_heads=4"),
    "unknown_layout": ({"layout": "SBHD"}, "layout", "'SBHD'", "'BHSD'"),
    "flat_does_not_split": (qkv((B, SQ, 30)) | {"num_heads": H}, "query", "(2, 5, 30)"),
    "zero_num_heads": ({"num_heads": 0}, "num_heads", "positive"),
    "float_mask": ({"mask": array(SQ, SK)}, "mask", "boolean", "float32[5, 7]", "bias"),
    "boolean_bias": ({"bias": array(SQ, SK, dtype="bool")}, "bias", "bool[5, 7]", "mask"),
    "complex_bias": ({"bias": array(SQ, SK, dtype="complex64")}, "bias", "complex64"),
    "padding_mask_of_rank_2": ({"mask": array(B, SK, dtype="bool")}, "(2, 7)", "[B,1,1,Sk]"),
    "bias_of_rank_5": ({"bias": array(1, B, H, SQ, SK)}, "bias", "(1, 2, 4, 5, 7)"),
    "float_lengths": ({"query_seq_lengths": array(B)}, "query_seq_lengths", "float32"),
    "lengths_shape": ({"key_value_seq_lengths": IDS}, "key_value_seq_lengths", "[2, 5]", "[B]"),
    "float_offset": ({"query_offset": 1.5}, "query_offset", "integers"),
    "one_array_of_ids_for_two_lengths": ({"segment_ids": IDS}, "segment_ids", "pair", "[2, 5]"),
    "half_a_pair_of_ids": ({"segment_ids": (IDS, None)}, "segment_ids", "None"),
    "three_window_sides": ({"local_window_size": (1, 2, 3)}, "local_window_size", "(1, 2, 3)"),
    "traced_window": ({"local_window_size": array(dtype="int32")}, "local_window_size", "static"),
    "traced_flag": ({"is_causal": array(dtype="bool")}, "is_causal", "static"),
    "scale_for_each_head": ({"scale": array(H)}, "scale", "scalar", "(4,)"),
    "complex_scale": ({"scale": 1j}, "scale", "complex"),
    "sinks_shape": ({"sinks": array(3)}, "sinks", "[H]", "(3,)"),
    "slopes_shape": ({"alibi_slopes": array(B, H)}, "alibi_slopes", "[H]", "(2, 4)"),
    "zero_softcap": ({"softcap": 0.0}, "softcap", "positive", "None"),
    "dropout_rate": ({"dropout_rate": 1.5}, "dropout_rate", "1.5"),
    "dropout_without_a_key": ({"dropout_rate": 0.1}, "dropout_rng"),
    "dropout_with_a_seed": ({"dropout_rate": 0.1, "dropout_rng": 7}, "dropout_rng", "random.key"),
    "precision": ({"precision": "best"}, "precision", "'best'", "'highest'"),
    "implementation": ({"implementation": "flash"}, "implementation", "'flash'", "'xla'"),
}

BAD_PACKED_CALLS = {
    "no_axis_of_3": ({"qkv": array(B, SQ, 2, H, D)}, "[B,S,3,H,D]", "(2, 5, 2, 4, 8)"),
    "flat_without_heads": ({"qkv": array(B, SQ, 96)}, "num_heads=", "(2, 5, 96)"),
    "flat_does_not_split": ({"qkv": array(B, SQ, 100), "num_heads": H}, "(2, 5, 100)"),
    "wrong_heads": ({"qkv": array(B, SQ, 3, H, D), "num_heads": 2}, "4 query", "num_heads=2"),
    "no_query_heads": ({"qkv": array(B, SQ, 4, D), "num_kv_heads": 2}, "num_kv_heads=2"),
    "heads_do_not_divide": ({"qkv": array(B, SQ, 7, D), "num_kv_heads": 2}, "must divide"),
    "layout": ({"qkv": array(B, SQ, 3, H, D), "layout": "BHSD"}, "layout"),
}


def assert_refused(function, arguments, phrases):
    with pytest.raises(ValueError) as raised:
        trace(function, **arguments)
    assert [phrase for phrase in phrases if phrase not in str(raised.value)] == [], raised.value


@pytest.mark.parametrize("name", BAD_CALLS)
@pytest.mark.parametrize("function", [rlx_jax.dot_product_attention, rlx_jax.explain])
def test_bad_call(function, name):
    arguments, *phrases = BAD_CALLS[name]
    assert_refused(function, GOOD | arguments, phrases)


@pytest.mark.parametrize("name", BAD_PACKED_CALLS)
def test_bad_packed_call(name):
    arguments, *phrases = BAD_PACKED_CALLS[name]
    assert_refused(rlx_jax.packed_attention, arguments, phrases)


def test_misspelt_option():
    with pytest.raises(TypeError, match=r"'causal'.*'is_causal'"):
        trace(rlx_jax.dot_product_attention, **GOOD, causal=True)


def test_named_implementation_says_why_it_cannot_run():
    with pytest.raises(ValueError, match=r"'mosaic_gpu' cannot run.*implementation=None"):
        rlx_jax.explain(**qkv((B, SQ, H, 512)), implementation="mosaic_gpu", device="H100")


@pytest.mark.parametrize(
    "options",
    [
        {"scale": np.float32(0.5), "softcap": 30, "query_offset": np.int64(2)},
        {"local_window_size": [2, np.int32(1)], "is_causal": np.True_},
        {"query_seq_lengths": [5, 3], "key_value_seq_lengths": np.array([7, 1], np.uint8)},
        {"bias": 1, "mask": True, "precision": jax.lax.Precision.HIGHEST},
        {"dropout_rate": 0.5, "dropout_rng": array(2, dtype="uint32")},
        {"num_heads": H, "query_offset": None},
    ],
    ids=" ".join,
)
def test_ordinary_spellings_are_accepted(options):
    output = trace(rlx_jax.dot_product_attention, **GOOD, **options)
    assert (output.shape, output.dtype) == ((B, SQ, H, D), jnp.float32)


def mean_of_seen(batch=1, **options):
    """Each of 4 queries gives the mean index of the keys that it sees."""
    value = jnp.broadcast_to(jnp.arange(4, dtype="float32")[:, None, None], (batch, 4, 1, 1))
    options = {"implementation": "reference"} | options
    return rlx_jax.dot_product_attention(0 * value, value, value, **options)[..., 0, 0].tolist()


WIDE = np.array([1, 1, 0, 0]) << 32


@pytest.mark.parametrize("x64", [False, True])
@pytest.mark.parametrize(
    ("name", "value", "expected"),
    [
        ("segment_ids", WIDE, [0.5, 0.5, 2.5, 2.5]),
        ("segment_ids", (WIDE, np.array([0, 1, 1, 1], "int32")), [0, 0, 0, 0]),
        ("segment_ids", (WIDE + 2**32, WIDE), [0, 0, 0.5, 0.5]),
        ("key_value_seq_lengths", np.array([2**32 + 1]), [1.5] * 4),
        ("key_value_seq_lengths", np.array([2**31], "uint32"), [1.5] * 4),
        ("query_seq_lengths", np.int64(2**32), [1.5] * 4),
        ("query_offset", np.array([-(2**32)]), [0] * 4),
    ],
)
def test_wide_integers_keep_their_meaning(name, value, expected, x64):
    with jax.enable_x64(x64):
        value = jax.tree.map(jnp.asarray, value) if x64 else value
        assert mean_of_seen(**{name: value}, is_causal=name == "query_offset") == [expected]


def test_a_list_of_two_arrays_is_a_pair_and_nested_lists_are_an_array():
    ids = [[0, 0, 1, 1], [1, 1, 0, 0]]
    assert mean_of_seen(2, segment_ids=ids) == [[0.5, 0.5, 2.5, 2.5]] * 2
    assert mean_of_seen(2, segment_ids=list(map(jnp.array, ids))) == [[2.5, 2.5, 0.5, 0.5]] * 2


def test_a_window_of_concrete_arrays():
    for size in (np.array([1, 0]), jnp.array([1, 0]), (jnp.int32(1), jnp.int32(0))):
        assert mean_of_seen(local_window_size=size) == [[0, 0.5, 1.5, 2.5]]
        assert rlx_jax.explain(**GOOD, local_window_size=size).geometry.key_length == SK


@pytest.mark.parametrize(
    ("dtype", "wider"),
    [("float8_e4m3fn", "bfloat16"), ("float8_e5m2", "bfloat16"), ("int8", "float32")],
)
def test_kernels_get_a_narrow_bias_widened(dtype, wider):
    plan = rlx_jax.explain(**GOOD, bias=array(SQ, SK, dtype=dtype), device="H100")
    assert f"bias, cast to {wider}" in plan.copies


def test_a_float8_bias_has_a_float8_gradient():
    gradient = jax.grad(lambda bias, qkv: rlx_jax.dot_product_attention(**qkv, bias=bias).sum())
    bias = array(SQ, SK, dtype="float8_e4m3fn")
    assert jax.eval_shape(gradient, bias, GOOD).dtype == bias.dtype


@pytest.mark.parametrize(("rows", "axis"), [(1, 0), (B, None)])
def test_a_bias_that_keys_share_has_its_gradient_summed_in_a_fixed_order(rows, axis):
    random = np.random.default_rng(0)
    x, weights = random.normal(size=(3, B, SQ, 1, D)), random.normal(size=(3, B, SQ, 1))
    bias = np.zeros((3, rows, 1, SQ, 1)[axis is None :])

    def loss(bias, x, weights):
        options = {"return_residual": True, "reproducible_grad": True}
        return (rlx_jax.dot_product_attention(x, x, x, bias, **options)[1] * weights).sum()

    traced = jax.jit(jax.vmap(jax.grad(loss), (axis, 0, 0))).trace(bias, x, weights)
    lowered = traced.lower()
    assert "scatter" not in lowered.as_text()
    # The residual moves one for one with such a bias.
    expected = (weights if rows == B else weights.sum(1, keepdims=True))[:, :, None]
    np.testing.assert_allclose(lowered.compile()(bias, x, weights), expected, atol=1e-6)
