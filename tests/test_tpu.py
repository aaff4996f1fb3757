"""The TPU kernels in the interpreter. `--tpu-suite` runs every conformance case on them."""

import dataclasses
import functools
import random
from unittest import mock

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

import rlx_jax
from benchmarks.contenders import pass_function
from benchmarks.inputs import make_inputs
from benchmarks.workloads import Workload
from rlx_jax.backends.tpu import memory
from rlx_jax.devices import Device
from tests import test_conformance, test_sweep
from tests.support.backends import TPU
from tests.support.calls import normal, patches, random_call, with_offsets
from tests.support.tpu import CHIP, interpret_tpu, interpret_tpu_in_small_tiles

slow = pytest.mark.tpu_suite
IN_FULL_TILES = dataclasses.replace(TPU, context=interpret_tpu)


def draw(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype(np.float32)


def assert_like_reference(function, *arguments):
    """`function` takes the implementation as a keyword, and float32 arrays."""
    expected = jax.jit(functools.partial(function, implementation="reference"))(*arguments)
    with interpret_tpu_in_small_tiles():
        actual = jax.jit(functools.partial(function, implementation="mosaic_tpu"))(*arguments)
        chex.assert_tree_all_finite(actual)
        chex.assert_trees_all_close(actual, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.any_jax
def test_all_options_together():
    TPU.check(random_call(**test_conformance.OPTIONS["all_together"][1]))


@pytest.mark.any_jax
def test_packed_heads_that_end_inside_a_register():
    IN_FULL_TILES.check(random_call(191, batch=1, dim=25, dtype="float32", storage="packed"))


@pytest.mark.any_jax
def test_packed_groups_read_at_an_offset_and_nan_past_the_lengths():
    lengths = {"query_seq_lengths": [130, 0], "key_value_seq_lengths": [140, 7]}
    call = random_call(150, kv_heads=1, dim=128, storage="packed grouped", **lengths)
    call.query[0, 130:] = call.query[1] = call.d_output[0, 130:] = call.d_output[1] = np.nan
    for array in (call.key, call.value):
        array[0, 140:] = array[1, 7:] = np.nan
    TPU.check(with_offsets(call))


@pytest.mark.any_jax
def test_heads_too_many_for_one_block_are_transposed():
    call = random_call(70, batch=1, heads=6, kv_heads=2, dim=200, storage="packed grouped")
    small = dataclasses.replace(memory.chip(Device("tpu", CHIP)), vmem_capacity_bytes=4 * 2**20)
    with mock.patch.object(memory, "chip", return_value=small):
        assert "to BHSD" in str(call.explain(device=CHIP))
        IN_FULL_TILES.check(with_offsets(call))


@pytest.mark.any_jax
def test_a_mask_with_holes_and_empty_blocks():
    blocks = np.array([[1, 0, 0, 1], [0, 0, 0, 0], [0, 1, 0, 1]], bool)
    TPU.check(
        random_call(
            300, 500, batch=1, heads=1, mask=blocks.repeat(128, 0).repeat(128, 1)[:300, :500]
        )
    )


@slow
def test_segment_ids_that_leave_holes_beside_a_mask():
    ids = np.array([[7, 3, 7, 3, 7], [1, 1, 2, 1, 2]], np.int32).repeat(128, 1)[:, :600]
    TPU.check(random_call(600, heads=1, segment_ids=ids, mask=patches("11QK")))


@pytest.mark.any_jax
def test_ragged_sequences_of_unequal_lengths():
    offsets = np.array([0, 0, 140, 150]), np.array([0, 20, 170, 250])
    arrays = [draw(160, 1, 16), draw(256, 1, 16, seed=1), draw(256, 1, 16, seed=2)]
    arrays[0][150:] = arrays[1][250:] = arrays[2][250:] = np.nan

    def both_passes(arrays, offsets, **options):
        options |= {"is_causal": True, "alibi_slopes": np.float32([0.02])}
        attend = lambda arrays: rlx_jax.ragged_attention(*arrays, *offsets, **options)  # noqa: E731
        output, pull_back = jax.vjp(attend, arrays)
        return output, pull_back(output)

    assert_like_reference(both_passes, arrays, offsets)


@pytest.mark.parametrize(
    ("page_size", "queries", "dim"),
    [
        (None, 1, 64),
        # Few queries read heads of 128 as they are stored.
        pytest.param(48, 3, 128, marks=pytest.mark.any_jax),
        *(pytest.param(*x, marks=slow) for x in [(None, 1, 128), (16, 1, 64), (256, 140, 128)]),
    ],
)
def test_caches(page_size, queries, dim):
    lengths, capacity = np.array([700, 141]), 768
    key, value = (draw(2, capacity, 2, dim, seed=seed) for seed in (1, 2))
    for row, length in enumerate(lengths):
        key[row, length:] = value[row, length:] = np.nan
    cache = rlx_jax.KVCache.from_arrays(key, value, lengths)
    if page_size:
        table = np.random.default_rng(0).permutation(2 * capacity // page_size)
        pools = (x.reshape(-1, page_size, 2, dim)[table.argsort()] for x in (key, value))
        cache = rlx_jax.PagedKVCache.from_arrays(*pools, table.reshape(2, -1), lengths)
    attend = functools.partial(rlx_jax.cached_attention, local_window_size=(400, 0))
    assert_like_reference(attend, draw(2, queries, 4, dim), cache)


@pytest.mark.any_jax
def test_a_bias_gradient_for_each_instance_of_a_vmap():
    """The batch then has two axes, and the gradient sums over one of them."""

    def gradients(x, biases, **options):
        def loss(bias):
            return jnp.sin(rlx_jax.dot_product_attention(x, x, x, bias, **options)).sum()

        return jax.vmap(jax.grad(loss))(biases)

    assert_like_reference(gradients, draw(2, 40, 1, 8), draw(3, 40, 40, seed=1))


@pytest.mark.parametrize(
    "fields",
    [
        {"causal": True, "softcap": 5.0, "documents": (100, 156)},
        pytest.param({"heads": 4, "kv_heads": 2, "window": 70, "v_dim": 128}, marks=slow),
        pytest.param({"lengths": (150, 150), "packed": True}, marks=slow),
    ],
)
def test_agrees_with_splash(fields):
    sizes = {"batch": 1, "q_len": 256, "heads": 1, "head_dim": 64, "dtype": "float32"}
    workload = Workload(**sizes | fields)
    inputs = jax.jit(lambda: make_inputs(workload))()
    unpadded = (inputs.indices.key_start < inputs.indices.key_end)[:, :, None, None]
    results = []
    # Splash keeps its scratch in outputs, which two cores would share.
    with interpret_tpu(cores=1):
        for contender, options in (("rlx_jax", {"implementation": "mosaic_tpu"}), ("splash", {})):
            output, gradients = jax.jit(pass_function(workload, "train", contender, **options))(
                inputs
            )
            results.append(jax.device_get((output * unpadded, gradients)))
    chex.assert_tree_all_finite(results)
    chex.assert_trees_all_close(*results, rtol=1e-4, atol=1e-4)


def test_the_interpreter_catches_a_race():
    def kernel(output):
        output[...] = jnp.ones(output.shape)

    def both_cores_write_one_block():
        return pl.pallas_call(
            kernel,
            jax.ShapeDtypeStruct((8, 128), jnp.float32),
            grid=(2,),
            compiler_params=pltpu.CompilerParams(dimension_semantics=["parallel"]),
        )()

    with pytest.raises(Exception, match=r"(?i)race"), interpret_tpu():
        jax.jit(both_cores_write_one_block)().block_until_ready()


@slow
def test_query_blocks_without_work_at_both_ends_of_each_launch():
    options = {"query_offset": [-300, 90], "query_seq_lengths": [519, 260], "bias": normal("11QK")}
    TPU.check(random_call(520, 400, heads=1, local_window_size=(60, 3), **options))


@slow
@pytest.mark.parametrize(("dim", "value_dim"), [(72, 200), (64, 32)])
def test_heads_that_straddle_or_leave_part_of_a_run_of_lanes(dim, value_dim):
    TPU.check(random_call(130, 270, batch=1, heads=3, dim=dim, value_dim=value_dim))


@slow
@pytest.mark.parametrize("axes", ["1H1K", "B1Q1", "1111"])
def test_bias_gradient_along_any_broadcast(axes):
    TPU.check(random_call(140, heads=2, dim=128, bias=normal(axes), return_residual=True))


@slow
@pytest.mark.parametrize("seed", range(8))
def test_random_call_in_full_tiles(seed):
    rng = random.Random(seed)
    shape = test_sweep.random_shape(rng, longest=1100)
    IN_FULL_TILES.check(random_call(**shape, **test_sweep.random_options(rng, shape), seed=seed))
