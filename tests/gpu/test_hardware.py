"""What only a real GPU shows: grid limits, 32-bit offsets, repeatability and extra kernels."""

import math
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import rlx_jax
from tests.support.accuracy import answers, assert_accurate
from tests.support.calls import normal, random_call

pytestmark = pytest.mark.gpu


def check_as_last_rows(call, batch):
    """Puts `call` at the end of a batch of zeros, which never leaves the device."""
    function, arguments = call.function("mosaic_gpu")
    rows = len(call.query)

    def grow(array):
        return jnp.pad(array, [(batch - rows, 0)] + [(0, 0)] * (array.ndim - 1))

    @jax.jit
    def last_rows(arguments):
        results = function(*lax.optimization_barrier(jax.tree.map(grow, arguments)))
        return jax.tree.map(lambda array: array[-rows:], lax.optimization_barrier(results))

    assert_accurate(call.named(last_rows(arguments)), call)


def test_batch_above_the_grid_limit():
    check_as_last_rows(random_call(4, batch=8, heads=8, return_residual=True), batch=65_536)


def test_more_than_2_to_the_31_elements():
    # One test, so that parallel workers do not hold the memory for both at once.
    for queries, keys in [(10_496, 72), (72, 10_496)]:
        assert 400 * max(queries, keys) * 4 * 128 > 2**31
        check_as_last_rows(random_call(queries, keys, batch=1, heads=4, dim=128), batch=400)


@pytest.mark.parametrize(
    "arguments",
    [{"kv_heads": 4}, {"kv_heads": 1, "dim": 128, "is_causal": True}],
    ids=["full", "grouped_causal"],
)
def test_reproducible_grad_is_bitwise_repeatable(arguments):
    call = random_call(1000, heads=4, reproducible_grad=True, **arguments).repeated(8)
    function, arguments = call.function("mosaic_gpu")
    function, arguments = jax.jit(function), jax.device_put(arguments)
    first = call.named(function(*arguments))
    for attempt in range(30):
        for name, array in call.named(function(*arguments)).items():
            changed = np.count_nonzero(array.view(np.uint16) != first[name].view(np.uint16))
            assert not changed, f"{changed} elements of {name} changed in run {attempt}"


def instructions(function, *arguments):
    """The (opcode, number of elements) of each array that the compiled program makes."""
    text = jax.jit(function).lower(*arguments).compile().as_text()
    assert "mosaic_gpu" in text
    text = text[text.index("ENTRY") :]  # What happens inside a fusion never reaches memory.
    return [
        (opcode, math.prod(map(int, re.findall(r"\d+", shape))))
        for shape, opcode in re.findall(r"= \w+\[([\d,]*)\]\S* ([\w-]+)\(", text)
    ]


@pytest.mark.parametrize(
    ("shapes", "options"),
    [
        ([(8, 197, 3, 12, 64)], {}),
        ([(32, 1000, 8, 128)] + [(32, 1000, 2, 128)] * 2, {"is_causal": True}),
        ([(2, 8, 577, 64)] * 3, {"layout": "BHSD"}),
    ],
    ids=["packed", "BSHD", "BHSD"],
)
def test_nothing_is_copied_around_the_kernels(shapes, options):
    arrays = [jax.ShapeDtypeStruct(shape, jnp.bfloat16) for shape in shapes]
    attention = rlx_jax.packed_attention if len(arrays) == 1 else rlx_jax.dot_product_attention

    def forward(arrays):
        return attention(*arrays, **options)

    def backward(arrays, d_output):
        return jax.vjp(forward, arrays)[1](d_output)

    free = {"parameter", "constant", "bitcast", "get-tuple-element", "custom-call"}
    # A few words, such as a tile counter, are no copy.
    assert [x for x in instructions(forward, arrays) if x[0] not in free and x[1] > 256] == []
    # The backward pass may clear and convert a float32 dQ, and rearrange per-row statistics.
    d_output = jax.eval_shape(forward, arrays)
    made = instructions(backward, arrays, d_output)
    large = [x for x in made if x[0] not in free and x[1] >= d_output.size / 4]
    assert len(large) <= (0 if len(arrays) == 1 else 2)


def test_a_bias_gradient_summed_over_parts_of_the_value_is_rounded_once():
    call = random_call(200, dim=256, dtype="float32", bias=normal("QK", "bfloat16"))
    assert any("parts of the value" in copy for copy in call.explain(device="H100").copies)
    results = call.run("mosaic_gpu", 1)
    rounded = answers(call)[0].arrays["d_bias"].astype(jnp.bfloat16)
    assert np.mean(results["d_bias"][0] == rounded) > 0.95
