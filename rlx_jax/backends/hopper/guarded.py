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
from jaxlib.mlir.dialects import arith, llvm, memref, vector

from rlx_jax.backends.hopper.intrinsics import (
    COLUMNS,
    READ_ONLY,
    ROWS,
    SCALAR,
    TILE,
    WARPGROUP_ROWS,
    Ref,
    fragment,
    int32_type,
    scalars,
)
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
    ref: Ref, corner: Sequence[Integer], values: Array, layout: Any, add: bool = False
) -> None:
    """Writes `values` from `corner` on, as far as the array goes, or atomically adds float32."""
    aligned = ref.shape[-1] % 8 == values.shape[-1] % 32 == 0
    widens = layout == TILE and ref.dtype.itemsize == 2 and aligned

    @plgpu.inline_mgpu(
        arg_types=(plgpu.RefType(), [SCALAR] * ref.ndim, [SCALAR] * ref.ndim, layout)
    )
    def store_window(_: Any, memory: Any, corner: list[Any], ends: list[Any], values: Any) -> None:
        values = _in_long_runs(values) if widens else values
        window, elements = _Window(memory, values.layout, values.shape), iter(scalars(values))
        word = ir.F32Type.get() if add else ir.IntegerType.get_signless(min(window.bits, 64))
        count, kind = window.bits // word.width, "f" if add else _REGISTER_KINDS[word.width]
        operation = "red.global.add{}.f32" if add else f"st.global{{}}.b{word.width}"
        operation = operation.format("" if count == 1 else ".v2")
        for address, inside in window.accesses(corner, ends):
            run = [next(elements) for _ in range(window.together)]
            words = vector.from_elements(window.access_type, run)
            words = llvm.bitcast(ir.VectorType.get((count,), word), words)
            llvm.inline_asm(
                ir.Type.parse("!llvm.void"),
                [address, inside, *(vector.extract(words, [], [i]) for i in range(count))],
                f"@$1 {operation} [$0], {'$2' if count == 1 else '{$2, $3}'};",
                "l,b" + f",{kind}" * count,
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
        i32 = int32_type()
        own = arith.addi(
            first_row.registers.item(), arith.remui(mgpu.thread_idx(), mgpu.c(128, i32))
        )
        for down, column in itertools.product(range(0, rows, 128), columns):
            row = arith.minsi(arith.addi(own, mgpu.c(down, i32)), mgpu.c(height - 1, i32))
            element = mgpu.memref_slice(memory, (arith.index_cast(ir.IndexType.get(), row), column))
            pointer = mgpu.utils.memref_ptr(element)
            mgpu.utils.inline_ptx("prefetch.global.L2 [$0];", pointer, has_side_effects=True)

    prefetch_rows(matrix, jnp.int32(first_row))


def _in_long_runs(tile: Any) -> Any:
    """Four lanes transpose their pairs of four strips, so that each holds a whole row of one."""
    i32, layout = int32_type(), plgpu.Layout.WGMMA_UPCAST_4X.to_mgpu()
    lane, pair_type, elements = mgpu.thread_idx(), tile.registers.flat[0].type, []
    for block in tile.registers.reshape(-1, 4, 2):  # [strip, which of the thread's rows]
        for row in block.T:
            pairs = [mgpu.utils.bitcast(pair, i32) for pair in row]
            for distance, low in ((1, 0), (1, 2), (2, 0), (2, 1)):
                bit = arith.andi(lane, mgpu.c(distance, i32))
                upper = arith.cmpi(arith.CmpIPredicate.ne, bit, mgpu.c(0, i32))
                first, second = pairs[low], pairs[low + distance]
                got = mgpu.utils.shfl_bfly(arith.select(upper, first, second), distance)
                pairs[low] = arith.select(upper, got, first)
                pairs[low + distance] = arith.select(upper, second, got)
            for pair in (mgpu.utils.bitcast(pair, pair_type) for pair in pairs):
                elements += [vector.extract(pair, [], [i]) for i in (0, 1)]
    return fragment(elements, tile.shape, layout)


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
        """A thread's neighbouring elements move as one if every row starts on such a run."""
        run, kind = self.layout.vector_length, self.memory.type
        contiguous = self.strides[-1] == 1 and not self.transposed and kind.shape[-1] % run == 0
        return run if contiguous and mgpu.bitwidth(kind.element_type) <= 32 else 1

    @property
    def access_type(self) -> Any:
        return ir.VectorType.get((self.together,), self.memory.type.element_type)

    @property
    def bits(self) -> int:
        return mgpu.bitwidth(self.access_type)

    def load(self, corner: list[Any], ends: list[Any]) -> list[Any]:
        bits, held, loaded = self.bits, max(self.bits, 16), []
        for address, inside in self.accesses(corner, ends):
            word = llvm.inline_asm(
                ir.IntegerType.get_signless(held),
                [address, inside],
                f"mov.b{held} $0, 0; @$2 ld.global.nc.u{bits} $0, [$1];",
                f"={_REGISTER_KINDS[held]},l,b",
                has_side_effects=True,
            )
            word = word if bits == held else arith.trunci(ir.IntegerType.get_signless(bits), word)
            elements = llvm.bitcast(self.access_type, word)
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
