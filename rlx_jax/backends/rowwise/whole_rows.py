"""A plain softmax, for an accelerator's tile that holds every key of its rows.

XLA makes it one pass over the scores, but only while nothing reads the row statistics. So the
backward pass repeats it instead of reading them, and with no loop XLA runs it once for both.
"""

import jax.numpy as jnp
from jax import Array, lax

from rlx_jax.core import softmax
from rlx_jax.core.mask import has_empty_rows
from rlx_jax.core.score import Logits
from rlx_jax.devices import Device
from rlx_jax.problem import Operands, Problem


def suits(problem: Problem, operands: Operands, device: Device) -> bool:
    """Gradients other than those of Q, K and V need weights that have not been rounded."""
    needs_statistics = problem.return_residual or operands.sinks is not None
    # In float64 the one pass is slower than two on long rows, and several times so under a mask.
    is_short = problem.geometry.key_length <= 1024 and not _has_more_than_qkv(operands)
    is_faster = device.platform != "cpu" and (problem.geometry.dtype != jnp.float64 or is_short)
    return is_faster and not needs_statistics and problem.gradients <= {"qkv"}


def normalise(logits: Logits) -> tuple[softmax.RowStatistics, Array]:
    values, unit = logits
    maximum = lax.stop_gradient(values).max(-1, initial=jnp.finfo(values.dtype).min)
    weights = softmax.exponential(values - maximum[..., None], unit)
    total = weights.sum(-1)
    # A total is at least 1 unless the row is empty.
    weights *= 1 / jnp.maximum(total, 0.5)[..., None]
    return softmax.RowStatistics(maximum, total), weights


def may_have_empty_rows(problem: Problem, operands: Operands) -> bool:
    """Any array beside Q, K and V may hide keys."""
    return _has_more_than_qkv(operands) or has_empty_rows(problem)


def _has_more_than_qkv(operands: Operands) -> bool:
    return any(array is not None for array in operands[1:])
