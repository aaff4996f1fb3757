"""The kernel checks must be able to fail: each fault below is planted in a small pipeline."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from tests.support import interpreter
from tests.support.described_gpu import compile_for_h100

TILE = 64
RefUnion = getattr(pl, "RefUnion", None) or plgpu.RefUnion


def sum_of_grams(x, fault=None):
    """Sums `tile @ tile.T` over the row tiles of `x`, with a producer and a consumer."""
    steps = pl.cdiv(len(x), TILE)

    def kernel(x, total, views, staging, produced, consumed):
        rows, tiles = views

        def produce(step):
            pl.when(step > 0)(lambda: plgpu.barrier_wait(consumed))
            plgpu.copy_gmem_to_smem(x.at[pl.ds(step * TILE, TILE)], rows, produced)

        def multiply(accumulator):
            plgpu.wgmma(accumulator, tiles, tiles.transpose((1, 0)))
            if fault == "early release":
                plgpu.barrier_arrive(consumed)
            return plgpu.wgmma_accumulator_load(accumulator, wait_n=int(fault == "no wait"))

        def consume(step):
            plgpu.barrier_wait(produced)
            staging[...] = pl.run_scoped(multiply, plgpu.ACC((TILE, TILE), jnp.float32))
            if fault not in ("early release", "no release"):
                plgpu.barrier_arrive(consumed)
            if fault != "no commit":
                plgpu.commit_smem()
            plgpu.copy_smem_to_gmem(staging, total.at[pl.ds(0 * step, TILE)], reduction_op="add")
            plgpu.wait_smem_to_gmem(0)

        pl.when(lax.axis_index("role") == 0)(lambda: pl.loop(0, steps)(produce))
        pl.when(lax.axis_index("role") == 1)(lambda: pl.loop(0, steps)(consume))

    swizzle, tiling = plgpu.SwizzleTransform(128), plgpu.TilingTransform((8, TILE))
    views = [
        plgpu.SMEM((TILE, TILE), x.dtype, transforms=t) for t in [(swizzle,), (tiling, swizzle)]
    ]
    staging = plgpu.SMEM(
        (TILE, TILE), jnp.float32, transforms=(plgpu.TilingTransform((8, 32)), swizzle)
    )
    total = jax.new_ref(jnp.zeros((TILE, TILE), jnp.float32))
    scratch = [RefUnion(*views), staging, plgpu.Barrier(), plgpu.Barrier()]
    plgpu.kernel(kernel, scratch_types=scratch, num_threads=2, thread_name="role")(x, total)
    return jax.freeze(total)


X = np.random.default_rng(0).integers(-3, 4, (100, TILE)).astype(np.float16)


def test_views_alias_and_copies_stop_at_the_edge():
    tiles = np.pad(X, ((0, 28), (0, 0))).astype(np.float32).reshape(2, TILE, TILE)
    with interpreter.interpret_gpu():
        total = np.asarray(jax.jit(sum_of_grams)(X))
    np.testing.assert_array_equal(total, (tiles @ tiles.mT).sum(0))


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("early release", "RACE"),
        ("no commit", "RACE"),
        ("no wait", "in flight"),
        ("no release", "deadlock"),
    ],
)
def test_fault_is_reported(fault, message, monkeypatch):
    if fault == "no release":
        monkeypatch.setattr(interpreter, "DEADLOCK_SECONDS", 1)
    with pytest.raises(Exception, match=message), interpreter.interpret_gpu():
        jax.jit(sum_of_grams, static_argnums=1)(X, fault).block_until_ready()


def test_described_gpu_reports_on_each_compilation():
    for _ in range(2):
        compilation = compile_for_h100(sum_of_grams, X)
        assert compilation.spilled_bytes == [0]
        assert "mosaic_gpu" in compilation.hlo
