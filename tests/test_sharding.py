"""Several devices. Their number is fixed when JAX starts, so most of this is other processes."""

import os
import socket
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from rlx_jax.attention import describe_separate
from rlx_jax.core.mask import Band
from rlx_jax.ring import Ring, ring_attention
from tests.multi_device.support import AUTO, EXPLICIT, attend, both_passes, placed
from tests.test_transforms import assert_close, normal

NAMES = ("query", "key", "value")


def python(*arguments, devices):
    settings = {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": str(devices)}
    # Compiling takes nearly all the time.
    settings["XLA_FLAGS"] = "--xla_backend_optimization_level=0"
    root = Path(__file__).parents[1]
    return subprocess.Popen([sys.executable, "-m", *arguments], env=os.environ | settings, cwd=root)


def assert_succeed(*processes):
    try:
        assert not any(process.wait(timeout=500) for process in processes)
    finally:
        for process in processes:
            process.kill()


def test_on_eight_devices():
    paths = ("tests/multi_device/meshes.py", "tests/multi_device/ring.py")
    assert_succeed(python("pytest", "-q", "-p", "no:cacheprovider", *paths, devices=8))


def test_across_two_processes():
    with socket.create_server(("127.0.0.1", 0)) as free:
        coordinator = f"127.0.0.1:{free.getsockname()[1]}"
    module = "tests.multi_device.two_processes"
    assert_succeed(*(python(module, coordinator, index, devices=1) for index in "01"))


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


def test_a_ring_refuses_64_bit_segment_ids():
    def attend(x):
        return ring_attention(x, x, x, axis_name="ring", segment_ids=np.zeros(4, np.int64))

    with pytest.raises(ValueError, match=r"segment_ids .* 32 bits, got int64"):
        jax.vmap(attend, axis_name="ring")(normal(2, 1, 4, 1, 2))


def test_a_ring_needs_a_mapped_axis():
    x = normal(1, 4, 1, 2)
    with pytest.raises(ValueError, match=r"axis_name='ring' .* inside jax\.shard_map"):
        ring_attention(x, x, x, axis_name="ring")


def assert_like_reference(passes, arguments):
    """To four roundings to bfloat16 of the largest element."""
    dense = both_passes(lambda x: attend(x, is_causal=True, implementation="reference"))
    assert_close(jax.jit(passes)(arguments), jax.jit(dense)(jax.device_get(arguments)), 2**-6)


def kernel_inputs():
    return {x: normal(2, 1024, 2, 64, seed=i, dtype=jnp.bfloat16) for i, x in enumerate(NAMES)}


@pytest.mark.gpu
def test_a_ring_of_four_within_one_gpu():
    def member(arguments):
        options = {"is_causal": True, "return_residual": True, "implementation": "mosaic_gpu"}
        return ring_attention(**arguments, axis_name="ring", **options)

    def ring(arguments):
        split = jax.tree.map(lambda x: x.reshape(2, 4, 256, 2, 64), arguments)
        results = jax.vmap(both_passes(member), in_axes=1, out_axes=1, axis_name="ring")(split)
        return jax.tree.map(lambda x: jax.lax.collapse(x, 1, 3), results)

    assert_like_reference(ring, kernel_inputs())


@pytest.mark.gpu
@pytest.mark.parametrize("kind", [AUTO, EXPLICIT], ids=["auto", "explicit"])
def test_the_kernels_on_a_mesh_of_one_gpu(kind):
    mesh = jax.make_mesh((1, 1), ("batch", "heads"), (kind, kind))
    sharded = placed(kernel_inputs(), mesh, dict.fromkeys(NAMES, jax.P("batch", None, "heads")))
    passes = both_passes(lambda x: attend(x, is_causal=True, implementation="mosaic_gpu"))
    assert_like_reference(passes, sharded)
