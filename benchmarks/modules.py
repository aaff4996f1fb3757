"""Times a training step of Flax's attention module, of it with our `attention_fn`, and of ours.

A step is the loss, its gradient for the parameters and the input, and an AdamW update.
A second table gives the Python time of eager calls.
"""

import argparse
import multiprocessing
import os
import sys
import time
from collections.abc import Callable
from functools import partial
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from tabulate import tabulate

from benchmarks import eager
from benchmarks.harness import REST_SECONDS, UNTUNED
from examples import train_encoder
from rlx_jax import timing
from rlx_jax.flax import MultiHeadAttention, attention_fn

CONTENDERS: dict[str, train_encoder.Attention] = {
    "Flax": nnx.MultiHeadAttention,
    "attention_fn": partial(nnx.MultiHeadAttention, attention_fn=attention_fn),
    "module": MultiHeadAttention,
}
_OPTIMIZER = optax.adamw(1e-4)
# Of the input's gradient, relative to Flax's, whose bfloat16 has rounding errors of its own.
_LARGEST_DIFFERENCE = 0.05


class Model(NamedTuple):
    build: Callable[..., Any]  # From a contender and `rngs`.
    input_shape: tuple[int, ...]
    dtype: Any = jnp.float32
    options: tuple[tuple[str, Any], ...] = ()


def _layer(shape: tuple[int, ...], heads: int, dtype: Any, kv_heads: int | None = None) -> Model:
    def build(attention: train_encoder.Attention, rngs: nnx.Rngs) -> nnx.Module:
        settings = {"num_kv_heads": kv_heads, "use_bias": not kv_heads, "decode": False}
        return attention(heads, shape[-1], dtype=dtype, rngs=rngs, **settings)

    return Model(build, shape, dtype)


MODELS = {
    "eeg-dino": _layer((256, 191, 200), 8, jnp.float32),
    "vit-b16": _layer((128, 197, 768), 12, jnp.bfloat16),
    "llama3-8b": _layer((2, 4096, 4096), 32, jnp.bfloat16, kv_heads=8)._replace(
        options=(("is_causal", True),)
    ),
    "eeg-dino-encoder": Model(partial(train_encoder.Encoder, layers=12), (256, 19, 2000)),
}


def training_step(model: Model, contender: str) -> tuple[Callable, Any]:
    """The step, and the shapes of its arguments, which are the same for all contenders."""
    module = nnx.eval_shape(lambda: model.build(CONTENDERS[contender], rngs=nnx.Rngs(0)))
    graph, state = nnx.split(module)

    def loss(parameters: Any, inputs: jax.Array) -> jax.Array:
        outputs = nnx.merge(graph, parameters)(inputs, **dict(model.options))
        return jnp.square(outputs.astype(jnp.float32)).mean()

    def step(parameters: Any, moments: Any, inputs: jax.Array) -> Any:
        value, (gradients, d_inputs) = jax.value_and_grad(loss, (0, 1))(parameters, inputs)
        updates, moments = _OPTIMIZER.update(gradients, moments, parameters)
        return d_inputs, value, optax.apply_updates(parameters, updates), moments

    parameters = nnx.as_pure(state)
    inputs = jax.ShapeDtypeStruct(model.input_shape, model.dtype)
    return step, (parameters, jax.eval_shape(_OPTIMIZER.init, parameters), inputs)


def _host_arguments(parameters: Any, moments: Any, inputs: Any) -> Any:
    """Filled on the host, so that nothing more has to be compiled."""
    rng = np.random.default_rng(0)

    def weights(like: Any) -> np.ndarray:
        fan_in = max(like.shape) if like.ndim > 1 else 1
        return rng.standard_normal(like.shape, np.float32) * fan_in**-0.5

    zeros = jax.tree.map(lambda like: np.zeros(like.shape, like.dtype), moments)
    data = rng.standard_normal(inputs.shape, np.float32).astype(inputs.dtype)
    return jax.tree.map(weights, parameters), zeros, data


class Measurement(NamedTuple):
    device: str
    seconds: float
    gradient: np.ndarray  # Of the first input.


