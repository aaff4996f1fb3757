"""Kinds of input that have broken other attention libraries, on every backend."""

import dataclasses

import jax
import numpy as np
import pytest

import rlx_jax
from tests.support.accuracy import assert_accurate
from tests.support.backends import HOPPER, INTERPRETER, TILED, USUAL, case, each_case, on
from tests.support.calls import booleans, normal, random_call, with_offsets

GROUPED = {"queries": 63, "heads": 4, "kv_heads": 2}
HUGE = {"magnitude": 1e4, "return_residual": True}


@each_case(
    {
        "window_without_causal": case(local_window_size=(3, 0)),
        "window_alone": case(
            *TILED, queries=2048, keys=2080, batch=1, heads=1, local_window_size=100
        ),
        "key_lengths_alone": case(*TILED, key_value_seq_lengths=[200, 67]),
        "query_lengths_alone": case(*TILED, query_seq_lengths=[1, 199]),
        "lengths_outside_the_arrays": case(
            queries=63, query_seq_lengths=[500, 63], key_value_seq_lengths=[2**31 - 1, -4]
        ),
        "offsets_outside_the_arrays": case(
            queries=63,
            batch=3,
            query_offset=[2**31 - 1, -(2**31), 0],
            local_window_size=(None, 5),
        ),
        "many_more_keys": case(*TILED, queries=512, keys=2048, batch=1, heads=1),
        "eight_keys": case(*TILED, queries=330, keys=8),
        "mask_for_each_grouped_head": case(**GROUPED, mask=booleans("HQK")),
        "bias_for_each_grouped_head": case(**GROUPED, bias=normal("1HQK")),
        "key_padding_mask": case(*TILED, mask=booleans("B11K")),
        "mask_of_rank_2": case(*TILED, queries=63, keys=197, mask=booleans("QK")),
        "mask_of_rank_1": case(queries=63, keys=197, mask=booleans("K")),
        # Summed in bfloat16, a thousand terms would err many times more than is allowed.
        "narrow_bias_and_sinks": case(
            queries=1000, keys=64, bias=normal("K", "bfloat16"), sinks=normal("H", "bfloat16")
        ),
        "length_equals_heads": case(*TILED, queries=8, heads=8, is_causal=True),
        "length_equals_heads_BHSD": case(
            *TILED, queries=8, heads=8, is_causal=True, storage="BHSD"
        ),
        "huge_scores": case(*USUAL, INTERPRETER, **HUGE, batch=1, is_causal=True),
        "huge_scores_negative_scale": case(*TILED, **HUGE, scale=-0.125, dim=128),
        "huge_scores_float32": case(**HUGE, dtype="float32", precision="highest"),
        "products_beyond_float16": case(**HUGE | {"magnitude": 1e3}, dtype="float16"),
    }
)
def test_awkward_call(backend, arguments):
    backend.check(random_call(**arguments))


@each_case(
    {
        "by_mask": case(mask=np.arange(200) < 63),
        "by_causality": case(*TILED, is_causal=True),
    }
)
def test_softcap_gives_a_hidden_key_no_weight(backend, arguments):
    call = random_call(63, 200, softcap=2.0, **arguments)
    call.value[:, 63:] = 1e30
    results = backend.check(call)
    assert not results["d_value"][:, :, 63:].any()


@each_case(
    {
        "length_192": case(*TILED, queries=192, dim=128),
        "length_320": case(HOPPER, queries=320),
        "length_70": case(HOPPER, INTERPRETER, queries=70, batch=1),
        "one_query": case(*TILED, queries=1, keys=70, heads=16),
    }
)
def test_very_negative_scores_in_a_partial_tile(backend, arguments):
    """A zero-filled key scores 0, and `exp(0 - residual)` overflows unless it is masked."""
    call = random_call(**arguments, magnitude=0.5)
    call.query += 4
    call.key -= 4
    products = np.einsum("bqhd,bkhd->bhqk", call.query.astype(float), call.key.astype(float))
    assert products.max() / np.sqrt(call.query.shape[-1]) < -90
    backend.check(call)


@each_case(
    {
        "keys": case(*TILED, queries=8, keys=128, key_value_seq_lengths=[32, 64, 96, 48]),
        "everything": case(
            queries=330,
            query_seq_lengths=[330, 200, 7, 0],
            key_value_seq_lengths=[0, 193, 300, 48],
            bias=normal("BHQK"),
            softcap=10.0,
            return_residual=True,
        ),
    }
)
def test_nan_past_the_lengths_is_never_used(backend, arguments):
    call = random_call(batch=4, **arguments)
    bias = call.options.get("bias", np.empty((4, 0, 0, 0)))
    for row, length in enumerate(arguments["key_value_seq_lengths"]):
        call.key[row, length:] = call.value[row, length:] = bias[row, :, :, length:] = np.nan
    for row, length in enumerate(arguments.get("query_seq_lengths", [])):
        call.query[row, length:] = call.d_output[row, length:] = bias[row, :, length:] = np.nan
    results = backend.check(call)
    for name in ("query", "key", "value"):
        assert not results[f"d_{name}"][:, np.isnan(getattr(call, name))].any(), name


