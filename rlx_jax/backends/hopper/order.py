"""The order in which tiles run."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl

from rlx_jax.backends.hopper import bias, tables
from rlx_jax.backends.hopper.tiles import BackwardTiles, DecodeTiles, ForwardTiles
from rlx_jax.core.integers import Integer, maximum, select, split
from rlx_jax.problem import Operands, Problem

# With several heads under way, a chained tile starts well after the one that it waits for.
_CHAINED_HEADS = 8
# With no dQ to keep in L2, more heads can run together, so that long tiles start earlier.
_HEADS_WITHOUT_SUMS = 16
_LONG_RUN = 3


class TileOrder(NamedTuple):
    """Numbers the tiles: `section` heads at a time, and within a section by block of rows.

    Where tiles differ in length, this puts the longest first. Small sections keep their data in L2.
    """

    batch: int
    heads: int
    row_blocks: int
    section: int = 1
    last_section: int = 0
    descending: bool = False
    uneven: bool = False  # Blocks claim tiles as they finish, instead of taking every nth.
    batch_first: bool = False  # Batch rows that share a bias run together, while it is in L2.
    run: int = 1  # This many tiles in a row go to one block.
    splits: int = 1  # So many tiles divide the columns of one block of rows.
    chained: bool = False  # A tile waits for earlier ones; see `chains`.

    @property
    def size(self) -> int:
        return self.batch * self.heads * self.row_blocks * self.splits

    def balanced(self, last_tiles: int, section: int = 1) -> "TileOrder":
        """For uneven tiles. The last section has `last_tiles` or more, to fill in the end."""
        total = self.batch * self.heads
        before_last = max(total - pl.cdiv(last_tiles, self.row_blocks), 0) // section * section
        return self._replace(section=section, last_section=total - before_last, uneven=True)

    def locate(self, index: Integer) -> tuple[Integer, Integer, Integer, Integer]:
        """(batch, head, block of rows, split)."""
        part, index = split(index, self.size // self.splits) if self.splits > 1 else (0, index)
        section, within = split(index, self.section * self.row_blocks)
        row_block, head = split(within, self.section)
        head += section * self.section
        if self.last_section:
            first_head = self.batch * self.heads - self.last_section
            within_last = index - first_head * self.row_blocks
            last_row_block, last_head = split(maximum(within_last, 0), self.last_section)
            row_block = select(within_last >= 0, last_row_block, row_block)
            head = select(within_last >= 0, first_head + last_head, head)
        row_block = self.row_blocks - 1 - row_block if self.descending else row_block
        batch, head = split(head, self.batch)[::-1] if self.batch_first else split(head, self.heads)
        return batch, head, row_block, part


def forward_order(
    problem: Problem, operands: Operands, tiles: ForwardTiles, cores: int
) -> TileOrder:
    geometry = problem.geometry
    heads = geometry.num_heads // tiles.heads
    order = TileOrder(geometry.batch, heads, pl.cdiv(geometry.query_length, tiles.queries))
    order = order._replace(batch_first=_shares_bias(problem, operands))
    if not _uneven(problem, operands):
        return order
    return order.balanced(2 * cores)._replace(descending=problem.window[1] is not None)


def decode_order(problem: Problem, operands: Operands, tiles: DecodeTiles) -> TileOrder:
    """Heads run side by side, as their keys lie in memory. The rows are a whole group's."""
    geometry = problem.geometry
    rows = pl.cdiv(geometry.group, tiles.members) * pl.cdiv(geometry.query_length, tiles.queries)
    order = TileOrder(geometry.batch, geometry.num_kv_heads, rows, splits=tiles.splits)
    return order._replace(uneven=_uneven(problem, operands))


def backward_order(
    problem: Problem, operands: Operands, tiles: BackwardTiles, cores: int
) -> TileOrder:
    geometry = problem.geometry
    order = TileOrder(
        geometry.batch, geometry.num_kv_heads, pl.cdiv(geometry.key_length, tiles.keys)
    )
    order = order._replace(batch_first=_shares_bias(problem, operands), splits=tiles.splits)
    chained = problem.reproducible_grad and bias.is_shared(problem, operands)
    if tiles.resident:
        uneven = tables.depends_on_data(operands)
        return order._replace(run=order.row_blocks, uneven=uneven, chained=chained)
    if chained:
        return order.balanced(cores, _CHAINED_HEADS)._replace(chained=True)
    section = 1 if tiles.sums_query else _HEADS_WITHOUT_SUMS
    return order.balanced(cores, section) if _uneven(problem, operands) else order


def by_length(operands: Operands, order: TileOrder, cores: int) -> Array | None:
    """The batch rows from the shortest on, where a long head run last would cost more."""
    many = order.batch > 1 and order.batch * order.heads > cores
    if operands.key_lengths is None or order.run < _LONG_RUN or order.chained or not many:
        return None
    return jnp.argsort(operands.key_lengths, stable=False, dtype=jnp.int32)


def short_order(problem: Problem, operands: Operands) -> TileOrder:
    geometry = problem.geometry
    return TileOrder(
        geometry.batch, geometry.num_heads, 1, batch_first=_shares_bias(problem, operands)
    )


def _shares_bias(problem: Problem, operands: Operands) -> bool:
    bias = operands.bias
    return bias is not None and bias.shape[0] < problem.geometry.batch and min(bias.shape[1:3]) > 1


def _uneven(problem: Problem, operands: Operands) -> bool:
    return problem.window != (None, None) or tables.depends_on_data(operands)
