"""The yardsticks themselves: the oracle, the accuracy rule, and the reference beside jax.nn."""

import chex
import jax
import numpy as np
import pytest

import rlx_jax
from tests.support import accuracy, oracle
from tests.support.calls import DIFFERENTIABLE, booleans, normal, random_call, slopes, traced


def test_oracle_gradients_match_finite_differences():
    call = random_call(
        7,
        9,
        heads=4,
        kv_heads=2,
        dim=5,
        value_dim=3,
        dtype="float64",
        bias=normal("H1K", "float64"),
        scale=traced(0.4, "float64"),
        sinks=normal("H", "float64"),
        alibi_slopes=slopes("float64"),
        softcap=2.0,
        is_causal=True,
        query_offset=[-1, 3],
        key_value_seq_lengths=[9, 6],
        dropout_rate=0.25,
        keep=booleans("BHQK"),
        return_residual=True,
    )
    point = {name: getattr(call, name) for name in ("query", "key", "value")}
    point |= {name: call.options[name] for name in DIFFERENTIABLE}

    def evaluate(query, key, value, **varied):
        options = call.options | varied
        return oracle.attention(query, key, value, call.d_output, call.d_residual, options).arrays

    def loss(**changed):
        arrays = evaluate(**point | changed)
        return np.vdot(arrays["output"], call.d_output) + np.vdot(
            arrays["residual"], call.d_residual
        )

    gradients, rng = evaluate(**point), np.random.default_rng(1)
    for name, array in point.items():
        step = 1e-6 * rng.standard_normal(array.shape)
        change = (loss(**{name: array + step}) - loss(**{name: array - step})) / 2
        assert change == pytest.approx(np.vdot(gradients[f"d_{name}"], step), rel=1e-6), name


@pytest.mark.parametrize("fault", ["NaN", "one row", "one percent", "rounded residual"])
@pytest.mark.any_jax
def test_accuracy_rule_catches(fault):
    call = random_call(return_residual=True)
    exact = accuracy.answers(call)[0].arrays
    results = {name: array[None].astype(call.dtype) for name, array in exact.items()}
    results["residual"] = exact["residual"][None].astype(np.float32)
    accuracy.assert_accurate(results, call)
    match fault:
        case "NaN":
            results["d_key"][0, 1, 2, 1, 3] = np.nan
        case "one row":
            results["output"][0, 1, 199, 0] *= 0.9
        case "one percent":
            results["d_value"] *= 1.01
        case "rounded residual":
            results["residual"] = results["residual"].astype(call.dtype).astype(np.float32)
    with pytest.raises(AssertionError, match="bound"):
        accuracy.assert_accurate(results, call)


# Every row sees a key, since that is where we differ from jax.nn on purpose.
@pytest.mark.parametrize(
    "arguments",
    [
        {"storage": "unbatched", "scale": 0.3, "local_window_size": 4},
        {"kv_heads": 2, "is_causal": True, "bias": normal("1HQK"), "local_window_size": (6, 2)},
        {"mask": booleans("B11K"), "query_seq_lengths": [11, 5], "key_value_seq_lengths": [9, 13]},
    ],
    ids=["unbatched", "grouped_causal", "padded"],
)
def test_reference_matches_jax_nn(arguments):
    call = random_call(11, 13, heads=4, dim=8, dtype="float32", **arguments)
    index = 0 if call.storage == "unbatched" else ...
    inputs = (call.query[index], call.key[index], call.value[index])

    def results(attention, implementation):
        options = call.options | {"implementation": implementation}
        output, pull_back = jax.vjp(lambda *qkv: attention(*qkv, **options), *inputs)
        residual = attention(*inputs, **options, return_residual=True)[1]
        # Past the shorter query length jax.nn's residual is an arbitrary large number.
        return output, pull_back(call.d_output[index]), residual[..., :5, :]

    with jax.default_matmul_precision("highest"):
        ours = jax.jit(lambda: results(rlx_jax.dot_product_attention, "reference"))()
        theirs = jax.jit(lambda: results(jax.nn.dot_product_attention, "xla"))()
    chex.assert_trees_all_close(ours, theirs, rtol=1e-5, atol=1e-5)