@each_case(
    {
        "head_40": case(queries=197, dim=40),
        "packed_causal": case(HOPPER, queries=330, dim=128, storage="packed", is_causal=True),
        "BHSD": case(HOPPER, queries=63, storage="BHSD"),
        "packed_head_25": case(HOPPER, queries=191, dim=25, storage="packed", dtype="float32"),
    }
)
def test_nan_stays_in_its_head_and_batch_row(backend, arguments):
    call = random_call(batch=3, heads=4, **arguments)
    arrays = {name: getattr(call, name) for name in ("query", "key", "value", "d_output")}
    for array in arrays.values():
        array[1] = array[:, :, 1::2] = np.nan
    results = {name: array[:, ::2, :, ::2] for name, array in backend.run(call).items()}
    clean = dataclasses.replace(call, **{name: x[::2, :, ::2] for name, x in arrays.items()})
    assert_accurate(results, clean, backend.tensor_float)


EMPTY_ROWS = np.isin(np.arange(200), [0, 63, 64, 199])[:, None].repeat(200, axis=1)


@each_case(
    {
        "mask": case(mask=~EMPTY_ROWS),
        "bias": case(bias=np.where(EMPTY_ROWS, -np.inf, 0).astype(np.float32)),
        "segments": case(segment_ids=(EMPTY_ROWS[:, 0].astype(np.int32), np.zeros(200, np.int32))),
    }
)
def test_a_row_without_keys_is_exactly_zero(backend, arguments):
    results = backend.check(random_call(return_residual=True, **arguments))
    rows = EMPTY_ROWS[:, 0]
    assert not results["output"][:, :, rows].any()
    assert not results["d_query"][:, :, rows].any()
    assert (results["residual"][:, :, rows] == -np.inf).all()


@on(*USUAL)
def test_a_bias_row_of_the_lowest_float_averages_the_values(backend):
    bias = np.where(EMPTY_ROWS | np.tri(200, k=-9, dtype=bool), np.finfo(np.float32).min, 0)
    backend.check(random_call(bias=bias.astype(np.float32), return_residual=True))


@on(*TILED, INTERPRETER)
@pytest.mark.parametrize("keys", [128, 256])
def test_parts_of_a_query_gradient_that_cancel(backend, keys):
    """Keys with a common offset give each half of a row a large gradient, of opposite sign."""
    call = random_call(64, keys, batch=1, heads=1, dim=128, value_dim=120)
    call.key += 8
    call.value[:, : keys // 2] += 3
    call.value[:, keys // 2 :] -= 3
    backend.check(call)


@on(*TILED, INTERPRETER)
def test_no_bit_of_a_row_depends_on_another_query(backend):
    call = random_call(64, 384, batch=1, heads=1)
    before = backend.run(call)["output"]
    call.query[:, 1::2] *= 50
    call.query[:, 3::16] *= 1000
    np.testing.assert_array_equal(backend.run(call)["output"][:, :, ::2], before[:, :, ::2])


@on(*USUAL)
def test_a_sink_far_from_the_scores(backend):
    sinks = np.array([-np.inf, -1e4, 0, 1e4], np.float32)
    backend.check(random_call(63, heads=4, sinks=sinks, query_offset=-2, is_causal=True))


@on(*USUAL)
def test_float32_keeps_its_range(backend):
    """In every head and row, though narrower types may do the matmuls."""
    call = random_call(63, heads=4, dtype="float32")
    sizes = np.float32([1e-12, 1e-4, 1e5, 1e12])[:, None]
    call.query *= sizes
    call.key /= sizes
    call.value *= sizes[::-1] ** 0.5
    call.d_output *= np.logspace(-8, 8, 63, dtype=np.float32)[:, None, None]
    backend.check(call, per_row=True)


@on(*USUAL)
@pytest.mark.parametrize(("batch", "queries", "keys"), [(0, 5, 7), (2, 0, 7), (2, 5, 0)])
def test_a_size_of_zero(backend, batch, queries, keys):
    results = backend.run(random_call(queries, keys, batch=batch, return_residual=True), repeats=1)
    assert (results.pop("residual") == -np.inf).all()
    assert not any(array.any() for array in results.values())


@on(*USUAL)
def test_strict_configuration(backend):
    call = random_call(63, is_causal=True, return_residual=True)
    with (
        jax.debug_nans(True),
        jax.numpy_dtype_promotion("strict"),
        jax.numpy_rank_promotion("raise"),
        jax.default_matmul_precision("highest"),
    ):
        backend.check(call)


@pytest.mark.parametrize("shape", [(4, 1, 1, 4096), (4096, 4096)])
def test_a_mask_is_never_expanded(shape):
    x = jax.ShapeDtypeStruct((4, 4096, 16, 8), "float32")
    attention = jax.jit(rlx_jax.dot_product_attention, static_argnames="implementation")
    lowered = attention.lower(x, x, x, mask=jax.ShapeDtypeStruct(shape, bool), implementation="xla")
    expanded_bytes = 4 * 16 * 4096 * 4096
    assert lowered.compile().memory_analysis().temp_size_in_bytes < expanded_bytes / 4


@each_case(
    {
        "short_head": case(HOPPER, queries=49),
        "head_on_chip": case(*TILED, INTERPRETER, queries=130, batch=1, heads=1),
        "long_head": case(HOPPER, queries=1100, batch=1, dim=128, is_causal=True),
        "odd_head": case(HOPPER, queries=330, dim=25, storage="BHSD"),
        "few_queries": case(HOPPER, queries=4, keys=3000, heads=4, kv_heads=1),
        "float16_with_sinks": case(*TILED, dtype="float16", dim=72, sinks=normal("H")),
    }
)
def test_keys_and_values_with_an_offset(backend, arguments):
    """The softmax's gradient cancels the offsets, and with them most bits of a rounded output."""
    backend.check(with_offsets(random_call(**arguments)))
