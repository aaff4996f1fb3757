"""What a first call costs: the modules that it imports, and the kernels that it compiles."""

import functools

import jax
import jax.numpy as jnp
import pytest

import rlx_jax
from tests.support.described_gpu import compile_for_h100
from tests.support.processes import assert_succeed, python


@pytest.mark.any_jax
def test_importing_the_package_loads_no_optional_dependency():
    optional = {"flax", "matplotlib", "onnx"}
    use = "import sys, rlx_jax; rlx_jax.onnx, str(rlx_jax.layout.Layout(2))"
    code = f"{use}; assert not {optional} & {{*sys.modules}}"
    assert_succeed(python("-c", code))


def test_twelve_equal_layers_build_and_compile_each_hopper_kernel_once():
    def layer(x, _):
        return x + rlx_jax.dot_product_attention(x, x, x, is_causal=True)

    def loss(x):
        return functools.reduce(layer, range(12), x).sum()

    x = jax.ShapeDtypeStruct((8, 512, 16, 64), jnp.bfloat16)
    compiled = compile_for_h100(jax.grad(loss), x)
    kernels, rest = divmod(compiled.hlo.count('custom_call_target="mosaic_gpu'), 12)
    assert kernels >= 2 and not rest
    built, assembled = len(compiled.shared_bytes), len(compiled.spilled_bytes)
    assert built == assembled == kernels
