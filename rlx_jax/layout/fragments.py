"""Which element of a matrix instruction's tile each lane holds in each of its register slots."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from rlx_jax.layout.grid import Cell, Drawable, Grid, colour
from rlx_jax.layout.instruction_sets import Instruction, instructions
from rlx_jax.layout.nested import Index, Layout, widened

type Operand = Literal["a", "b", "acc"]
# A digit of a lane or slot number, the fastest first: its size, and its step in rows and columns.
type _Digit = tuple[int, int, int]

_WIDEST_LOAD_BYTES = 16


@dataclass(frozen=True)
class Fragment(Drawable):
    """One operand of a matrix instruction, spread over lanes. Build it with `fragment`."""

    instruction: str
    operand: Operand
    shape: tuple[int, int]
    dtype: np.dtype
    layout: Layout  # From (lane, slot) to `row * columns + column`.
    spacing: int = 1  # Slot `i` lies at `i * spacing` of a lane's registers, counted in elements.

    @property
    def lanes(self) -> int:
        return self.layout.mode(0).size

    @property
    def slots(self) -> int:
        """The elements that each lane holds."""
        return self.layout.mode(1).size

    @property
    def registers(self) -> int:
        """The 32-bit registers that they take in each lane."""
        return self.slots * self.spacing * self.dtype.itemsize // 4

    def coordinate(self, lane: Index, slot: Index) -> tuple[Index, Index]:
        """The row and the column that `lane` holds in `slot`."""
        _check_range(lane=(lane, self.lanes), slot=(slot, self.slots))
        return divmod(self.layout(lane, slot), self.shape[1])

    def owner(self, row: Index, column: Index) -> tuple[Index, Index]:
        """The lane and the slot that hold an element; the first lane, if two hold it."""
        _check_range(row=(row, self.shape[0]), column=(column, self.shape[1]))
        position = widened(row, self.layout.span) * self.shape[1] + widened(column, self.shape[1])
        slot, lane = divmod(self._inverse(position), self.lanes)
        return lane, slot

    @cached_property
    def _inverse(self) -> Layout:
        layout = self.layout
        digits = zip(
            layout.flat_strides, layout.flat_shape, Layout(layout.shape).flat_strides, strict=True
        )
        _, sizes, steps = zip(*sorted(digit for digit in digits if digit[0]), strict=True)
        return Layout(sizes, steps)

    def contiguous_run(self, axis: int | None = None) -> int:
        """The most slots that a lane fills with one load of up to 16 bytes.

        `axis` is the tile's contiguous axis in memory: 1 if it is row-major and 0 if it is
        column-major. The default is the better of the two.
        """
        if axis is None:
            return max(map(self.contiguous_run, (0, 1)))
        slots, step, run = self.layout.mode(1), (self.shape[1], 1)[axis], 1
        for size, stride in zip(slots.flat_shape, slots.flat_strides, strict=True):
            if stride != run * step or run == self.shape[axis]:
                break
            run *= size
        return min(run, _WIDEST_LOAD_BYTES // self.dtype.itemsize)

    def pack(self, tile: ArrayLike) -> Array:
        """From `[..., rows, columns]` to `[..., lanes, slots * spacing]`, with zeros in gaps."""
        tile = _checked("tile", tile, self.shape)
        held = tile[..., *self.coordinate(*np.indices((self.lanes, self.slots)))]
        spaced = jnp.zeros((*held.shape[:-1], self.slots * self.spacing), held.dtype)
        return spaced.at[..., :: self.spacing].set(held)

    def unpack(self, registers: ArrayLike) -> Array:
        """The inverse of `pack`."""
        registers = _checked("registers", registers, (self.lanes, self.slots * self.spacing))
        lane, slot = self.owner(*np.indices(self.shape))
        return registers[..., lane, slot * self.spacing]

    def grid(self) -> Grid:
        copies = self.layout.size // self._inverse.size

        def cell(row: int, column: int) -> Cell:
            lane, slot = self.owner(row, column)
            return Cell(f"{lane}:{slot}", colour(lane))

        title = f"{self.instruction} {self.operand}, {self.dtype}, as lane:slot"
        notes = [f"lane + {self.lanes // copies} holds a copy"] * (copies > 1)
        notes += ["in every other 16 bits"] * (self.spacing > 1)
        return Grid("; ".join([title, *notes]), ("row", "column"), self.shape, cell)


def fragment(
    instruction: str,
    operand: Operand,
    *,
    dtype: DTypeLike | None = None,
    n: int | None = None,
    contiguous_k: bool = False,
) -> Fragment:
    """How the lanes hold one operand of `acc[M,N] += a[M,K] @ b[K,N]`.

    >>> fragment("sm_90", "acc").coordinate(lane=37, slot=6)
    (25, 10)

    Args:
        instruction: "rdna3", "rdna4", "mma" or "wgmma", or an architecture such as "gfx1100",
            which stands for its fastest instruction.
        operand: "a", "b" or "acc".
        dtype: Of this operand; float16 by default, and float32 for the accumulator.
        n: The columns of a "wgmma" accumulator, 64 by default.
        contiguous_k: On RDNA4, gives each lane eight consecutive `k` for one 16-byte load. The
            product is the same as in AMD's order, provided that both operands use this one.
    """
    found = instructions(instruction)[0]
    if operand not in ("a", "b", "acc"):
        raise ValueError(f"operand must be 'a', 'b' or 'acc', got {operand!r}")
    if (found.name, operand) == ("wgmma", "b"):
        raise ValueError("wgmma reads b from shared memory, so no lane holds it; see 'mma'")
    if contiguous_k and found.name != "rdna4":
        raise ValueError(f"contiguous_k is an order of rdna4 only, not of {found.name}")
    shape, dtype = _shape(found, operand, n), _dtype(found, operand, dtype)
    if found.name.startswith("rdna"):
        modes = _amd_digits(found.name, operand, contiguous_k)
    else:
        modes = _nvidia_digits(operand, shape)
    layout = Layout(
        tuple(tuple(size for size, _, _ in digits) for digits in modes),
        tuple(tuple(down * shape[1] + right for _, down, right in digits) for digits in modes),
    )
    spacing = 4 // dtype.itemsize if (found.name, operand) == ("rdna3", "acc") else 1
    return Fragment(found.name, operand, shape, dtype, layout, spacing)


def _amd_digits(name: str, operand: Operand, contiguous_k: bool) -> list[list[_Digit]]:
    """Sixteen lanes run along M in `a`, and along N otherwise. The rest is on the other axis."""
    if name == "rdna3":
        half, slots = (1, [(8, 2)]) if operand == "acc" else (0, [(16, 1)])
    elif operand == "acc" or contiguous_k:
        half, slots = 8, [(8, 1)]
    else:
        half, slots = 4, [(4, 1), (2, 8)]
    modes = [[(16, 0, 1), (2, half, 0)], [(size, step, 0) for size, step in slots]]
    return _transposed(modes) if operand == "a" else modes


def _nvidia_digits(operand: Operand, shape: tuple[int, int]) -> list[list[_Digit]]:
    """A warp holds 8 x 8 blocks, a pair in each lane. Further warps take the next 16 rows."""
    rows, columns = shape[::-1] if operand == "b" else shape
    lanes = [(4, 0, 2), (8, 1, 0), (rows // 16, 16, 0)]
    slots = [(2, 0, 1), (min(rows // 8, 2), 8, 0), (columns // 8, 0, 8)]
    modes = [[digit for digit in digits if digit[0] > 1] for digits in (lanes, slots)]
    return _transposed(modes) if operand == "b" else modes


def _transposed(modes: list[list[_Digit]]) -> list[list[_Digit]]:
    return [[(size, right, down) for size, down, right in digits] for digits in modes]


def _shape(instruction: Instruction, operand: Operand, n: int | None) -> tuple[int, int]:
    by_n = {shape[1]: shape for shape in instruction.shapes}
    if n is not None and n not in by_n:
        raise ValueError(f"{instruction.name} takes n in {list(by_n)}, got {n}")
    m, n, k = by_n[n or min(max(by_n), 64)]
    return {"a": (m, k), "b": (k, n), "acc": (m, n)}[operand]


def _dtype(instruction: Instruction, operand: Operand, dtype: DTypeLike | None) -> np.dtype:
    names = list(dict.fromkeys(pair[operand == "acc"] for pair in instruction.dtypes))
    if (chosen := jnp.dtype(names[0] if dtype is None else dtype)).name not in names:
        raise ValueError(f"{instruction.name} takes {operand} in one of {names}, got {chosen}")
    return chosen


def _checked(name: str, value: ArrayLike, shape: tuple[int, int]) -> Array:
    if (array := jnp.asarray(value)).shape[-2:] != shape:
        raise ValueError(f"the last two axes of {name} must be {shape}, got {array.shape}")
    return array


def _check_range(**indices: tuple[Index, int]) -> None:
    """A layout would wrap or run on. JAX arrays may be traced, so they go unchecked."""
    for name, (index, size) in indices.items():
        if not isinstance(index, Array) and np.any((index < 0) | (index >= size)):
            raise IndexError(f"{name} must be from 0 to {size - 1}, got {index}")
