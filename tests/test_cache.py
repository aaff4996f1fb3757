"""Both caches against the oracle on the whole sequences, and what happens when they run out."""

import re
from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from rlx_jax import KVCache, PagedKVCache, cached_attention, dot_product_attention, explain
from tests.support.accuracy import assert_accurate
from tests.support.backends import HOPPER, XLA, on
from tests.support.calls import normal, random_call, slopes
from tests.support.described_gpu import described_h100

both = pytest.mark.parametrize("kind", [KVCache, PagedKVCache])


def step(cache, query, key, value, lengths=None, **options):
    cache = cache.append(key, value, lengths)
    return cache, cached_attention(query, cache, **options)


compiled_step = jax.jit(step)


def count_up(cache, first, lengths, run=compiled_step):
    """Appends 20 tokens valued from `first` up. The output is the mean of a sequence's values."""
    values = np.tile(np.arange(first, first + 20, dtype=np.float32)[:, None, None], (2, 1, 1, 1))
    cache, output = run(cache, 0 * values[:, :1], values, values, np.array(lengths))
    return cache, output.ravel().tolist()


def tiny(kind, **options):
    return kind.create(2, 36, 1, 1, jnp.float32, **options)


def assert_no_page_is_lost(cache):
    table, stack, free = jax.device_get((cache.page_table, cache.free_pages, cache.num_free_pages))
    assert sorted([*table[table >= 0], *stack[:free]]) == list(range(cache.num_pages))


@both
@on(XLA, HOPPER)
def test_padded_chunks_then_single_steps_equal_whole_sequences(kind, backend):
    chunks = np.array([[150, 0, 37], [150, 150, 1], [140, 3, 150]])
    steps = np.array([[1, 1, 0], [1, 0, 1], [1, 1, 1]])
    totals = (chunks.sum(0) + steps.sum(0)).tolist()
    lengths = {"query_seq_lengths": totals, "key_value_seq_lengths": totals}
    rule = {
        "local_window_size": 300,
        "softcap": 9.0,
        "sinks": normal("H"),
        "alibi_slopes": slopes(),
    }
    call = random_call(600, batch=3, heads=4, kv_heads=2, is_causal=True, **rule, **lengths)
    options = {name: call.options[name] for name in rule}
    cache = kind.create(3, 1100, 2, 64, jnp.bfloat16)
    cache = replace(cache, key=cache.key + jnp.nan, value=cache.value + jnp.nan)

    def advance(cache, chunk):
        return step(cache, *chunk, implementation=backend.implementation, **options)

    decode = jax.jit(partial(jax.lax.scan, advance), donate_argnums=0)
    output, done = np.zeros_like(call.query), np.zeros(3, int)
    for counts in (chunks, steps):
        token = np.arange(counts.max())
        positions = (done + counts.cumsum(0) - counts)[..., None] + token
        rows, real = np.broadcast_arrays(np.arange(3)[:, None], token < counts[..., None])
        qkv = [array[rows, positions] for array in (call.query, call.key, call.value)]
        for array in qkv:
            array[~real] = np.nan
        with backend.context():
            cache, outputs = jax.block_until_ready(decode(cache, (*qkv, counts)))
        outputs, done = np.asarray(outputs), done + counts.sum(0)
        output[rows[real], positions[real]] = outputs[real]
        assert not outputs[~real].any()
    assert cache.lengths.tolist() == totals
    assert_accurate({"output": output[None]}, call)


@pytest.mark.parametrize(
    ("page_size", "dim", "dtype"),
    [(17, 64, "float16"), (18, 96, "bfloat16"), (24, 40, "float32"), (100, 128, "bfloat16")],
)
@pytest.mark.gpu
def test_hopper_reads_pages_of_odd_sizes(page_size, dim, dtype):
    lengths = np.array([1500, 333])
    rule = {"is_causal": True, "key_value_seq_lengths": lengths, "query_offset": lengths - 2}
    call = random_call(2, 1500, heads=4, kv_heads=2, dim=dim, dtype=dtype, **rule)
    cache = PagedKVCache.create(2, 1600, 2, dim, dtype, page_size)
    cache = replace(cache, key=cache.key * np.nan, value=cache.value * np.nan)
    cache = cache.append(call.key, call.value, lengths)
    output = cached_attention(call.query, cache, implementation="mosaic_gpu")
    assert_accurate({"output": np.asarray(output)[None]}, call, tensor_float=True)


