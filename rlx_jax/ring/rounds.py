"""The forward and the backward pass of a ring, each one round of the keys."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero, custom_vjp_primal_tree_values

from rlx_jax import transforms
from rlx_jax.core import rounding, softmax
from rlx_jax.core.score import Logits
from rlx_jax.problem import Operands, Result
from rlx_jax.ring.members import Piece, Ring


class Whole(NamedTuple):
    """The results of one piece of queries on all keys."""

    output: Array
    residual: Array
    # The parts' residuals are the logits of a softmax, whose weights are the parts' shares.
    seen: softmax.RowStatistics
    remainder: Array | None


def _go_round(ring: Ring, shared: Operands, queries: list[Piece], keys: list[Piece]) -> list[Whole]:
    geometry, dtype = ring.problem.geometry, ring.problem.accumulator_dtype

    def nothing(piece: Piece) -> tuple[Array, softmax.RowStatistics]:
        zeros = jnp.zeros_like(piece.arrays[0][..., :1], dtype)
        seen = softmax.RowStatistics.empty(ring.by_query(zeros)[..., 0])
        return zeros.repeat(geometry.value_dim, -1), seen

    def times(factor: Array, output: Array) -> Array:
        return ring.by_query(factor[..., None]) * output

    def turn(state: tuple, step: Array) -> tuple:
        keys, (*merged,) = state
        arriving = ring.shift(keys, 1)  # Nothing below waits for this.
        for row, column in ring.pairs:
            part = ring.attend(step, (row, column), shared, queries[row], keys[column])
            assert part.residual is not None
            (total, seen), output = merged[row], ring.unrounded(part.output, part.remainder)
            seen, weight, shrink = softmax.absorb(seen, Logits(part.residual[..., None]))
            merged[row] = times(shrink, total) + times(weight[..., 0], output), seen
        return (arriving, merged), None

    def finish(total: Array, seen: softmax.RowStatistics) -> Whole:
        factor, residual, _ = softmax.finish(seen, 1.0, None)
        output, remainder = times(factor, total), None
        if ring.problem.return_remainder:
            remainder = rounding.remainder(output, geometry.dtype)
        return Whole(output.astype(geometry.dtype), residual, seen, remainder)

    start = (ring.shift(keys, -ring.ahead), list(map(nothing, queries)))
    (_, merged), _ = lax.scan(turn, start, jnp.arange(ring.steps, dtype=jnp.int32))
    return [finish(*sums) for sums in merged]


def _results(wholes: list[Whole]) -> list[Result]:
    return [Result(whole.output, whole.residual) for whole in wholes]


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def around(ring: Ring, shared: Operands, queries: list[Piece], keys: list[Piece]) -> list[Result]:
    return _results(_go_round(ring, shared, queries, keys))


def _around_forward(ring: Ring, *primals: Any) -> tuple[Any, Any]:
    shared, queries, keys = custom_vjp_primal_tree_values(primals)
    wholes = list(map(transforms.named, _go_round(ring, shared, queries, keys)))
    # A gradient that nobody needs could cost the call its kernel.
    moving = jax.tree.map(lambda primal: primal.value if primal.perturbed else None, primals[0])
    return _results(wholes), (shared, moving, queries, keys, wholes)


def _around_backward(ring: Ring, saved: tuple, cotangents: Any) -> tuple:
    """The keys go round again, with their gradients one step behind, and each part is redone."""
    shared, moving, queries, keys, wholes = saved
    cotangents = jax.tree.map(
        lambda x, like: jnp.zeros_like(like) if isinstance(x, SymbolicZero) else x,
        cotangents,
        _results(wholes),
    )

    def gradients(step: Array, row: int, column: int, keys: Piece) -> tuple:
        def attend(moving: Operands, query: tuple, key_value: tuple) -> tuple[Any, Result]:
            moved = shared._replace(**{k: x for k, x in moving._asdict().items() if x is not None})
            pieces = queries[row]._replace(arrays=query), keys._replace(arrays=key_value)
            part = ring.attend(step, (row, column), moved, *pieces)
            return (part.output, part.residual), part

        _, pull_back, part = jax.vjp(attend, moving, queries[row].arrays, keys.arrays, has_aux=True)
        gain, cotangent = _cotangent_of_part(ring, part, wholes[row], cotangents[row])
        return jax.tree.map(
            lambda x: x.astype(gain.dtype) / jnp.expand_dims(gain, range(1, x.ndim)),
            pull_back(cotangent),
        )

    def turn(state: tuple, step: Array) -> tuple:
        keys, (d_shared, (*d_queries,), d_keys) = state
        arriving, (*d_keys,) = ring.shift((keys, d_keys), 1)  # No kernel waits for this.
        for row, column in ring.pairs:
            totals = d_shared, d_queries[row], d_keys[column]
            terms = gradients(step, row, column, keys[column])
            d_shared, d_queries[row], d_keys[column] = jax.tree.map(jnp.add, totals, terms)
        return (arriving, (d_shared, d_queries, d_keys)), None

    primals = (moving, [piece.arrays for piece in queries], [piece.arrays for piece in keys])
    zeros = jax.tree.map(lambda x: jnp.zeros_like(x, ring.problem.accumulator_dtype), primals)
    start = (ring.shift(keys, -ring.ahead), zeros)
    (_, totals), _ = lax.scan(turn, start, jnp.arange(ring.steps, dtype=jnp.int32))
    d_shared, d_queries, d_keys = jax.tree.map(lambda x, y: x.astype(y.dtype), totals, primals)
    d_keys = ring.shift(d_keys, ring.ahead + 1 - ring.steps)
    return d_shared, *([Piece(x, None) for x in side] for side in (d_queries, d_keys))


around.defvjp(_around_forward, _around_backward, symbolic_zeros=True)


def _cotangent_of_part(
    ring: Ring, part: Any, whole: Whole, cotangent: Any
) -> tuple[Array, tuple[Array, Array]]:
    """A `[B]` gain, and that times the transpose of the merge for one part."""
    dtype, empty = part.output.dtype, part.residual == -jnp.inf
    factor = softmax.finish(whole.seen, 1.0, None)[0]
    share = softmax.exponential(part.residual - whole.seen.maximum, 1.0) * factor
    d_output = share[..., None] * ring.by_query(cotangent.output).astype(share.dtype)
    d_output = jnp.where(empty[..., None], 0, d_output)
    d_residual = jnp.where(empty, 0, share * cotangent.residual)
    gain = _gain(dtype, d_output, d_residual[..., None])
    # A row's score gradients sum to `d_residual`, so no rounding may reach it: all keys would
    # err alike, and an offset that they share would add those errors up.
    own, merged = (ring.unrounded(x.output, x.remainder) for x in (part, whole))
    d_residual += jnp.where(empty, 0, (d_output * ring.by_query(own - merged)).sum(-1))
    d_output = (d_output * gain[:, None, None, None]).astype(dtype)
    return gain, (ring.by_query(d_output), d_residual * gain[:, None, None])


def _gain(dtype: Any, *cotangents: Array) -> Array:
    """The power of two that keeps a share of a small cotangent out of float16's subnormals."""
    ones = jnp.ones(len(cotangents[0]), cotangents[0].dtype)
    if dtype != jnp.float16:
        return ones
    sizes = [abs(lax.stop_gradient(x)) for x in cotangents]
    largest = jnp.maximum(*(x.max((1, 2, 3), initial=0, where=jnp.isfinite(x)) for x in sizes))
    # Up to 2**-6 only, which leaves the gradients room to be millions of times larger.
    return jnp.ldexp(ones, jnp.clip(-6 - jnp.frexp(largest)[1], 0, 24))
