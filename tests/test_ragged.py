"""Ragged attention against the oracle with a dense mask, and the conversions around it."""

import jax
import numpy as np
import pytest

import rlx_jax
from rlx_jax import ragged
from rlx_jax.core.mask import Interval
from rlx_jax.core.schedule import bounds_blocks, segment_blocks
from tests.support.accuracy import assert_accurate
from tests.support.backends import HOPPER, REFERENCE, XLA, on
from tests.support.calls import random_call

SLOPES = np.array([0.05, 0.01], np.float32)


def as_dense(query_offsets, key_offsets, tokens, is_causal=False, window=None, slopes=None):
    """The same call with a mask and a bias, built sequence by sequence."""
    mask, bias = np.zeros(tokens, bool), np.zeros((2, *tokens), np.float32)
    for n in range(len(query_offsets) - 1):
        rows, columns = (np.arange(*ends[n : n + 2]) for ends in (query_offsets, key_offsets))
        ahead = np.arange(-len(columns), 0) - np.arange(-len(rows), 0)[:, None]
        visible = ((ahead <= 0) | (not is_causal)) & (abs(ahead) <= (window or np.inf))
        mask[np.ix_(rows, columns)] = visible
        if slopes is not None:
            bias[:, rows[:, None], columns] = -slopes[:, None, None] * abs(ahead)
    lengths = {"query_seq_lengths": [query_offsets[-1]], "key_value_seq_lengths": [key_offsets[-1]]}
    sizes = {"batch": 1, "heads": 2, "kv_heads": 1}
    return random_call(*tokens, **sizes, mask=mask, bias=bias, return_residual=True, **lengths)


def check(backend, query_offsets, key_offsets, tokens, **rule):
    call = as_dense(query_offsets, key_offsets or query_offsets, tokens, **rule)
    call.query[:, query_offsets[-1] :] = np.nan
    for array in (call.key, call.value):
        array[:, (key_offsets or query_offsets)[-1] :] = np.nan

    @jax.jit
    def both_passes(qkv, offsets, cotangent):
        def attend(*qkv):
            return rlx_jax.ragged_attention(
                *qkv,
                *offsets,
                is_causal=rule.get("is_causal", False),
                local_window_size=rule.get("window"),
                alibi_slopes=rule.get("slopes"),
                return_residual=True,
                implementation=backend.implementation,
            )

        result, pull_back = jax.vjp(attend, *qkv)
        return result, pull_back(cotangent), {}

    offsets = [np.array(ends) for ends in (query_offsets, key_offsets) if ends]
    qkv = call.query[0], call.key[0], call.value[0]
    with backend.context():
        results = call.named(both_passes(qkv, offsets, (call.d_output[0], call.d_residual[0])))
    assert_accurate(results, call)
    return {name: array[0, 0] for name, array in results.items()}


@on(XLA, HOPPER)
def test_tokens_after_the_last_offset_give_zeros(backend):
    results = check(backend, [0, 144, 144, 432, 944], None, (946, 946), is_causal=1)
    for name in ("output", "d_query", "d_key", "d_value"):
        assert not results[name][944:].any()


@on(XLA, HOPPER)
def test_keys_without_queries_have_zero_gradients(backend):
    offsets = [0, 0, 302, 512, 512], [0, 317, 535, 640, 1024]
    results = check(backend, *offsets, (512, 1024))
    for name in ("d_key", "d_value"):
        assert not results[name][:317].any() and not results[name][640:].any()


@on(REFERENCE, XLA, HOPPER)
def test_queries_are_the_last_positions_of_their_sequence(backend):
    # One query, more queries than keys, no keys, and a chunk of a longer sequence.
    offsets = [0, 1, 300, 310, 590], [0, 400, 500, 500, 1100]
    check(backend, *offsets, (600, 1111), is_causal=True, window=150, slopes=SLOPES)


def test_vmap_over_offsets_equals_a_loop():
    query = np.random.default_rng(0).standard_normal((9, 16), np.float32)
    offsets = np.array([[0, 2, 9], [0, 5, 6]])

    def attend(keys):
        options = {"is_causal": True, "num_heads": 2}
        return rlx_jax.ragged_attention(query, query, query, [0, 4, 8], keys, **options)

    expected = [attend(keys) for keys in offsets]
    np.testing.assert_allclose(jax.jit(jax.vmap(attend))(offsets), expected, atol=1e-6)