@pytest.mark.parametrize(("dtype", "copies"), [("bfloat16", False), ("float32", True)])
def test_explain_says_when_pages_are_copied(dtype, copies):
    cache = jax.eval_shape(lambda: PagedKVCache.create(8, 8192, 8, 128, dtype, 100))
    plan = explain(jax.ShapeDtypeStruct((8, 1, 32, 128), dtype), cache, device="H100")
    assert plan.tiles.startswith("decode") and ("pages" in str(plan.copies)) == copies


@pytest.mark.parametrize("function", [cached_attention, explain])
@pytest.mark.parametrize("name", ["query_offset", "key_value_seq_lengths"])
def test_what_the_cache_knows_cannot_be_passed(function, name):
    with pytest.raises(TypeError, match=f"{name}.*no meaning here"):
        function(jnp.ones((1, 1, 4, 8)), KVCache.create(1, 64, 4, 8, "float32"), **{name: [3]})


def newest_attend(query, key, value):
    """In float64, from `[S,H,D]` queries that are the last positions of one key head's `[S,D]`."""
    scores = np.float64(query).swapaxes(0, 1) @ np.float64(key).T / np.sqrt(key.shape[1])
    weights = np.exp(scores) * np.tri(len(query), len(key), len(key) - len(query))
    return (weights / weights.sum(-1, keepdims=True) @ np.float64(value)).swapaxes(0, 1)


@pytest.mark.parametrize("paging", [{}, {"page_size": 64, "num_pages": 18}], ids=["rows", "pages"])
@on(XLA, HOPPER)
def test_speculative_steps_in_reused_slots_compile_once(paging, backend):
    rng, traces = np.random.default_rng(0), []
    cache = (PagedKVCache if paging else KVCache).create(3, 900, 1, 64, jnp.float16, **paging)
    prompts, lengths = np.float16(rng.standard_normal((3, 700, 2, 64))), [700, 62, 190]
    cache = cache.append(prompts[:, :, :1], prompts[:, :, 1:], lengths)
    stored = [prompt[:length] for prompt, length in zip(prompts, lengths, strict=True)]

    @jax.jit(donate_argnums=0)
    def speculate(cache, query, draft, counts, rejected, finished):
        traces.append(None)
        chunk = (query, draft[:, :, :1], draft[:, :, 1:], counts)
        cache, output = step(cache, *chunk, implementation=backend.implementation)
        return cache.truncate(cache.lengths - rejected).release(finished), output

    for turn in range(9):
        query, draft = (np.float16(rng.standard_normal((3, 5, heads, 64))) for heads in (4, 2))
        counts, finished = rng.integers(6, size=3), np.arange(3) == turn - 5
        rejected = rng.integers(counts + 1)
        with backend.context():
            cache, output = speculate(cache, query, draft, counts, rejected, finished)
            output = np.asarray(output)
        for row, count in enumerate(counts):
            tokens = np.concatenate([stored[row], draft[row, :count]])
            expected = newest_attend(query[row, :count], *tokens.swapaxes(0, 1))
            np.testing.assert_allclose(output[row, :count], expected, rtol=2e-3, atol=2e-3)
            assert not output[row, count:].any()
            stored[row] = tokens[: 0 if finished[row] else len(tokens) - rejected[row]]
        assert cache.lengths.tolist() == list(map(len, stored))
    assert len(traces) == 1
    if paging:
        assert_no_page_is_lost(cache)


