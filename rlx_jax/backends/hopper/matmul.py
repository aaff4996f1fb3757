"""Asynchronous warpgroup matmuls on blocks as TMA leaves them in shared memory.

`plgpu.wgmma` needs a tiled buffer, which TMA can fill only from lengths and offsets that are
multiples of 8. It also contracts in steps of a whole swizzle and always reads its accumulator.
The instruction has none of these limits, so this module describes operands to it directly. See
"Asynchronous Warpgroup Level Matrix Instructions" in NVIDIA's PTX ISA.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith, llvm

from rlx_jax.backends.hopper import swizzled
from rlx_jax.backends.hopper.buffers import Planes
from rlx_jax.backends.hopper.intrinsics import (
    STRIP,
    TILE,
    WARPGROUP_ROWS,
    Ref,
    fragment,
    int32_type,
    scalars,
)

DEPTH = 16  # Contracted elements an instruction.
# The products that make up a product of one or of two planes. Low times low is too small to count.
PLANE_PAIRS = {1: [(0, 0)], 2: [(1, 0), (0, 1), (0, 0)]}
_SWIZZLE_MODES = {128: 1, 64: 2, 32: 3}


class Matrix(NamedTuple):
    """The first `features` features of a block (see `buffers`), or their transpose."""

    ref: Ref
    features: int
    transposed: bool = False

    @property
    def shape(self) -> tuple[int, int]:
        rows = self.ref.shape[2]
        return (self.features, rows) if self.transposed else (rows, self.features)

    @property
    def T(self) -> Matrix:
        return self._replace(transposed=not self.transposed)

    def rows(self, block: Array, size: int) -> Matrix:
        return self._replace(ref=self.ref.at[:, :, pl.ds(block * size, size)])

    def half_of_features(self, half: Array) -> Matrix:
        """Half of the pieces, with any padding in them."""
        pieces, width = self.ref.shape[1] // 2, self.ref.shape[3]
        return self._replace(
            ref=self.ref.at[:, pl.ds(half * pieces, pieces)], features=pieces * width
        )


class Pending(NamedTuple):
    """A product that the tensor cores are still writing."""

    registers: Array

    def wait(self, later: int = 0) -> Array:
        """The product. The `later` matmuls started after this one may keep running."""
        plgpu.wgmma_wait(later)
        return lax.optimization_barrier(self.registers)


def zeros(features: int) -> Array:
    """An accumulator for products with so many columns."""
    shape = (WARPGROUP_ROWS, pl.cdiv(features, STRIP) * STRIP)
    return plgpu.layout_cast(jnp.zeros(shape, jnp.float32), TILE)


def start(
    left: Matrix | Planes, right: Matrix, plus: Array | None = None, commit: bool = True
) -> Pending:
    """Starts `plus + left @ right` in float32. `left` has 64 rows, and may be in registers.

    Without `commit`, the next matmul may add to its `registers`, and the two count as one.
    """
    shape = (WARPGROUP_ROWS, pl.cdiv(right.shape[1], STRIP) * STRIP)
    count, steps = shape[1] // 2, pl.cdiv(right.shape[0], DEPTH)
    dtype = "bf16" if right.ref.dtype == jnp.bfloat16 else "f16"
    instruction = f"wgmma.mma_async.sync.aligned.m64n{shape[1]}k{DEPTH}.f32.{dtype}.{dtype}"
    lefts = [left.ref] if isinstance(left, Matrix) else list(left)
    left_types = [swizzled.ref_type(left.ref)] if isinstance(left, Matrix) else [TILE] * len(left)
    addends = [] if plus is None else [plus]

    @plgpu.inline_mgpu(
        arg_types=(swizzled.ref_type(right.ref), left_types, [TILE] * len(addends)),
        return_type=plgpu.ShapeDtypeStruct(shape, jnp.float32, TILE),
    )
    def multiply(_: Any, right_memory: Any, lefts: list[Any], addends: list[Any]) -> Any:
        # Operands of the assembly: the results, their initial values, B's address, then A.
        inputs = [scalar for addend in addends for scalar in scalars(addend)]
        b = _Descriptor(right_memory, not right.transposed, f"${count + len(inputs)}")
        inputs.append(b.address())
        first = count + len(inputs)
        lines: list[str] = []
        if isinstance(left, Matrix):
            a = _Descriptor(lefts[0], left.transposed, f"${first}")
            inputs.append(a.address())
        else:
            inputs += [
                mgpu.utils.bitcast(x, int32_type()) for plane in lefts for x in plane.registers.flat
            ]
        for (a_plane, b_plane), step in itertools.product(
            PLANE_PAIRS[right.ref.shape[0]], range(steps)
        ):
            setup, transposes = b.at("b", b_plane, step), f"{int(b.contracts_rows)}"
            if isinstance(left, Matrix):
                setup, operand = setup + a.at("a", a_plane, step), "a"
                transposes = f"{int(a.contracts_rows)}, {transposes}"
            else:
                register = first + 4 * (a_plane * steps + step)
                operand = _group(range(register, register + 4))
            adds = int(bool(lines or addends))
            arguments = f"{_group(range(count))}, {operand}, b, {adds}, 1, 1, {transposes}"
            lines.append(f"{setup}{instruction} {arguments};")
        return fragment(
            _assemble(
                lines + ["wgmma.commit_group.sync.aligned;"] * commit, count, bool(addends), inputs
            ),
            shape,
            mgpu.WGMMA_LAYOUT,
        )

    return Pending(multiply(right.ref, lefts, addends))


class _Descriptor(NamedTuple):
    """Tells the tensor cores where a block's atoms of 8 rows by one swizzle lie."""

    memory: Any
    contracts_rows: bool
    operand: str

    def address(self) -> Any:
        pointer = llvm.ptrtoint(int32_type(), mgpu.utils.memref_ptr(self.memory))
        return arith.shrui(
            arith.andi(pointer, mgpu.c(2**18 - 1, int32_type())), mgpu.c(4, int32_type())
        )

    def at(self, register: str, plane: int, step: int) -> str:
        """Assembly that sets `register` for one step of the contraction. Units are 16 bytes."""
        planes, piece, row, _ = (
            2 * stride for stride in self.memory.type.get_strides_and_offset()[0]
        )
        if self.contracts_rows:
            offset = step * DEPTH * row
        else:
            pieces, within = divmod(2 * step * DEPTH, row)
            offset = pieces * piece + within
        low = (plane * planes + offset) // 16 + (piece // 16 << 16 if self.contracts_rows else 0)
        # A block of only 8 rows stands in for the next 8 too.
        atom = 8 * row if self.memory.type.shape[2] > 8 else 0
        high = atom // 16 + (_SWIZZLE_MODES[row] << 30)
        return f"add.u32 low, {self.operand}, {low}; mov.b64 {register}, {{low, {high}}}; "


def _assemble(lines: Sequence[str], count: int, accumulates: bool, inputs: list[Any]) -> list[Any]:
    """Runs `lines` with `count` float32 results."""
    tied = [str(index) for index in range(count * accumulates)]
    constraints = ["=f"] * count + tied + ["r"] * (len(inputs) - len(tied))
    text = ["{ .reg .b32 low; .reg .b64 a, b;", "wgmma.fence.sync.aligned;", *lines, "}"]
    f32 = ir.F32Type.get()
    results = llvm.inline_asm(
        llvm.StructType.get_literal([f32] * count),
        inputs,
        "\n".join(text),
        ",".join(constraints),
        has_side_effects=True,
    )
    return [llvm.extractvalue(f32, results, [index]) for index in range(count)]


def _group(operands: Iterable[int]) -> str:
    return "{" + ", ".join(f"${operand}" for operand in operands) + "}"
