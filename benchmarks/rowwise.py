"""Times the row-wise path against jax.nn's XLA path on a GPU: `python -m benchmarks.rowwise`."""

import argparse
import functools
import itertools
import os
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import numpy as np

import rlx_jax
from benchmarks.harness import UNTUNED

# The dtype, the head size and the matmul precision.
KINDS = {
    "bfloat16": ("bfloat16", 128, "default"),
    "head-512": ("bfloat16", 512, "default"),
    "highest": ("float32", 128, "highest"),
    "float64": ("float64", 128, "default"),
}
# The batch and the heads at each length.
SIZES = {1024: (8, 8), 4096: (2, 8), 8192: (1, 8), 32768: (1, 16)}
LENGTHS = 1024, 4096, 32768
COLUMNS = list(itertools.product(("full", "causal"), ("forward", "train")))
PEER = functools.partial(jax.nn.dot_product_attention, implementation="xla")
OURS = functools.partial(rlx_jax.dot_product_attention, implementation="xla")


class Row(NamedTuple):
    length: int
    kind: str
    mask: str
    pass_name: str

    @property
    def array(self) -> jax.ShapeDtypeStruct:
        (dtype, dim, _), (batch, heads) = KINDS[self.kind], SIZES[self.length]
        return jax.ShapeDtypeStruct((batch, self.length, heads, dim), np.dtype(dtype))

    def lower(self, attention: Callable) -> jax.stages.Lowered:
        def run(query: Any, key: Any, value: Any, cotangent: Any) -> Any:
            forward = functools.partial(attention, is_causal=self.mask == "causal")
            if self.pass_name == "forward":
                return forward(query, key, value)
            output, pull_back = jax.vjp(forward, query, key, value)
            return output, pull_back(cotangent)

        with jax.default_matmul_precision(KINDS[self.kind][2]):
            return jax.jit(run).lower(*[self.array] * 4)


@functools.lru_cache(1)
def random_array(like: jax.ShapeDtypeStruct) -> jax.Array:
    """One head of normal values, repeated."""
    head = np.random.default_rng(0).standard_normal((1, like.shape[1], 1, like.shape[3]))
    return jax.numpy.broadcast_to(head.astype(like.dtype), like.shape)


def milliseconds(compiled: Callable, *arguments: Any, once: bool = False) -> float:
    """By the wall clock, which unlike the kernels' times counts a loop's waits for the host."""

    def each_of(calls: int) -> float:
        start = time.perf_counter()
        for _ in range(calls):
            outputs = compiled(*arguments)
        jax.block_until_ready(outputs)
        return (time.perf_counter() - start) / calls * 1e3

    first = each_of(1)
    if once:
        return first
    calls = max(round(10 / each_of(1)), 1)
    return statistics.median(each_of(calls) for _ in range(3))


def temporary_bytes(compiled: jax.stages.Compiled) -> int:
    analysis: Any = compiled.memory_analysis()
    return analysis.temp_size_in_bytes


def cell(row: Row, peer: jax.stages.Compiled, ours: jax.stages.Compiled) -> str:
    arguments = [random_array(row.array)] * 4
    if temporary_bytes(peer) > jax.devices()[0].memory_stats()["bytes_limit"]:
        return f"{milliseconds(ours, *arguments, once=True):.0f} / too large"
    return " / ".join(f"{milliseconds(compiled, *arguments):.2f}" for compiled in (ours, peer))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kinds", nargs="+", choices=KINDS, default=KINDS)
    parser.add_argument("--lengths", nargs="+", type=int, choices=SIZES, default=LENGTHS)
    parser.add_argument("--autotune", action="store_true", help="as XLA does by default; slow")
    options = parser.parse_args()
    jax.config.update("jax_enable_x64", True)
    lines = list(itertools.product(options.lengths, options.kinds))
    rows = [Row(*line, *column) for line in lines for column in COLUMNS]
    flags = None if options.autotune else UNTUNED
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        futures = {
            row: [pool.submit(row.lower(attention).compile, flags) for attention in (PEER, OURS)]
            for row in rows
            if row.mask == "full" or row.length < max(SIZES)
        }
    programs = {row: [future.result() for future in pair] for row, pair in futures.items()}
    print(f"{jax.devices()[0].device_kind}, JAX {jax.__version__}; ms, row-wise / XLA")
    print("| S | Kind | Forward | Train | Causal forward | Causal train | Temp. GB, train |")
    print("|---" * 7 + "|")
    for line in lines:
        rows = [Row(*line, *column) for column in COLUMNS]
        times = [cell(row, *programs[row]) if row in programs else "" for row in rows]
        memory = " / ".join(f"{temporary_bytes(x) / 1e9:.1f}" for x in programs[rows[1]][::-1])
        print("|", " | ".join([*map(str, line), *times, memory]), "|", flush=True)


if __name__ == "__main__":
    main()
