"""The row-wise backend against the reference, on tiles small enough to leave ragged edges."""

from dataclasses import replace

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import rlx_jax
from benchmarks.harness import UNTUNED
from rlx_jax.attention import describe_packed, describe_separate
from rlx_jax.backends import reference, rowwise
from rlx_jax.backends.rowwise import walk
from rlx_jax.backends.rowwise.matmuls import Matmuls
from rlx_jax.backends.rowwise.tiling import Tiles
from rlx_jax.devices import H100, Device
from rlx_jax.layout import Layout
from rlx_jax.problem import Result
from tests.support.backends import XLA_ON_GPU, case, each_case
from tests.support.calls import random_call, with_offsets
from tests.support.described_gpu import compile_for_h100

CPU = Device("cpu", "cpu")
BATCH, QUERIES, KEYS, HEADS, KV_HEADS = 3, 13, 19, 6, 3
DIFFERENTIABLE = ("qkv", "bias", "scale", "alibi_slopes")


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)


def describe(bias=None, mask=None, dtype=np.float32, batch=BATCH, **options):
    shapes = (QUERIES, HEADS, 5), (KEYS, KV_HEADS, 5), (KEYS, KV_HEADS, 7)
    qkv = [normal(batch, *shape).astype(dtype) for shape in shapes]
    if options.get("layout") == "BHSD":
        qkv = [array.swapaxes(1, 2) for array in qkv]
    return describe_separate(*qkv, bias, mask, {"return_residual": True, **options})[1:]


@pytest.fixture
def small_tiles(monkeypatch):
    monkeypatch.setattr(walk, "choose_tiles", lambda *_: Tiles(2, 2, 5, 4))


def differentiable(operands):
    present = {name: getattr(operands, name) for name in DIFFERENTIABLE}
    return {name: value for name, value in present.items() if value is not None}


def cotangent_for(problem):
    geometry = problem.geometry
    output = normal(*geometry.output.stored_shape, seed=1).astype(geometry.dtype)
    residual = normal(geometry.batch, geometry.query_length, geometry.num_heads)
    residual = residual.astype(problem.accumulator_dtype)
    return Result(output, residual if problem.return_residual else None)


def by_rows(problem, operands, cotangent, device=CPU):
    names = frozenset(differentiable(operands))
    problem = replace(problem, return_statistics=True, gradients=names)
    result = rowwise.forward(problem, operands, device)
    gradients = rowwise.backward(problem, operands, device, result, cotangent)
    return result._replace(statistics=None, remainder=None), differentiable(gradients)


def by_reference(problem, operands, cotangent):
    def run(inputs):
        return reference.forward(problem, operands._replace(**inputs))

    result, pull_back = jax.vjp(run, differentiable(operands))
    return result, pull_back(cotangent)[0]


def assert_matches_reference(problem, operands, tolerance=2e-5, device=CPU):
    cotangent = cotangent_for(problem)
    actual = jax.jit(lambda *arrays: by_rows(problem, *arrays, device))(operands, cotangent)
    expected = jax.jit(by_reference, static_argnums=0)(problem, operands, cotangent)
    chex.assert_trees_all_equal_shapes_and_dtypes(actual, expected)
    widened = jax.tree.map(lambda array: np.asarray(array, np.float64), (actual, expected))
    chex.assert_trees_all_close(*widened, atol=tolerance, rtol=tolerance)


def everything():
    return {
        "bias": normal(1, HEADS, QUERIES, KEYS),
        "mask": normal(BATCH, 1, QUERIES, KEYS) > -1,
        "scale": np.array(0.4),
        "local_window_size": (9, 2),
        "query_offset": np.array([0, 6, -4]),
        "query_seq_lengths": np.array([13, 7, 11]),
        "key_value_seq_lengths": np.array([10, 19, 5]),
        "softcap": 3.0,
        "sinks": normal(HEADS),
        "alibi_slopes": np.linspace(0, 0.3, HEADS),
        "dropout_rate": 0.25,
        "dropout_rng": jax.random.key(0),
    }


