"""Loads and stores of a window of an array in global memory, at any stride and alignment.

Each access is predicated, so the window may overhang the array.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith, llvm, memref, vector

from rlx_jax.backends.hopper.intrinsics import (
    COLUMNS,
    READ_ONLY,
    ROWS,
    RUNS,
    SCALAR,
    STRIP,
    TILE,
    WARPGROUP_ROWS,
    Ref,
    fragment,
    int32_type,
    scalars,
)
from rlx_jax.core.integers import Integer, minimum

_LINE_BYTES = 128
_REGISTER_KINDS = {16: "h", 32: "r"}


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

    @plgpu.inline_mgpu(
        arg_types=(plgpu.RefType(**READ_ONLY), [SCALAR] * ref.ndim, [SCALAR] * ref.ndim),
        return_type=plgpu.ShapeDtypeStruct(shape, ref.dtype, layout),
    )
    def load_window(_: Any, memory: Any, corner: list[Any], ends: list[Any]) -> Any:
        window = _Window(memory, layout.to_mgpu(), shape, transposed)
        return fragment(window.load(corner, ends), shape, window.layout, _signed(ref))

    return load_window(ref, [*map(jnp.int32, corner)], [*map(jnp.int32, ends)])


def gather(ref: Ref, indices: Sequence[Array], first_column: Integer = 0, width: int = 0) -> Array:
    """For each of a tile's rows, `ref[*indices]`, with every index held to its axis.

    If an axis remains, that is `width` of its elements, 0 past its end; otherwise one value.
    """
    shape, layout = ((WARPGROUP_ROWS, width), TILE) if width else ((WARPGROUP_ROWS,), ROWS)
    indices = [
        jnp.minimum(index, size - 1) for index, size in zip(indices, ref.shape, strict=False)
    ]

    @plgpu.inline_mgpu(
        arg_types=(plgpu.RefType(**READ_ONLY), [ROWS] * len(indices), SCALAR, SCALAR),
        return_type=plgpu.ShapeDtypeStruct(shape, ref.dtype, layout),
    )
    def gather_rows(_: Any, memory: Any, indices: list[Any], first: Any, end: Any) -> Any:
        places = [
            tuple(arith.index_cast(ir.IndexType.get(), index) for index in row)
            for row in zip(*map(scalars, indices), strict=True)
        ]
        if width:
            views = (mgpu.memref_slice(memory, place) for place in places)
            rows = [_Window(row, COLUMNS.to_mgpu(), (width,)).load([first], [end]) for row in views]
            # A thread holds a pair from each of its two rows, strip after strip.
            loaded = [x for i in range(0, len(rows[0]), 2) for row in rows for x in row[i : i + 2]]
        else:
            loaded = [memref.load(memory, place) for place in places]
        return fragment(loaded, shape, layout.to_mgpu(), _signed(ref))

    return gather_rows(ref, indices, jnp.int32(first_column), jnp.int32(ref.shape[-1]))


def store(
    ref: Ref,
    corner: Sequence[Integer],
    values: Array,
    layout: Any,
    add: bool = False,
    transposed: bool = False,
) -> None:
    """Writes `values` from `corner` on, as far as the array goes, or atomically adds float32."""
    ends, values = [*ref.shape[:: -1 if transposed else 1]], values.astype(ref.dtype)
    aligned = ref.shape[-1] % 8 == 0 and not transposed
    widens = layout == TILE and ref.dtype.itemsize < 4 and aligned and values.shape[1] > STRIP
    if widens and (missing := -values.shape[1] % 32):
        ends[1] = minimum(ends[1], corner[1] + values.shape[1])
        values = jnp.concatenate([values, *[values[:, :STRIP]] * (missing // STRIP)], axis=1)

    @plgpu.inline_mgpu(
        arg_types=(plgpu.RefType(), [SCALAR] * ref.ndim, [SCALAR] * ref.ndim, layout)
    )
    def store_window(_: Any, memory: Any, corner: list[Any], ends: list[Any], values: Any) -> None:
        values = _in_long_runs(values) if widens else values
        window = _Window(memory, values.layout, values.shape, transposed)
        elements = iter(scalars(values))
        bits = min(window.bits, 32)
        word = ir.F32Type.get() if add else ir.IntegerType.get_signless(bits)
        count, register = window.bits // bits, "f" if add else _REGISTER_KINDS[max(bits, 16)]
        kind, sources = _vector(count, 2)
        operation = f"red.global.add{kind}.f32" if add else f"st.global{kind}.b{bits}"
        for address, inside in window.accesses(corner, ends):
            run = [next(elements) for _ in range(window.together)]
            packed = vector.from_elements(window.access_type, run)
            packed = llvm.bitcast(ir.VectorType.get((count,), word), packed)
            words = [vector.extract(packed, [], [i]) for i in range(count)]
            if bits < 16:
                words = [arith.extui(ir.IntegerType.get_signless(16), words[0])]
            llvm.inline_asm(
                ir.Type.parse("!llvm.void"),
                [address, inside, *words],
                f"@$1 {operation} [$0], {sources};",
                "l,b" + f",{register}" * count,
                has_side_effects=True,
            )

    store_window(ref, [*map(jnp.int32, corner)], [*map(jnp.int32, ends)], values)


def prefetch(matrix: Ref, first_row: Integer, rows: int, transposed: bool = False) -> None:
    """Asks L2 for so many rows of a matrix or its transpose, as far as it goes."""
    order = -1 if transposed else 1
    height, width = matrix.shape[::order]
    columns = {*range(0, width, _LINE_BYTES // matrix.dtype.itemsize), width - 1}

    @plgpu.inline_mgpu(arg_types=(plgpu.RefType(**READ_ONLY), SCALAR))
    def prefetch_rows(_: Any, memory: Any, first_row: Any) -> None:
        i32 = int32_type()
        own = arith.remui(mgpu.thread_idx(), mgpu.c(min(rows, 128), i32))
        own = arith.addi(first_row.registers.item(), own)
        for down, column in itertools.product(range(0, rows, 128), columns):
            row = arith.minsi(arith.addi(own, mgpu.c(down, i32)), mgpu.c(height - 1, i32))
            place = (arith.index_cast(ir.IndexType.get(), row), column)
            element = mgpu.memref_slice(memory, place[::order])
            pointer = mgpu.utils.memref_ptr(element)
            mgpu.utils.inline_ptx("prefetch.global.L2 [$0];", pointer, has_side_effects=True)

    prefetch_rows(matrix, jnp.int32(first_row))


def _in_long_runs(tile: Any) -> Any:
    """Four lanes transpose their pairs of four strips, so that each holds a whole row of one."""
    i32, lane, elements = int32_type(), mgpu.thread_idx(), []
    size = 32 // mgpu.bitwidth(tile.mlir_dtype)  # A word has a pair from one row, or from both.
    word_type = ir.VectorType.get((size,), tile.mlir_dtype)
    held = np.array(scalars(tile), object).reshape(-1, 4, 4 // size, size)
    for strips in held.swapaxes(1, 2).reshape(-1, 4, size):
        words = [mgpu.utils.bitcast(vector.from_elements(word_type, [*x]), i32) for x in strips]
        for distance, low in ((1, 0), (1, 2), (2, 0), (2, 1)):
            bit = arith.andi(lane, mgpu.c(distance, i32))
            upper = arith.cmpi(arith.CmpIPredicate.ne, bit, mgpu.c(0, i32))
            first, second = words[low], words[low + distance]
            got = mgpu.utils.shfl_bfly(arith.select(upper, first, second), distance)
            words[low] = arith.select(upper, got, first)
            words[low + distance] = arith.select(upper, second, got)
        words = [mgpu.utils.bitcast(word, word_type) for word in words]
        for pair in range(0, size, 2):
            elements += [vector.extract(word, [], [pair + i]) for word in words for i in (0, 1)]
    return fragment(elements, tile.shape, RUNS.to_mgpu(), tile.is_signed)


def _vector(count: int, first: int) -> tuple[str, str]:
    """An instruction's suffix for so many words, and their operands."""
    operands = ", ".join(f"${first + i}" for i in range(count))
    return (f".v{count}", f"{{{operands}}}") if count > 1 else ("", operands)


