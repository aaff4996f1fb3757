"""Our TPU kernels lower to only those Mosaic operations that JAX's own TPU kernels lower to."""

import functools
import re
from unittest import mock

import jax
import numpy as np
import pytest
from jax._src.pallas.mosaic import lowering
from jax.experimental.pallas.ops.tpu import megablox, ragged_paged_attention
from jax.experimental.pallas.ops.tpu import splash_attention as splash
from jax.experimental.pallas.ops.tpu.paged_attention import paged_attention, quantization_utils
from jax.experimental.pallas.ops.tpu.random import philox
from jaxlib.mlir import ir

import rlx_jax
from rlx_jax.backends.tpu.spelling import respelt
from rlx_jax.core import dropout
from tests import test_conformance
from tests.support.calls import booleans, normal, random_call
from tests.support.tpu import lower_for

slow = pytest.mark.tpu_suite
ALL_OPTIONS = test_conformance.OPTIONS["all_together"][1]
# Theirs convert narrower integers, and join float32 along the other axis.
BY_NAME_ALONE = ("arith.sitofp", "tpu.concatenate")


def array(*shape, dtype="bfloat16"):
    return jax.ShapeDtypeStruct(shape, dtype)


def operations(function, *arguments):
    """Each with its comparison, precision or axes, and the types that it takes and gives."""
    found, lower = set(), lowering.lower_jaxpr_to_pipelined_module

    def types(values):
        shapeless = (re.sub(r"<(\d+x)*(\w+).*", r" \2", str(value.type)) for value in values)
        return dict.fromkeys(shapeless)

    def visit(operation):
        names = ("predicate", "precision", "kind", "dimension", "reduction_dims", "permutation")
        details = [str(operation.attributes[x]) for x in names if x in operation.attributes]
        sides = (*types(operation.operands), "->", *types(operation.results))
        if operation.name in BY_NAME_ALONE:
            found.add(operation.name)
        elif not operation.name.startswith(("func.", "arith.constant")):
            found.add(" ".join([operation.name, *details, *sides]))
        return ir.WalkResult.ADVANCE

    def recorded(*arguments, **keywords):
        module = lower(*arguments, **keywords)
        module.operation.walk(visit)
        return module

    with mock.patch.object(lowering, "lower_jaxpr_to_pipelined_module", recorded):
        lower_for("TPU v5", function, *arguments)
    assert found
    return found


def splash_operations(mask, dtype):
    blocks = splash.BlockSizes(*[256] * 8)
    kernel = splash.make_splash_mha_single_device(
        splash.MultiHeadMask([mask]), block_sizes=blocks, attn_logits_soft_cap=3.0
    )

    def loss(qkv, sinks, ids):
        return kernel(*qkv, splash.SegmentIds(ids, ids), sinks).sum()

    qkv = [array(1, 256, 64, dtype=dtype)] * 3
    return operations(jax.grad(loss), qkv, array(1, dtype="float32"), array(256, dtype="int32"))


@functools.cache
def precedent():
    integers = functools.partial(array, dtype="int32")
    found = splash_operations(splash.LocalMask((256, 256), (9, 9), 0), "bfloat16")
    with jax.default_matmul_precision("float32"):
        found |= splash_operations(splash.NumpyMask(np.tri(256, dtype=bool)), "float32")
    pages = quantization_utils.QuantizedTensor(
        array(1, 8, 16, 128, dtype="int8"), array(1, 8, 16, 1, dtype="float32")
    )
    paged = functools.partial(paged_attention, pages_per_compute_block=8)
    found |= operations(paged, array(1, 8, 128), pages, pages, integers(1), integers(1, 8))
    ragged = functools.partial(
        ragged_paged_attention.ragged_paged_attention,
        num_kv_pages_per_block=8,
        num_queries_per_block=16,
    )
    data = (array(*shape, dtype="float32") for shape in [(16, 4, 128), (8, 16, 4, 128)])
    found |= operations(ragged, *data, integers(1), integers(1, 8), integers(2), integers(1))
    # Its blocks of 128 are longer than this array, as ours may be.
    grouped = jax.grad(lambda *arrays: megablox.gmm(*arrays).sum(), (0, 1))
    found |= operations(grouped, array(128, 100), array(2, 100, 100), integers(2))
    bits = functools.partial(philox.philox_4x32_count, shape=(256, 256))
    return found | operations(bits, array(2, dtype="uint32"))


def assert_precedented(function, *arguments):
    new = operations(function, *arguments) - precedent()
    assert not new, sorted(new)


@pytest.mark.parametrize(
    "arguments",
    [
        ALL_OPTIONS,
        pytest.param(ALL_OPTIONS | {"dtype": "float32"}, marks=slow),
        pytest.param({"queries": 191, "dim": 25, "storage": "packed"}, marks=slow),
        pytest.param({"bias": normal("11Q1", "bfloat16"), "storage": "BHSD"}, marks=slow),
        pytest.param(
            {"queries": 1, "keys": 700, "kv_heads": 1, "return_residual": True}
            | {"bias": normal("B11K"), "mask": booleans("B11K")},
            marks=slow,
        ),
    ],
)
def test_both_passes(arguments):
    function, arguments = random_call(**arguments).function(None)
    assert_precedented(function, *arguments)


@pytest.mark.parametrize("dim", [pytest.param(64, marks=slow), 128])
def test_a_paged_step(dim):
    cache = jax.eval_shape(lambda: rlx_jax.PagedKVCache.create(2, 99, 2, dim, "bfloat16"))
    assert_precedented(rlx_jax.cached_attention, array(2, 1, 4, dim), cache)


@pytest.mark.parametrize("rate", [0.1, 0.9])
def test_respelling_keeps_an_unsigned_comparison(rate):
    hashes = np.random.default_rng(0).integers(2**32, size=(2, 1000), dtype=np.uint32)
    actual = jax.jit(lambda a, b: respelt(dropout.kept, a, b, rate))(*hashes)
    np.testing.assert_array_equal(actual, dropout.kept(*hashes, rate))
