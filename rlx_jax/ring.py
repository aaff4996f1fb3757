"""Attention over a sequence that is split among devices: keys travel round a ring."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple, Unpack

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.ad_checkpoint import checkpoint_name
from jax.custom_derivatives import SymbolicZero, custom_vjp_primal_tree_values
from jax.typing import ArrayLike

from rlx_jax import arguments, indices, transforms
from rlx_jax.attention import describe_separate, run_compiled
from rlx_jax.core import dropout, softmax
from rlx_jax.core.integers import divide_up
from rlx_jax.core.score import Logits
from rlx_jax.options import Options
from rlx_jax.problem import Operands, Problem, Result
from rlx_jax.transforms.shards import varying_alike


def ring_attention(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    *,
    axis_name: Hashable,
    **options: Unpack[Options],
) -> Any:
    """`dot_product_attention` over a sequence that a mesh axis splits. Call it in `shard_map`.

    Each device passes its own run of positions, in their natural order, and gets their output.
    A device's memory does not grow with the size of the ring, in either pass.

    Args:
        query: This device's `[B,Sq/n,H,D]`, or any storage that `dot_product_attention` takes.
        key: This device's `[B,Sk/n,Hkv,D]`.
        value: This device's `[B,Sk/n,Hkv,Dv]`.
        axis_name: The mesh axis, of size `n`, along which the sequence is split.
        **options: As in `dot_product_attention`. `segment_ids` are split like the sequence;
            lengths, windows and `query_offset` count positions of the whole sequence.

    Returns:
        This device's output, or `(output, residual)` with `return_residual`.
    """
    try:
        lax.axis_size(axis_name)
    except NameError:
        raise ValueError(
            f"axis_name={axis_name!r} is not a mapped axis here; call ring_attention inside "
            "jax.shard_map over a mesh with that axis"
        ) from None
    return run_compiled(_attend, (query, key, value), (axis_name,), options)


def _attend(query: Array, key: Array, value: Array, axis_name: Hashable, options: Options) -> Any:
    call = describe_separate(query, key, value, None, None, options)
    if lax.axis_size(axis_name) == 1 or call.problem.geometry.is_empty:
        return call.run()
    ring = Ring.of(call.problem, call.operands, axis_name)
    # Narrowed ids compare only with those narrowed beside them, so they travel as they came.
    ids = arguments.segments(options, call.problem.geometry) or (None, None)
    operands, ids, _ = varying_alike((call.operands, ids, lax.axis_index(axis_name)))
    sequence = call.problem.geometry.layout.index("S")

    def pieces(arrays: tuple[Array, ...], segments: Array | None) -> list[Piece]:
        dealt = zip(*(ring.deal(array, sequence) for array in arrays), strict=True)
        dealt_ids = [None] * ring.pieces if segments is None else ring.deal(segments, 1)
        return list(map(Piece, dealt, dealt_ids))

    results = _around(
        ring,
        operands._replace(qkv=(), query_segments=None, key_segments=None),
        pieces(operands.qkv[:1], ids[0]),
        pieces(operands.qkv[1:], ids[1]),
    )
    outputs, residuals, _ = map(list, zip(*results, strict=True))
    output = ring.collect(outputs, sequence).reshape(call.storage.output_shape)
    if not call.problem.return_residual:
        return output
    return output, ring.collect(residuals, 1).reshape(call.storage.residual_shape)


class Piece(NamedTuple):
    """A run of consecutive positions."""

    arrays: tuple[Array, ...]  # The query, or the key and the value.
    segments: Array | None


@dataclass(frozen=True)
class Ring:
    """Who holds which positions, and whose keys each device meets at each step.

    With one piece a device, device `i` holds piece `i`. With two, it holds pieces `i` and
    `2n-1-i`: an early and a late one, so that all have the same causal work at every step.
    """

    problem: Problem  # Of one piece of queries on one piece of keys.
    axis_name: Hashable
    size: int
    pieces: int
    ahead: int  # At step `t`, device `i` has the keys of device `i + ahead - t`.
    steps: int

    @classmethod
    def of(cls, problem: Problem, operands: Operands, axis_name: Hashable) -> Ring:
        geometry, size = problem.geometry, lax.axis_size(axis_name)
        problem, length = replace(problem, return_residual=True), geometry.key_length
        (left, right), offset = problem.window, problem.query_offset
        if operands.query_offset is not None or geometry.query_length != length or right is None:
            return cls(problem, axis_name, size, 1, 0, size)
        far_back = left is None or 2 * (left - offset) >= size * length
        if far_back and right + offset <= 0 and length % 2 == 0:
            halved = replace(geometry, query_length=length // 2, key_length=length // 2)
            return cls(replace(problem, geometry=halved), axis_name, size, 2, 0, size)
        ahead = divide_up(right + offset, length)
        steps = size if left is None else max(divide_up(left - offset, length) + 1 + ahead, 1)
        return cls(problem, axis_name, size, 1, ahead if steps < size else 0, min(steps, size))

    @property
    def pairs(self) -> list[tuple[int, int]]:
        """The pieces of queries and of keys that may meet: never early queries and late keys."""
        return [(row, column) for row in range(self.pieces) for column in range(row + 1)]

    def shift[T](self, arrays: T, distance: int) -> T:
        """Sends `arrays` to the device `distance` further on."""
        if distance % self.size == 0:
            return arrays
        routes = [(device, (device + distance) % self.size) for device in range(self.size)]
        return lax.ppermute(arrays, self.axis_name, routes)

    def deal(self, array: Array, axis: int) -> list[Array]:
        """This device's pieces, from its run of the sequence."""
        if self.pieces == 1:
            return [array]
        halves = enumerate(jnp.split(array, 2, axis))
        return self._swap([lax.ppermute(x, self.axis_name, self._routes(i)) for i, x in halves])

    def collect(self, pieces: list[Array], axis: int) -> Array:
        """The inverse of `deal`."""
        if self.pieces == 1:
            return pieces[0]
        halves = [
            lax.ppermute(half, self.axis_name, [route[::-1] for route in self._routes(parity)])
            for parity, half in enumerate(self._swap(pieces))
        ]
        return jnp.concatenate(halves, axis)

    def _routes(self, parity: int) -> list[tuple[int, int]]:
        """Where the even or the odd pieces go. Each device gets one of either."""
        last = 2 * self.size - 1
        return [(piece // 2, min(piece, last - piece)) for piece in range(parity, last + 1, 2)]

    def _swap(self, pieces: list[Array]) -> list[Array]:
        """Turns (even, odd) into (early, late), and back."""
        (first, second), same = pieces, lax.axis_index(self.axis_name) % 2 == 0
        return [jnp.where(same, first, second), jnp.where(same, second, first)]

    def starts(self, step: Array, pair: tuple[int, int]) -> tuple[Array, Array]:
        """The first position of a piece of queries, and of a piece of keys."""
        geometry, here = self.problem.geometry, lax.axis_index(self.axis_name)
        owners = (here, (here + self.ahead % self.size - step) % self.size)
        row, column = (
            2 * self.size - 1 - owner if late else owner
            for owner, late in zip(owners, pair, strict=True)
        )
        return row * geometry.query_length, column * geometry.key_length

    def attend(
        self, step: Array, pair: tuple[int, int], shared: Operands, queries: Piece, keys: Piece
    ) -> tuple[Array, Array]:
        """One piece of queries on one piece of keys. A backend skips the blocks that are hidden."""
        query_start, key_start = self.starts(step, pair)
        offset = shared.query_offset
        if offset is None:
            offset = jnp.full(self.problem.geometry.batch, self.problem.query_offset, jnp.int32)
        # Sinks count as keys, so each query meets them once.
        with_sinks = (step == 0) & (pair[1] == 0)
        starts = jnp.stack([query_start, key_start])
        if queries.segments is not None and keys.segments is not None:
            query_ids, key_ids = indices.narrow_ids(queries.segments, keys.segments)
            shared = shared._replace(query_segments=query_ids, key_segments=key_ids)
        operands = shared._replace(
            qkv=queries.arrays + keys.arrays,
            query_offset=offset + query_start - key_start,
            query_lengths=jax.tree.map(lambda x: x - query_start, shared.query_lengths),
            key_lengths=jax.tree.map(lambda x: x - key_start, shared.key_lengths),
            sinks=jax.tree.map(lambda x: jnp.where(with_sinks, x, -jnp.inf), shared.sinks),
            dropout_seeds=jax.tree.map(
                lambda seeds: dropout.position_hash(seeds, starts[None, None]), shared.dropout_seeds
            ),
        )
        output, residual, _ = transforms.attend(self.problem, operands)
        assert residual is not None
        return output, residual

    def by_query(self, output: Array) -> Array:
        """Swaps between the layout of the call and `[B,S,H,D]`."""
        return output if self.problem.geometry.layout == "BSHD" else output.swapaxes(1, 2)


class Whole(NamedTuple):
    """The results of one piece of queries on all keys."""

    output: Array
    residual: Array
    # The parts' residuals are the logits of a softmax, whose weights are the parts' shares.
    seen: softmax.RowStatistics


def _go_round(ring: Ring, shared: Operands, queries: list[Piece], keys: list[Piece]) -> list[Whole]:
    geometry, dtype = ring.problem.geometry, ring.problem.accumulator_dtype

    def nothing(piece: Piece) -> tuple[Array, softmax.RowStatistics]:
        zeros = jnp.zeros_like(piece.arrays[0][..., :1], dtype)
        seen = softmax.RowStatistics.empty(ring.by_query(zeros)[..., 0])
        return zeros.repeat(geometry.value_dim, -1), seen

    def times(factor: Array, output: Array) -> Array:
        return ring.by_query(factor[..., None]) * output.astype(dtype)

    def turn(state: tuple, step: Array) -> tuple:
        keys, (*merged,) = state
        arriving = ring.shift(keys, 1)  # Nothing below waits for this.
        for row, column in ring.pairs:
            output, residual = ring.attend(step, (row, column), shared, queries[row], keys[column])
            total, seen = merged[row]
            seen, weight, shrink = softmax.absorb(seen, Logits(residual[..., None], 1.0))
            merged[row] = times(shrink, total) + times(weight[..., 0], output), seen
        return (arriving, merged), None

    def finish(total: Array, seen: softmax.RowStatistics) -> Whole:
        factor, residual, _ = softmax.finish(seen, 1.0, None)
        return Whole(times(factor, total).astype(geometry.dtype), residual, seen)

    start = (ring.shift(keys, -ring.ahead), list(map(nothing, queries)))
    (_, merged), _ = lax.scan(turn, start, jnp.arange(ring.steps, dtype=jnp.int32))
    return [finish(*sums) for sums in merged]


def _results(wholes: list[Whole]) -> list[Result]:
    return [Result(whole.output, whole.residual) for whole in wholes]


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _around(ring: Ring, shared: Operands, queries: list[Piece], keys: list[Piece]) -> list[Result]:
    return _results(_go_round(ring, shared, queries, keys))


def _around_forward(ring: Ring, *primals: Any) -> tuple[Any, Any]:
    shared, queries, keys = custom_vjp_primal_tree_values(primals)
    wholes = [
        Whole._make(map(checkpoint_name, whole, transforms.CHECKPOINT_NAMES))
        for whole in _go_round(ring, shared, queries, keys)
    ]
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
        def attend(moving: Operands, query: tuple, key_value: tuple) -> tuple[Array, Array]:
            moved = shared._replace(**{k: x for k, x in moving._asdict().items() if x is not None})
            pieces = queries[row]._replace(arrays=query), keys._replace(arrays=key_value)
            return ring.attend(step, (row, column), moved, *pieces)

        part, pull_back = jax.vjp(attend, moving, queries[row].arrays, keys.arrays)
        gain, cotangent = _cotangent_of_part(ring, *part, wholes[row], cotangents[row])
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


_around.defvjp(_around_forward, _around_backward, symbolic_zeros=True)


def _cotangent_of_part(
    ring: Ring, output: Array, residual: Array, whole: Whole, cotangent: Any
) -> tuple[Array, tuple[Array, Array]]:
    """A `[B]` gain, and that times the transpose of the merge for one part."""
    dtype, empty = residual.dtype, residual == -jnp.inf
    factor = softmax.finish(whole.seen, 1.0, None)[0]
    share = softmax.exponential(residual - whole.seen.maximum, 1.0) * factor
    d_output = share[..., None] * ring.by_query(cotangent.output).astype(dtype)
    d_output = jnp.where(empty[..., None], 0, d_output)
    d_residual = jnp.where(empty, 0, share * cotangent.residual)
    gain = _gain(output.dtype, d_output, d_residual[..., None])
    d_output = (d_output * gain[:, None, None, None]).astype(output.dtype)
    # With the rounded cotangent, the part's own output cancels exactly in the backward pass.
    excess = ring.by_query(output.astype(dtype) - whole.output.astype(dtype))
    d_residual = d_residual * gain[:, None, None] + (d_output.astype(dtype) * excess).sum(-1)
    return gain, (ring.by_query(d_output), jnp.where(empty, 0, d_residual))


def _gain(dtype: Any, *cotangents: Array) -> Array:
    """The power of two that keeps a share of a small cotangent out of float16's subnormals."""
    ones = jnp.ones(len(cotangents[0]), cotangents[0].dtype)
    if dtype != jnp.float16:
        return ones
    sizes = [abs(lax.stop_gradient(x)) for x in cotangents]
    largest = jnp.maximum(*(x.max((1, 2, 3), initial=0, where=jnp.isfinite(x)) for x in sizes))
    # Up to 2**-6 only, which leaves the gradients room to be millions of times larger.
    return jnp.ldexp(ones, jnp.clip(-6 - jnp.frexp(largest)[1], 0, 24))
