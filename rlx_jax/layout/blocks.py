"""BlockSpecs that locate a block of one head in BSHD, BHSD, flat or packed storage."""

from dataclasses import dataclass

from jax.experimental import pallas as pl

from rlx_jax.layout.geometry import Placement, in_order
from rlx_jax.layout.nested import Index

LANES = 128
ALL_ROWS = slice(None)


def block_spec(placement: Placement, rows: int, columns: int | None = None) -> pl.BlockSpec:
    """Blocks of `rows` positions by `columns` features (default: all) of one head.

    The index map takes (batch, head, block of rows, block of columns).
    """

    def index_map(batch: Index, head: Index, row_block: Index, column_block: Index = 0) -> Index:
        stored_head = placement.first_head + head
        return in_order(placement.order, batch, stored_head, row_block, column_block)

    shape = in_order(placement.order, None, None, rows, columns or placement.dim)
    return pl.BlockSpec(shape, index_map)


def block_slices(spec: pl.BlockSpec, *indices: Index) -> tuple[Index, ...]:
    """The elements that `spec` selects at `indices`, for a kernel that issues its own copies."""
    assert spec.index_map is not None and spec.block_shape is not None
    sizes: tuple[Index, ...] = tuple(spec.block_shape)
    return tuple(
        block if size is None else pl.ds(block * size, size)
        for block, size in zip(spec.index_map(*indices), sizes, strict=True)
    )


@dataclass(frozen=True)
class HeadBlocks:
    """Blocks of `heads` neighbouring heads, for a TPU, where a block spans whole runs of 128 lanes.

    One head of `[B,S,H,D]` is no such block, so that storage is viewed as `[B,S,H*D]`. Heads that
    end inside a run come as whole rows of that view, with whatever else is packed there.
    """

    placement: Placement
    heads: int

    @property
    def is_aligned(self) -> bool:
        return self.placement.order == "BHSD" or self.heads * self.placement.dim % LANES == 0

    @property
    def is_legal(self) -> bool:
        return self.is_aligned or self.heads == self.placement.heads

    @property
    def view_shape(self) -> tuple[int, ...]:
        shape = self.placement.stored_shape
        return shape if self.placement.order == "BHSD" else (*shape[:2], shape[2] * shape[3])

    def block_shape(self, rows: int) -> tuple[int | None, ...]:
        if self.placement.order == "BHSD":
            return None, self.heads, rows, self.placement.dim
        heads = self.heads if self.is_aligned else self.placement.stored_heads
        return None, rows, heads * self.placement.dim

    def block_index(self, batch: Index, head_block: Index, row_block: Index) -> tuple[Index, ...]:
        if self.placement.order == "BHSD":
            return batch, head_block, row_block, 0
        first = self.placement.first_head // self.heads
        return batch, row_block, first + head_block if self.is_aligned else 0

    def head(self, index: int, rows: Index = ALL_ROWS) -> tuple[Index, ...]:
        """Selects one head, `[rows, dim]`, from a block."""
        if self.placement.order == "BHSD":
            return index, rows
        index += 0 if self.is_aligned else self.placement.first_head
        return rows, slice(index * self.placement.dim, (index + 1) * self.placement.dim)
