"""Times a whole decode step, `append` and then `cached_attention`, on donated caches."""

import argparse
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from tabulate import tabulate

import rlx_jax
from benchmarks.harness import Unjitted
from benchmarks.inputs import make_inputs, unpack
from benchmarks.workloads import Workload, load_workloads
from rlx_jax import timing
from rlx_jax.cache.base import Cache

_SPARE_TOKENS = 64  # More than the timed steps add.
_LARGEST_ERROR = 0.01  # Relative, in bfloat16.
# How to create each cache, and its capacity in multiples of what is used.
CACHES: dict[str, tuple[Callable[..., Cache], int]] = {
    "Contiguous": (rlx_jax.KVCache.create, 1),
    "Pages of 64": (partial(rlx_jax.PagedKVCache.create, page_size=64), 1),
    "Pages of 16": (partial(rlx_jax.PagedKVCache.create, page_size=16), 1),
    "Contiguous, 8x capacity": (rlx_jax.KVCache.create, 8),
    "Pages of 16, 8x capacity": (partial(rlx_jax.PagedKVCache.create, page_size=16), 8),
}


def step(cache: Cache, query: jax.Array, key: jax.Array, value: jax.Array) -> tuple:
    cache = cache.append(key, value)
    return cache, rlx_jax.cached_attention(query, cache)


def prepare(workload: Workload, name: str) -> Callable[[], float]:
    """Compiles, and returns a function that gives the checked time of a step in seconds."""
    create, times = CACHES[name]
    capacity = (workload.kv_len + _SPARE_TOKENS) * times

    def start() -> tuple:
        operands, _, indices, _ = make_inputs(workload)
        query, key, value = unpack(operands)
        cache = create(workload.batch, capacity, workload.kv_heads, workload.head_dim, key.dtype)
        return cache.append(key, value, indices.key_lengths), (query, key[:, :1], value[:, :1])

    def expected(lengths: jax.Array) -> jax.Array:
        """Each step appends the first token again."""
        operands, _, indices, _ = make_inputs(workload)
        copies = 1 + (lengths - indices.key_lengths)[:, None] * (jnp.arange(workload.kv_len) == 0)
        bias, used = jnp.log(copies)[:, None, None], indices.key_lengths
        return rlx_jax.dot_product_attention(
            *unpack(operands), bias, key_value_seq_lengths=used, implementation="xla"
        )

    starting = jax.jit(start).lower().compile()
    cache_shape, token_shapes = jax.eval_shape(start)
    stepping = jax.jit(step, donate_argnums=0).lower(cache_shape, *token_shapes).compile()
    checking = jax.jit(expected).lower(cache_shape.lengths).compile()

    def measure() -> float:
        cache, token = starting()

        def next_step() -> jax.Array:
            nonlocal cache
            cache, output = stepping(cache, *token)
            return output

        _, seconds = timing.measure(Unjitted(next_step))
        output, right = np.float32(next_step()), np.float32(checking(cache.lengths))
        if not np.linalg.norm(output - right) <= _LARGEST_ERROR * np.linalg.norm(right):
            raise RuntimeError(f"the output of a step is wrong: {name}, {workload}")
        return seconds

    return measure


def main() -> None:
    argparse.ArgumentParser(prog="python -m benchmarks.steps", description=__doc__).parse_args()
    workloads = load_workloads()["decode"]
    with ThreadPoolExecutor() as pool:
        cells = {
            row: [pool.submit(prepare, workload, name) for name in CACHES]
            for row, workload in workloads.items()
        }
    table = [[row, *(cell.result()() * 1e6 for cell in cells[row])] for row in cells]
    print(tabulate(table, ["Step, µs", *CACHES], "github", floatfmt=".1f"))


if __name__ == "__main__":
    main()
