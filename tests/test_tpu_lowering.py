"""What the TPU kernels can be held to without running: lowering, memory budgets and work."""

import functools
import itertools
import math

import jax
import numpy as np
import pytest

import rlx_jax
from benchmarks import tpu_work
from benchmarks.contenders import pass_function
from benchmarks.inputs import make_inputs
from benchmarks.workloads import load_workloads
from rlx_jax.backends.tpu import memory
from tests import test_conformance
from tests.support.calls import random_call
from tests.support.tpu import lower_for

slow = pytest.mark.tpu_suite
# As JAX names them, with their MiB of VMEM.
CHIPS = {"TPU v4": 16, "TPU v5 lite": 128, "TPU v5": 64, "TPU v6 lite": 128, "TPU7x": 64}
WORKLOADS = {name: each for group in load_workloads().values() for name, each in group.items()}


def array(*shape, dtype="bfloat16"):
    return jax.ShapeDtypeStruct(shape, dtype)


def workloads(*quick):
    marked = (pytest.param(name, marks=() if name in quick else slow) for name in WORKLOADS)
    return pytest.mark.parametrize("name", list(marked))


@pytest.mark.parametrize("chip", CHIPS)
def test_all_options_lower_by_default(chip):
    call = random_call(**test_conformance.OPTIONS["all_together"][1])
    function, arguments = call.function(None)
    text = lower_for(chip, function, *arguments).as_text()
    assert all(f"rlx_attention_{name}" in text for name in ("forward", "backward", "bias_gradient"))
    assert text.count("cost_estimate") == 3


@workloads("d128-16k-causal", "eeg-dino-1")
def test_workloads_lower(name):
    workload = WORKLOADS[name]
    inputs = jax.eval_shape(lambda: make_inputs(workload))
    lowered = lower_for("TPU v4", pass_function(workload, workload.passes[-1]), inputs)
    assert "rlx_attention_forward" in lowered.as_text()


def test_both_passes_lower_inside_shard_map():
    mesh = jax.sharding.AbstractMesh((2,), ("batch",), (jax.sharding.AxisType.Auto,))
    gradient = jax.grad(lambda x: rlx_jax.packed_attention(x, is_causal=True).sum())
    each = jax.shard_map(gradient, mesh=mesh, in_specs=jax.P("batch"), out_specs=jax.P("batch"))
    lowered = jax.jit(each).trace(array(2, 256, 3, 1, 128)).lower(lowering_platforms=("tpu",))
    assert lowered.as_text().count("@tpu_custom_call") == 2


def test_a_paged_step_lowers_with_64_bit_integers_enabled():
    with jax.enable_x64(True):
        cache = jax.eval_shape(lambda: rlx_jax.PagedKVCache.create(2, 999, 2, 128, "bfloat16"))
        lowered = lower_for("TPU v6 lite", rlx_jax.cached_attention, array(2, 1, 4, 128), cache)
    assert "rlx_attention_forward" in lowered.as_text()


@pytest.mark.parametrize("dim", [64, 128])
def test_packed_input_reaches_the_kernel_neither_sliced_nor_transposed(dim):
    text = lower_for("TPU v5", rlx_jax.packed_attention, array(2, 197, 3, 2, dim)).as_text()
    on_data = [line for line in text.splitlines() if "bf16" in line and "stablehlo." in line]
    assert {line.split("stablehlo.")[1].split()[0] for line in on_data} == {
        "reshape",
        "custom_call",
    }


def test_a_step_views_the_cache_as_it_is_stored():
    """`[..., heads * 128]` would be a copy of the whole pool."""
    cache = jax.eval_shape(lambda: rlx_jax.PagedKVCache.create(2, 256, 8, 128, "bfloat16"))
    text = lower_for("TPU v4", rlx_jax.cached_attention, array(2, 1, 8, 128), cache).as_text()
    assert "32x128x128xbf16" in text and "32x16x1024xbf16" not in text


@pytest.mark.parametrize(
    ("name", "mebibytes"), [*CHIPS.items(), ("TPU v5e", 128), ("TPU v5p", 64), ("TPU v99", 16)]
)
def test_explain_shows_the_budget(name, mebibytes):
    plan = rlx_jax.explain(*[array(1, 32768, 8, 256)] * 3, device=name)
    assert plan.implementation == "mosaic_tpu"
    assert str(plan).count(f"VMEM budget of {mebibytes * 3 // 4}") == 2


@workloads("d256-4k-causal", "t5-bias")
@pytest.mark.any_jax
def test_the_buffers_of_the_traced_kernels_fit_the_smallest_chip(name):
    """Lowering does not check VMEM, so the buffers are added up here, apart from the estimate."""
    workload = WORKLOADS[name]
    launches = tpu_work.workload_work(workload, workload.passes[-1], "TPU v4").launches
    assert len(launches) >= len(workload.passes)
    for launch, _ in launches:
        mapping, refs = launch.params["grid_mapping"], launch.params["jaxpr"].invars
        types = [ref.aval for ref in refs[mapping.num_index_operands :]]
        sizes = [memory.padded_bytes(each.shape, each.dtype.itemsize) for each in types]
        buffers = sum(sizes) + sum(sizes[: len(mapping.block_mappings)])  # Blocks have two.
        scores = 4 * math.prod(tpu_work.score_block(launch))
        limit = launch.params["compiler_params"].vmem_limit_bytes
        assert buffers + 4 * scores <= 12 * 2**20 <= limit < 16 * 2**20


