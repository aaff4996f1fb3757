"""The heads, queries and keys of a grid step."""

import math
from dataclasses import dataclass

from rlx_jax.problem import Operands

MEBIBYTE = 2**20
# With no more queries than this, the heads of a group share one matmul, and the keys set the pace.
FEW_QUERIES = 32
# Rows of a bfloat16 register, and so the finest step in which pages are joined.
PAGE_STEP = 16


@dataclass(frozen=True)
class Tiles:
    heads: int
    kv_heads: int
    queries: int
    keys: int
    span: int = 0  # Backward only: the keys whose gradients stay in VMEM through one launch.
    # K and V come as `[keys * heads, 128]`, which is how a TPU stores them. XLA would otherwise
    # copy a whole cache on every step, to view it as `[keys, heads * 128]`.
    interleaved: bool = False
    vmem_bytes: int = 0
    vmem_capacity: int = 0

    @property
    def vmem_budget(self) -> int:
        """The rest is left for what the estimate misses, such as spilled registers."""
        return self.vmem_capacity * 3 // 4

    @property
    def fits(self) -> bool:
        return self.vmem_bytes <= self.vmem_budget

    def __str__(self) -> str:
        return (
            f"{'backward' if self.span else 'forward'} {self.queries} queries x {self.keys} keys, "
            f"{self.heads} query heads on {self.kv_heads} key heads, "
            + (f"{self.span} keys a launch, " if self.span else "")
            + f"{self.vmem_bytes / MEBIBYTE:.1f} MiB of a VMEM budget of "
            f"{self.vmem_budget // MEBIBYTE}"
        )


def page_rows(operands: Operands, keys: int) -> int:
    """The rows that one copy brings of a block of `keys` keys."""
    return keys if operands.page_table is None else math.gcd(operands.qkv[1].shape[1], keys)


def score_block_shape(stored: tuple[int, ...], tiles: Tiles) -> tuple[int, ...]:
    """Heads, queries and keys of a block of a mask or bias."""
    sizes = (tiles.heads, tiles.queries, tiles.keys)
    return tuple(size if held > 1 else 1 for size, held in zip(sizes, stored[1:], strict=True))
