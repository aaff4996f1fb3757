"""What the backward kernel needs to know about each query."""

from __future__ import annotations

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from rlx_jax.backends.hopper.online import is_large
from rlx_jax.core import dropout
from rlx_jax.core.score import pending_unit
from rlx_jax.core.softmax import LOG2_E
from rlx_jax.problem import Operands, Problem, Result


class RowTerms(NamedTuple):
    """A weight is `exp2((logit - offset) * unit * LOG2_E - shift)`.

    The offset is 0, and its subtraction can be skipped, unless the row's maximum is so large that
    rounding it into the shift would show in a weight.
    """

    shift: Array
    delta: Array
    offset: Array

    @classmethod
    def of(
        cls,
        problem: Problem,
        operands: Operands,
        maximum: Array,
        log2_total: Array,
        delta: Array,
        valid: Array,
    ) -> RowTerms:
        unit, zeros = pending_unit(problem, operands), jnp.zeros_like(maximum)
        if operands.bias is None:  # Then only an empty row has the lowest maximum.
            maximum = jnp.where(maximum == jnp.finfo(jnp.float32).min, zeros, maximum)
        offset = jnp.where(is_large(maximum, unit), maximum, zeros)
        # The kernel leaves out dropout's gain until the end.
        terms = (
            (maximum - offset) * (unit * LOG2_E) + log2_total,
            delta / dropout.gain(problem.dropout_rate),
            offset,
        )
        return cls(*(jnp.where(valid, term, zeros) for term in terms))


SHIFT, DELTA, OFFSET = range(3)


def prepare(
    problem: Problem, operands: Operands, result: Result, cotangent: Result, block: int
) -> Array:
    """`[B,H,blocks,3,block]`: the terms of every query."""
    geometry = problem.geometry
    assert result.statistics is not None
    output, d_output = (geometry.output.read([x.output]) for x in (result, cotangent))
    # Fused with what follows, this reduction runs at a sixth of the memory's speed.
    delta = lax.optimization_barrier(
        (output.astype(jnp.float32) * d_output.astype(jnp.float32)).sum(-1)
    )
    if cotangent.residual is not None:
        delta -= cotangent.residual
    lengths = operands.query_lengths
    rows = lax.broadcasted_iota(jnp.int32, (1, 1, geometry.query_length), 2)
    valid = rows < (geometry.query_length if lengths is None else lengths[:, None, None])
    statistics = (result.statistics[:, :, 0], result.statistics[:, :, 1])
    terms = RowTerms.of(problem, operands, *statistics, delta.swapaxes(1, 2), valid)
    padding = ((0, 0), (0, 0), (0, -geometry.query_length % block))
    blocks = [jnp.pad(term, padding).reshape(*term.shape[:2], -1, block) for term in terms]
    return jnp.stack(blocks, axis=3)