def _signed(ref: Ref) -> bool | None:
    return None if jnp.issubdtype(ref.dtype, jnp.floating) else True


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
        """A thread's neighbouring elements move as one, if every row starts on such a run."""
        kind = self.memory.type
        if self.strides[-1] != 1 or self.transposed:
            return 1
        most = 128 // mgpu.bitwidth(kind.element_type)
        return math.gcd(self.layout.vector_length, kind.shape[-1], most)

    @property
    def access_type(self) -> Any:
        return ir.VectorType.get((self.together,), self.memory.type.element_type)

    @property
    def bits(self) -> int:
        return mgpu.bitwidth(self.access_type)

    def load(self, corner: list[Any], ends: list[Any]) -> list[Any]:
        bits, loaded = min(self.bits, 32), []
        count, held = self.bits // bits, ir.IntegerType.get_signless(max(bits, 16))
        clear = "".join(f"mov.b{held.width} ${i}, 0; " for i in range(count))
        kind, targets = _vector(count, 0)
        for address, inside in self.accesses(corner, ends):
            result = llvm.inline_asm(
                llvm.StructType.get_literal([held] * count) if count > 1 else held,
                [address, inside],
                f"{clear}@${count + 1} ld.global.nc{kind}.u{bits} {targets}, [${count}];",
                f"={_REGISTER_KINDS[held.width]}," * count + "l,b",
                has_side_effects=True,
            )
            if count > 1:
                words = [llvm.extractvalue(held, result, [i]) for i in range(count)]
                result = vector.from_elements(ir.VectorType.get((count,), held), words)
            elif bits < held.width:
                result = arith.trunci(ir.IntegerType.get_signless(bits), result)
            elements = llvm.bitcast(self.access_type, result)
            loaded += [vector.extract(elements, [], [i]) for i in range(self.together)]
        return loaded

    def accesses(self, corner: list[Any], ends: list[Any]) -> Iterator[tuple[Any, Any]]:
        """Each address, as a constant step from the first, and whether it is inside the array."""
        i32, i64 = int32_type(), ir.IntegerType.get_signless(64)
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
