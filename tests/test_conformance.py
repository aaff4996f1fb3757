"""Every backend gives the oracle's output, residual and gradients, within the accuracy rule."""

import itertools

import jax
import pytest

import rlx_jax
from tests.support.backends import (
    EVERY,
    HOPPER,
    INTERPRETER,
    TILED,
    USUAL,
    XLA,
    XLA_ON_GPU,
    case,
    each_case,
)
from tests.support.calls import booleans, normal, patches, random_call, segments, slopes, traced

CAUSAL = {"is_causal": True}
RESIDUAL = {"return_residual": True}
REPRODUCIBLE = {"reproducible_grad": True}

# The dense reference has no tiles, and the row-wise path does not care about head sizes.
SHAPES = {
    "length_1": case(*TILED, queries=1, heads=8, **CAUSAL),
    "length_8": case(HOPPER, queries=8, heads=8, dim=32, **RESIDUAL),
    "length_63": case(HOPPER, queries=63, dim=128, **CAUSAL),
    "windows": case(HOPPER, storage="packed", queries=49, batch=70, dim=32, bias=normal("HQK")),
    "windows_of_64": case(HOPPER, queries=64, dim=72, bias=normal("QK", "bfloat16"), **CAUSAL),
    "windows_float32": case(
        HOPPER, queries=42, keys=30, dim=8, dtype="float32", bias=normal("B1QK")
    ),
    "windows_with_options": case(
        HOPPER,
        INTERPRETER,
        queries=20,
        keys=33,
        batch=3,
        dim=24,
        value_dim=40,
        bias=normal("HQK"),
        mask=booleans("B1QK"),
        query_seq_lengths=[20, 0, 7],
        key_value_seq_lengths=[5, 33, 30],
        softcap=4.0,
        sinks=normal("H"),
        dropout_rate=0.2,
        **RESIDUAL,
    ),
    "length_197": case(*EVERY, queries=197, batch=1),
    "length_577_causal": case(*TILED, queries=577, batch=1, heads=3, **CAUSAL, **RESIDUAL),
    "length_1000": case(HOPPER, queries=1000, batch=1, heads=3, dtype="float16"),
    "whole_tiles": case(HOPPER, queries=768, batch=1, heads=3, dim=128),
    "one_query": case(*TILED, queries=1, keys=577, heads=8, kv_heads=2, dim=128),
    "more_queries_causal": case(*TILED, queries=577, keys=197, **CAUSAL),
    "more_keys_causal": case(HOPPER, queries=197, keys=577, dim=128, **CAUSAL),
    "head_25": case(*TILED, queries=63, dim=25),
    "head_32": case(HOPPER, queries=577, dim=32, **CAUSAL),
    "head_40": case(HOPPER, queries=577, keys=77, dim=40, dtype="float16"),
    "head_72": case(HOPPER, queries=256, dim=72, **RESIDUAL),
    "head_80": case(HOPPER, queries=577, dim=80, **CAUSAL),
    "head_96": case(HOPPER, queries=450, dim=96),
    "head_128_causal": case(HOPPER, queries=1000, batch=1, heads=4, kv_heads=2, dim=128, **CAUSAL),
    "head_192_value_128": case(*TILED, queries=330, dim=192, value_dim=128, **CAUSAL),
    "head_64_value_128": case(HOPPER, queries=197, value_dim=128),
    "head_256": case(HOPPER, queries=197, dim=256, **RESIDUAL),
    "head_256_causal": case(HOPPER, queries=577, kv_heads=1, dim=256, dtype="float16", **CAUSAL),
    "head_320": case(XLA, XLA_ON_GPU, queries=63, dim=320, **CAUSAL),
    "grouped": case(
        *EVERY, queries=260, batch=1, heads=4, kv_heads=2, dim=128, **CAUSAL, **RESIDUAL
    ),
    "one_key_head": case(HOPPER, queries=330, heads=7, kv_heads=1),
}