@on(XLA, HOPPER)
def test_bad_traced_offsets_stay_inside_the_data(backend):
    tokens = np.ones((300, 1, 64), np.float16)
    options = {"is_causal": True, "implementation": backend.implementation}
    attend = jax.jit(lambda x, *ends: rlx_jax.ragged_attention(0 * x, x, x, *ends, **options))
    for bad in ([0, 270, 30], [0, 140, 2**31 - 1], [-500, -2, 4], [130, 150, 300]):
        with backend.context():
            output = np.asarray(attend(tokens, np.array(bad), np.array(bad[::-1])))
        assert np.isin(output, (0, 1)).all()


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.any_jax
def test_the_schedule_from_bounds_is_tight(transposed):
    queries, keys, rng = 37, 50, np.random.default_rng(0)
    start = np.sort(rng.integers(keys, size=(6, queries)))
    stop = np.minimum(start + 20, keys)
    stop[:, 30:] = 0
    visible = (start[..., None] <= np.arange(keys)) & (np.arange(keys) < stop[..., None])
    visible = visible.swapaxes(1, 2) if transposed else visible
    schedule = jax.jit(lambda *ends: bounds_blocks(Interval(*ends), keys, 4, 8, transposed))
    blocks = np.stack(schedule(start, stop), -1)
    assert (blocks[..., 1] < blocks[..., 2]).any()
    for batch, row in np.ndindex(blocks.shape[:2]):
        first, full_start, full_stop, last = blocks[batch, row]
        strip = visible[batch, 4 * row : 4 * row + 4]
        needed = np.flatnonzero(strip.any(0)) // 8
        assert (first, last) == (needed[0], needed[-1] + 1) if needed.size else first == last
        assert strip[:, 8 * full_start : 8 * full_stop].all()


@pytest.mark.any_jax
def test_a_million_tokens_get_a_tight_schedule_in_little_memory():
    total, block = 1_000_000, 128
    offsets = np.sort([0, total, *np.random.default_rng(0).integers(total, size=1000)])

    def schedule(offsets):
        ids = ragged.offsets_to_segment_ids(offsets, total)[None]
        return segment_blocks(ids, ids, block, block)

    compiled = jax.jit(schedule).lower(offsets).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 100 * total
    blocks, first = compiled(offsets), np.arange(0, total, block)
    start = offsets[np.searchsorted(offsets, first, "right") - 1]
    stop = offsets[np.searchsorted(offsets, np.minimum(first + block, total))]
    np.testing.assert_array_equal(blocks.start, [start // block])
    np.testing.assert_array_equal(blocks.stop, [-(-stop // block)])


def test_conversions_agree():
    @jax.jit
    def convert(padded, lengths):
        tokens, offsets = ragged.unpad(padded, lengths, total=7)
        ids = ragged.offsets_to_segment_ids(offsets, 7)
        return {
            "tokens": tokens,
            "offsets": ragged.lengths_to_offsets(lengths),
            "ids": ids,
            "from ids": ragged.segment_ids_to_offsets(ids, 3),
            "lengths": ragged.offsets_to_lengths(offsets),
            "padded": ragged.pad(tokens, offsets, 3),
        }

    results = convert(np.arange(1, 13).reshape(3, 4), np.array([3, 0, 2]))
    assert {name: array.tolist() for name, array in results.items()} == {
        "tokens": [1, 2, 3, 9, 10, 0, 0],
        "offsets": [0, 3, 3, 5],
        "ids": [0, 0, 0, 2, 2, 3, 3],
        "from ids": [0, 3, 3, 5],
        "lengths": [3, 0, 2],
        "padded": [[1, 2, 3], [0, 0, 0], [9, 10, 0]],
    }


def test_no_tokens_pad_to_zeros():
    assert ragged.pad(np.ones(0), [0, 0], 2).tolist() == [[0, 0]]
    assert ragged.unpad(np.ones((1, 0)), [0], total=2)[0].tolist() == [0, 0]


def test_wide_padding_ids_do_not_wrap():
    assert ragged.segment_ids_to_offsets([0, 1, 2**32], 2).tolist() == [0, 1, 2]


def attend(*offsets, shape=(8, 2, 4), **options):
    return rlx_jax.ragged_attention(*[np.ones(shape, np.float32)] * 3, *offsets, **options)


BAD = {
    "never decrease": lambda: attend([0, 5, 3]),
    "start at 0": lambda: attend([3, 8]),
    "number of queries.*got 9": lambda: attend([0, 9]),
    "key_value_offsets.*number of keys": lambda: attend([0, 8], [0, 2**32 + 1]),
    "same sequences": lambda: attend([0, 8], [0, 4, 8]),
    "must be integers": lambda: attend([0.0, 8.0]),
    "no entries": lambda: attend(np.zeros(0, int)),
    r"must be \[T,H,D\]": lambda: attend([0, 8], shape=(1, 8, 2, 4)),
    "no meaning here": lambda: attend([0, 8], query_offset=1),
    "padded length.*got 5": lambda: ragged.pad(np.ones(8), [0, 5], 4),
    "sum of lengths": lambda: ragged.unpad(np.ones((2, 4)), [4, 3], total=6),
    "sum of lengths.*int32": lambda: ragged.lengths_to_offsets([2**31 - 1, 1]),
    "total must.*static": lambda: jax.jit(ragged.offsets_to_segment_ids)(np.array([0, 2]), 2),
    "length must.*got 2.5": lambda: ragged.pad(np.ones(8), [0, 2], 2.5),
    "must ascend": lambda: ragged.segment_ids_to_offsets([1, 0], 2),
    "lengths must lie": lambda: ragged.lengths_to_offsets([2, -1]),
}


@pytest.mark.parametrize("message", BAD)
def test_bad_input_names_its_cause(message):
    with pytest.raises((ValueError, TypeError), match=message):
        BAD[message]()
