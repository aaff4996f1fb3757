"""Softmax over a row that arrives one block at a time, and its gradient."""

from __future__ import annotations

import math
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from rlx_jax.core.score import Logits

LOG2_E = math.log2(math.e)


class RowStatistics(NamedTuple):
    """Of the logits so far: the largest value, and the sum of exponentials relative to it."""

    maximum: Array
    total: Array

    @classmethod
    def empty(cls, like: Array) -> RowStatistics:
        # A finite floor keeps `-inf - maximum` from being NaN in a row that has seen no key.
        return cls(jnp.full_like(like, jnp.finfo(like.dtype).min), jnp.zeros_like(like))

    def only(self, rows: Array) -> RowStatistics:
        """As if the other rows had seen no key."""
        pairs = zip(self, RowStatistics.empty(self.total), strict=True)
        return RowStatistics(*(jnp.where(rows, seen, nothing) for seen, nothing in pairs))


def spread(rows: Array, shape: tuple[int, ...], axis: int = -1) -> Array:
    """Repeats `rows` along `axis` of `shape`, in the one spelling that kernels also accept."""
    kept = [index for index in range(len(shape)) if index != axis % len(shape)]
    return lax.broadcast_in_dim(rows, shape, kept)


def exponential(difference: Array, unit: float) -> Array:
    return jnp.exp2(difference * (unit * LOG2_E))


def raise_maximum(maximum: Array, of_block: Array, unit: float) -> tuple[Array, Array]:
    """The new maximum, and the factor by which everything accumulated before must shrink."""
    raised = jnp.maximum(maximum, of_block)
    return raised, exponential(maximum - raised, unit)


def absorb(seen: RowStatistics, logits: Logits) -> tuple[RowStatistics, Array, Array]:
    """Takes in a block with keys on its last axis.

    Returns the new statistics, the block's unnormalised weights, and the factor by which
    everything accumulated before must shrink.
    """
    values, unit = logits
    # The maximum cancels out of every result, so derivatives take it as a constant.
    maximum, shrink = raise_maximum(seen.maximum, lax.stop_gradient(values).max(-1), unit)
    weights = exponential(values - spread(maximum, values.shape), unit)
    return RowStatistics(maximum, seen.total * shrink + weights.sum(-1)), weights, shrink


def finish(seen: RowStatistics, unit: float, sink: Array | None) -> tuple[Array, Array, Array]:
    """Closes a row.

    Returns the factor that normalises its accumulator, its residual, and the `log2_total` that
    `probabilities` takes. A row with no key has a factor of 0.
    """
    empty = seen.total == 0
    total = jnp.where(empty, jnp.ones_like(seen.total), seen.total)
    log2_total = jnp.log2(total)
    hidden = jnp.full_like(total, -jnp.inf)
    residual = jnp.where(empty, hidden, seen.maximum * unit + log2_total / LOG2_E)
    factor = 1 / total
    if sink is not None:
        sink = lax.broadcast(sink, total.shape) if sink.ndim == 0 else sink
        # Nothing here may be infinite, in an empty row or under a huge sink: its derivative is NaN.
        own = jnp.where(empty, jnp.zeros_like(total), residual)
        top = jnp.maximum(own, sink)
        merged = top + jnp.log(jnp.exp(own - top) + jnp.exp(sink - top))
        log2_total = jnp.where(empty, log2_total, log2_total + (merged - own) * LOG2_E)
        factor, residual = jnp.exp2(-log2_total), jnp.where(empty, sink, merged)
    return jnp.where(empty, jnp.zeros_like(total), factor), residual, log2_total


def dense(logits: Array, sinks: Array | None = None) -> tuple[Array, Array]:
    """Weights and log-sum-exp of whole rows, with finite gradients for an empty row."""
    keys = logits.shape[-1]
    if sinks is not None:
        column = jnp.broadcast_to(sinks[:, :, None, None], (*logits.shape[:-1], 1))
        logits = jnp.concatenate([logits, column], axis=-1)
    maximum = lax.stop_gradient(logits.max(-1, keepdims=True, initial=-jnp.inf))
    empty = maximum == -jnp.inf
    weights = jnp.exp(logits - jnp.where(empty, 0, maximum))
    total = jnp.where(empty, 1, weights.sum(-1, keepdims=True))
    residual = jnp.where(empty, -jnp.inf, maximum + jnp.log(total))
    return (weights / total)[..., :keys], residual[..., 0]


def probabilities(logits: Logits, maximum: Array, log2_total: Array) -> Array:
    """Recomputes a block's normalised weights from statistics that broadcast against it."""
    return jnp.exp2((logits.values - maximum) * (logits.unit * LOG2_E) - log2_total)


def logit_gradient(weights: Array, d_weights: Array, delta: Array) -> Array:
    """`delta` is a row's `sum(output * d_output) - d_residual`."""
    return weights * (d_weights - delta)
