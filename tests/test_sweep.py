"""Random shapes and combinations of options against the oracle. `--sweep N` runs N a backend."""

import random

import pytest

from tests.support.backends import HOPPER, INTERPRETER, XLA
from tests.support.calls import booleans, normal, random_call, segments, slopes, traced

DEFAULT_COUNTS = {XLA: 4, INTERPRETER: 2, HOPPER: 20}


def pytest_generate_tests(metafunc):
    count, start = map(metafunc.config.getoption, ("sweep", "sweep_start"))
    cases = [
        pytest.param(backend, seed, id=f"{seed}-{backend.name}", marks=backend.marks)
        for backend, default in DEFAULT_COUNTS.items()
        for seed in range(start, start + (default if count is None else count))
    ]
    metafunc.parametrize(("backend", "seed"), cases)


def random_shape(rng, longest):
    def length():
        near_a_tile_edge = 64 * rng.randint(1, longest // 64) + rng.choice([-1, 0, 1])
        return rng.choice([rng.randint(2, 64), rng.randint(65, longest), near_a_tile_edge])

    storage = rng.choice(["BSHD", "BSHD", "BHSD", "flat", "packed flat", "packed grouped"])
    kv_heads, group = rng.choice([(1, 3), (2, 1), (2, 2), (3, 1)])
    queries = length()
    dim = rng.choice([64, 128, 8 * rng.randint(2, 32), 8 * rng.randint(2, 32), rng.randint(9, 256)])
    shape = {
        "storage": storage,
        "batch": rng.randint(2, 3) if queries > 16 else 8,
        "queries": queries,
        "heads": kv_heads * group,
        "kv_heads": kv_heads * group if storage == "packed flat" else kv_heads,
        "dim": dim,
        "dtype": rng.choice(["bfloat16", "bfloat16", "float16", "float16", "float32"]),
    }
    if "packed" in storage:
        return shape | {"keys": queries}
    value_dim = rng.choice([dim, dim, 8 * rng.randint(2, 32)])
    return shape | {"keys": rng.choice([queries, length()]), "value_dim": value_dim}


def random_options(rng, shape):
    queries, keys = shape["queries"], shape["keys"]

    def each_row(low, high):
        return [rng.randint(low, high) for _ in range(shape["batch"])]

    def broadcast(axes):
        return "".join(rng.choice([axis, "1"]) for axis in axes)

    def side():
        return rng.choice([None, rng.randint(1, 64), rng.randint(1, keys)])

    candidates = {
        "scale": rng.choice([0.05, -0.1, traced(0.07)]),
        "local_window_size": (side(), side()),
        "query_seq_lengths": [queries, *each_row(0, queries)[1:]],
        "key_value_seq_lengths": [*each_row(0, keys)[1:], keys],
        "query_offset": rng.choice([keys - queries, each_row(-queries // 2, keys // 2)]),
        "segment_ids": segments(rng.randint(2, 4), rng.random() < 0.3, pair=queries != keys),
        "mask": booleans(broadcast("BHQ") + "K"),
        "bias": normal(broadcast("BHQ") + "K", rng.choice(["float32", shape["dtype"]])),
        "softcap": rng.choice([2.0, 30.0]),
        "sinks": normal("H"),
        "alibi_slopes": slopes(),
        "dropout_rate": rng.choice([0.1, 0.5]),
        "reproducible_grad": True,
    }
    chosen = rng.sample(list(candidates), rng.choice([0, 1, 2, 3, 6]))
    flags = {name: rng.random() < 0.5 for name in ("is_causal", "return_residual")}
    return {name: candidates[name] for name in chosen} | flags


def test_random_call(backend, seed):
    rng = random.Random(seed)
    shape = random_shape(rng, longest=260 if backend is not HOPPER else 700 if seed % 4 else 1500)
    backend.check(random_call(**shape, **random_options(rng, shape), seed=seed))
