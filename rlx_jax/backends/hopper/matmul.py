"""Asynchronous warpgroup matmuls on blocks as TMA leaves them in shared memory.

`plgpu.wgmma` needs a tiled buffer, which TMA can fill only from lengths and offsets that are
multiples of 8. It also contracts in steps of a whole swizzle and always reads its accumulator.
The instruction has none of these limits, so this module describes operands to it directly. See
"Asynchronous Warpgroup Level Matrix Instructions" in NVIDIA's PTX ISA.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith, llvm, vector

from rlx_jax.backends.hopper.intrinsics import TILE, WARPGROUP_ROWS, Ref

DEPTH = 16  # Contracted elements an instruction.
_SWIZZLE_MODES = {128: 1, 64: 2, 32: 3}


class Matrix(NamedTuple):
    """The first `features` features of a block `[pieces, rows, width]`, or their transpose."""

    ref: Ref
    features: int
    transposed: bool = False

    @property
    def shape(self) -> tuple[int, int]:
        rows = self.ref.shape[1]
        return (self.features, rows) if self.transposed else (rows, self.features)

    @property
    def T(self) -> Matrix:
        return self._replace(transposed=not self.transposed)

    def rows(self, block: Array, size: int) -> Matrix:
        return self._replace(ref=self.ref.at[:, pl.ds(block * size, size)])

    def half_of_features(self, half: Array) -> Matrix:
        """Half of the pieces, with any padding in them."""
        pieces, width = self.ref.shape[0] // 2, self.ref.shape[2]
        return self._replace(ref=self.ref.at[pl.ds(half * pieces, pieces)], features=pieces * width)


class Pending(NamedTuple):
    """A product that the tensor cores are still writing."""

    registers: Array

    def wait(self, later: int = 0) -> Array:
        """The product. The `later` matmuls started after this one may keep running."""
        plgpu.wgmma_wait(later)
        return lax.optimization_barrier(self.registers)


def start(left: Matrix | Array, right: Matrix, plus: Array | None = None) -> Pending:
    """Starts `plus + left @ right` in float32. `left` has 64 rows, and may be in registers."""
    shape = (WARPGROUP_ROWS, right.shape[1])
    operands = [x for x in (right, left, plus) if x is not None]

    @plgpu.inline_mgpu(
        arg_types=[_swizzled(x.ref) if isinstance(x, Matrix) else TILE for x in operands],
        return_type=plgpu.ShapeDtypeStruct(shape, jnp.float32, TILE),
    )
    def multiply(_: Any, right_memory: Any, left_value: Any, addend: Any = None) -> Any:
        count = shape[1] // 2
        steps = -(-right.shape[0] // DEPTH)
        # Operands of the assembly: the results, their initial values, B's address, then A.
        inputs = [] if addend is None else _scalars(addend)
        b = _Descriptor(right_memory, not right.transposed, f"${count + len(inputs)}")
        inputs.append(b.address())
        first = count + len(inputs)
        if isinstance(left, Matrix):
            a = _Descriptor(left_value, left.transposed, f"${first}")
            inputs.append(a.address())
            lefts = [(a.at("a", step), "a") for step in range(steps)]
            flags = f"{int(a.contracts_rows)}, {int(b.contracts_rows)}"
        else:
            inputs.extend(mgpu.utils.bitcast(pair, _i32()) for pair in left_value.registers.flat)
            lefts = [("", _group(range(first + 4 * i, first + 4 * i + 4))) for i in range(steps)]
            flags = f"{int(b.contracts_rows)}"
        dtype = "bf16" if right.ref.dtype == jnp.bfloat16 else "f16"
        name = f"wgmma.mma_async.sync.aligned.m64n{shape[1]}k{DEPTH}.f32.{dtype}.{dtype}"
        lines = [
            f"{prepare}{b.at('b', step)}{name} {_group(range(count))}, {operand}, b, "
            f"{int(step > 0 or addend is not None)}, 1, 1, {flags};"
            for step, (prepare, operand) in enumerate(lefts)
        ]
        return _fragment(_assemble(lines, count, addend is not None, inputs), shape)

    return Pending(multiply(*(x.ref if isinstance(x, Matrix) else x for x in operands)))


class _Descriptor(NamedTuple):
    """Tells the tensor cores where a block's atoms of 8 rows by one swizzle lie."""

    memory: Any
    contracts_rows: bool
    operand: str

    def address(self) -> Any:
        pointer = llvm.ptrtoint(_i32(), mgpu.utils.memref_ptr(self.memory))
        return arith.shrui(arith.andi(pointer, mgpu.c(2**18 - 1, _i32())), mgpu.c(4, _i32()))

    def at(self, register: str, step: int) -> str:
        """Assembly that sets `register` for one step of the contraction. Units are 16 bytes."""
        piece, row, _ = (2 * stride for stride in self.memory.type.get_strides_and_offset()[0])
        if self.contracts_rows:
            offset = step * DEPTH * row
        else:
            pieces, within = divmod(2 * step * DEPTH, row)
            offset = pieces * piece + within
        low = offset // 16 + (piece // 16 << 16 if self.contracts_rows else 0)
        high = 8 * row // 16 + (_SWIZZLE_MODES[row] << 30)
        return f"add.u32 low, {self.operand}, {low}; mov.b64 {register}, {{low, {high}}}; "


def _assemble(lines: Sequence[str], count: int, accumulates: bool, inputs: list[Any]) -> list[Any]:
    """Runs `lines` as one wgmma group with `count` float32 results."""
    tied = [str(index) for index in range(count * accumulates)]
    constraints = ["=f"] * count + tied + ["r"] * (len(inputs) - len(tied))
    text = ["{ .reg .b32 low; .reg .b64 a, b;", "wgmma.fence.sync.aligned;", *lines]
    text += ["wgmma.commit_group.sync.aligned; }"]
    f32 = ir.F32Type.get()
    results = llvm.inline_asm(
        llvm.StructType.get_literal([f32] * count),
        inputs,
        "\n".join(text),
        ",".join(constraints),
        has_side_effects=True,
    )
    return [llvm.extractvalue(f32, results, [index]) for index in range(count)]


def _scalars(fragment: Any) -> list[Any]:
    return [vector.extract(pair, [], [i]) for pair in fragment.registers.flat for i in range(2)]


def _fragment(scalars: list[Any], shape: tuple[int, int]) -> Any:
    pair = ir.VectorType.get((2,), ir.F32Type.get())
    registers = np.empty(mgpu.WGMMA_LAYOUT.registers_shape(shape), dtype=object)
    for index in range(registers.size):
        registers.flat[index] = vector.from_elements(pair, scalars[2 * index : 2 * index + 2])
    return mgpu.FragmentedArray(_registers=registers, _layout=mgpu.WGMMA_LAYOUT, _is_signed=None)


def _swizzled(ref: Ref) -> Any:
    return plgpu.RefType((plgpu.SwizzleTransform(2 * ref.shape[-1]),))


def _group(operands: Iterable[int]) -> str:
    return "{" + ", ".join(f"${operand}" for operand in operands) + "}"


def _i32() -> Any:
    return ir.IntegerType.get_signless(32)
