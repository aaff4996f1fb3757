"""Sharded inputs under plain `jit`, on eight CPU devices."""

import dataclasses
import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen
from jax import P, lax

import rlx_jax
from tests.multi_device.support import AUTO, EXPLICIT, arrays, attend, both_passes, moves, placed
from tests.support.described_gpu import described_h100s
from tests.test_flax_linen import H, X, parameters
from tests.test_transforms import assert_close, normal, two_orders

on_either_mesh = pytest.mark.parametrize("kind", [AUTO, EXPLICIT], ids=["auto", "explicit"])
NAMES = ("query", "key", "value")
BOTH = dict.fromkeys(NAMES, P("batch", None, "heads"))
WHOLE_KEYS = BOTH | dict.fromkeys(NAMES[1:], P("batch"))


def mesh_of(kind, other=None):
    return jax.make_mesh((2, 4), ("batch", "heads"), (kind, other or kind))


def qkv(heads=4, kv_heads=4, lead=()):
    keys = (*lead, 2, 7, kv_heads, 3)
    return arrays(query=(*lead, 2, 5, heads, 3), key=keys, value=keys)


def check(mesh, arguments, specs, transform=both_passes, **options):
    """Compares with the reference on one device. Returns the results and what was moved."""
    ours, reference = (
        jax.jit(transform(functools.partial(attend, **options | extra)))
        for extra in ({}, {"implementation": "reference"})
    )
    sharded = placed(arguments, mesh, specs)
    compiled = ours.lower(sharded).compile()
    results = compiled(sharded)
    assert_close(results, reference(arguments))
    return results, moves(compiled.as_text())


@on_either_mesh
def test_batch_and_heads_stay_where_they_are(kind):
    mesh = mesh_of(kind)
    (gradients, (output, _)), moved = check(
        mesh,
        qkv(8, 4) | arrays(bias=(1, 8, 5, 7)),
        BOTH | {"bias": P(None, "heads")},
        is_causal=True,
        mask=normal(2, 1, 5, 7) > -1,
        key_value_seq_lengths=np.array([4, 7]),
        dropout_rate=0.25,
        dropout_rng=np.uint32([0, 1]),
    )
    assert not moved
    for result in (output, gradients["query"], gradients["key"]):
        assert result.sharding.is_equivalent_to(jax.NamedSharding(mesh, BOTH["query"]), 4)


@on_either_mesh
def test_shared_operands_get_summed_gradients(kind):
    arguments = arrays(query=(2, 4, 5, 3), key=(2, 1, 7, 3), value=(2, 1, 7, 3), bias=(5, 7))
    arguments |= arrays(scale=(), sinks=(4,), alibi_slopes=(4,))
    check(mesh_of(kind), arguments, WHOLE_KEYS | {"query": P("batch", "heads")}, layout="BHSD")


@pytest.mark.parametrize(("kind", "kv_heads"), [(AUTO, 2), (EXPLICIT, 3)])
def test_key_heads_that_do_not_divide_among_the_devices(kind, kv_heads):
    _, moved = check(mesh_of(kind), qkv(12, kv_heads), WHOLE_KEYS)
    assert kind is AUTO or not moved


def scanned(function):
    def layers(arguments):
        def layer(_, weight):
            return None, function({"qkv": arguments["qkv"] * weight})

        return lax.scan(layer, None, np.float32([1, 2]))[1]

    return both_passes(layers)


@on_either_mesh
def test_packed_heads_stay_sharded_through_a_scan(kind):
    specs = {"qkv": P("batch", None, None, "heads")}
    (_, (output, _)), moved = check(mesh_of(kind), arrays(qkv=(2, 5, 3, 4, 3)), specs, scanned)
    assert not moved and output.sharding.shard_shape(output.shape) == (2, 1, 5, 1, 3)


@on_either_mesh
def test_what_cannot_be_divided_is_gathered(kind):
    specs = {"qkv": P(None, "batch", "heads")}
    check(mesh_of(kind), arrays(qkv=(1, 6, 12, 3)), specs, num_kv_heads=3, is_causal=True)


@pytest.mark.parametrize(
    ("kind", "spec"),
    [
        (AUTO, P("batch", None, None, "heads")),
        (EXPLICIT, P("batch", None, None, "heads")),
        (EXPLICIT, P(("batch", "heads"))),
    ],
)
def test_vmap_over_a_sharded_axis(kind, spec):
    def mapped(function):
        return both_passes(jax.vmap(function))

    options = {"bias": normal(2, 1, 5, 7)}  # Its rows repeat along the mapped axis.
    _, moved = check(mesh_of(kind), qkv(lead=(8,)), dict.fromkeys(NAMES, spec), mapped, **options)
    assert not moved