STORAGE = {
    "BHSD": case(storage="BHSD", heads=4, kv_heads=2, keys=330, **RESIDUAL),
    "BHSD_inferred": case(*TILED, storage="BHSD inferred", queries=63, dim=128, **CAUSAL),
    "flat": case(*TILED, storage="flat", queries=63, heads=4, kv_heads=2, value_dim=32, **RESIDUAL),
    "unbatched": case(*TILED, storage="unbatched", queries=63, **RESIDUAL),
    "unbatched_flat": case(*TILED, storage="unbatched flat", queries=63),
    "packed": case(*EVERY, storage="packed", queries=197, batch=1, dtype="float16", **RESIDUAL),
    "packed_flat": case(*TILED, storage="packed flat", queries=330, dim=72, **CAUSAL),
    "packed_grouped": case(storage="packed grouped", heads=6, kv_heads=2, dim=128, **CAUSAL),
    "packed_head_25": case(
        INTERPRETER, storage="packed", queries=70, batch=1, dim=25, dtype="float32"
    ),
    "packed_long": case(HOPPER, storage="packed", queries=1000, batch=1, heads=3),
}

DTYPES = {
    "float32": case(*USUAL, XLA_ON_GPU, dtype="float32", **CAUSAL, **RESIDUAL),
    "float32_packed_head_25": case(
        *TILED, storage="packed", queries=191, heads=8, dim=25, dtype="float32"
    ),
    "float32_head_128": case(HOPPER, queries=330, dim=128, dtype="float32", **CAUSAL),
    "float32_head_256": case(HOPPER, storage="packed", dim=256, dtype="float32", **RESIDUAL),
    "float32_one_key": case(HOPPER, queries=40, keys=1, dim=25, dtype="float32"),
    "float32_one_key_head_128": case(HOPPER, queries=200, keys=1, dim=128, dtype="float32"),
    "float32_sharp": case(HOPPER, dtype="float32", magnitude=30),
    "float32_highest": case(*USUAL, XLA_ON_GPU, dtype="float32", precision="highest", **RESIDUAL),
    "float64": case(
        dtype="float64",
        bias=normal("HQK", "float64"),
        sinks=normal("H", "float64"),
        scale=traced(0.1, "float64"),
        softcap=3.0,
        **CAUSAL,
        **RESIDUAL,
    ),
}

