"""The cuDNN backend. Without a GPU, JAX's binding is real and only its two kernels are stand-ins.

On an H100 the backend also joins the conformance suite and the edge cases.
"""

from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax._src.cudnn import fused_attention_stablehlo as binding
from jax.interpreters import mlir

import rlx_jax
from rlx_jax import devices
from tests.support.accuracy import assert_accurate
from tests.support.backends import CUDNN
from tests.support.calls import booleans, normal, random_call, with_offsets

A100 = devices.Device.describe("A100")
SMALL = {"queries": 13, "heads": 4, "kv_heads": 2, "dim": 16}


def scores(query, key, bias, query_lengths, key_lengths, options):
    """Past the lengths and in empty rows, the stand-ins give NaN wherever they can."""
    key = key.repeat(query.shape[2] // key.shape[2], axis=2)
    logits = jnp.einsum("bqhd,bkhd->bhqk", query, key) * options["scale"]
    logits += bias if bias.size else 0
    rows, columns = jnp.indices(logits.shape[2:])
    visible = jnp.ones(logits.shape, bool)
    if "CAUSAL" in options["mask_type"].name:
        visible &= columns <= rows
    if window := options["sliding_window_length"]:
        visible &= columns > rows - window
    if query_lengths.size:
        visible &= rows < query_lengths[:, None, None, None]
        visible &= columns < key_lengths[:, None, None, None]
    return jnp.where(visible, logits, -jnp.inf)


def widened(kernel):
    def run(*arrays, **options):
        results = kernel(*(array.astype(jnp.float32) for array in arrays), **options)
        like = zip(results, arrays, strict=False)
        return [result if result.ndim == 3 else result.astype(x.dtype) for result, x in like]

    return mlir.lower_fun(run)


def forward_kernel(query, key, value, bias, query_lengths, key_lengths, *_, **options):
    logits = scores(query, key, bias, query_lengths, key_lengths, options)
    logits = jnp.where(logits < -2e38, -jnp.inf, logits)  # As when multiplied by log2(e).
    value = value.repeat(query.shape[2] // value.shape[2], axis=2)
    output = jnp.einsum("bhqk,bkhd->bqhd", jax.nn.softmax(logits), value)
    residual = jax.nn.logsumexp(logits, -1)
    return output, jnp.where(residual == -jnp.inf, jnp.nan, residual)


def backward_kernel(query, key, value, bias, query_lengths, key_lengths, *saved, **options):
    residual, output, d_output = saved[-3:]
    logits, pull_back = jax.vjp(
        lambda *arrays: scores(*arrays, query_lengths, key_lengths, options), query, key, bias
    )
    weights, group = jnp.exp(logits - residual[..., None]), query.shape[2] // key.shape[2]
    _, to_weights = jax.vjp(
        lambda weights, value: jnp.einsum("bhqk,bkhd->bqhd", weights, value.repeat(group, axis=2)),
        weights,
        value,
    )
    d_weights, d_value = to_weights(d_output)
    delta = (output * d_output).sum(-1).swapaxes(1, 2)[..., None]
    d_query, d_key, d_bias = pull_back(weights * (d_weights - delta))

    def unwritten(gradient, lengths):
        if not lengths.size:
            return gradient
        past = jnp.arange(gradient.shape[1])[:, None, None] >= lengths.reshape(-1, 1, 1, 1)
        return jnp.where(past, jnp.nan, gradient)

    lengths = query_lengths, key_lengths, key_lengths
    gradients = map(unwritten, (d_query, d_key, d_value), lengths)
    return *gradients, *[d_bias] * options["variadic_args"][1]


mlir.register_lowering(binding._dot_product_attention_fwd_p, widened(forward_kernel), "cpu")
mlir.register_lowering(binding._dot_product_attention_bwd_p, widened(backward_kernel), "cpu")


@pytest.fixture
def as_a100():
    with (
        mock.patch.object(devices, "compiled_for", return_value=A100),
        mock.patch.object(binding, "check_cudnn_version", return_value=91900),
    ):
        yield


CASES = {
    "packed, padded heads": SMALL | {"storage": "packed grouped", "dim": 12, "is_causal": True},
    "lengths and a window": SMALL
    | {
        "storage": "BHSD",
        "batch": 4,
        "value_dim": 8,
        "dtype": "float16",
        "local_window_size": (2, 0),
        "query_seq_lengths": [12, 0, 7, 99],
        "key_value_seq_lengths": [4, 12, 0, 12],
    },
    "a mask with empty rows": SMALL | {"mask": booleans("B1QK", 0.15), "is_causal": True},
    "the residual's gradient": SMALL | {"queries": 12, "return_residual": True},
    "bias": SMALL | {"bias": normal("HQK", "bfloat16")},
    "a bias of the lowest float": SMALL
    | {"bias": np.where(np.tri(13, k=8), jnp.finfo("float32").min, 0).astype("float32")},
    "huge scores": SMALL | {"magnitude": 1e4},
}


@pytest.mark.parametrize("case", CASES)
def test_both_passes_through_the_binding(as_a100, case):
    call = random_call(**CASES[case])
    for row, length in enumerate(CASES[case].get("key_value_seq_lengths", [])):
        call.key[row, length:] = call.value[row, length:] = np.nan
    for row, length in enumerate(CASES[case].get("query_seq_lengths", [])):
        call.query[row, length:] = call.d_output[row, length:] = np.nan
    assert call.explain(device="A100").implementation == "cudnn"
    assert_accurate(call.run(None), call)


def check_inference_with_sinks():
    call = random_call(**SMALL, is_causal=True, sinks=normal("H"))
    qkv = call.query, call.key, call.value
    output = rlx_jax.dot_product_attention(*qkv, implementation="cudnn", **call.options)
    assert_accurate({"output": np.asarray(output)[None]}, call)


def test_inference_with_sinks(as_a100):
    check_inference_with_sinks()


@pytest.mark.gpu
def test_inference_with_sinks_on_hardware():
    check_inference_with_sinks()


LONGER = SMALL | {"queries": 200}
WITH_OFFSETS = {
    "packed, padded heads": LONGER | {"storage": "packed grouped", "dim": 12},
    "sinks": LONGER | {"heads": 32, "sinks": np.full(32, 3, np.float32)},
    "lengths": LONGER
    | {
        "storage": "BHSD",
        "dtype": "float16",
        "is_causal": True,
        "query_seq_lengths": [0, 150],
        "key_value_seq_lengths": [200, 99],
    },
    "a mask with empty rows": LONGER | {"mask": booleans("B1QK"), "is_causal": True},
    "bias": LONGER | {"bias": normal("HQK", "bfloat16")},
    "the residual's gradient": LONGER | {"return_residual": True},
}


@pytest.mark.parametrize("case", WITH_OFFSETS)
def test_keys_and_values_with_an_offset(as_a100, case):
    call = with_offsets(random_call(**WITH_OFFSETS[case]))
    for row, length in enumerate(WITH_OFFSETS[case].get("key_value_seq_lengths", [])):
        call.value[row, length:] = np.inf
    assert call.explain(device="A100").implementation == "cudnn"
    assert_accurate(call.run(None), call)


def test_padding_that_has_no_loss_sets_no_offset(as_a100):
    call = random_call(**LONGER, is_causal=True)
    call.value[:, 40:], call.d_output[:, 40:] = 100, 0
    assert_accurate(call.run(None), call)


def test_an_offset_whose_removal_would_overflow(as_a100):
    call = random_call(**LONGER, dtype="float16")
    call.value[:] += 30_000
    call.value[:, 7] = -60_000
    call.d_output[:] /= 256
    assert_accurate(call.run(None), call)


def test_vmap_and_second_derivatives(as_a100):
    x = np.random.default_rng(0).normal(size=(3, 2, 6, 2, 8)).astype(np.float16)

    def curvature(implementation):
        def loss(x):
            output = rlx_jax.dot_product_attention(x, x, x, implementation=implementation)
            return jnp.sin(output.astype(float)).sum()

        return jax.jit(jax.vmap(lambda x: jax.jvp(jax.grad(loss), (x,), (x,))))(x)

    np.testing.assert_allclose(curvature("cudnn"), curvature("reference"), atol=2e-2, rtol=2e-2)


REFUSED = {
    "bfloat16 and float16": {"dtype": "float32"},
    "up to 128": {"value_dim": 136},
    "two queries": {"queries": 1, "keys": 8},
    "reproducible_grad": {"reproducible_grad": True},
    "softcap, dropout": {"softcap": 5.0, "dropout_rate": 0.1},
    "not positive": {"scale": -1.0},
    "query_offset": {"is_causal": True, "query_offset": 1},
    "end at the query": {"local_window_size": (3, None)},
    "as many keys": {"local_window_size": (3, 0), "keys": 8},
    "expand the broadcast mask": {"mask": booleans("B11K")},
    "float16 mask": {"mask": booleans("QK"), "dtype": "float16"},
}


@pytest.mark.parametrize("reason", REFUSED)
def test_other_calls_run_row_wise(reason):
    plan = random_call(**SMALL | REFUSED[reason]).explain(device="B200")
    assert plan.implementation == "xla" and reason in plan.passed_over["cudnn"]


def test_lowers_to_both_kernels_under_strict_promotion(as_a100):
    function, arguments = random_call(**CASES["lengths and a window"]).function(None)
    with jax.numpy_dtype_promotion("strict"):
        text = jax.jit(function).trace(*arguments).lower(lowering_platforms=("cuda",)).as_text()
    assert '__cudnn$fmhaSoftmax"' in text or "__cudnn$fmhaSoftmax(" in text
    assert "__cudnn$fmhaSoftmaxBackward" in text


@pytest.mark.gpu
def test_training_repeats_no_kernel_for_nothing():
    """Both passes, and both again in the branch for values with an offset."""
    function, arguments = random_call().function("cudnn")
    program = jax.jit(function).lower(*arguments).compile().as_text()
    assert program.count('custom_call_target="__cudnn$fmha') == 4


HIDDEN_ROWS = np.isin(np.arange(200), [0, 64, 199])[:, None].repeat(200, axis=1)
ON_HARDWARE = {
    "a bias that hides rows": {"bias": np.where(HIDDEN_ROWS, -np.inf, 0).astype(jnp.bfloat16)},
    "a shared bias, odd lengths": {"queries": 197, "keys": 77, "bias": normal("QK", "bfloat16")},
    "a mask and lengths": {"mask": booleans("B1QK"), "key_value_seq_lengths": [0, 77]},
    "a window and lengths": {"local_window_size": (30, 0), "key_value_seq_lengths": [200, 77]},
    "sinks": {"sinks": normal("H"), "is_causal": True},
    "scores just within the limit": {"magnitude": 35.0},
}


@pytest.mark.gpu
@pytest.mark.parametrize("case", ON_HARDWARE)
def test_what_the_conformance_suite_lacks(case):
    call = random_call(**ON_HARDWARE[case])
    assert call.explain(device="A100").implementation == "cudnn"
    CUDNN.check(call)


@pytest.mark.gpu
@pytest.mark.parametrize("keys", [192, 256])
def test_low_float16_scores(keys):
    """A weight of `exp(-residual)` for a key past the end would overflow in float16."""
    call = random_call(130, keys, dtype="float16", magnitude=0.5)
    call.query += 2
    call.key -= 2
    CUDNN.check(call)


@pytest.mark.gpu
@pytest.mark.parametrize("case", WITH_OFFSETS)
def test_offsets_on_hardware(case):
    CUDNN.check(with_offsets(random_call(**WITH_OFFSETS[case])))
