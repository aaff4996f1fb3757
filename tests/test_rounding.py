"""The eight bits that the forward pass saves beside a rounded output."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from rlx_jax.core import rounding


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float8_e4m3fn", "float8_e5m2"])
def test_a_remainder_restores_eight_bits_and_harms_no_small_number(dtype):
    limits, rng = jnp.finfo(dtype), np.random.default_rng(0)
    largest, tiny = float(limits.max), float(limits.smallest_normal)
    sizes = np.exp(rng.uniform(np.log(max(tiny / 1e6, 1e-30)), np.log(largest), 4000))
    exact = np.float32([0.0, -0.0, *sizes, *-sizes])

    @jax.jit
    def restored(exact, stored):
        """From memory, from a cast that XLA may skip, and as a kernel does it."""
        remainder = rounding.remainder(exact, dtype)
        outputs = (stored, exact.astype(dtype))
        in_kernel = rounding.restored(stored.astype(jnp.float32), remainder, dtype)
        return *(rounding.widened(x, remainder, jnp.float32) for x in outputs), in_kernel

    ulp = np.maximum(abs(exact), tiny).astype(float) * float(limits.eps)
    for result in restored(exact, exact.astype(dtype)):
        assert (
            abs(np.asarray(result) - exact) <= np.where(abs(exact) < tiny, ulp, ulp / 256)
        ).all()
