"""`python -m rlx_jax`: runs attention on this machine's device, checks it and times it."""

import functools
import sys
from collections.abc import Callable
from typing import NamedTuple

import chex
import jax
import jax.numpy as jnp

import rlx_jax
from rlx_jax.devices import Device
from rlx_jax.splash_peer import splash_attention
from rlx_jax.timing import measure

# Absolute and relative, for standard normal inputs. Accelerators round float32 operands.
_TOLERANCES = {"cpu": 1e-4, "gpu": 5e-3, "tpu": 5e-3}
_BFLOAT16_TOLERANCE = 3e-2


class Example(NamedTuple):
    title: str
    shapes: list[tuple[int, ...]]  # One packed array, or the query, key and value.
    dtype: str
    is_causal: bool


def examples() -> list[Example]:
    length, dtype = (512, "float32") if jax.default_backend() == "cpu" else (2048, "bfloat16")
    return [
        Example("EEG-DINO, packed QKV", [(1, 191, 3, 8, 25)], "float32", is_causal=False),
        Example("Llama 3 8B, causal", [(1, length, h, 128) for h in (32, 8, 8)], dtype, True),
    ]


def run_example(example: Example) -> bool:
    """Prints the plan, the error and the times. Returns whether the output is right."""
    arrays = [
        jax.random.normal(jax.random.key(seed), shape, example.dtype)
        for seed, shape in enumerate(example.shapes)
    ]
    plan = rlx_jax.explain(*arrays, is_causal=example.is_causal)
    print(f"\n{example.title}: {', '.join(str(list(shape)) for shape in example.shapes)}\n{plan}")

    attention: Callable = (
        rlx_jax.packed_attention if len(arrays) == 1 else rlx_jax.dot_product_attention
    )
    attention = functools.partial(attention, is_causal=example.is_causal)
    output, seconds = measure(jax.jit(attention), *arrays)
    reference = functools.partial(attention, implementation="reference", precision="highest")
    is_right = _check(output, jax.jit(reference)(*(x.astype("float32") for x in arrays)))

    print(f"{'rlx_jax':<16}{seconds * 1e6:.1f} us")
    for name, peer in peers(example, plan.device).items():
        try:
            _, peer_seconds = measure(jax.jit(functools.partial(_unpacked, peer)), *arrays)
        except NotImplementedError as error:
            print(f"{name:<16}{error}")
            continue
        print(
            f"{name:<16}{peer_seconds * 1e6:.1f} us; "
            f"rlx_jax runs at {peer_seconds / seconds:.2f}x its speed"
        )
    return is_right


def peers(example: Example, device: Device) -> dict[str, Callable]:
    """Functions of the query, key and value, by name."""
    found: dict[str, Callable] = {
        "jax.nn xla": functools.partial(jax.nn.dot_product_attention, implementation="xla")
    }
    if example.dtype == "bfloat16" and (device.compute_capability or (0,)) >= (8,):
        found["jax.nn cudnn"] = functools.partial(found["jax.nn xla"], implementation="cudnn")
    if device.platform == "tpu":
        found["splash"] = splash_attention
    return {name: functools.partial(x, is_causal=example.is_causal) for name, x in found.items()}


def _check(output: jax.Array, expected: jax.Array) -> bool:
    is_float32 = output.dtype == "float32"
    tolerance = _TOLERANCES[jax.default_backend()] if is_float32 else _BFLOAT16_TOLERANCE
    output = output.astype("float32")
    summary = f"{'error':<16}at most {jnp.abs(output - expected).max():.1e} from the reference"
    try:
        chex.assert_trees_all_close(output, expected, rtol=tolerance, atol=tolerance)
    except AssertionError as error:
        print(f"{summary}: MISMATCH\n{error}")
        return False
    print(f"{summary}: ok (tolerance {tolerance:g})")
    return True


def _unpacked(attention: Callable, *arrays: jax.Array) -> jax.Array:
    return attention(*(jnp.unstack(arrays[0], axis=2) if len(arrays) == 1 else arrays))


def main() -> int:
    print(f"JAX {jax.__version__} on {jax.devices()[0].device_kind}")
    results = [run_example(example) for example in examples()]
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
