"""Several devices. Their number is fixed when JAX starts, so most of this is other processes."""

import dataclasses
import functools
import socket

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import rlx_jax
from rlx_jax.attention import describe_separate
from rlx_jax.core.mask import Band
from rlx_jax.ring import Ring, ring_attention
from tests.multi_device.support import AUTO, EXPLICIT, attend, both_passes, placed
from tests.support.accuracy import assert_accurate
from tests.support.backends import HOPPER, XLA
from tests.support.calls import random_call, with_offsets
from tests.support.processes import assert_succeed, python
from tests.test_fuse import equations
from tests.test_transforms import assert_close, normal

NAMES = ("query", "key", "value")
attend_on_ring = functools.partial(ring_attention, axis_name="ring")


def test_on_eight_devices(pytestconfig):
    paths = ("tests/multi_device/meshes.py", "tests/multi_device/ring.py")
    options = ("-q", "-p", "no:cacheprovider", "-m", pytestconfig.option.markexpr)
    assert_succeed(python("-m", "pytest", *options, *paths, devices=8))


@pytest.mark.any_jax
def test_across_two_processes():
    with socket.create_server(("127.0.0.1", 0)) as free:
        coordinator = f"127.0.0.1:{free.getsockname()[1]}"
    module = "tests.multi_device.two_processes"
    assert_succeed(*(python("-m", module, coordinator, index) for index in "01"))


def work(size, length, **options):
    """`[device, step]` counts of the pairs of a query and a key that a ring computes."""

    def of_device(x):
        call = describe_separate(x, x, x, None, None, options)
        ring = Ring.of(call.problem, call.operands, "ring")
        rows, (left, right) = ring.problem.geometry.query_length, ring.problem.window

        def visible(pair):
            steps = jnp.arange(ring.steps)[:, None]
            offset = jnp.subtract(*ring.starts(steps, pair))
            band = Band(rows, rows, None if left is None else offset - left, offset + right)
            start, stop = band.bounds(jnp.arange(rows)[None])
            return (stop - start).clip(0).sum(-1)

        return sum(map(visible, ring.pairs))

    return np.asarray(jax.jit(jax.vmap(of_device, axis_name="ring"))(np.ones((size, length, 1, 1))))


def test_a_causal_ring_gives_all_devices_equal_work_at_every_step():
    counts = work(8, 6, is_causal=True)
    assert counts.sum() == 48 * 49 // 2 and (counts == counts[0]).all()


def test_keys_travel_no_further_than_a_window_reaches():
    counts = work(8, 6, is_causal=True, local_window_size=6)
    assert counts.shape == (8, 2) and counts.sum() == 48 * 7 - 21


def on_ring_of_eight(member):
    """Splits the sequence, with `vmap` standing in for the devices."""

    def run(*arrays):
        split = jax.tree.map(lambda x: x.reshape(len(x), 8, -1, *x.shape[2:]), arrays)
        results = jax.vmap(member, in_axes=1, out_axes=1, axis_name="ring")(*split)
        return jax.tree.map(lambda x: jax.lax.collapse(x, 1, 3), results)

    return jax.jit(run)


def test_64_bit_segment_ids_keep_their_meaning_round_a_ring():
    # On its own, each device could keep just the low halves, which are all equal.
    ids, value = np.arange(8)[None] % 4 << 32, np.arange(8, dtype=np.float32).reshape(1, 8, 1, 1)
    with jax.enable_x64():
        ring = on_ring_of_eight(lambda x, ids: attend_on_ring(0 * x, x, x, segment_ids=ids))
        output = ring(value, ids)
    assert output.ravel().tolist() == [2, 3, 4, 5] * 2


def small_cotangent(call):
    return dataclasses.replace(call, d_output=call.d_output * np.float16(1e-4))


def with_opposed_values(call):
    """The outputs of neighbouring devices' keys cancel."""
    means = np.repeat([8, -8] * 4, call.value.shape[1] // 8).astype(call.dtype)
    return dataclasses.replace(call, value=call.value + means[:, None, None])


RING_CALLS = {
    "bfloat16": lambda: random_call(512, batch=1, is_causal=True, return_residual=True),
    # A part's share of this cotangent is subnormal.
    "float16": lambda: small_cotangent(random_call(512, batch=1, dtype="float16")),
    # The residuals are large, so their rounding must not reach the shares.
    "float32": lambda: random_call(512, batch=1, dtype="float32", dim=8, magnitude=6),
}


@pytest.mark.parametrize(
    ("backend", "name"),
    [pytest.param(XLA, name, id=name) for name in RING_CALLS]
    + [pytest.param(HOPPER, x, id=f"{x}-gpu", marks=HOPPER.marks) for x in ("bfloat16", "float16")],
)
def test_a_ring_keeps_the_accuracy_rule(backend, name):
    call = RING_CALLS[name]()
    options = call.options | {"implementation": backend.implementation}

    @on_ring_of_eight
    def ring(qkv, cotangent):
        result, pull_back = jax.vjp(functools.partial(attend_on_ring, **options), *qkv)
        return result, pull_back(cotangent), {}

    cotangent = call.d_output if call.d_residual is None else (call.d_output, call.d_residual)
    harder = [] if name == "float32" else [with_offsets(call), with_opposed_values(call)]
    for each in (call, *harder):
        results = ring((each.query, each.key, each.value), cotangent)
        assert_accurate(each.named(results), each, backend.tensor_float)


def test_a_checkpoint_policy_spares_a_ring_its_second_forward_round():
    def rounds(*names):
        policy = jax.checkpoint_policies.save_only_these_names(*names)
        gradient = jax.grad(jax.checkpoint(lambda x: attend_on_ring(x, x, x).sum(), policy=policy))
        jaxpr = jax.make_jaxpr(on_ring_of_eight(gradient))(normal(1, 8, 1, 2, dtype=jnp.bfloat16))
        names = [equation.primitive.name for equation in equations(jaxpr)]
        return names.count("scan"), names.count("rlx_attention_forward")

    assert (rounds(), rounds(*rlx_jax.CHECKPOINT_NAMES)) == ((3, 3), (2, 2))


def test_a_ring_needs_a_mapped_axis():
    x = normal(1, 4, 1, 2)
    with pytest.raises(ValueError, match=r"axis_name='ring' .* inside jax\.shard_map"):
        attend_on_ring(x, x, x)


@pytest.mark.gpu
@pytest.mark.parametrize("kind", [AUTO, EXPLICIT], ids=["auto", "explicit"])
def test_the_kernels_on_a_mesh_of_one_gpu(kind):
    mesh = jax.make_mesh((1, 1), ("batch", "heads"), (kind, kind))
    inputs = {x: normal(2, 1024, 2, 64, seed=i, dtype=jnp.bfloat16) for i, x in enumerate(NAMES)}
    sharded = placed(inputs, mesh, dict.fromkeys(NAMES, jax.P("batch", None, "heads")))
    ours, dense = (
        jax.jit(both_passes(functools.partial(attend, is_causal=True, implementation=name)))
        for name in ("mosaic_gpu", "reference")
    )
    # To four roundings to bfloat16 of the largest element.
    assert_close(ours(sharded), dense(jax.device_get(inputs)), 2**-6)
