"""Nested layouts: maps from coordinates to offsets, as in CuTe and Composable Kernel."""

from __future__ import annotations

import math
from dataclasses import dataclass
from itertools import accumulate
from numbers import Integral
from operator import mul
from typing import Any

import jax
import numpy as np

from rlx_jax.layout.grid import Cell, Drawable, Grid, colour

type Nested = int | tuple[Nested, ...]
type Index = Any  # A Python integer, an array, a traced value, or nested tuples of those.


@dataclass(frozen=True, init=False)
class Layout(Drawable):
    """A shape and strides with the same nesting. An offset is the sum of coordinate * stride.

    An integer given for a subtree is split over its leaves with the leftmost fastest. Strides
    default to packed column-major; see `row_major` for NumPy's order.

    >>> layout = Layout((4, (2, 4)), (2, (1, 8)))
    >>> layout(13), layout(1, 3), layout(1, (1, 1))
    (11, 11, 11)
    """

    shape: Nested
    strides: Nested

    def __init__(self, shape: Nested, strides: Nested | None = None) -> None:
        sizes, nesting = _flatten(shape)
        if any(size < 0 for size in sizes):
            raise ValueError(f"shape {shape} has a negative size")
        if strides is None:
            strides = nesting.unflatten(_packed_strides(sizes))
        if jax.tree.structure(strides) != nesting:
            raise ValueError(f"strides {strides} must be nested like shape {shape}")
        object.__setattr__(self, "shape", shape)
        object.__setattr__(self, "strides", strides)

    @classmethod
    def row_major(cls, shape: Nested) -> Layout:
        """The packed layout whose last leaf is contiguous."""
        sizes, nesting = _flatten(shape)
        return cls(shape, nesting.unflatten(_packed_strides(sizes[::-1])[::-1]))

    @property
    def rank(self) -> int:
        """The number of top-level modes."""
        return len(self.shape) if isinstance(self.shape, tuple) else 1

    @property
    def flat_shape(self) -> tuple[int, ...]:
        return tuple(jax.tree.leaves(self.shape))

    @property
    def flat_strides(self) -> tuple[int, ...]:
        return tuple(jax.tree.leaves(self.strides))

    @property
    def size(self) -> int:
        """The number of coordinates."""
        return math.prod(self.flat_shape)

    @property
    def span(self) -> int:
        """The number of elements from the first offset to the last."""
        leaves = zip(self.flat_shape, self.flat_strides, strict=True)
        return 1 + sum((size - 1) * stride for size, stride in leaves) if self.size else 0

    def mode(self, *path: int) -> Layout:
        """The sub-layout at `path`. `layout.mode(0).size` is the size of the first mode."""
        layout = self
        for step in path:
            if not -layout.rank <= step < layout.rank:
                raise IndexError(f"shape {self.shape} has no mode at path {path}")
            layout = layout._modes()[step]
        return layout

    def __call__(self, *indices: Index) -> Index:
        """The offset of one index into the whole shape, or of one index per top-level mode."""
        one_mode = isinstance(self.shape, tuple) and self.rank == 1
        indices = jax.tree.map(lambda index: widened(index, self.span), indices)
        return self._offset(indices[0] if len(indices) == 1 and not one_mode else indices)

    def grid(self) -> Grid:
        """The offsets, with the first mode down the side and any others along the top."""
        rows = self.mode(0).size if self.rank > 1 else 1
        columns = math.prod(mode.size for mode in self._modes()[self.rank > 1 :])

        def cell(row: int, column: int) -> Cell:
            offset = self._offset(row + rows * column)
            return Cell(str(offset), colour(offset // 4))  # Runs in memory show as one colour.

        axes = ("mode 0", "other modes") if self.rank > 1 else ("", "index")
        return Grid(f"shape {self.shape}, strides {self.strides}", axes, (rows, columns), cell)

    def _modes(self) -> list[Layout]:
        if isinstance(self.shape, tuple) and isinstance(self.strides, tuple):
            return list(map(Layout, self.shape, self.strides))
        return [self]

    def _offset(self, index: Index) -> Index:
        if isinstance(index, tuple):
            if not isinstance(self.shape, tuple) or len(index) != self.rank:
                raise ValueError(f"index {index} is not nested like shape {self.shape}")
            return sum(mode._offset(part) for mode, part in zip(self._modes(), index, strict=True))
        offset = 0
        leaves = list(zip(self.flat_shape, self.flat_strides, strict=True))
        for size, stride in leaves[:-1]:
            offset, index = offset + index % size * stride, index // size
        return offset + index * (leaves[-1][1] if leaves else 0)


def widened(index: Index, span: int) -> Index:
    """`index` in a dtype in which offsets below `span` do not wrap."""
    if not hasattr(index, "dtype"):
        return index
    is_narrow = isinstance(index, jax.Array) and index.dtype.itemsize < 8
    widest = "int32" if is_narrow else "int64"
    if span - 1 > np.iinfo(widest).max:
        raise OverflowError(
            f"offsets up to {span - 1} do not fit {widest}; pass Python integers or 64-bit indices"
        )
    return index if index.dtype == widest else index.astype(widest)


def _flatten(shape: Nested) -> tuple[list[int], Any]:
    sizes, nesting = jax.tree.flatten(shape, is_leaf=lambda node: not isinstance(node, tuple))
    if not all(isinstance(size, Integral) or jax.export.is_symbolic_dim(size) for size in sizes):
        raise TypeError(f"shape must be an integer or nested tuples of integers, got {shape}")
    return sizes, nesting


def _packed_strides(sizes: list[int]) -> list[int]:
    return list(accumulate(sizes, mul, initial=1))[:-1]
