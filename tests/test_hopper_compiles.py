"""What lowering and compiling for an H100 show with no GPU: spills, stray copies and memory."""

import jax
import jax.numpy as jnp
import pytest

import rlx_jax
from tests.support.described_gpu import compile_for_h100


def arrays(*shapes, dtype=jnp.bfloat16):
    return [jax.ShapeDtypeStruct(shape, dtype) for shape in shapes]


def attention(inputs, **options):
    function = rlx_jax.packed_attention if len(inputs) == 1 else rlx_jax.dot_product_attention
    return function(*inputs, **options)


def both_passes(inputs, d_output, **options):
    output, pull_back = jax.vjp(lambda inputs: attention(inputs, **options), inputs)
    return output, pull_back(d_output)


@pytest.mark.parametrize(
    ("inputs", "options"),
    [
        (arrays(*[(4, 4096, 32, 64)] * 3), {}),
        (arrays((2, 8192, 32, 128), *[(2, 8192, 8, 128)] * 2), {"is_causal": True}),
        (
            arrays(*[(4, 8, 4096, 256)] * 3, dtype=jnp.float16),
            {"is_causal": True, "layout": "BHSD"},
        ),
        (arrays(*[(4, 2048, 8, 96)] * 3), {}),
        (arrays((128, 197, 3, 12, 64)), {}),
        (arrays((256, 191, 3, 8, 25), dtype=jnp.float32), {}),
    ],
    ids=["head_64", "llama", "head_256", "head_96", "vit", "eeg_dino"],
)
def test_kernels_stay_in_registers_and_memory(inputs, options):
    d_output = jax.eval_shape(lambda inputs: attention(inputs, **options), inputs)
    compiled = compile_for_h100(lambda *args: both_passes(*args, **options), inputs, d_output)
    assert compiled.spilled_bytes == [0, 0]
    assert compiled.serialised_wgmma == []
    # A float32 dQ, or nothing of its size for a short head, and ten words for each row.
    rows, short = d_output.size // d_output.shape[-1], len(inputs) == 1
    assert compiled.temporary_bytes <= 4 * (10 * rows + (0 if short else d_output.size))


@pytest.mark.parametrize(("dim", "dtype"), [(40, "float16"), (200, "float32")])
def test_every_option_lowers_for_cuda(dim, dtype):
    """Lowering checks shared memory, register layouts and TMA strides."""

    def gradient(inputs, bias, mask, lengths, ids, per_head, rng):
        def total(inputs, bias):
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
            )
            return output.sum() + residual.sum()

        return jax.grad(total, (0, 1))(inputs, bias)

    traced = jax.jit(gradient).trace(
        arrays((2, 200, 4, dim), (2, 200, 2, dim), (2, 200, 2, 24), dtype=dtype),
        *arrays((4, 200, 200), dtype=dtype),
        *arrays((2, 1, 200, 200), dtype=bool),
        *arrays((2,), (2, 200), dtype=jnp.int32),
        *arrays((4,), dtype=jnp.float32),
        jax.random.key(0),
    )
    assert traced.lower(lowering_platforms=("cuda",)).as_text().count("@mosaic_gpu") == 2
