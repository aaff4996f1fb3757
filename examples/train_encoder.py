"""Trains an EEG-DINO-sized encoder on synthetic signals, with Flax's attention and with ours."""

import argparse
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

import rlx_jax

# One token for each second of each channel, and one for the class: 191.
CHANNELS, SECONDS, SAMPLE_RATE = 19, 10, 200
WIDTH, HEADS, HIDDEN, LAYERS = 200, 8, 512, 12
RHYTHMS = np.array([2.0, 6.0, 10.0, 20.0])  # Delta, theta, alpha and beta, in Hz.

type Attention = Callable[..., nnx.MultiHeadAttention]


class Block(nnx.Module):
    def __init__(self, attention: Attention, rngs: nnx.Rngs) -> None:
        self.attention_norm = nnx.LayerNorm(WIDTH, rngs=rngs)
        self.attention = attention(HEADS, WIDTH, decode=False, rngs=rngs)
        self.feed_forward = nnx.Sequential(
            nnx.LayerNorm(WIDTH, rngs=rngs),
            nnx.Linear(WIDTH, HIDDEN, rngs=rngs),
            nnx.gelu,
            nnx.Linear(HIDDEN, WIDTH, rngs=rngs),
        )

    def __call__(self, tokens: jax.Array) -> jax.Array:
        tokens += self.attention(self.attention_norm(tokens))
        return tokens + self.feed_forward(tokens)


class Encoder(nnx.Module):
    def __init__(self, attention: Attention, layers: int, rngs: nnx.Rngs) -> None:
        self.embed = nnx.Linear(SAMPLE_RATE, WIDTH, rngs=rngs)
        self.positions = nnx.Param(0.02 * rngs.normal((1 + CHANNELS * SECONDS, WIDTH)))
        self.blocks = nnx.Sequential(*(Block(attention, rngs) for _ in range(layers)))
        self.norm = nnx.LayerNorm(WIDTH, rngs=rngs)
        self.classify = nnx.Linear(WIDTH, len(RHYTHMS), rngs=rngs)

    def __call__(self, signals: jax.Array) -> jax.Array:
        """From `[B,channels,samples]` to the logits of the rhythms."""
        tokens = self.embed(signals.reshape(len(signals), -1, SAMPLE_RATE))
        tokens = jnp.pad(tokens, ((0, 0), (1, 0), (0, 0))) + self.positions[...]
        return self.classify(self.norm(self.blocks(tokens)[:, 0]))


def batches(size: int, steps: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Noisy recordings in which one rhythm dominates, and its index."""
    rng, time = np.random.default_rng(0), np.arange(SECONDS * SAMPLE_RATE) / SAMPLE_RATE
    for _ in range(steps):
        labels = rng.integers(len(RHYTHMS), size=size)
        phases = rng.uniform(0, 2 * np.pi, (size, 1, 1)) + rng.normal(0, 0.3, (size, CHANNELS, 1))
        signals = np.sin(2 * np.pi * RHYTHMS[labels, None, None] * time + phases)
        yield (signals + rng.normal(size=signals.shape)).astype(np.float32), labels


@nnx.jit
def step(model: Encoder, optimizer: nnx.Optimizer, signals: Any, labels: Any) -> Any:
    def loss(model: Encoder) -> jax.Array:
        return optax.softmax_cross_entropy_with_integer_labels(model(signals), labels).mean()

    value, gradients = nnx.value_and_grad(loss)(model)
    optimizer.update(model, gradients)
    return value


def train(attention: Attention, layers: int, batch: int, steps: int) -> Iterator[float]:
    """Yields each step's loss. Both kinds of attention draw the same initial parameters."""
    model = Encoder(attention, layers, nnx.Rngs(0))
    optimizer = nnx.Optimizer(model, optax.adamw(2e-4), wrt=nnx.Param)
    for signals, labels in batches(batch, steps):
        yield float(step(model, optimizer, signals, labels))


def main(command_line: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default in (("layers", LAYERS), ("batch", 16), ("steps", 30)):
        parser.add_argument(f"--{name}", type=int, default=default, help="default: %(default)s")
    sizes = vars(parser.parse_args(command_line))
    runs = (
        train(kind, **sizes) for kind in (nnx.MultiHeadAttention, rlx_jax.flax.MultiHeadAttention)
    )
    print("step  Flax's loss  rlx_jax's loss")
    for index, (stock, ours) in enumerate(zip(*runs, strict=True)):
        print(f"{index:4}  {stock:11.5f}  {ours:14.5f}", flush=True)


if __name__ == "__main__":
    main()
