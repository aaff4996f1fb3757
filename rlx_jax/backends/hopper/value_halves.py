"""A backward pass in two halves of the value's features, for heads too wide for shared memory.

The gradient of the scores is linear in those features, so the halves' gradients add up.
"""

from collections.abc import Callable
from dataclasses import replace

import jax
import jax.numpy as jnp

from rlx_jax.problem import Operands, Problem, Result


def backward(
    whole: Callable[[Problem, Operands, Result, Result], Operands],
    problem: Problem,
    operands: Operands,
    result: Result,
    cotangent: Result,
) -> Operands:
    geometry = problem.geometry
    assert geometry.value_dim > 1, "no backward tile fits"
    on_half = jax.jit(whole, static_argnums=0)  # Equal halves are traced and compiled once.

    def unpack(qkv: tuple[jax.Array, ...]) -> list[jax.Array]:
        return [part.read(qkv) for part in (geometry.query, geometry.key, geometry.value)]

    (query, key, value), pack = jax.vjp(unpack, operands.qkv)
    output, d_output = (geometry.output.read([x.output]) for x in (result, cotangent))
    remainder = None if result.remainder is None else geometry.output.read([result.remainder])
    middle, halves = geometry.value_dim // 2, []
    for features, d_residual in ((slice(middle), cotangent.residual), (slice(middle, None), None)):
        qkv = (query, key, value[..., features])
        half = replace(geometry, value_dim=qkv[2].shape[3], layout="BSHD", packed=False)
        halves.append(
            on_half(
                replace(problem, geometry=half),
                operands._replace(qkv=qkv),
                result._replace(
                    output=output[..., features],
                    remainder=None if remainder is None else remainder[..., features],
                ),
                Result(d_output[..., features], d_residual),
            )
        )
    total = jax.tree.map(jnp.add, *(half._replace(qkv=half.qkv[:2]) for half in halves))
    d_value = jnp.concatenate([half.qkv[2] for half in halves], axis=3)
    return total._replace(qkv=pack([*total.qkv, d_value])[0])
