"""The ONNX operator against the `onnx` package's node tests and against onnxruntime."""

import functools
import importlib
import sys

import jax
import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import helper

import rlx_jax
from tests.support.backends import HOPPER, XLA, on

INPUTS = ("Q", "K", "V", "attn_mask", "past_key", "past_value", "nonpad_kv_seqlen")
OUTPUTS = rlx_jax.onnx.Outputs._fields
PARTS = 4


def run_node(node, inputs, **options):
    """The outputs that `node` names, from a dict of its inputs."""
    attributes = {x.name: helper.get_attribute_value(x) for x in node.attribute}
    arrays = [inputs.get(name) for name in node.input]
    scores = len(node.output) == 4
    outputs = rlx_jax.onnx.attention(*arrays, return_scores=scores, **attributes, **options)
    return [output for output, name in zip(outputs, node.output, strict=False) if name]


@functools.cache
def node_cases():
    # `collect_testcases` would generate the cases of every operator.
    importlib.import_module("onnx.backend.test.case.node.attention")
    cases = sys.modules["onnx.backend.test.case.node"]._NodeTestCases
    return [case for case in cases if "_expanded" not in case.name and "attention" in case.name]


@pytest.mark.parametrize("part", range(PARTS))
@pytest.mark.any_jax
def test_every_node_test_of_the_onnx_package(part):
    assert len(node_cases()) >= 93
    cases = node_cases()[part::PARTS]
    graphs = [case.model.graph for case in cases]
    inputs = [
        dict(zip((x.name for x in graph.input), case.data_sets[0][0], strict=True))
        for graph, case in zip(graphs, cases, strict=True)
    ]

    def run(inputs):  # One program compiles much faster than one for each case.
        return [run_node(graph.node[0], x) for graph, x in zip(graphs, inputs, strict=True)]

    with jax.enable_x64():
        results = jax.jit(run, compiler_options={"xla_backend_optimization_level": 0})(inputs)
    for case, outputs in zip(cases, jax.device_get(results), strict=True):
        for actual, expected in zip(outputs, case.data_sets[0][1], strict=True):
            assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape), case.name
            # The tolerances of `onnx.backend.test.Runner`.
            rtol = max(case.rtol, 2**-6) if expected.dtype.name == "bfloat16" else case.rtol
            widened = (array.astype(np.float64) for array in (actual, expected))
            np.testing.assert_allclose(*widened, rtol, case.atol, err_msg=case.name)


def model_of(inputs, outputs=1, **attributes):
    names = [name if name in inputs else "" for name in INPUTS]
    names = names[: max(map(INPUTS.index, inputs)) + 1]
    node = helper.make_node("Attention", names, OUTPUTS[:outputs], **attributes)
    declared = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
        for name, x in inputs.items()
    ]
    results = [helper.make_tensor_value_info(x, onnx.TensorProto.FLOAT, None) for x in node.output]
    graph = helper.make_graph([node], "attention", declared, results)
    return helper.make_model_gen_version(graph, opset_imports=[helper.make_opsetid("", 24)])


def by_onnxruntime(model, inputs):
    session = onnxruntime.InferenceSession(
        model.SerializeToString(), providers=["CPUExecutionProvider"]
    )
    return session.run(None, inputs)


def normal(**shapes):
    """Exact in float16, so that both precisions see the same problem."""
    rng = np.random.default_rng(0)
    return {name: np.float32(np.float16(rng.standard_normal(x))) for name, x in shapes.items()}


def flat_with_a_past():
    past = {"past_key": (2, 2, 333, 64), "past_value": (2, 2, 333, 32), "attn_mask": (300, 633)}
    inputs = normal(Q=(2, 300, 256), K=(2, 300, 128), V=(2, 300, 64), **past)
    return inputs, {"outputs": 3, "q_num_heads": 4, "kv_num_heads": 2, "is_causal": 1}


def padded_cache():
    inputs = normal(Q=(2, 4, 290, 64), K=(2, 1, 900, 64), V=(2, 1, 900, 64))
    return inputs | {"nonpad_kv_seqlen": np.array([411, 890])}, {"is_causal": 1, "softcap": 2.0}


def flat_with_a_mask():
    inputs = normal(Q=(2, 520, 128), K=(2, 700, 128), V=(2, 700, 128), attn_mask=(2, 1, 520, 700))
    inputs["attn_mask"] = inputs["attn_mask"] > 0
    return inputs, {"q_num_heads": 2, "kv_num_heads": 2, "scale": 0.1}


def one_query_on_a_past():
    past = {"past_key": (2, 2, 2500, 64), "past_value": (2, 2, 2500, 64)}
    inputs = normal(Q=(2, 8, 1, 64), K=(2, 2, 1, 64), V=(2, 2, 1, 64), **past)
    return inputs, {"outputs": 3, "is_causal": 1, "scale": 0.5}


