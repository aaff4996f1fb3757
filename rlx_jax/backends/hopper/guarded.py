"""Loads and stores of a window of a matrix in global memory, at any alignment.

Each access is predicated, so the window may overhang the matrix.
"""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from jax import Array
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith, llvm, vector

from rlx_jax.backends.hopper.intrinsics import READ_ONLY, SCALAR, TILE, Ref

_CONSTRAINTS = {16: "h", 32: "r", 64: "l"}


def load(
    ref: Ref, corner: tuple[Array, Array], rows: Array, shape: tuple[int, int], layout: Any
) -> Array:
    """`shape` elements from `corner` on, with zeros past `rows` and past the last column."""
    result = plgpu.ShapeDtypeStruct(shape, ref.dtype, layout)

    @plgpu.inline_mgpu(
        arg_types=(plgpu.RefType(**READ_ONLY), SCALAR, SCALAR, SCALAR), return_type=result
    )
    def load_window(_: Any, memory: Any, *bounds: Any) -> Any:
        fragments, element = layout.to_mgpu(), memory.type.element_type
        bits, loaded = _access_bits(memory), []
        for address, inside in _accesses(memory, fragments, shape, *bounds):
            word = llvm.inline_asm(
                ir.IntegerType.get_signless(bits),
                [address, inside],
                f"mov.b{bits} $0, 0; @$2 ld.global.nc.b{bits} $0, [$1];",
                f"={_CONSTRAINTS[bits]},l,b",
                has_side_effects=True,
            )
            elements = ir.VectorType.get((bits // mgpu.bitwidth(element),), element)
            loaded.extend(_elements(llvm.bitcast(elements, word)))
        registers = np.empty(fragments.registers_shape(shape), dtype=object)
        pair = ir.VectorType.get((2,), element)
        for index in range(registers.size):
            registers.flat[index] = vector.from_elements(pair, loaded[2 * index : 2 * index + 2])
        return mgpu.FragmentedArray(_registers=registers, _layout=fragments, _is_signed=None)

    return load_window(ref, *corner, rows)


def store(ref: Ref, corner: tuple[Array, Array], values: Array) -> None:
    """Writes `values` from `corner` on, as far as the matrix goes."""

    @plgpu.inline_mgpu(arg_types=(plgpu.RefType(), SCALAR, SCALAR, TILE))
    def store_window(_: Any, memory: Any, row: Any, column: Any, values: Any) -> None:
        bits, words = _access_bits(memory), list(values.registers.flat)
        if bits == mgpu.bitwidth(values.mlir_dtype):
            words = [element for pair in words for element in _elements(pair)]
        accesses = _accesses(memory, values.layout, values.shape, row, column, None)
        for word, (address, inside) in zip(words, accesses, strict=True):
            llvm.inline_asm(
                ir.Type.parse("!llvm.void"),
                [address, llvm.bitcast(ir.IntegerType.get_signless(bits), word), inside],
                f"@$2 st.global.b{bits} [$0], $1;",
                f"l,{_CONSTRAINTS[bits]},b",
                has_side_effects=True,
            )

    store_window(ref, *corner, values.astype(ref.dtype))


def _access_bits(memory: Any) -> int:
    """Neighbours move together if every row of every head starts on a pair."""
    return math.gcd(memory.type.shape[1], 2) * mgpu.bitwidth(memory.type.element_type)


def _accesses(
    memory: Any, layout: Any, shape: tuple[int, int], row: Any, column: Any, rows: Any
) -> Iterator[tuple[Any, Any]]:
    """The address of each of a thread's accesses, and whether it is inside the matrix."""
    i32, i64 = ir.IntegerType.get_signless(32), ir.IntegerType.get_signless(64)
    element, (height, width) = memory.type.element_type, memory.type.shape
    (stride, _), _ = memory.type.get_strides_and_offset()
    own = next(iter(layout.thread_idxs(shape)))
    row, column = (
        arith.addi(start.registers.item(), arith.index_cast(i32, index))
        for start, index in zip((row, column), own, strict=True)
    )
    rows_left = arith.subi(mgpu.c(height, i32) if rows is None else rows.registers.item(), row)
    columns_left = arith.subi(mgpu.c(width, i32), column)
    offset = arith.muli(arith.extsi(i64, row), mgpu.c(stride, i64))
    offset = arith.addi(offset, arith.extsi(i64, column))
    origin = mgpu.utils.getelementptr(mgpu.utils.memref_ptr(memory), [offset], element)

    def within(steps: int, left: Any) -> Any:
        return arith.cmpi(arith.CmpIPredicate.slt, mgpu.c(steps, i32), left)

    for register in np.ndindex(layout.registers_shape(shape)):
        down, first = layout.tiling.untile_indices(register)
        for across in range(first, first + 2, _access_bits(memory) // mgpu.bitwidth(element)):
            steps = mgpu.c(down * stride + across, i64)
            inside = arith.andi(within(down, rows_left), within(across, columns_left))
            yield mgpu.utils.getelementptr(origin, [steps], element), inside


def _elements(values: Any) -> list[Any]:
    return [vector.extract(values, [], [index]) for index in range(values.type.shape[0])]
