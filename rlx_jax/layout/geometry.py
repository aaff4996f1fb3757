"""The sizes of an attention call, and where each of its operands lies in memory."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
from jax import Array
from jaxtyping import Float

from rlx_jax.layout.nested import Layout

type AxisOrder = Literal["BSHD", "BHSD"]


def in_order[T](order: AxisOrder, batch: T, head: T, sequence: T, dim: T) -> tuple[T, T, T, T]:
    """Arranges one item per axis as the axes are stored."""
    return (batch, sequence, head, dim) if order == "BSHD" else (batch, head, sequence, dim)


def reordered(order: AxisOrder, array: Array) -> Array:
    """From `order` to `[B,S,H,D]`, and back."""
    return array if order == "BSHD" else array.swapaxes(1, 2)


@dataclass(frozen=True)
class Placement:
    """Locates Q, K, V or the output as a run of heads inside a rank-4 array.

    Flat and packed storage reshape to rank 4 for free: `[B,S,H*D]` is `[B,S,H,D]`, and
    `[B,S,3,H,D]` is `[B,S,3*H,D]` with K starting at head `H` and V at head `2*H`.
    """

    order: AxisOrder
    batch: int
    heads: int
    length: int
    dim: int
    stored_heads: int
    first_head: int = 0
    array: int = 0  # Which of the call's arrays: 0, 1 and 2, or always 0 when packed.

    @property
    def stored_shape(self) -> tuple[int, int, int, int]:
        return in_order(self.order, self.batch, self.stored_heads, self.length, self.dim)

    @property
    def layout(self) -> Layout:
        """Maps (batch, head, sequence, dim) to elements past `offset`."""
        stored = Layout.row_major(self.stored_shape).flat_strides
        strides = tuple(stored[self.order.index(axis)] for axis in "BHSD")
        return Layout((self.batch, self.heads, self.length, self.dim), strides)

    @property
    def strides(self) -> tuple[int, ...]:
        """Elements between neighbours along (batch, head, sequence)."""
        return self.layout.flat_strides[:3]

    @property
    def offset(self) -> int:
        """Elements from the start of the array to the first head."""
        return self.first_head * self.strides[1]

    def read(self, arrays: Sequence[Array]) -> Float[Array, "batch length heads dim"]:
        """This operand alone, for backends that leave slicing to XLA."""
        stored = reordered(self.order, arrays[self.array])
        return stored[:, :, self.first_head : self.first_head + self.heads]


@dataclass(frozen=True)
class Geometry:
    """The sizes and the storage of one call."""

    batch: int
    query_length: int
    key_length: int
    num_heads: int
    num_kv_heads: int
    head_dim: int
    value_dim: int
    dtype: np.dtype
    layout: AxisOrder = "BSHD"
    packed: bool = False

    @property
    def is_empty(self) -> bool:
        """Whether there is nothing to compute."""
        return 0 in (self.batch, self.query_length, self.key_length, self.value_dim)

    @property
    def group(self) -> int:
        """Query heads per key head."""
        return self.num_heads // self.num_kv_heads

    @property
    def separate(self) -> Geometry:
        """With Q, K and V in arrays of their own."""
        return replace(self, packed=False)

    @property
    def query(self) -> Placement:
        return self._input(0, self.query_length, self.head_dim)

    @property
    def key(self) -> Placement:
        return self._input(1, self.key_length, self.head_dim)

    @property
    def value(self) -> Placement:
        return self._input(2, self.key_length, self.value_dim)

    @property
    def output(self) -> Placement:
        heads = self.num_heads
        return Placement(self.layout, self.batch, heads, self.query_length, self.value_dim, heads)

    def _input(self, index: int, length: int, dim: int) -> Placement:
        heads = (self.num_heads, self.num_kv_heads, self.num_kv_heads)
        sizes = (self.layout, self.batch, heads[index], length, dim)
        if self.packed:
            return Placement(*sizes, stored_heads=sum(heads), first_head=sum(heads[:index]))
        return Placement(*sizes, stored_heads=heads[index], array=index)

    def score_layout(self, stored_shape: Sequence[int], rows: Layout) -> Layout:
        """Maps (batch, head, query, key) into a mask or bias, with stride 0 where it broadcasts.

        `rows` maps a batch index to an index of the array's first axis.
        """
        row_stride, *packed = Layout.row_major(tuple(stored_shape)).flat_strides
        strides = (0 if n == 1 else s for n, s in zip(stored_shape[1:], packed, strict=True))
        batch_strides = tuple(stride * row_stride for stride in rows.flat_strides)
        return Layout(
            (rows.shape, self.num_heads, self.query_length, self.key_length),
            (batch_strides if isinstance(rows.shape, tuple) else batch_strides[0], *strides),
        )
