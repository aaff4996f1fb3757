"""The devices of a ring: which positions each holds, and what it computes at one step."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass, replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from rlx_jax import indices, transforms
from rlx_jax.core import dropout, rounding
from rlx_jax.core.integers import divide_up
from rlx_jax.layout.geometry import reordered
from rlx_jax.problem import Operands, Problem, Result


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
        # With the statistics comes the remainder, so that the parts are merged unrounded.
        problem = replace(problem, return_residual=True, return_statistics=True)
        (left, right), offset, length = problem.window, problem.query_offset, geometry.key_length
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
    ) -> Result:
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
        return transforms.attend(self.problem, operands)

    def unrounded(self, output: Array, remainder: Array | None) -> Array:
        return rounding.widened(output, remainder, self.problem.accumulator_dtype)

    def by_query(self, output: Array) -> Array:
        """Swaps between the layout of the call and `[B,S,H,D]`."""
        return reordered(self.problem.geometry.layout, output)
