"""Times a training step of Flax's attention module, of it with our `attention_fn`, and of ours.

A step is the loss, its gradient for the parameters and the input, and an AdamW update.
A second table gives the Python time of eager calls.
"""

import argparse
import os
import sys
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from tabulate import tabulate

from benchmarks import eager
from benchmarks.harness import REST_SECONDS, UNTUNED
from benchmarks.workers import Step, run_in_workers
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


class Case(NamedTuple):
    model: str
    contender: str = ""
    batch: int = 0


_EAGER = Case("eager")


def _run(autotune: bool, cases: list[Case]) -> Iterator[Step | tuple[Case, Any]]:
    """Runs a worker's one case, and gives it with a `Measurement` or the eager table."""
    (case,) = cases
    if case == _EAGER:
        measure = eager.prepare()
        yield from (Step("wait"), Step("time", case))
        yield case, measure()
        return
    model = MODELS[case.model]
    sized = model._replace(input_shape=(case.batch, *model.input_shape[1:]))
    step, shapes = training_step(sized, case.contender)
    lowered, arguments = jax.jit(step).lower(*shapes), _host_arguments(*shapes)
    untuned = None if autotune else lowered.compile(UNTUNED)
    yield from (Step("wait"), Step("compile", case))
    compiled = untuned or lowered.compile()  # Autotuning needs the GPU to itself.
    yield Step("time", case)
    on_device = jax.block_until_ready(jax.device_put(arguments))
    time.sleep(REST_SECONDS)
    outputs, seconds = timing.measure(compiled, *on_device, repeats=5)
    gradient = np.asarray(outputs[0])[0].astype(np.float32)
    yield case, Measurement(jax.devices()[0].device_kind, seconds, gradient)


def _lost(case: Case, loss: str, note: str) -> tuple[Case, Any]:
    print(f"{case.model} {case.contender}: {loss} in the {note}", file=sys.stderr)
    return case, None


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
    add(
        "--timeout",
        type=float,
        default=400,
        help="seconds to compile a case, a fifth of it to time one; default: %(default)g",
    )
    return parser


def _print_table(title: str, rows: list[dict[str, Any]], digits: str) -> None:
    table = tabulate(rows, "keys", "github", floatfmt=digits, missingval="failed")
    print(f"{title}\n\n{table}\n", flush=True)


def main(command_line: list[str]) -> int:
    """Returns 0 if every case ran, and all contenders gave the same gradients."""
    choices = _parser().parse_args(command_line)
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # The workers share the GPU.
    names = [name for name in MODELS if name in choices.rows]
    batches = {name: choices.batch or MODELS[name].input_shape[0] for name in names}
    steps = [Case(name, x, batch) for name, batch in batches.items() for x in CONTENDERS]
    jobs = [[case] for case in steps + [_EAGER] * ("eager" in choices.rows)]
    runner, preload = partial(_run, choices.autotune), ["benchmarks.eager", "optax"]
    events = run_in_workers(jobs, runner, _lost, len(jobs), choices.timeout, preload)
    results = dict(event for event in events if not isinstance(event, Step))

    rows: list[dict[str, Any]] = [
        {"model": name, "batch": batch}
        | compare({x: results[Case(name, x, batch)] for x in CONTENDERS})
        for name, batch in batches.items()
    ]
    if rows:
        device = next((results[case].device for case in steps if results[case]), "no device")
        matmuls = "as XLA tunes them" if choices.autotune else "by cuBLAS alone (see --autotune)"
        title = f"Training steps on {device}, JAX {jax.__version__}, with matmuls {matmuls}"
        _print_table(title, rows, ".3g")
    if eager_rows := results.get(_EAGER):
        _print_table("Eager calls, repeated with the same shapes", eager_rows, ".0f")
    ran = all(results.values())
    return not (ran and all(row["gradient difference"] < _LARGEST_DIFFERENCE for row in rows))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
