"""Times a training step of Flax's attention module, of it with our `attention_fn`, and of ours.

A step is the loss, its gradient for the parameters and the input, and an AdamW update.
"""

import argparse
import multiprocessing
import os
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from tabulate import tabulate

from benchmarks.harness import REST_SECONDS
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
    "eeg-dino-encoder": Model(partial(train_encoder.Encoder, layers=12), (256, 19, 2000)),
    "eeg-dino": _layer((256, 191, 200), 8, jnp.float32),
    "vit-b16": _layer((128, 197, 768), 12, jnp.bfloat16),
    "llama3-8b": _layer((2, 4096, 4096), 32, jnp.bfloat16, kv_heads=8)._replace(
        options=(("is_causal", True),)
    ),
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


def _arguments(parameters: Any, moments: Any, inputs: Any) -> Any:
    """Filled on the host, so that nothing more has to be compiled."""
    rng = np.random.default_rng(0)

    def weights(like: Any) -> np.ndarray:
        fan_in = max(like.shape) if like.ndim > 1 else 1
        return rng.standard_normal(like.shape, np.float32) * fan_in**-0.5

    zeros = jax.tree.map(lambda like: np.zeros(like.shape, like.dtype), moments)
    data = rng.standard_normal(inputs.shape, np.float32).astype(inputs.dtype)
    return jax.device_put((jax.tree.map(weights, parameters), zeros, data))


class Measurement(NamedTuple):
    device: str
    seconds: float
    gradient: np.ndarray  # Of the first input.


_SHARED: list[Any] = []


def _share(barrier: Any, lock: Any) -> None:
    _SHARED[:] = barrier, lock


def measure(name: str, contender: str, batch: int) -> Measurement:
    """Waits until every case has compiled, since compiling runs kernels, and then for its turn."""
    model = MODELS[name]
    all_compiled, turn = _SHARED
    try:
        sized = model._replace(input_shape=(batch, *model.input_shape[1:]))
        step, shapes = training_step(sized, contender)
        compiled, arguments = jax.jit(step).lower(*shapes).compile(), _arguments(*shapes)
    finally:
        all_compiled.wait()
    with turn:
        time.sleep(REST_SECONDS)
        outputs, seconds = timing.measure(compiled, *arguments, repeats=5)
    gradient = np.asarray(outputs[0])[0].astype(np.float32)
    return Measurement(jax.devices()[0].device_kind, seconds, gradient)


def compare(measurements: dict[str, Measurement]) -> dict[str, Any]:
    """A row of the table."""
    stock = measurements["Flax"]
    ours = {name: x for name, x in measurements.items() if x is not stock}
    errors = [np.linalg.norm(x.gradient - stock.gradient) for x in ours.values()]
    return (
        {f"{name} ms": x.seconds * 1e3 for name, x in measurements.items()}
        | {f"{name} speed-up": stock.seconds / x.seconds for name, x in ours.items()}
        | {"difference": np.max(errors) / np.linalg.norm(stock.gradient)}
    )


def main(command_line: list[str]) -> int:
    """Returns 0 if all contenders gave the same gradients."""
    parser = argparse.ArgumentParser(prog="python -m benchmarks.modules", description=__doc__)
    parser.add_argument("--rows", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--batch", type=int, help="in place of each model's own batch size")
    choices = parser.parse_args(command_line)
    batches = {name: choices.batch or MODELS[name].input_shape[0] for name in choices.rows}
    cases = [(name, contender) for name in batches for contender in CONTENDERS]

    # Tracing holds the GIL, so each case is a process. They share the GPU, and so keep no memory.
    os.environ.update(XLA_PYTHON_CLIENT_PREALLOCATE="false", XLA_PYTHON_CLIENT_ALLOCATOR="platform")
    context = multiprocessing.get_context("spawn")
    shared = (context.Barrier(len(cases)), context.Lock())
    with ProcessPoolExecutor(len(cases), context, _share, shared) as pool:
        futures = {x: pool.submit(measure, *x, batches[x[0]]) for x in cases}
        results = {case: future.result() for case, future in futures.items()}

    rows: list[dict[str, Any]] = [
        {"model": name, "batch": batch} | compare({x: results[name, x] for x in CONTENDERS})
        for name, batch in batches.items()
    ]
    print(f"Training steps on {results[cases[0]].device}, JAX {jax.__version__}\n")
    print(tabulate(rows, headers="keys", tablefmt="github", floatfmt=".3g"))
    return not all(row["difference"] < _LARGEST_DIFFERENCE for row in rows)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