def prepare(name: str, contender: str, batch: int, autotune: bool) -> Callable[[], Measurement]:
    """Does what needs only the host, and returns the function that does the rest."""
    model = MODELS[name]
    sized = model._replace(input_shape=(batch, *model.input_shape[1:]))
    step, shapes = training_step(sized, contender)
    lowered, arguments = jax.jit(step).lower(*shapes), _host_arguments(*shapes)
    untuned = None if autotune else lowered.compile(UNTUNED)

    def measure() -> Measurement:
        compiled = untuned or lowered.compile()
        on_device = jax.block_until_ready(jax.device_put(arguments))
        time.sleep(REST_SECONDS)
        outputs, seconds = timing.measure(compiled, *on_device, repeats=5)
        gradient = np.asarray(outputs[0])[0].astype(np.float32)
        return Measurement(jax.devices()[0].device_kind, seconds, gradient)

    return measure


class Job:
    """Prepares at once, in a process of its own: tracing holds the GIL, and a case may crash."""

    def __init__(self, name: str, prepare: Callable[[], Callable[[], Any]]) -> None:
        context = multiprocessing.get_context("spawn")
        self._connection, far_end = context.Pipe()
        self._process = context.Process(None, _serve, name, (far_end, prepare), daemon=True)
        self._process.start()
        far_end.close()

    def run(self, timeout: float) -> Any:
        """Gives the job the device, and returns its result, or None if it failed."""
        try:
            self._connection.send("your turn")
            if self._connection.poll(timeout):
                return self._connection.recv()
            print(f"{self._process.name}: no answer in {timeout:g} s", file=sys.stderr)
        except (EOFError, ConnectionError):
            print(f"{self._process.name}: its process ended", file=sys.stderr)
        finally:
            self._process.kill()  # Frees its device memory for the next.
        return None


def _serve(connection: Connection, prepare: Callable[[], Callable[[], Any]]) -> None:
    measure = prepare()
    connection.recv()
    connection.send(measure())


def compare(measurements: dict[str, Measurement | None]) -> dict[str, Any]:
    """A row of the table. What failed, and what follows from that, is None."""
    stock, *others = measurements
    row = {f"{name} ms": x and x.seconds * 1e3 for name, x in measurements.items()}
    base, differences = measurements[stock], []
    for name in others:
        row[f"{name} speed-up"] = None
        if base and (ours := measurements[name]):
            row[f"{name} speed-up"] = base.seconds / ours.seconds
            error = np.linalg.norm(ours.gradient - base.gradient)
            differences.append(error / np.linalg.norm(base.gradient))
    return row | {"gradient difference": np.max(differences) if differences else None}


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.modules", description=__doc__)
    add, rows = parser.add_argument, [*MODELS, "eager"]
    add("--rows", nargs="+", choices=rows, default=rows)
    add("--batch", type=int, help="in place of each model's own batch size")
    add("--autotune", action="store_true", help="XLA's defaults: slow, but fairest to Flax")
    add("--timeout", type=float, help="seconds for each case; default: 40, or 400 to autotune")
    return parser


def _print_table(title: str, rows: list[dict[str, Any]], digits: str) -> None:
    table = tabulate(rows, "keys", "github", floatfmt=digits, missingval="failed")
    print(f"{title}\n\n{table}\n", flush=True)


def main(command_line: list[str]) -> int:
    """Returns 0 if every case ran, and all contenders gave the same gradients."""
    choices = _parser().parse_args(command_line)
    timeout = choices.timeout or (400 if choices.autotune else 40)
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # The jobs share the GPU.
    names = [name for name in MODELS if name in choices.rows]
    batches = {name: choices.batch or MODELS[name].input_shape[0] for name in names}
    jobs = {
        (name, x): Job(f"{name} {x}", partial(prepare, name, x, batch, choices.autotune))
        for name, batch in batches.items()
        for x in CONTENDERS
    }
    eager_job = Job("eager", eager.prepare) if "eager" in choices.rows else None

    results = {case: job.run(timeout) for case, job in jobs.items()}
    rows: list[dict[str, Any]] = [
        {"model": name, "batch": batch} | compare({x: results[name, x] for x in CONTENDERS})
        for name, batch in batches.items()
    ]
    if rows:
        device = next((x.device for x in results.values() if x), "no device")
        matmuls = "as XLA tunes them" if choices.autotune else "by cuBLAS alone (see --autotune)"
        title = f"Training steps on {device}, JAX {jax.__version__}, with matmuls {matmuls}"
        _print_table(title, rows, ".3g")
    # Last, when nothing else keeps the cores busy.
    if eager_rows := eager_job and eager_job.run(timeout):
        _print_table("Eager calls, repeated with the same shapes", eager_rows, ".0f")
    ran = all(results.values()) and (eager_rows or not eager_job)
    return not (ran and all(row["gradient difference"] < _LARGEST_DIFFERENCE for row in rows))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