def own_table(batch, capacity, heads, dim, dtype):
    pool = jnp.zeros((batch * capacity // 16, 16, heads, dim), dtype)
    table = jnp.arange(len(pool)).reshape(batch, -1)
    return PagedKVCache.from_arrays(pool, pool, table, np.zeros(batch, int))


@pytest.mark.parametrize(
    ("create", "batch", "kernels"),
    [(KVCache.create, 1, 3), (own_table, 4, 4), (PagedKVCache.create, 32, 5)],
    ids=["rows", "own_table", "pages"],
)
def test_a_donated_append_launches_few_gpu_kernels(create, batch, kernels):
    sharding = jax.NamedSharding(jax.sharding.Mesh([described_h100()], ("device",)), jax.P())
    cache, token = jax.tree.map(
        lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding),
        jax.eval_shape(
            lambda: (create(batch, 2**16, 8, 128, "float16"), jnp.ones((batch, 1, 8, 128), "half"))
        ),
    )
    compiled = jax.jit(type(cache).append, donate_argnums=0).lower(cache, token, token).compile()
    program = compiled.as_text().partition("\nENTRY")[2]
    assert 0 < len(re.findall(r" (?:fusion|copy|while|custom-call)\(", program)) <= kernels
    assert compiled.memory_analysis().temp_size_in_bytes < 4096


@both
def test_a_donated_step_holds_no_copy_of_the_cache(kind):
    cache = jax.eval_shape(lambda: kind.create(2, 2**18, 2, 64, jnp.bfloat16))
    token = jax.ShapeDtypeStruct((2, 1, 2, 64), jnp.bfloat16)
    with jax.default_device("cpu"):
        compiled = jax.jit(step, donate_argnums=0).lower(cache, token, token, token).compile()
    memory = compiled.memory_analysis()
    assert memory.alias_size_in_bytes >= 4 * cache.key.size
    assert memory.temp_size_in_bytes < cache.key.size / 20


@both
def test_overflow_under_jit_keeps_the_tokens_and_gives_nan_until_release(kind):
    full, _ = count_up(tiny(kind), 0, [20, 3])
    cache, means = count_up(full, 3, [17, 2])
    assert cache.overflowed.tolist() == [True, False] and cache.lengths.tolist() == [20, 5]
    np.testing.assert_allclose(means, [np.nan, 2])
    assert (cache.value != full.value).sum() == 2
    cache, means = count_up(cache, 0, [1, 0])
    assert np.isnan(means[0]) and cache.lengths.tolist() == [20, 5]
    cache, means = count_up(jax.jit(lambda cache: cache.release(0))(cache), 5, [3, 1])
    np.testing.assert_allclose(means, [6, 2.5])
    # Traced lengths that the chunk cannot supply are recorded too.
    assert count_up(cache, 0, [21, -1])[0].overflowed.all()
    np.testing.assert_allclose(count_up(full, 20, [16, 0])[1], [17.5, 1])
    with pytest.raises(ValueError, match="sequence 0 holds 20 tokens and cannot take 17"):
        count_up(full, 0, [17, 2], run=step)


def test_pages_return_to_the_pool():
    cache, _ = count_up(tiny(PagedKVCache, num_pages=3), 0, [20, 16])
    assert cache.num_free_pages == 0
    with pytest.raises(ValueError, match=r"sequence 1 .* 0 free pages"):
        count_up(cache, 0, [1, 1], run=step)
    np.testing.assert_allclose(count_up(cache, 20, [1, 1])[1], [10, np.nan])

    shorten = jax.jit(lambda cache, *changes: cache.truncate(changes[0]).release(changes[1]))
    cache = shorten(cache, np.array([11, 30]), np.array([False, False]))
    cache, means = count_up(cache, 16, [0, 5])
    np.testing.assert_allclose(means, [5, 10])
    assert (np.asarray(cache.page_table) >= 0).tolist() == [[1, 0, 0], [1, 1, 0]]
    assert_no_page_is_lost(cache)
    cache = shorten(cache, cache.lengths, np.array([True, True]))
    assert cache.num_free_pages == 3 and sorted(cache.free_pages.tolist()) == [0, 1, 2]
    assert (np.asarray(cache.page_table) == -1).all()


@pytest.mark.parametrize("batch", [3, 600])
def test_a_refused_request_for_pages_holds_up_no_other(batch):
    @jax.jit
    def run(tokens, lengths):
        cache = PagedKVCache.create(batch, 32, 1, 1, jnp.float32, num_pages=3)
        cache = cache.append(tokens, tokens, lengths)
        return cache, cache.truncate(lengths // 2)

    lengths = np.pad([32, 32, 1], (batch - 3, 0))
    cache, halved = run(np.ones((batch, 32, 1, 1), np.float32), lengths)
    assert cache.lengths.tolist()[-3:] == [32, 0, 1]
    assert np.flatnonzero(cache.overflowed).tolist() == [batch - 2]
    assert_no_page_is_lost(cache)
    assert_no_page_is_lost(halved)


@on(XLA, HOPPER)
def test_traced_pages_outside_the_pool_spoil_only_their_sequence(backend):
    pool = np.broadcast_to(np.arange(4, dtype=np.float16)[:, None, None, None], (4, 16, 1, 64))

    @jax.jit
    def attend(pool, table):
        cache = PagedKVCache.from_arrays(pool, pool, table, [32, 32, 32, 16])
        query = jnp.zeros((4, 1, 2, 64), pool.dtype)
        return cached_attention(query, cache, implementation=backend.implementation)

    with backend.context():
        output = np.asarray(attend(pool, np.array([[0, 2**30], [3, 2], [-(2**30), 4], [1, 2**30]])))
    np.testing.assert_array_equal(output.mean((1, 2, 3)), [np.nan, 2.5, np.nan, 1])


def test_wide_traced_integers_do_not_wrap():
    @jax.jit
    def run(wide):
        cache = KVCache.from_arrays(POOL[:2], POOL[:2], [5, 5])
        paged = PagedKVCache.from_arrays(POOL, POOL, wide[:, None], [5, 5])
        shortened = cache.truncate(wide).release(wide)
        return cache.append(TOKEN, TOKEN, wide).overflowed, paged.overflowed, shortened.lengths

    with jax.enable_x64():
        *overflowed, lengths = jax.device_get(run(np.array([2**32, 2**32 + 1])))
    assert np.all(overflowed) and lengths.tolist() == [5, 5]


def test_a_user_table_shares_pages_and_is_never_left():
    pool = np.arange(64, dtype=np.float32).reshape(4, 16, 1, 1)

    @jax.jit
    def run(table, *chunk):
        return step(PagedKVCache.from_arrays(pool, pool, table, [16, 16]), *chunk)

    cache, means = count_up(np.array([[0, 3], [0, 1]]), 16, [3, 1], run)
    np.testing.assert_allclose(means, [9, 8], rtol=1e-6)
    assert cache.append(TOKEN, TOKEN).lengths.tolist() == [20, 18]
    assert cache.value[3, :4].ravel().tolist() == [16, 17, 18, 51]
    for table in ([[0, -1], [0, 4]], [[-7, 3], [2**30, 1]]):
        cache, means = count_up(np.array(table), 99, [3, 1], run)
        assert np.isnan(means).all()
        np.testing.assert_array_equal(cache.value, pool)


def paged_call():
    call = random_call(3, 32, dim=4, dtype="float32")
    table, lengths = np.array([[2, 0], [3, 1]]), np.array([32, 18])

    def paged(query, key, value, **options):
        pools = (x.reshape(4, 16, 2, 4)[np.argsort(table.ravel())] for x in (key, value))
        return cached_attention(query, PagedKVCache.from_arrays(*pools, table, lengths), **options)

    plain = {"is_causal": True, "query_offset": lengths - 3, "key_value_seq_lengths": lengths}
    return call, paged, partial(dot_product_attention, implementation="reference", **plain)


def test_pages_work_under_vmap_and_grad():
    call, *functions = paged_call()

    def transformed(attend):
        queries, keys = (jnp.stack([x, -x]) for x in (call.query, call.key))
        gradient = jax.grad(lambda *qkv: (attend(*qkv) * call.d_output).sum(), (0, 1, 2))
        return (
            jax.vmap(attend, (0, 0, None))(queries, keys, call.value),
            *jax.vmap(gradient, (0, None, None))(queries, call.key, call.value),
        )

    results = (jax.jit(partial(transformed, attend))() for attend in functions)
    for actual, expected in zip(*results, strict=True):
        np.testing.assert_allclose(actual, expected, atol=1e-5)


def test_other_query_layouts_a_mask_and_the_residual():
    call, paged, plain = paged_call()
    options = {
        "mask": np.arange(32) % 3 > 0,
        "return_residual": True,
        "implementation": "reference",
    }

    @jax.jit
    def run(query, *cached):
        flat, residual = paged(query.reshape(2, 3, 8), *cached, num_heads=2, **options)
        swapped, _ = paged(query.swapaxes(1, 2), *cached, layout="BHSD", **options)
        return flat, swapped, residual, plain(query, *cached, **options)

    flat, swapped, residual, expected = jax.device_get(run(call.query, call.key, call.value))
    np.testing.assert_allclose(flat, expected[0].reshape(2, 3, 8), atol=1e-6)
    np.testing.assert_allclose(swapped, expected[0].swapaxes(1, 2), atol=1e-6)
    np.testing.assert_allclose(residual, expected[1], atol=1e-6)


@both
def test_strict_promotion_and_64_bit_integers(kind):
    def run(token, lengths):
        cache, output = step(tiny(kind), token, token, token, lengths, query_seq_lengths=lengths)
        return cache.truncate(lengths).release([1]), output

    with jax.enable_x64(), jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        cache, _ = jax.eval_shape(run, np.ones((2, 3, 1, 1), np.float32), np.array([1, 2]))
        assert cache.lengths.dtype == np.int32
        assert jax.tree.leaves(cache) == jax.tree.leaves(jax.eval_shape(lambda: tiny(kind)))


@both
def test_a_step_keeps_an_explicit_sharding(kind):
    mesh = jax.sharding.AbstractMesh((2,), ("x",), (jax.sharding.AxisType.Explicit,))

    def by_batch(array):
        sharding = jax.NamedSharding(mesh, jax.P("x" if len(array) == 2 else None))
        return jax.ShapeDtypeStruct(array.shape, array.dtype, sharding=sharding)

    cache, token = jax.tree.map(by_batch, (tiny(kind), TOKEN))
    with jax.sharding.use_abstract_mesh(mesh):
        after = jax.eval_shape(lambda cache, x: step(cache, x, x, x)[0].release(1), cache, token)
    first_axes = ([x.sharding.spec[0] for x in jax.tree.leaves(tree)] for tree in (after, cache))
    assert next(first_axes) == next(first_axes)


TOKEN, POOL = np.ones((2, 1, 1, 1), np.float32), np.ones((4, 16, 1, 1), np.float32)
BAD = {
    "capacity must be a positive": lambda _: KVCache.create(2, 0, 1, 1, jnp.float32),
    "page_size must be a positive": lambda _: tiny(PagedKVCache, page_size=0),
    "num_kv_heads must be a positive": lambda _: KVCache.create(2, 4, None, 1, jnp.float32),
    "floating dtype": lambda _: KVCache.create(2, 4, 1, 1, jnp.int8),
    "one token has S = 1": lambda cache: cache.append(TOKEN[:, 0], TOKEN[:, 0]),
    r"value must be \[B,S": lambda cache: cache.append(TOKEN, TOKEN.repeat(2, 1)),
    "the cache holds float32": lambda cache: cache.append(np.float16(TOKEN), TOKEN),
    "lengths must lie from 0 to 1": lambda cache: cache.append(TOKEN, TOKEN, [1, 2]),
    r"shape \[B\]": lambda cache: cache.append(TOKEN, TOKEN, [1]),
    "the last sequence": lambda cache: cache.release(2),
    "last page.*got 4": lambda _: PagedKVCache.from_arrays(POOL, POOL, [[0, 4]], [3]),
    "within the lengths": lambda _: PagedKVCache.from_arrays(POOL, POOL, [[0, -1]], [17]),
    "sequence 0 would write to page 0": lambda _: PagedKVCache.from_arrays(
        POOL, POOL, [[1, 0], [0, 2]], [16, 16]
    ).append(TOKEN, TOKEN),
    "the capacity.*got 17": lambda _: KVCache.from_arrays(POOL, POOL, [1, 1, 1, 17]),
    "one batch size": lambda cache: cached_attention(TOKEN[:1], cache),
    r"query must be \[B,S,H,D\]": lambda cache: cached_attention(TOKEN[:, 0], cache),
    "no meaning here": lambda cache: cached_attention(TOKEN, cache, query_offset=3),
    "must be a KVCache": lambda _: cached_attention(TOKEN, POOL),
}


@pytest.mark.parametrize("message", BAD)
def test_bad_input_names_its_cause(message):
    with pytest.raises((ValueError, TypeError), match=message):
        BAD[message](tiny(KVCache))
