"""BlockSpecs that locate a block of one head in BSHD, BHSD, flat or packed storage."""

from jax.experimental import pallas as pl

from rlx_jax.layout.geometry import Placement, in_order
from rlx_jax.layout.nested import Index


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
