"""`ring_attention` on eight CPU devices, against the reference on the whole sequence."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P

from rlx_jax.ring import ring_attention
from tests.multi_device.support import AUTO, EXPLICIT, arrays, attend, both_passes, moves, placed
from tests.support.described_gpu import described_h100s
from tests.test_transforms import assert_close, normal

NAMES = ("query", "key", "value")
LENGTHS = {"query_seq_lengths": np.array([32, 9]), "key_value_seq_lengths": np.array([27, 13])}
IDS = np.int32(normal(2, 32) > 0)


def qkv(queries=32, keys=32):
    return arrays(query=(2, queries, 4, 3), key=(2, keys, 2, 3), value=(2, keys, 2, 5))


def on_ring(mesh, axis_name="ring", spec=None, segment_ids=None, **options):
    """`attend`, with the sequence split along `axis_name`."""
    by_position = P(None, axis_name)
    spec = spec or by_position

    def each_device(arguments, ids):
        return ring_attention(
            **arguments, axis_name=axis_name, segment_ids=ids, return_residual=True, **options
        )

    def whole(arguments):
        specs = {name: spec if name in NAMES else P() for name in arguments}
        names = set(axis_name) if isinstance(axis_name, tuple) else {axis_name}
        return jax.shard_map(
            each_device,
            mesh=mesh,
            in_specs=(specs, by_position),
            out_specs=(spec, by_position),
            axis_names=names,
        )(arguments, segment_ids)

    return whole


def ring_of(size):
    return jax.make_mesh((size,), ("ring",), (AUTO,))


def reference(arguments, transform=both_passes, **options):
    dense = functools.partial(attend, implementation="reference", **options)
    return jax.jit(transform(dense))(arguments)


CASES = {
    "causal with everything": (
        8,
        qkv() | arrays(scale=(), sinks=(4,), alibi_slopes=(4,)),
        {"is_causal": True, "segment_ids": IDS, "softcap": 2.0, "query_offset": -1} | LENGTHS,
    ),
    "two-sided window": (8, qkv(), {"local_window_size": (5, 4)}),
    "window wholly ahead": (8, qkv(), {"local_window_size": (1, 0), "query_offset": 10}),
    "causal with an odd share": (3, qkv(9, 9), {"is_causal": True}),
    "cross attention at traced offsets": (
        8,
        qkv(16, 24),
        {"is_causal": True, "query_offset": np.array([8, -3])},
    ),
}
FIRST, *OTHERS = CASES


@pytest.mark.parametrize(
    "name", [FIRST, *(pytest.param(x, marks=pytest.mark.any_jax) for x in OTHERS)]
)
def test_equals_attention_over_the_whole_sequence(name):
    size, arguments, options = CASES[name]
    compiled = jax.jit(both_passes(on_ring(ring_of(size), **options))).lower(arguments).compile()
    assert_close(compiled(arguments), reference(arguments, **options))
    assert moves(compiled.as_text()) == {"collective-permute"}


def test_nan_past_the_lengths_with_heads_first():
    options = {"query_seq_lengths": np.array([32, 9]), "key_value_seq_lengths": np.array([0, 13])}
    options |= {"layout": "BHSD"}
    arguments = {name: x.swapaxes(1, 2).copy() for name, x in qkv().items()}
    arguments["query"][1, :, 9:] = np.nan
    for name in NAMES[1:]:
        arguments[name][0] = arguments[name][1, :, 13:] = np.nan
    ring = on_ring(ring_of(4), spec=P(None, None, "ring"), **options)
    assert_close(jax.jit(both_passes(ring))(arguments), reference(arguments, **options))


def test_beside_explicitly_sharded_heads():
    mesh = jax.make_mesh((4, 2), ("ring", "heads"), (EXPLICIT, EXPLICIT))
    sharded = placed(qkv(), mesh, dict.fromkeys(NAMES, P(None, "ring", "heads")))
    compiled = jax.jit(both_passes(on_ring(mesh))).lower(sharded).compile()
    assert_close(compiled(sharded), reference(qkv()))
    assert moves(compiled.as_text()) == {"collective-permute"}


def test_a_ring_over_two_mesh_axes():
    mesh = jax.make_mesh((2, 4), ("outer", "inner"), (AUTO, AUTO))
    ring = on_ring(mesh, ("outer", "inner"), local_window_size=3)
    assert_close(jax.jit(ring)(qkv()), reference(qkv(), lambda f: f, local_window_size=3))


def test_dropout_is_independent_across_devices_and_the_same_in_both_passes():
    ring = on_ring(ring_of(4), dropout_rate=0.5, dropout_rng=np.uint32([0, 1]))
    zeros, identity = np.zeros((2, 1, 32, 1, 32), np.float32), np.eye(32, dtype=np.float32)

    @jax.jit
    def weights_and_transpose(value):
        def call(value):
            return ring(dict(zip(NAMES, (*zeros, value), strict=True)))[0]

        weights, pull_back = jax.vjp(call, value)
        return weights[0, :, 0], pull_back(value)[0][0, :, 0]

    weights, transposed = map(np.asarray, weights_and_transpose(identity[None, :, None]))
    np.testing.assert_allclose(weights, (weights > 0) / 16, rtol=1e-5)
    np.testing.assert_allclose(transposed, weights.T, rtol=1e-5)
    blocks = (weights > 0).reshape(4, 8, 4, 8).swapaxes(1, 2).reshape(16, 64)
    assert len(np.unique(blocks, axis=0)) == 16 and 0.45 < blocks.mean() < 0.55


def test_no_device_holds_the_whole_sequence():
    def temporary_bytes(size):
        x = jax.ShapeDtypeStruct((1, 4096 * size, 1, 64), jnp.float32)
        lowered = jax.jit(both_passes(on_ring(ring_of(size)))).lower(dict.fromkeys(NAMES, x))
        return lowered.compile().memory_analysis().temp_size_in_bytes

    assert temporary_bytes(8) < temporary_bytes(4) + 4096 * 64 * 4


def test_eight_h100s_send_keys_while_the_kernels_run():
    mesh = jax.sharding.Mesh(described_h100s(8), ("ring",))
    sharding = jax.NamedSharding(mesh, P(None, "ring"))
    x = jax.ShapeDtypeStruct((1, 8 * 4096, 8, 64), jnp.bfloat16, sharding=sharding)
    ring = both_passes(on_ring(mesh, is_causal=True))
    hlo = jax.jit(ring).lower(dict.fromkeys(NAMES, x)).compile().as_text()
    assert moves(hlo) == {"collective-permute"}
    # The program is in the order of its schedule, and each pass is one loop.
    loops = [body for body in hlo.split("\n\n") if 'custom_call_target="mosaic_gpu' in body]
    assert len(loops) == 2
    for body in loops:
        assert re.search(r"permute-start\(.*mosaic_gpu.*permute-done\(", body, re.DOTALL)
