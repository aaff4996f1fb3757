"""Which keys a query sees: row `i` sees the columns `start[i] <= j < stop[i]`."""

from __future__ import annotations

from typing import Any, NamedTuple

import jax.numpy as jnp

from rlx_jax.core.integers import Integer, clamp, maximum, minimum, select
from rlx_jax.problem import Operands, Problem


class Interval(NamedTuple):
    start: Integer
    stop: Integer

    def intersect(self, other: Interval) -> Interval:
        return Interval(maximum(self.start, other.start), minimum(self.stop, other.stop))


class Band(NamedTuple):
    """The visible part of one batch row's scores: a diagonal band cut off at the lengths.

    Row `i < rows` sees column `j < columns` when `low <= j - i <= high`. None leaves a side open.
    """

    rows: Integer
    columns: Integer
    low: Integer | None
    high: Integer | None

    def transposed(self) -> Band:
        low, high = (None if side is None else -side for side in (self.high, self.low))
        return Band(self.columns, self.rows, low, high)

    def diagonals(self, row: Integer) -> Interval:
        """The columns that `row` sees if it is within the length. Both ends rise with `row`."""
        start = 0 if self.low is None else maximum(row + self.low, 0)
        stop = self.columns if self.high is None else clamp(row + self.high + 1, 0, self.columns)
        return Interval(start, stop)

    def bounds(self, row: Integer, position: Integer | None = None) -> Interval:
        """The columns that `row` sees, if need be from a `position` other than its index."""
        start, stop = self.diagonals(row if position is None else position)
        return Interval(start, select(row < self.rows, stop, 0))


def query_offset(problem: Problem, operands: Operands, batch: Any) -> Integer:
    """The position of the first query. `batch` indexes the operands, which may be refs."""
    return problem.query_offset if operands.query_offset is None else operands.query_offset[batch]


def visible_band(problem: Problem, operands: Operands, batch: Any) -> Band:
    """Causality, the window and the lengths of a batch row, with queries as rows.

    With `query_positions`, the diagonals hold for those and not for the rows' indices.
    """

    def length(lengths: Any, stored: int) -> Integer:
        return stored if lengths is None else clamp(lengths[batch], 0, stored)

    left, right = problem.window
    offset = query_offset(problem, operands, batch)
    return Band(
        rows=length(operands.query_lengths, problem.geometry.query_length),
        columns=length(operands.key_lengths, problem.geometry.key_length),
        low=None if left is None else offset - left,
        high=None if right is None else offset + right,
    )


def has_empty_rows(problem: Problem) -> bool:
    """Whether the window and a constant offset leave some query with no key."""
    band = visible_band(problem, Operands(()), None)
    return any(start >= stop for start, stop in map(band.diagonals, (0, band.rows - 1)))


def query_bounds(problem: Problem, operands: Operands) -> Interval:
    """The keys that the band leaves each query, as two arrays `[batch, queries]`."""
    shape = problem.geometry.batch, problem.geometry.query_length
    band = visible_band(problem, operands, (slice(None), None))
    bounds = band.bounds(jnp.arange(shape[1], dtype=jnp.int32)[None], operands.query_positions)
    return Interval(*(jnp.broadcast_to(jnp.int32(end), shape) for end in bounds))
