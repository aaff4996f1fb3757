"""What a tile needs of an SM: registers, from the fragments, and shared memory, from layouts."""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl

from rlx_jax.backends.hopper import (
    backward_memory,
    bias,
    buffers,
    forward_memory,
    short_kernel,
    transfers,
)
from rlx_jax.backends.hopper.intrinsics import STRIP
from rlx_jax.backends.hopper.matmul import DEPTH
from rlx_jax.backends.hopper.tiles import (
    QUERIES,
    BackwardTiles,
    ForwardTiles,
    QueryTiles,
    Registers,
    ShortTiles,
    Tiles,
    allotment,
    registers_at_launch,
)
from rlx_jax.layout import Layout, fragment
from rlx_jax.problem import Operands, Problem

SHARED_BYTES = 227 * 1024
_BOOKKEEPING_REGISTERS = 28  # Addresses, counters and the statistics of rows.


class Budget(NamedTuple):
    registers: int  # Of a consumer's thread.
    allotted: int
    shared_bytes: int

    @property
    def fits(self) -> bool:
        return self.registers <= self.allotted and self.shared_bytes <= SHARED_BYTES

    def __str__(self) -> str:
        return (
            f"{self.registers} of {self.allotted} registers, "
            f"{pl.cdiv(self.shared_bytes, 1024)} of {SHARED_BYTES // 1024} KB"
        )


def of(problem: Problem, operands: Operands, tiles: Tiles) -> Budget:
    allotted = allotment(tiles, transfers.by_threads(problem.geometry)).consumer
    if isinstance(tiles, ForwardTiles):
        scratch: Any = forward_memory.Shared.types(problem, operands, tiles)
        count = _query_registers if isinstance(tiles, QueryTiles) else _forward_registers
        registers = count(problem, operands, tiles.keys)
        return Budget(registers, allotted, tiles.teams * _bytes(scratch))
    if isinstance(tiles, ShortTiles):
        scratch = short_kernel.Shared.types(problem, operands, tiles)
        return Budget(
            _short_registers(problem, operands, tiles), allotted, tiles.teams * _bytes(scratch)
        )
    scratch = backward_memory.Shared.types(problem, operands, tiles)
    return Budget(_backward_registers(problem, tiles), allotted, _bytes(scratch))


def launches(problem: Problem, tiles: ForwardTiles | ShortTiles) -> bool:
    """The assembler holds each single matmul to the registers that a block starts with."""
    dim = problem.geometry.head_dim if isinstance(tiles, ShortTiles | QueryTiles) else 0
    widest = accumulator(max(dim, problem.geometry.value_dim, tiles.keys)) + _operand(DEPTH)
    return widest + _BOOKKEEPING_REGISTERS <= registers_at_launch(
        tiles.teams * (tiles.consumers + 1)
    )


def _forward_registers(problem: Problem, operands: Operands, keys: int) -> int:
    """The output, a block of scores, and the weights of the block before."""
    weights = buffers.plane_count(problem.geometry.dtype) + has_extras(operands)
    held = accumulator(problem.geometry.value_dim) + accumulator(keys) + weights * _operand(keys)
    return held + _BOOKKEEPING_REGISTERS


def _query_registers(problem: Problem, operands: Operands, keys: int) -> int:
    """dQ, and a block of scores and of their gradient."""
    extras = has_extras(operands) or operands.bias is not None or problem.softcap is not None
    extras |= buffers.plane_count(problem.geometry.dtype) > 1
    held = accumulator(problem.geometry.head_dim) + 2 * accumulator(keys)
    held += extras * _operand(keys)
    return held + _BOOKKEEPING_REGISTERS


def _backward_registers(problem: Problem, tiles: BackwardTiles) -> int:
    """dK and dV, the scores and their gradient, and the weights."""
    geometry = problem.geometry
    gradients = (accumulator(geometry.head_dim), accumulator(geometry.value_dim))
    scores = accumulator(QUERIES) * (
        1 if tiles.registers == Registers.LEAN or tiles.shares_keys else 2
    )
    held = max(gradients) if tiles.shares_keys else sum(gradients)
    return held + scores + _operand(QUERIES) + _BOOKKEEPING_REGISTERS


def _short_registers(problem: Problem, operands: Operands, tiles: ShortTiles) -> int:
    """The scores and their gradient or else one result, beside the sum for a bias."""
    geometry, scores = problem.geometry, accumulator(tiles.keys)
    working = scores * (2 + bool(has_extras(operands) or problem.softcap)) + _operand(tiles.keys)
    result = accumulator(max(geometry.head_dim, geometry.value_dim)) * 3 // 2
    return max(working, result) + scores * ("bias" in problem.gradients) + _BOOKKEEPING_REGISTERS


def has_extras(operands: Operands) -> bool:
    """Whether an option needs registers for each score."""
    gathers_bias = operands.bias is not None and not bias.is_streamed(operands)
    return gathers_bias or operands.alibi_slopes is not None or operands.dropout_seeds is not None


@functools.cache
def accumulator(columns: int) -> int:
    return fragment("wgmma", "acc", n=pl.cdiv(columns, STRIP) * STRIP).registers


@functools.cache
def _operand(columns: int) -> int:
    left = fragment("wgmma", "a")
    return left.registers * columns // left.shape[1]


def _bytes(scratch: Any) -> int:
    """Mosaic GPU aligns each buffer to 1 KB. A barrier takes 8 bytes."""

    def size(leaf: Any) -> int:
        if hasattr(leaf, "num_barriers"):
            return 8 * math.prod(leaf.num_barriers)
        if hasattr(leaf, "refs"):
            return max(map(_bytes, leaf.refs))
        span = Layout.row_major(leaf.shape).span * jnp.dtype(leaf.dtype).itemsize
        return pl.cdiv(span, 1024) * 1024

    return sum(map(size, jax.tree.leaves(scratch)))
