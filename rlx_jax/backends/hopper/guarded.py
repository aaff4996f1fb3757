"""Loads and stores of a window of an array in global memory, at any stride and alignment.

Each access is predicated, so the window may overhang the array.
"""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith, llvm, vector

from rlx_jax.backends.hopper.intrinsics import READ_ONLY, SCALAR, Ref, fragment, scalars
from rlx_jax.core.integers import Integer

_LINE_BYTES = 128
_REGISTER_KINDS = {16: "h", 32: "r", 64: "l"}


def load(
    ref: Ref,
    corner: Sequence[Integer],
    shape: tuple[int, ...],
    layout: Any,
    length: Integer | None = None,
    transposed: bool = False,
) -> Array:
    """`shape` elements of `ref`, or of its transpose, from `corner` on.

    They are 0 past its ends, and past `length` along the first axis.
    """
    sizes = ref.shape[::-1] if transposed else ref.shape
    ends = (sizes[0] if length is None else length, *sizes[1:])
    signed = None if jnp.issubdtype(ref.dtype, jnp.floating) else True

    @plgpu.inline_mgpu(
        arg_types=(plgpu.RefType(**READ_ONLY), [SCALAR] * ref.ndim, [SCALAR] * ref.ndim),
        return_type=plgpu.ShapeDtypeStruct(shape, ref.dtype, layout),
    )
    def load_window(_: Any, memory: Any, corner: list[Any], ends: list[Any]) -> Any:
        window, loaded = _Window(memory, layout.to_mgpu(), shape, transposed), []
        bits, held = window.bits, max(window.bits, 16)
        for address, inside in window.accesses(corner, ends):
            word = llvm.inline_asm(
                ir.IntegerType.get_signless(held),
                [address, inside],
                f"mov.b{held} $0, 0; @$2 ld.global.nc.u{bits} $0, [$1];",
                f"={_REGISTER_KINDS[held]},l,b",
                has_side_effects=True,
            )
            word = word if bits == held else arith.trunci(ir.IntegerType.get_signless(bits), word)
            elements = llvm.bitcast(window.access_type, word)
            loaded += [vector.extract(elements, [], [i]) for i in range(window.together)]
        return fragment(loaded, shape, window.layout, signed)

    return load_window(ref, [*map(jnp.int32, corner)], [*map(jnp.int32, ends)])


def store(ref: Ref, corner: Sequence[Integer], values: Array, layout: Any) -> None:
    """Writes `values` from `corner` on, as far as the array goes."""

    @plgpu.inline_mgpu(
        arg_types=(plgpu.RefType(), [SCALAR] * ref.ndim, [SCALAR] * ref.ndim, layout)
    )
    def store_window(_: Any, memory: Any, corner: list[Any], ends: list[Any], values: Any) -> None:
        window, elements = _Window(memory, values.layout, values.shape), iter(scalars(values))
        for address, inside in window.accesses(corner, ends):
            word = vector.from_elements(
                window.access_type, [next(elements) for _ in range(window.together)]
            )
            llvm.inline_asm(
                ir.Type.parse("!llvm.void"),
                [address, llvm.bitcast(ir.IntegerType.get_signless(window.bits), word), inside],
                f"@$2 st.global.b{window.bits} [$0], $1;",
                f"l,{_REGISTER_KINDS[window.bits]},b",
                has_side_effects=True,
            )

    store_window(
        ref, [*map(jnp.int32, corner)], [*map(jnp.int32, ref.shape)], values.astype(ref.dtype)
    )


def prefetch(matrix: Ref, first_row: Integer, rows: int) -> None:
    """Asks L2 for so many rows of a matrix, as far as it goes. Each thread takes whole rows."""
    height, width = matrix.shape
    columns = {*range(0, width, _LINE_BYTES // matrix.dtype.itemsize), width - 1}

    @plgpu.inline_mgpu(arg_types=(plgpu.RefType(**READ_ONLY), SCALAR))
    def prefetch_rows(_: Any, memory: Any, first_row: Any) -> None:
        i32 = ir.IntegerType.get_signless(32)
        own = arith.addi(
            first_row.registers.item(), arith.remui(mgpu.thread_idx(), mgpu.c(128, i32))
        )
        for down, column in itertools.product(range(0, rows, 128), columns):
            row = arith.minsi(arith.addi(own, mgpu.c(down, i32)), mgpu.c(height - 1, i32))
            element = mgpu.memref_slice(memory, (arith.index_cast(ir.IndexType.get(), row), column))
            pointer = mgpu.utils.memref_ptr(element)
            mgpu.utils.inline_ptx("prefetch.global.L2 [$0];", pointer, has_side_effects=True)

    prefetch_rows(matrix, jnp.int32(first_row))


class _Window(NamedTuple):
    """One thread's accesses. `memory` is a view of a contiguous array."""

    memory: Any
    layout: Any
    shape: tuple[int, ...]
    transposed: bool = False

    @property
    def strides(self) -> list[int]:
        return self.memory.type.get_strides_and_offset()[0][:: -1 if self.transposed else 1]

    @property
    def together(self) -> int:
        """Neighbours move in pairs if every row starts on one."""
        paired = self.layout.vector_length == 2 and self.strides[-1] == 1
        narrow = mgpu.bitwidth(self.memory.type.element_type) <= 32
        return (
            2
            if paired and narrow and not self.transposed and self.memory.type.shape[-1] % 2 == 0
            else 1
        )

    @property
    def access_type(self) -> Any:
        return ir.VectorType.get((self.together,), self.memory.type.element_type)

    @property
    def bits(self) -> int:
        return mgpu.bitwidth(self.access_type)

    def accesses(self, corner: list[Any], ends: list[Any]) -> Iterator[tuple[Any, Any]]:
        """Each address, as a constant step from the first, and whether it is inside the array."""
        i32, i64 = ir.IntegerType.get_signless(32), ir.IntegerType.get_signless(64)
        element, first, room = self.memory.type.element_type, mgpu.utils.memref_ptr(self.memory), []
        own = next(iter(self.layout.thread_idxs(self.shape)))
        for start, end, index, stride in zip(corner, ends, own, self.strides, strict=True):
            index = arith.addi(start.registers.item(), arith.index_cast(i32, index))
            room.append(arith.subi(end.registers.item(), index))
            offset = arith.muli(arith.extsi(i64, index), mgpu.c(stride, i64))
            first = mgpu.utils.getelementptr(first, [offset], element)
        for register in np.ndindex(self.layout.registers_shape(self.shape)):
            *major, minor = self.layout.tiling.untile_indices(register)
            for within in range(0, self.layout.vector_length, self.together):
                steps = (*major, minor + within)
                inside = mgpu.c(1, ir.IntegerType.get_signless(1))
                for step, left in zip(steps, room, strict=True):
                    inside = arith.andi(
                        inside, arith.cmpi(arith.CmpIPredicate.slt, mgpu.c(step, i32), left)
                    )
                offset = mgpu.c(int(np.dot(steps, self.strides)), i64)
                yield mgpu.utils.getelementptr(first, [offset], element), inside