LONG = {"queries": 450}
OPTIONS = {
    "negative_scale": case(scale=-0.3, **CAUSAL, **RESIDUAL),
    "zero_scale": case(scale=0.0, **CAUSAL, **RESIDUAL),
    "traced_scale": case(scale=traced(-0.2), **CAUSAL),
    "window": case(queries=700, batch=1, local_window_size=(210, 30), **RESIDUAL),
    "window_open_to_the_right": case(
        *TILED, **LONG, local_window_size=(70, None), query_offset=100
    ),
    "narrow_window": case(HOPPER, queries=700, kv_heads=1, local_window_size=(128, 0)),
    "narrow_window_head_128": case(HOPPER, queries=330, dim=128, local_window_size=40),
    "lengths": case(
        **LONG,
        batch=4,
        query_seq_lengths=[450, 193, 0, 64],
        key_value_seq_lengths=[1, 449, 200, 0],
        **RESIDUAL,
    ),
    "lengths_with_a_head_that_fills_the_chip": case(
        HOPPER, queries=512, batch=4, query_seq_lengths=[512, 65, 0, 300], **RESIDUAL
    ),
    "lengths_with_a_grouped_head_on_chip": case(
        HOPPER, INTERPRETER, queries=256, keys=100, kv_heads=1, query_seq_lengths=[65, 0]
    ),
    "negative_offset": case(**LONG, query_offset=-200, **CAUSAL, **RESIDUAL),
    "traced_offsets": case(
        keys=577, batch=4, query_offset=[377, 0, -70, 900], local_window_size=250, **CAUSAL
    ),
    "documents": case(*TILED, queries=700, segment_ids=segments(4), **CAUSAL),
    "scattered_segments": case(keys=330, segment_ids=segments(3, scattered=True, pair=True)),
    "mask": case(keys=333, mask=booleans("BHQK")),
    "mask_with_holes": case(
        *TILED, INTERPRETER, queries=384, keys=640, batch=1, kv_heads=1, mask=patches("QK")
    ),
    "mask_with_holes_for_each_head": case(
        HOPPER, queries=1100, heads=4, kv_heads=2, dim=128, mask=patches("BHQK", 256), **CAUSAL
    ),
    "mask_with_holes_and_options": case(
        HOPPER,
        queries=1000,
        kv_heads=1,
        mask=patches("B1QK", 256),
        bias=normal("BHQK", "bfloat16"),
        key_value_seq_lengths=[1000, 700],
        dropout_rate=0.1,
        reproducible_grad=True,
    ),
    "key_mask_with_holes": case(HOPPER, queries=900, dtype="float32", mask=patches("B11K")),
    "bias": case(keys=333, bias=normal("BHQK", "bfloat16"), **RESIDUAL),
    "bias_for_each_key": case(*TILED, **LONG, bias=normal("B11K"), **CAUSAL),
    "bias_for_each_key_head_136": case(
        HOPPER, INTERPRETER, queries=70, batch=1, heads=1, dim=136, bias=normal("K")
    ),
    "bias_for_each_query": case(bias=normal("Q1"), **RESIDUAL),
    "bias_for_each_query_with_sinks": case(
        *TILED, bias=normal("BHQ1"), sinks=normal("H"), **RESIDUAL
    ),
    "bias_shared_by_the_batch": case(HOPPER, queries=456, bias=normal("HQK", "bfloat16")),
    "float32_bias_head_256": case(HOPPER, dim=256, bias=normal("QK"), **CAUSAL),
    "softcap": case(**LONG, softcap=5.0, magnitude=2.0, dim=128, **CAUSAL),
    "alibi": case(keys=450, heads=4, kv_heads=2, alibi_slopes=slopes(), query_offset=120),
    "sinks": case(**LONG, heads=4, sinks=normal("H"), query_offset=-5, **CAUSAL, **RESIDUAL),
    "dropout": case(**LONG, heads=4, kv_heads=2, dropout_rate=0.3, **RESIDUAL),
    "dropout_of_everything": case(*TILED, queries=63, dropout_rate=1.0, **RESIDUAL),
    "reproducible_grad": case(*TILED, queries=577, kv_heads=1, reproducible_grad=True),
    "reproducible_shared_bias": case(
        HOPPER, INTERPRETER, queries=140, batch=2, bias=normal("QK"), **REPRODUCIBLE, **CAUSAL
    ),
    "reproducible_bias_of_grouped_heads": case(
        HOPPER, queries=700, heads=4, kv_heads=2, dim=128, bias=normal("B1QK"), **REPRODUCIBLE
    ),
    "reproducible_bias_for_each_key_and_slopes": case(
        HOPPER, queries=330, dim=256, bias=normal("K"), alibi_slopes=slopes(), **REPRODUCIBLE
    ),
    "all_together": case(
        *EVERY,
        XLA_ON_GPU,
        keys=260,
        kv_heads=1,
        storage="BHSD",
        bias=normal("HQK"),
        mask=booleans("B1QK"),
        scale=traced(0.2),
        local_window_size=(150, 9),
        query_seq_lengths=[200, 130],
        key_value_seq_lengths=[250, 260],
        query_offset=[60, -3],
        segment_ids=segments(2, pair=True),
        softcap=8.0,
        sinks=normal("H"),
        alibi_slopes=slopes(),
        dropout_rate=0.1,
        **CAUSAL,
        **RESIDUAL,
    ),
}

