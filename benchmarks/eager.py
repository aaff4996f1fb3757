"""Times what an eager call costs in Python, through each interface."""

import statistics
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

import rlx_jax
from rlx_jax.flax import MultiHeadAttention, attention_fn

# So small that the device never holds Python up.
_LENGTH, _HEADS, _HEAD_DIM = 16, 2, 64
_CALLS = 300


def _sliced(qkv: jax.Array) -> jax.Array:
    return rlx_jax.dot_product_attention(qkv[:, :, 0], qkv[:, :, 1], qkv[:, :, 2], is_causal=True)


def _ones(*trailing: int) -> jax.Array:
    return jax.device_put(np.ones((1, _LENGTH, *trailing), jnp.bfloat16))


def _calls() -> dict[str, tuple[Callable, str, Callable]]:
    """For each interface: an eager call, and the name and call of what it is compared with."""
    separate, packed = [_ones(_HEADS, _HEAD_DIM)] * 3, [_ones(3, _HEADS, _HEAD_DIM)]
    functions: dict[str, tuple[Callable, list]] = {
        "dot_product_attention": (partial(rlx_jax.dot_product_attention, is_causal=True), separate),
        "packed_attention": (partial(rlx_jax.packed_attention, is_causal=True), packed),
        "attention_fn": (partial(attention_fn, is_causal=True), separate),
        "fuse_packed_qkv": (rlx_jax.fuse_packed_qkv(_sliced), packed),
    }
    calls: dict[str, tuple[Callable, str, Callable]] = {
        name: (partial(function, *arrays), "itself in jit", partial(jax.jit(function), *arrays))
        for name, (function, arrays) in functions.items()
    }
    inputs, ones = _ones(_HEADS * _HEAD_DIM), nnx.initializers.ones
    stock = nnx.MultiHeadAttention(
        _HEADS, inputs.shape[-1], dtype=inputs.dtype, kernel_init=ones, rngs=nnx.Rngs(0)
    )
    ours, theirs = (
        partial(module, inputs, decode=False, is_causal=True)
        for module in (MultiHeadAttention.from_flax(stock), stock)
    )
    return calls | {"MultiHeadAttention": (ours, "Flax's, eager", theirs)}


def _microseconds(*calls: Callable) -> list[float]:
    """The median time until each call returns. They take turns, so that noise hits all alike."""

    def once(call: Callable) -> float:
        start = time.perf_counter()
        output = call()
        seconds = time.perf_counter() - start
        output.block_until_ready()
        return seconds * 1e6

    rounds = [[once(call) for call in calls] for _ in range(_CALLS)]
    return [statistics.median(times) for times in zip(*rounds, strict=True)]


def prepare() -> Callable[[], list[dict[str, Any]]]:
    """Makes the first calls, and returns the function that times more and gives a table."""
    calls = _calls()
    for ours, _, baseline in calls.values():
        jax.block_until_ready((ours(), baseline()))
    events: list[str] = []

    def record(event: str, duration_secs: float, **kwargs: Any) -> None:
        events.append(event)

    jax.monitoring.register_event_duration_secs_listener(record)

    def row(name: str, ours: Callable, compared: str, baseline: Callable) -> dict[str, Any]:
        events.clear()
        eager, other = _microseconds(ours, baseline)
        return {
            "interface": name,
            "eager µs": eager,
            "compared with": compared,
            "its µs": other,
            "added µs": eager - other,
            "recompilations": sum("backend_compile" in event for event in events),
        }

    return lambda: [row(name, *call) for name, call in calls.items()]