def test_second_derivatives_on_a_mixed_mesh():
    def transform(function):
        return two_orders(lambda x: jnp.sin(function(x)[0]).sum())

    specs = BOTH | {"bias": P(None, "heads")}  # With one head, a shard's looks broadcast.
    _, moved = check(mesh_of(EXPLICIT, AUTO), qkv() | arrays(bias=(1, 4, 5, 7)), specs, transform)
    assert not moved


@pytest.mark.parametrize(
    ("other", "implementation"),
    [(None, None), (AUTO, None), (EXPLICIT, None), (EXPLICIT, "reference")],
)
def test_inside_shard_map(other, implementation):
    names = {"batch"} if other else {"batch", "heads"}
    spec, bias = (P("batch"), P()) if other else (BOTH["query"], P(None, "heads"))

    def transform(function):
        if "implementation" in function.keywords:
            return both_passes(function)
        specs = dict.fromkeys(NAMES, spec) | {"bias": bias}
        function = functools.partial(function, implementation=implementation)
        layer = jax.shard_map(
            function, mesh=mesh, in_specs=(specs,), out_specs=spec, axis_names=names
        )
        return both_passes(layer)

    mesh = mesh_of(EXPLICIT, other)
    check(mesh, qkv() | arrays(bias=(1, 4, 5, 7)), BOTH | {"bias": P(None, "heads")}, transform)


def test_flax_sows_each_devices_own_weights_inside_shard_map():
    def weights(inputs, function=rlx_jax.flax.attention_fn):
        module = linen.MultiHeadDotProductAttention(H, attention_fn=function)
        variables = {"params": parameters()}
        return module.apply(variables, inputs, sow_weights=True, mutable="intermediates")[1]

    each = jax.shard_map(weights, mesh=mesh_of(AUTO), in_specs=P("batch"), out_specs=P("batch"))
    expected = jax.jit(functools.partial(weights, function=linen.dot_product_attention))(X)
    assert_close(jax.jit(each)(X), expected)


@on_either_mesh
def test_a_paged_cache_is_shared_by_all_batch_rows(kind):
    query, key, value = qkv().values()
    # As many pages as batch rows, and the rows' pages swapped.
    cache = rlx_jax.PagedKVCache.create(2, 8, 4, 3, jnp.float32, page_size=8).append(key, value)
    cache = dataclasses.replace(
        cache, key=cache.key[::-1], value=cache.value[::-1], page_table=1 - cache.page_table
    )
    sharded = placed({"query": query}, mesh_of(kind), BOTH)["query"]
    expected = attend(qkv(), is_causal=True, query_offset=2, implementation="reference")[0]
    assert_close(rlx_jax.cached_attention(sharded, cache), expected)


@on_either_mesh
def test_export(kind):
    sharded = placed(qkv(), mesh_of(kind), BOTH)
    exported = jax.export.export(jax.jit(attend))(sharded)
    assert_close(exported.call(sharded), attend(qkv(), implementation="reference"))


def test_only_an_automatic_mesh_of_several_devices_calls_back():
    def text(mesh, **options):
        function = jax.jit(functools.partial(attend, **options))
        return function.lower(placed(qkv(), mesh, BOTH)).as_text()

    alone = jax.make_mesh((1, 1), ("batch", "heads"), (AUTO, AUTO))
    assert "CustomSPMDPartitioning" not in text(alone) + text(mesh_of(EXPLICIT))
    # A cache that ignores the callback's address must still tell two calls apart.
    plain, causal, again = (
        re.sub(r'backend_config = "\d+"', "", text(mesh_of(AUTO), is_causal=flag))
        for flag in (False, True, True)
    )
    assert "CustomSPMDPartitioning" in plain and plain != causal == again


@on_either_mesh
def test_the_kernels_compile_for_eight_h100s(kind):
    devices = np.reshape(described_h100s(8), (2, 4))
    mesh = jax.sharding.Mesh(devices, ("batch", "heads"), axis_types=(kind, kind))
    sharding = jax.NamedSharding(mesh, BOTH["query"])
    x = jax.ShapeDtypeStruct((4, 512, 8, 64), jnp.bfloat16, sharding=sharding)
    traced = jax.jit(both_passes(attend)).trace(dict.fromkeys(NAMES, x))
    hlo = traced.lower(lowering_platforms=("cuda",)).compile().as_text()
    kernels = [line for line in hlo.splitlines() if 'custom_call_target="mosaic_gpu' in line]
    assert len(kernels) >= 2 and all("bf16[2,512,2,64]" in line for line in kernels)
    assert not moves(hlo)