# The batch is not repeated, so that the keys, or going backward the queries, are split.
FEW_QUERIES = {
    "one_query": case(HOPPER, queries=1, keys=3000, heads=8, kv_heads=2, dim=128, **RESIDUAL),
    "one_key_head": case(HOPPER, queries=2, keys=1100, heads=71, kv_heads=1, storage="BHSD"),
    "several_blocks_of_queries": case(
        HOPPER, queries=21, keys=2100, heads=7, kv_heads=1, dim=256, query_offset=2079, **CAUSAL
    ),
    "many_splits": case(HOPPER, queries=1, keys=9000, batch=1, heads=8, kv_heads=1, dim=256),
    "many_splits_with_empty_rows": case(
        HOPPER,
        queries=2,
        keys=9000,
        kv_heads=1,
        query_seq_lengths=[1, 2],
        key_value_seq_lengths=[8000, 0],
    ),
    "long_mask": case(HOPPER, queries=2, keys=20000, batch=1, kv_heads=1, mask=patches("QK", 256)),
    "float32_head_25": case(HOPPER, queries=3, keys=1500, heads=4, dim=25, dtype="float32"),
    "bias_for_each_query": case(
        HOPPER, queries=5, keys=2000, kv_heads=1, bias=normal("HQ1"), sinks=normal("H"), **RESIDUAL
    ),
    "all_together": case(
        HOPPER,
        INTERPRETER,
        queries=3,
        keys=1100,
        batch=1,
        heads=3,
        kv_heads=1,
        dim=32,
        bias=normal("HQK"),
        mask=patches("BHQK"),
        local_window_size=(1000, 0),
        query_seq_lengths=[2],
        key_value_seq_lengths=[1090],
        query_offset=[1088],
        segment_ids=segments(2, scattered=True, pair=True),
        softcap=8.0,
        sinks=normal("H"),
        alibi_slopes=slopes(),
        **RESIDUAL,
    ),
}


@each_case(FEW_QUERIES)
def test_few_queries_conform(backend, arguments):
    call = random_call(**arguments)
    assert "decode" in call.explain(device="H100").tiles
    backend.check(call, repeats=1)


FEW_KEYS = {
    "cross": case(HOPPER, INTERPRETER, queries=1300, keys=77, batch=1, heads=1, dim=40),
    "packed": case(HOPPER, storage="packed grouped", queries=900, heads=7, kv_heads=1, **CAUSAL),
    "head_256": case(HOPPER, queries=2000, keys=100, dim=256, storage="BHSD", bias=normal("K")),
    "all_together": case(
        HOPPER,
        queries=2000,
        keys=300,
        kv_heads=1,
        dim=128,
        mask=patches("QK"),
        bias=normal("QK"),
        query_seq_lengths=[2000, 700],
        alibi_slopes=slopes(),
        **REPRODUCIBLE,
    ),
}


@each_case(FEW_KEYS)
def test_few_keys_conform(backend, arguments):
    call = random_call(**arguments)
    assert "splits" in call.explain(device="H100").tiles.split("backward")[1]
    backend.check(call, repeats=1)


