"""Accesses to swizzled shared memory that Pallas has no spelling for.

A swizzle moves 16-byte chunks within a row: with rows of 128 bytes, chunk `c` of row `r` lies at
`c ^ (r % 8)`.
"""

from collections.abc import Iterator
from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith, llvm, memref, scf, vector

from rlx_jax.backends.hopper.intrinsics import (
    SCALAR,
    STRIP,
    TILE,
    WARPGROUP_ROWS,
    Ref,
    fragment,
    int32_type,
    scalars,
)


def scratch(shape: tuple[int, ...], dtype: Any) -> Any:
    """Shared memory whose rows are one swizzle wide."""
    return plgpu.SMEM(shape, dtype, transforms=_swizzle(shape, dtype))


def ref_type(block: Ref) -> Any:
    """How inline code is told of such memory."""
    return plgpu.RefType(_swizzle(block.shape, block.dtype))


def read_transposed(block: Ref) -> Array:
    """`[64, rows]` from `[pieces, rows, width]`: 64 features in rows of 128 bytes."""
    shape = (WARPGROUP_ROWS, block.shape[1])
    result = plgpu.ShapeDtypeStruct(shape, block.dtype, TILE)

    @plgpu.inline_mgpu(arg_types=(ref_type(block),), return_type=result)
    def load_transposed(_: Any, memory: Any) -> Any:
        if block.dtype.itemsize == 2:
            loaded = _transposed_by_hardware(memory)
        else:
            loaded = [memref.load(memory, place) for place in _transposed_places(memory)]
        return fragment(loaded, shape, mgpu.WGMMA_LAYOUT)

    return load_transposed(block)


def write_transposed(block: Ref, values: Array) -> None:
    """The inverse of `read_transposed`."""

    @plgpu.inline_mgpu(arg_types=(ref_type(block), TILE))
    def store_transposed(_: Any, memory: Any, values: Any) -> None:
        for value, place in zip(scalars(values), _transposed_places(memory), strict=True):
            memref.store(value, memory, place)

    store_transposed(block, values)


def clear_rows(block: Ref, first_row: Array) -> None:
    """Zeroes `[pieces, rows, width]` from `first_row` on."""
    pieces, rows, width = block.shape
    chunk = 16 // block.dtype.itemsize

    @plgpu.inline_mgpu(arg_types=(ref_type(block), SCALAR))
    def clear(_: Any, memory: Any, first_row: Any) -> None:
        thread = arith.remui(_index(mgpu.thread_idx()), _constant(128))
        column = arith.remui(arith.muli(thread, _constant(chunk)), _constant(width))
        start = arith.divui(thread, _constant(width // chunk))
        start = arith.addi(start, _index(first_row.registers.item()))
        element = memory.type.element_type
        zeros = vector.broadcast(ir.VectorType.get((chunk,), element), mgpu.c(0, element))
        rows_of_thread = scf.for_(start, _constant(rows), _constant(128 * chunk // width))  # type: ignore[call-arg]
        for row in rows_of_thread:
            for piece in range(pieces):
                vector.store(zeros, memory, [_constant(piece), row, column], alignment=16)
            scf.yield_([])

    clear(block, first_row)


def _transposed_by_hardware(memory: Any) -> list[Any]:
    """`ldmatrix` reads two strips at a time, each lane naming one row of an 8 by 8 matrix."""
    loaded = []
    pair_type = ir.VectorType.get((2,), memory.type.element_type)
    thread = mgpu.FragmentedArray.splat(mgpu.thread_idx(), (), is_signed=False)
    row, chunk = thread % 8 + thread // 16 % 2 * 8, thread // 32 % 4 * 2 + thread // 8 % 2
    offset = (row * 128 + (chunk ^ (thread % 8)) * 16).registers.item()
    address = arith.addi(llvm.ptrtoint(int32_type(), mgpu.utils.memref_ptr(memory)), offset)
    for first in range(0, memory.type.shape[1], 2 * STRIP):
        pairs = mgpu.utils.inline_ptx(
            "ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 "
            f"{{$0, $1, $2, $3}}, [$4+{first * 128}];",
            address,
            result_types=[int32_type()] * 4,
            has_side_effects=True,
            convergent=True,
        )
        for pair in (mgpu.utils.bitcast(pair, pair_type) for pair in pairs):
            loaded += [vector.extract(pair, [], [i]) for i in (0, 1)]
    return loaded


def _transposed_places(memory: Any) -> Iterator[list[Any]]:
    """Where a thread's elements lie. Its rows repeat from strip to strip, as does their swizzle."""
    _, rows, width = memory.type.shape
    feature, row = (
        mgpu.FragmentedArray.broadcasted_iota(
            int32_type(),
            (WARPGROUP_ROWS, STRIP),
            axis,
            mgpu.WGMMA_LAYOUT,
            is_signed=False,
        )
        for axis in (0, 1)
    )
    parts = (feature // width, row, _swizzled(memory, row, feature % width))
    places = [[*map(_index, place)] for place in zip(*map(scalars, parts), strict=True)]
    for first in range(0, rows, STRIP):
        for piece, row, column in places:
            yield [piece, arith.addi(row, _constant(first)), column]


def _swizzled(memory: Any, row: Any, column: Any) -> Any:
    """Where a column of a row lies. Rows narrower than 128 bytes move together, line by line."""
    chunk = 128 // mgpu.bitwidth(memory.type.element_type)
    rows_in_a_line = 8 * chunk // memory.type.shape[-1]
    return column ^ (row % 8 // rows_in_a_line * chunk)


def _swizzle(shape: tuple[int, ...], dtype: Any) -> tuple[Any]:
    return (plgpu.SwizzleTransform(shape[-1] * jnp.dtype(dtype).itemsize),)  # type: ignore[abstract]


def _constant(value: int) -> Any:
    return mgpu.c(value, ir.IndexType.get())


def _index(value: Any) -> Any:
    return arith.index_castui(ir.IndexType.get(), value)
