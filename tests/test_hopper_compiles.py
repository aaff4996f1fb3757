"""What lowering and compiling for an H100 show with no GPU: spills, stray copies and memory."""

import re
from unittest import mock

import jax
import jax.numpy as jnp
import pytest

import rlx_jax
from rlx_jax.attention import describe_separate
from rlx_jax.backends.hopper import budget, forward_rule
from rlx_jax.backends.hopper.tiles import ForwardTiles
from tests.support.described_gpu import compile_for_h100


def arrays(*shapes, dtype=jnp.bfloat16):
    return [jax.ShapeDtypeStruct(shape, dtype) for shape in shapes]


def attention(inputs, **options):
    function = rlx_jax.packed_attention if len(inputs) == 1 else rlx_jax.dot_product_attention
    return function(*inputs, **options)


def both_passes(inputs, d_output, **options):
    output, pull_back = jax.vjp(lambda inputs: attention(inputs, **options), inputs)
    return output, pull_back(d_output)


def assert_budgets_hold(plan, compiled):
    """The budget is the compiler's figure, give or take the rounding of the last buffers."""
    budgets = map(int, re.findall(r"(\d+) of 227 KB", plan.tiles))
    reported = filter(lambda size: size > 1024, compiled.shared_bytes)  # The row kernel has none.
    for kilobytes, size in zip(budgets, reported, strict=True):
        assert 0 <= kilobytes * 1024 - size < 2048


@pytest.mark.parametrize(
    ("inputs", "options", "sums_in_memory"),
    [
        (arrays(*[(4, 4096, 32, 64)] * 3), {}, True),
        (arrays((2, 8192, 32, 128), *[(2, 8192, 8, 128)] * 2), {"is_causal": True}, True),
        (
            arrays(*[(4, 8, 4096, 256)] * 3, dtype=jnp.float16),
            {"is_causal": True, "layout": "BHSD"},
            False,
        ),
        (arrays(*[(4, 2048, 8, 96)] * 3), {}, True),
        (arrays((128, 197, 3, 12, 64)), {}, False),
        (arrays((256, 191, 3, 8, 25), dtype=jnp.float32), {}, False),
    ],
    ids=["head_64", "llama", "head_256", "head_96", "vit", "eeg_dino"],
)
def test_kernels_stay_in_registers_and_memory(inputs, options, sums_in_memory):
    d_output = jax.eval_shape(lambda inputs: attention(inputs, **options), inputs)
    compiled = compile_for_h100(lambda *args: both_passes(*args, **options), inputs, d_output)
    assert_budgets_hold(rlx_jax.explain(*inputs, **options, device="H100"), compiled)
    assert set(compiled.spilled_bytes) == {0}
    assert compiled.serialised_wgmma == []
    # Ten words for each row, the remainder of a 16-bit output, and any float32 dQ.
    per_element = (d_output.dtype != jnp.float32) + 4 * sums_in_memory
    rows = d_output.size // d_output.shape[-1]
    assert compiled.temporary_bytes <= 40 * rows + per_element * d_output.size


def test_a_tile_over_the_register_budget_spills():
    inputs = arrays(*[(4, 2048, 8, 128)] * 3)
    call = describe_separate(*map(jnp.zeros_like, inputs), None, None, {})
    tiles = ForwardTiles(3, 128, 1, 1, 64, take_turns=True)
    needs = budget.of(call.problem, call.operands, tiles)
    assert needs.registers > needs.allotted and needs.shared_bytes < budget.SHARED_BYTES
    with mock.patch.object(forward_rule, "choose", return_value=tiles):
        assert min(compile_for_h100(attention, inputs).spilled_bytes) > 0


def test_a_paged_step_reads_its_pages_in_place():
    cache = jax.eval_shape(lambda: rlx_jax.PagedKVCache.create(4, 2**17, 8, 128, jnp.bfloat16))
    compiled = compile_for_h100(rlx_jax.cached_attention, *arrays((4, 1, 32, 128)), cache)
    assert compiled.spilled_bytes == [0] and compiled.serialised_wgmma == []
    assert compiled.temporary_bytes < 2**20


@pytest.mark.parametrize(("dim", "dtype"), [(40, "float16"), (200, "float32")])
def test_every_option_lowers_for_cuda(dim, dtype):
    """Lowering checks shared memory, register layouts and TMA strides."""

    def gradient(inputs, bias, mask, lengths, ids, per_head, rng):
        def total(inputs, bias, per_head):
            output, residual = attention(
                inputs,
                bias=bias,
                mask=mask,
                local_window_size=(90, 3),
                query_seq_lengths=lengths,
                key_value_seq_lengths=lengths,
                query_offset=lengths,
                segment_ids=ids,
                softcap=20.0,
                sinks=per_head,
                alibi_slopes=per_head,
                dropout_rate=0.1,
                dropout_rng=rng,
                return_residual=True,
                reproducible_grad=True,
                implementation="mosaic_gpu",
            )
            return output.sum() + residual.sum()

        return jax.grad(total, (0, 1, 2))(inputs, bias, per_head)

    traced = jax.jit(gradient).trace(
        arrays((2, 200, 4, dim), (2, 200, 2, dim), (2, 200, 2, 24), dtype=dtype),
        *arrays((4, 200, 200), dtype=dtype),
        *arrays((2, 1, 200, 200), dtype=bool),
        *arrays((2,), (2, 200), dtype=jnp.int32),
        *arrays((4,), dtype=jnp.float32),
        jax.random.key(0),
    )
    assert traced.lower(lowering_platforms=("cuda",)).as_text().count("@mosaic_gpu") == 3