def windowed():
    inputs = normal(Q=(1, 2, 600, 64), K=(1, 2, 700, 64), V=(1, 2, 700, 64))
    return inputs, {"left_window_size": 200, "right_window_size": 30}


def with_the_window_as_a_mask(inputs, left_window_size, right_window_size):
    """For opset 24, which has no windows."""
    ahead = np.arange(inputs["K"].shape[2]) - np.arange(inputs["Q"].shape[2])[:, None]
    inputs = inputs | {"attn_mask": (-left_window_size <= ahead) & (ahead <= right_window_size)}
    return model_of(inputs), inputs


@on(XLA, HOPPER)
@pytest.mark.parametrize(
    "case", [flat_with_a_past, padded_cache, flat_with_a_mask, one_query_on_a_past, windowed]
)
def test_many_blocks_match_onnxruntime(backend, case):
    inputs, attributes = case()
    model = model_of(inputs, **attributes)
    peer = with_the_window_as_a_mask(inputs, **attributes) if case is windowed else (model, inputs)
    expected = by_onnxruntime(*peer)
    options, tolerance = {"implementation": backend.implementation, "precision": "highest"}, 1e-5
    if backend is HOPPER:
        # The kernels round to 2**-11 in float16, and no more than that in float32.
        options["precision"], tolerance = None, 2e-3
        dtype = np.float32 if case is windowed else np.float16
        inputs = {name: x.astype(dtype) if x.dtype.kind == "f" else x for name, x in inputs.items()}
    with backend.context():
        outputs = jax.device_get(run_node(model.graph.node[0], inputs, **options))
    for pair in zip(outputs, expected, strict=True):
        np.testing.assert_allclose(*pair, rtol=tolerance, atol=tolerance)


def test_mode_0_is_uncapped_and_value_may_have_its_own_dtype():
    query, key, value = normal(Q=(1, 1, 3, 4), K=(1, 1, 5, 4), V=(1, 1, 5, 2)).values()
    options = {"softcap": 0.5, "is_causal": 1, "return_scores": True, "precision": "highest"}
    outputs = rlx_jax.onnx.attention(query, key, np.float16(value), **options)
    np.testing.assert_allclose(outputs.qk_matmul_output, query @ key.mT / 2, atol=1e-6)
    np.testing.assert_allclose(outputs.Y[0, 0, 0], value[0, 0, 0], atol=1e-6)
    assert (outputs.Y.dtype, outputs.present_value.dtype) == (np.float32, np.float16)


HEADS, FLAT = np.ones((1, 2, 3, 4), np.float32), np.ones((1, 3, 8), np.float32)


def test_a_cache_is_not_copied_and_its_lengths_may_be_unsigned():
    cache = jax.device_put(HEADS)
    outputs = rlx_jax.onnx.attention(*[cache] * 3, nonpad_kv_seqlen=np.uint32([2]), is_causal=1)
    assert outputs.present_key is outputs.present_value is cache
    assert np.asarray(outputs.Y)[0, 0, :, 0].tolist() == [0, 1, 1]


def test_float64_softmax_without_x64_warns():
    with pytest.warns(UserWarning, match="jax_enable_x64"):
        run = functools.partial(rlx_jax.onnx.attention, softmax_precision=11)
        assert jax.eval_shape(run, HEADS, HEADS, HEADS).qk_matmul_output is None


@pytest.mark.parametrize(
    ("message", "array", "arguments"),
    [
        ("did you mean 'is_causal'", HEADS, {"causal": 1}),
        ("unexpected keyword argument 'sinks'", HEADS, {"sinks": 1}),
        ("need kv_num_heads", FLAT, {"q_num_heads": 2}),
        ("does not split into 3", FLAT, {"q_num_heads": 3, "kv_num_heads": 1}),
        ("contradicts", HEADS, {"q_num_heads": 3}),
        ("must all be", FLAT[0], {}),
        ("qk_matmul_output_mode must", HEADS, {"qk_matmul_output_mode": 4}),
        ("softmax_precision must", HEADS, {"softmax_precision": 7}),
        ("left_window_size must", HEADS, {"left_window_size": -2}),
        ("softcap must", HEADS, {"softcap": -1.0}),
        ("together", HEADS, {"past_key": HEADS}),
        ("past_value must", HEADS, {"past_key": HEADS, "past_value": FLAT}),
        ("as long as past_key", HEADS, {"past_key": HEADS, "past_value": HEADS[:, :, :2]}),
        ("drop it or", HEADS, {"past_key": HEADS, "past_value": HEADS, "nonpad_kv_seqlen": [1]}),
        ("the length of K", HEADS, {"nonpad_kv_seqlen": [4]}),
        ("does not broadcast", HEADS, {"attn_mask": np.ones((3, 4), bool)}),
    ],
)
def test_bad_input_names_its_cause(message, array, arguments):
    with pytest.raises((ValueError, TypeError), match=message):
        rlx_jax.onnx.attention(array, array, array, **arguments)
