"""Gradients that follow from each row's residual and output, whichever backend ran."""

import jax.numpy as jnp
from jax import Array

from rlx_jax.core import rounding
from rlx_jax.core.mask import visible_band
from rlx_jax.core.score import bias_gradient
from rlx_jax.problem import Operands, Problem, Result


def names(problem: Problem, operands: Operands) -> frozenset[str]:
    """Which of `problem.gradients` these are: the sinks, and a bias that all keys share."""
    shared_bias = operands.bias is not None and operands.bias.shape[3] < problem.geometry.key_length
    return problem.gradients & ({"sinks", "bias"} if shared_bias else {"sinks"})


def compute(
    problem: Problem, operands: Operands, saved: Result, cotangent: Result
) -> dict[str, Array]:
    """A sink is a key whose value is zero. A shared bias moves all the other keys against it."""
    geometry, dtype = problem.geometry, problem.accumulator_dtype
    assert saved.residual is not None
    queries = jnp.arange(geometry.query_length, dtype=jnp.int32)[None, :, None]
    valid = queries < visible_band(problem, operands, (slice(None), None, None)).rows
    empty = saved.residual == -jnp.inf
    d_residual = to_sink = jnp.zeros_like(saved.residual)
    if cotangent.residual is not None:
        # Past the length the residual is the sink itself, so only garbage is left out.
        d_residual = jnp.where(valid | jnp.isfinite(cotangent.residual), cotangent.residual, 0)
    if operands.sinks is not None:
        exact = rounding.widened(saved.output, saved.remainder, dtype)
        output, d_output = (
            jnp.where(valid[..., None], geometry.output.read([array]).astype(dtype), 0)
            for array in (exact, cotangent.output)
        )
        weight = jnp.exp(operands.sinks[:, None] - jnp.where(empty, 0, saved.residual))
        to_sink = weight * (d_residual - (output * d_output).sum(-1))
    gradients = {"sinks": to_sink.sum(1)}
    if operands.bias is not None:
        to_keys = jnp.where(empty, 0, d_residual - to_sink).swapaxes(1, 2)[..., None]
        gradients["bias"] = bias_gradient(problem, operands, to_keys).astype(operands.bias.dtype)
    return {name: gradients[name] for name in names(problem, operands)}