@pytest.mark.any_jax
def test_the_smallest_chip_takes_all_usual_heads():
    sizes = itertools.product((32, 80, 256), (1, 8, 32), ("bfloat16", "float32"))
    for dim, kv_heads, dtype in sizes:
        query, key = (array(2, 131072, heads, dim, dtype=dtype) for heads in (32, kv_heads))
        plan = rlx_jax.explain(query, key, key, device="TPU v4")
        assert plan.implementation == "mosaic_tpu", str(plan)
        taken = [float(line.split(", ")[-1].split()[0]) for line in plan.tiles.splitlines()]
        assert max(taken) <= 12, str(plan)
        assert dim == 80 or "to BHSD" not in str(plan)


@pytest.mark.parametrize(
    ("shape", "dtype", "device", "why"),
    [
        ((1, 8, 1, 320), "bfloat16", "TPU v5e", "head sizes up to 256"),
        ((1, 8, 1, 64), "bfloat16", "TPU v3", "from v4 on"),
        ((1, 8, 1, 64), "bfloat16", "cpu", "needs a TPU"),
        ((65536, 8, 1, 64), "bfloat16", "TPU v5e", "scalar memory"),
    ],
)
def test_refusals(shape, dtype, device, why):
    x, lengths = array(*shape, dtype=dtype), array(shape[0], dtype="int32")
    plan = rlx_jax.explain(x, x, x, key_value_seq_lengths=lengths, device=device)
    assert plan.implementation == "xla" and why in plan.passed_over["mosaic_tpu"]


@pytest.mark.parametrize(
    ("heads", "dim", "dtype", "page_size", "why"),
    [
        (2, 128, "bfloat16", 24, "multiples of 16"),
        (127, 250, "float32", 16, "smallest tile is too large"),
    ],
)
def test_refused_pages(heads, dim, dtype, page_size, why):
    create = functools.partial(rlx_jax.PagedKVCache.create, 1, 999, heads, dim, dtype, page_size)
    attend = functools.partial(rlx_jax.cached_attention, implementation="mosaic_tpu")
    with pytest.raises(ValueError, match=why):
        lower_for("TPU v4", attend, array(1, 1, heads, dim, dtype=dtype), jax.eval_shape(create))


def test_a_float16_pool_is_copied_only_when_the_kernel_is_named():
    cache = jax.eval_shape(lambda: rlx_jax.PagedKVCache.create(1, 48, 1, 64, "float16"))
    arguments = (array(1, 1, 1, 64, dtype="float16"), cache)
    named = functools.partial(rlx_jax.cached_attention, implementation="mosaic_tpu")
    assert "tpu_custom_call" in lower_for("TPU v4", named, *arguments).as_text()
    with pytest.warns(UserWarning, match="copy a whole pool"):
        lower_for("TPU v4", rlx_jax.cached_attention, *arguments)


HOLES = np.array([[1, 0, 0, 1], [0, 0, 0, 0], [0, 1, 0, 0], [1, 0, 1, 1]], bool)


@pytest.mark.parametrize(
    ("options", "matmuls", "copies", "query_copies"),
    [
        ({}, 16, 16, 4),
        # The second row starts on the block that the first ends on.
        ({"is_causal": True}, 10, 9, 4),
        ({"is_causal": True, "query_offset": -1024}, 3, 2, 2),
        ({"key_value_seq_lengths": [513], "query_seq_lengths": [1025]}, 6, 6, 3),
        ({"segment_ids": np.arange(2048)[None] // 1024}, 8, 8, 4),
        ({"segment_ids": np.arange(2048)[None] // 512 % 2}, 8, 8, 4),
        ({"mask": HOLES.repeat(512, 0).repeat(512, 1)}, 6, 6, 3),
    ],
)
@pytest.mark.any_jax
def test_a_masked_block_costs_neither_a_copy_nor_a_matmul(options, matmuls, copies, query_copies):
    attend = functools.partial(rlx_jax.dot_product_attention, **options)
    work = tpu_work.count(attend, *[array(1, 2048, 1, 128)] * 3)
    ((launch, copies_of_each),) = work.launches
    assert work.flops == matmuls * 4 * 512 * 512 * 128
    assert copies_of_each[:3] == [query_copies, copies, copies]
    assert launch.params["cost_estimate"].flops >= work.flops


@pytest.mark.parametrize(
    "chip", ["TPU v4", *(pytest.param(x, marks=slow) for x in ("TPU v5e", "TPU v5p"))]
)
@workloads("dit-xl", "small-pages-16")
def test_no_more_work_than_splash(name, chip):
    """A v6e has the VMEM of a v5e, and a 7x that of a v5p."""
    workload = WORKLOADS[name]
    for pass_name in workload.passes:
        ours, splash = tpu_work.compare(workload, pass_name, chip)
        assert ours.flops >= workload.flops(pass_name)
        assert splash is None or (ours.flops <= splash.flops and ours.bytes <= splash.bytes)