CASES = {
    "plain": lambda: {},
    "causal BHSD": lambda: {"is_causal": True, "query_offset": -2, "layout": "BHSD"},
    "segments and key bias": lambda: {
        "segment_ids": (np.arange(QUERIES) // 4, np.arange(KEYS) // 7),
        "bias": normal(BATCH, 1, 1, KEYS),
    },
    "mask for each head": lambda: {
        "mask": np.arange(KEYS) // 4 == np.arange(HEADS).reshape(-1, 1, 1),
        "softcap": 2.0,
    },
    "everything": everything,
}


@pytest.mark.parametrize("name", CASES)
@pytest.mark.any_jax
def test_options_across_ragged_tiles(small_tiles, name):
    assert_matches_reference(*describe(**CASES[name]()))


@pytest.mark.parametrize(
    "options",
    [
        {**everything(), "query_offset": 3},
        {"local_window_size": (2, 0), "query_offset": -7, "return_residual": False},
        {"local_window_size": (1, None), "query_offset": 14, "return_residual": False},
    ],
    ids=["everything", "first rows see nothing", "last rows see nothing"],
)
@pytest.mark.any_jax
def test_unrolled_strips_of_an_accelerator(monkeypatch, options):
    monkeypatch.setattr(walk, "choose_tiles", lambda *_: Tiles(2, 3, 7, KEYS, unrolled=True))
    assert_matches_reference(*describe(**options), device=H100)


def test_keys_that_slide_with_a_window(monkeypatch):
    monkeypatch.setattr(walk, "choose_tiles", lambda *_: Tiles(3, 3, 5, 9, sliding=True))
    options = {"local_window_size": (3, 1), "query_offset": 10, "return_residual": False}
    assert_matches_reference(*describe(**options), device=H100)


def test_a_window_on_a_gpu_has_no_loop_that_depends_on_data():
    def attend(x):
        call = describe_separate(x, x, x, None, None, {"local_window_size": (1000, 24)})
        tiles = rowwise.strategy(call.problem, call.operands, H100).tiles
        assert tiles.sliding and tiles.queries + 1024 <= tiles.keys < tiles.queries + 1200
        return rowwise.forward(call.problem, call.operands, H100)

    assert "while" not in str(
        jax.make_jaxpr(attend)(jax.ShapeDtypeStruct((1, 20_000, 8, 64), "f2"))
    )


def test_packed_gradient_is_one_array(small_tiles):
    qkv = normal(BATCH, KEYS, HEADS + 2 * KV_HEADS, 5)
    options = {"is_causal": True, "return_residual": True}
    assert_matches_reference(*describe_packed(qkv, KV_HEADS, None, None, options)[1:])


def test_bias_and_mask_rows_nested_by_vmap(small_tiles):
    problem, operands = describe(batch=6)
    problem = replace(problem, bias_rows=Layout((3, 2), (0, 1)), mask_rows=Layout((3, 2), (1, 0)))
    mask = np.arange(KEYS) < np.array([3, 19, 9]).reshape(3, 1, 1, 1)
    operands = operands._replace(bias=normal(2, 1, QUERIES, KEYS), mask=mask)
    assert_matches_reference(problem, operands)


@pytest.mark.parametrize(
    ("dtype", "device", "tolerance"),
    [
        (jnp.float16, CPU, 4e-3),
        (jnp.bfloat16, H100, 4e-2),
        (jnp.float8_e4m3fn, CPU, 0.25),
        (jnp.float64, CPU, 1e-12),
    ],
)
def test_dtypes_under_strict_promotion(small_tiles, dtype, device, tolerance):
    with jax.enable_x64(), jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        options = {**everything(), "bias": normal(QUERIES, KEYS).astype(dtype)}
        assert_matches_reference(*describe(dtype=dtype, **options), tolerance, device)


HERE_AND_ON_A_GPU = pytest.mark.parametrize(
    "place", ["here", pytest.param("gpu", marks=pytest.mark.gpu)]
)


@HERE_AND_ON_A_GPU
def test_products_from_bfloat16_parts_are_true_float32(place):
    matmuls = Matmuls(describe(precision="highest")[0], H100)
    rows, columns = normal(1, 2, 512, 64), normal(1, 1, 1024, 64)
    rows[0, :, 0], columns[0, 0, 0] = 2**-122 * (2 + abs(rows[0, :, 0])), 2**60
    rows[0, :, 1, 0], columns[..., 0] = np.finfo(np.float32).max, columns[..., 0].clip(-0.9, 0.9)
    rows[0, :, 2, 5], rows[0, :, 3, 5], rows[0, :, 4] = -np.inf, np.nan, 0
    pair = jax.jit(matmuls.pair)
    assert "x384xbf16" in pair.lower(rows, columns).as_text()
    actual, exact = np.asarray(pair(rows, columns)), np.float64(rows) @ np.float64(columns).mT
    finite = np.isfinite(exact)
    np.testing.assert_array_equal(actual[~finite], exact[~finite])
    size = abs(np.float64(rows)) @ abs(np.float64(columns)).mT
    assert (abs(actual[finite] - exact[finite]) <= 2**-21 * size[finite] + 2**-126).all()
    tangent = np.full_like(rows, 1e31)
    _, at_zero = jax.jvp(lambda rows: pair(rows, columns.clip(-1, 1)), (0 * tangent,), (tangent,))
    assert np.isfinite(at_zero).all()


@HERE_AND_ON_A_GPU
def test_a_shift_is_subtracted_before_products_are_rounded(place):
    matmuls = Matmuls(describe(dtype=jnp.bfloat16)[0], H100)
    blocks = normal(2, 4, 32, 8), normal(2, 2, 64, 8) + 50
    rows, columns = (block.astype(jnp.bfloat16) for block in blocks)
    exact = np.float64(rows) @ np.float64(columns).repeat(2, axis=1).mT
    shift = np.float32(exact.mean(-1, keepdims=True))
    pair_less = jax.jit(matmuls.pair_less)
    assert "pad" in pair_less.lower(rows, columns, shift).as_text()
    np.testing.assert_allclose(pair_less(rows, columns, shift), exact - shift, 2**-8, 2e-4)


@each_case(
    {
        "bfloat16": case(XLA_ON_GPU, dim=128),
        "head_512": case(XLA_ON_GPU, dim=512, is_causal=True),
        "highest": case(XLA_ON_GPU, dtype="float32", precision="highest", is_causal=True),
        "float64": case(XLA_ON_GPU, dtype="float64", local_window_size=(300, 5)),
    }
)
def test_long_rows_with_an_offset_on_a_gpu(backend, arguments):
    call = random_call(1024, batch=1, heads=2, kv_heads=1, **arguments)
    backend.check(with_offsets(call))


def test_nan_past_the_lengths_changes_nothing(small_tiles):
    problem, operands = describe(**{**everything(), "bias": normal(BATCH, 1, QUERIES, KEYS)})
    cotangent = cotangent_for(problem)
    queries = np.arange(QUERIES) < np.asarray(operands.query_lengths)[:, None]
    keys = np.arange(KEYS) < np.asarray(operands.key_lengths)[:, None]

    def poison(array, valid):
        return np.where(np.expand_dims(valid, tuple(range(valid.ndim, array.ndim))), array, np.nan)

    poisoned = operands._replace(
        qkv=tuple(map(poison, operands.qkv, (queries, keys, keys))),
        bias=poison(operands.bias, queries[:, None, :, None] & keys[:, None, None]),
    )
    run = jax.jit(lambda *arrays: by_rows(problem, *arrays))
    actual = run(poisoned, jax.tree.map(lambda array: poison(array, queries), cotangent))
    assert not any(np.isnan(array).any() for array in jax.tree.leaves(actual))
    chex.assert_trees_all_equal(actual, run(operands, cotangent))


def test_query_positions_in_any_order_match_the_reference(small_tiles):
    problem, operands = describe(local_window_size=(3, 1), alibi_slopes=np.linspace(0, 1, HEADS))
    positions = np.random.default_rng(0).integers(-3, 3, (BATCH, QUERIES)) + np.arange(QUERIES)
    positions[1] = positions[1, ::-1] + 8
    assert_matches_reference(problem, operands._replace(query_positions=jnp.int32(positions)))


def test_pages_are_read_in_blocks_that_straddle_them(small_tiles):
    problem, operands = describe(key_value_seq_lengths=np.array([19, 7, 0]))
    table = np.random.default_rng(0).integers(9, size=(BATCH, 7), dtype=np.int32)
    pools = normal(9, 3, KV_HEADS, 5), normal(9, 3, KV_HEADS, 7)
    rows = (pool[table].reshape(BATCH, 21, KV_HEADS, -1)[:, :KEYS] for pool in pools)
    paged = operands._replace(qkv=(operands.qkv[0], *pools), page_table=table)
    actual = jax.jit(lambda paged: rowwise.forward(problem, paged, CPU))(paged)
    dense = operands._replace(qkv=(operands.qkv[0], *rows))
    expected = jax.jit(reference.forward, static_argnums=0)(problem, dense)
    chex.assert_trees_all_close(actual, expected, atol=2e-5, rtol=2e-5)


@pytest.mark.parametrize(("device", "keys"), [(CPU, 4), (H100, KEYS)])
def test_both_passes_differentiate_at_ties_and_in_empty_rows(monkeypatch, device, keys):
    monkeypatch.setattr(walk, "choose_tiles", lambda *_: Tiles(2, 2, 5, keys))
    sinks = np.array([-np.inf, -1, 0, 1, 2, 200])
    bias = np.zeros(KEYS, np.float32)
    problem, operands = describe(is_causal=True, query_offset=-2, bias=bias, sinks=sinks)
    query, key, value = operands.qkv
    operands = operands._replace(qkv=(query.at[:, 5:8].set(0), key, value))
    inputs, cotangent = differentiable(operands), cotangent_for(problem)

    def like(tree):
        return jax.tree.map(lambda array: normal(*array.shape, seed=2), tree)

    def derivative(passes, **keywords):
        def run(inputs):
            return passes(problem, operands._replace(**inputs), cotangent, **keywords)

        return jax.jvp(run, (inputs,), (like(inputs),))[1]

    actual = jax.jit(lambda: derivative(by_rows, device=device))()
    expected = jax.jit(lambda: derivative(by_reference))()
    chex.assert_tree_all_finite(actual)
    chex.assert_trees_all_close(actual, expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    "options",
    [
        {"is_causal": True},
        {"local_window_size": (None, 0), "query_offset": np.zeros(BATCH, int)},
        {"mask": np.arange(KEYS) < 13},
        {"segment_ids": (np.zeros(QUERIES, int), np.arange(KEYS) // 13)},
    ],
    ids=["causal", "traced offset", "mask", "segments"],
)
def test_hidden_blocks_are_never_visited(small_tiles, options):
    problem, operands = describe(**options)
    query, key, value = operands.qkv
    # A visited block would spread these through its matmuls, even with weights of zero.
    operands = operands._replace(qkv=(query, key, value.at[:, 16:].set(np.nan)))
    cotangent = cotangent_for(problem)
    chex.assert_tree_all_finite(jax.jit(lambda: by_rows(problem, operands, cotangent))())


@pytest.mark.parametrize("device", [CPU, H100], ids=["cpu", "gpu"])
@pytest.mark.parametrize("is_causal", [False, True])
@pytest.mark.parametrize(
    ("batch", "queries", "keys", "group"),
    [(1, 1, 1, 1), (65_537, 4, 4, 1), (3, 1, 2**20, 8), (1, 40_000, 40_000, 64), (7, 4096, 77, 1)],
)
def test_tiles_fit_the_arrays_and_the_memory(device, is_causal, batch, queries, keys, group):
    def choose(query, key):
        call = describe_separate(query, key, key, None, None, {"is_causal": is_causal})
        tiles = rowwise.strategy(call.problem, call.operands, device).tiles
        lengths = batch, 2, queries, keys
        assert all(1 <= size <= length for size, length in zip(tiles[:4], lengths, strict=True))
        assert group * np.prod(tiles[:4]) <= (2**23 if device is CPU else 2**28)

    shapes = (batch, queries, 2 * group, 64), (batch, keys, 2, 64)
    jax.eval_shape(choose, *(jax.ShapeDtypeStruct(shape, jnp.float32) for shape in shapes))


def temporary_bytes(function, length):
    def run(query, key, value, bias):
        options = {"is_causal": True, "return_residual": True}
        return function(*describe_separate(query, key, value, bias, None, options)[1:])

    array = jax.ShapeDtypeStruct((1, length, 2, 64), jnp.float32)
    bias = jax.ShapeDtypeStruct((length,), jnp.float32)
    compiled = jax.jit(run).lower(array, array, array, bias).compile()
    return compiled.memory_analysis().temp_size_in_bytes


def forward_pass(problem, operands):
    return rowwise.forward(problem, operands, CPU).output


def both_passes(problem, operands):
    return by_rows(problem, operands, Result(operands.qkv[0]))


def tangent_of_both_passes(problem, operands):
    def run(qkv):
        return both_passes(problem, operands._replace(qkv=qkv))

    return jax.jvp(run, (operands.qkv,), (operands.qkv,))[1]


@pytest.mark.parametrize(
    ("function", "megabytes"),
    [(forward_pass, 25), (both_passes, 100), (tangent_of_both_passes, 250)],
)
def test_memory_is_a_few_inputs_at_length_40000(function, megabytes):
    """One input takes 20 MB, and the scores would take 12,800."""
    assert temporary_bytes(function, 40_000) < megabytes * 10**6


def test_long_causal_layers_keep_no_weights_on_a_gpu():
    def temporary(layers):
        def loss(x):
            for _ in range(layers):
                x = rlx_jax.dot_product_attention(x, x, x, is_causal=True, implementation="xla")
            return jnp.square(x).sum()

        x = jax.ShapeDtypeStruct((1, 8192, 8, 64), jnp.bfloat16)
        return compile_for_h100(jax.grad(loss), x, options=UNTUNED).temporary_bytes

    visible_weights = 8 * 8192**2  # Half of a square, in two bytes each.
    assert temporary(2) - temporary(1) < visible_weights / 2
