"""The shapes of the kernels' tiles. `rules` chooses them."""

from dataclasses import dataclass

from jax.experimental import pallas as pl

from rlx_jax.backends.hopper.intrinsics import WARPGROUP_ROWS


@dataclass(frozen=True)
class ForwardTiles:
    consumers: int  # Warpgroups, with 64 queries each.
    keys: int
    stages: int  # Blocks of keys and of values in flight.
    query_slots: int  # Tiles of queries in flight.
    staged_features: int  # Of the output, written out at a time.
    take_turns: bool
    across_heads: bool = False  # Consumers take the same queries of neighbouring heads.

    @property
    def queries(self) -> int:
        return WARPGROUP_ROWS * (1 if self.across_heads else self.consumers)

    def __str__(self) -> str:
        heads = f" of {self.consumers} heads" if self.across_heads else ""
        return (
            f"forward: {self.queries} queries{heads} x {self.keys} keys, "
            f"{self.consumers} warpgroups, {self.stages} stages"
        )


@dataclass(frozen=True)
class BackwardTiles:
    keys: int
    queries: int
    stages: int  # Blocks of queries in flight.
    key_slots: int  # Tiles of keys and values in flight.
    score_slots: int  # Blocks of score gradients waiting for dQ.
    staged_features: int  # Of a 16-bit gradient, or half as many of a float32 sum.
    resident: bool = False  # dQ of a whole head stays in shared memory.
    splits_features: bool = False  # Each consumer computes half of the features of dQ.
    spare_registers: bool = True  # dV starts before the gradient of the scores is known.
    lean: bool = False  # The weights are kept in 16 bits only, and dP starts after them.

    @property
    def overlaps_query(self) -> bool:
        return self.splits_features and self.spare_registers and not self.shares_keys

    @property
    def shares_keys(self) -> bool:
        return self.keys == WARPGROUP_ROWS

    @property
    def consumers(self) -> int:
        return max(2, self.keys // WARPGROUP_ROWS)

    @property
    def score_columns(self) -> int:
        """The queries in one consumer's scores."""
        return self.queries // 2 if self.shares_keys else self.queries

    def query_share(self, dim: int) -> int:
        """The features of dQ that a consumer computes at a time, with padding."""
        return pl.cdiv(dim, 64) * 32 if self.splits_features else pl.cdiv(dim, 8) * 8

    def __str__(self) -> str:
        sums = "on chip" if self.resident else "in a float32 buffer"
        return (
            f"backward: {self.keys} keys x {self.queries} queries, {self.stages} stages, dQ {sums}"
        )