# Too many keys for a kernel of its own to compute dQ, and too many queries to keep it on chip.
ONE_BACKWARD_KERNEL = {
    "head_96": case(HOPPER, queries=450, keys=700, dim=96),
    "head_128": case(HOPPER, INTERPRETER, queries=70, keys=650, batch=1, heads=1, dim=128),
    "head_192_value_128": case(HOPPER, queries=2100, batch=1, dim=192, value_dim=128, **CAUSAL),
    "window": case(HOPPER, queries=1500, batch=1, kv_heads=1, local_window_size=(400, 100)),
    "options": case(
        HOPPER,
        queries=330,
        keys=1100,
        dim=128,
        kv_heads=1,
        bias=normal("K"),
        mask=patches("B1QK"),
        scale=traced(0.1),
        key_value_seq_lengths=[1100, 450],
        softcap=8.0,
        alibi_slopes=slopes(),
        dropout_rate=0.1,
    ),
}
TWO_BACKWARD_KERNELS = {
    "window": case(HOPPER, queries=1100, heads=4, kv_heads=1, local_window_size=(127, 0)),
    "packed": case(HOPPER, storage="packed", queries=450, dim=128, **CAUSAL, **RESIDUAL),
    "packed_traced_scale": case(HOPPER, storage="packed", queries=330, dim=128, scale=traced(0.1)),
    "lengths": case(
        HOPPER, queries=450, dim=128, query_seq_lengths=[65, 450], key_value_seq_lengths=[300, 1]
    ),
    "head_256_options": case(
        HOPPER,
        queries=330,
        dim=256,
        value_dim=200,
        bias=normal("QK", "bfloat16"),
        softcap=8.0,
        dropout_rate=0.1,
        key_value_seq_lengths=[330, 70],
    ),
}


@each_case(ONE_BACKWARD_KERNEL)
def test_one_backward_kernel_conforms(backend, arguments):
    call = random_call(**arguments)
    assert "dQ in a float32 buffer" in call.explain(device="H100").tiles
    backend.check(call)


@each_case(TWO_BACKWARD_KERNELS)
def test_two_backward_kernels_conform(backend, arguments):
    call = random_call(**arguments)
    assert "dQ by a kernel of its own" in call.explain(device="H100").tiles
    backend.check(call)


ONE_WAVE = {"batch": 4, "heads": 16, "queries": 250, "dim": 128}
IN_TURNS = {
    "lengths": ONE_WAVE
    | {"query_seq_lengths": [250, 0, 40, 130], "key_value_seq_lengths": [1, 250, 0, 200]},
    "causal, grouped": ONE_WAVE | {"kv_heads": 4, "is_causal": True},
    "float32, segments": ONE_WAVE | {"dim": 64, "dtype": "float32", "segment_ids": segments(3)},
    "bias": ONE_WAVE | {"dim": 64, "bias": normal("HQK", "bfloat16")},
}


@pytest.mark.parametrize("name", IN_TURNS)
def test_one_wave_of_short_tiles_takes_turns(name):
    assert " 2 warpgroups in turns" in random_call(**IN_TURNS[name]).explain(device="H100").tiles


@pytest.mark.gpu
@pytest.mark.parametrize("name", IN_TURNS)
def test_two_consumers_in_turns_conform(name):
    HOPPER.check(random_call(**IN_TURNS[name]), repeats=1)  # Repeats would make several waves.


@each_case(SHAPES | STORAGE | DTYPES | OPTIONS)
def test_conforms(backend, arguments):
    backend.check(random_call(**arguments))


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32"])
@pytest.mark.parametrize("dim", [25, 64, 72, 128, 256])
def test_hopper_takes_the_core_cases(dtype, dim):
    """A case that a kernel refuses is skipped above, so what it must not refuse is pinned here."""
    for length, kv_heads, causal, residual in itertools.product((1, 197), (2, 8), *[(0, 1)] * 2):
        options = {"is_causal": bool(causal), "return_residual": bool(residual), "device": "H100"}
        storages = [
            ([(3, length, heads, dim) for heads in (8, kv_heads, kv_heads)], {}),
            ([(3, heads, length, dim) for heads in (8, kv_heads, kv_heads)], {"layout": "BHSD"}),
            ([(3, length, 8 + 2 * kv_heads, dim)], {"num_kv_heads": kv_heads}),
        ]
        for shapes, layout in storages:
            arrays = [jax.ShapeDtypeStruct(shape, dtype) for shape in shapes]
            plan = rlx_jax.explain(*arrays, **layout, **options)
            assert plan.implementation == "mosaic_gpu", str(plan)
            assert not plan.copies or (dtype, dim) == ("float32", 256), str(plan)
