"""The shapes of the kernels' tiles. `forward_rule` and `backward_rule` choose them."""

from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple

from rlx_jax.backends.hopper.intrinsics import WARPGROUP_ROWS
from rlx_jax.core.integers import Integer, divide

# Of every backward tile: the warpgroups that hold dK and dV, and the queries of a step.
CONSUMERS = 2
QUERIES = 64
KEYS = CONSUMERS * WARPGROUP_ROWS  # Unless the consumers share theirs.
_REGISTER_FILE = 65536
_MOST_REGISTERS = 248


@dataclass(frozen=True)
class ForwardTiles:
    consumers: int  # Warpgroups, with 64 queries each.
    keys: int
    stages: int  # Blocks of keys and of values in flight.
    query_slots: int  # Tiles of queries in flight.
    staged_features: int  # Of the output, written out at a time.
    take_turns: bool
    across_heads: bool = False  # Consumers take the same queries of neighbouring heads.
    teams: int = 1  # Of consumers with a producer, each on tiles of its own, in one SM.
    title = "forward"
    folds_heads = False
    value_lag = 1  # Consumers free a block of values so many steps after its keys.

    @property
    def queries(self) -> int:
        return WARPGROUP_ROWS * (1 if self.across_heads else self.consumers)

    @property
    def heads(self) -> int:
        return self.consumers if self.across_heads else 1

    def __str__(self) -> str:
        heads = f" of {self.consumers} heads" if self.across_heads else ""
        teams = f"{self.teams} teams of " if self.teams > 1 else ""
        turns = " in turns" if self.take_turns else ""
        return (
            f"{self.title}: {self.queries} queries{heads} x {self.keys} keys, "
            f"{teams}{self.consumers} warpgroups{turns}, {self.stages} stages"
        )


@dataclass(frozen=True)
class DecodeTiles(ForwardTiles):
    """One warpgroup, whose rows are a few queries of several heads that share their keys."""

    members: int = 1  # Those heads.
    splits: int = 1  # Tiles that divide the keys of these rows among them.
    tapered: bool = False  # Later splits are shorter, so that uneven sequences end together.
    folds_heads = True

    def weight(self, last: Integer) -> Integer:
        """Of so many `last` splits together."""
        return divide(last * (last + 1), 2) if self.tapered else last

    @property
    def queries(self) -> int:
        return WARPGROUP_ROWS // self.members

    @property
    def heads(self) -> int:
        return self.members

    def __str__(self) -> str:
        return (
            f"decode: {self.queries} queries of {self.members} heads x {self.keys} keys, "
            f"{self.splits} splits, {self.teams} warpgroups, {self.stages} stages"
        )


@dataclass(frozen=True)
class QueryTiles(ForwardTiles):
    """Of the kernel that computes dQ on its own."""

    folds_shift: bool = False  # As the backward kernel after it does.
    title = "dQ"
    value_lag = 0


class Registers(Enum):
    """How many a backward consumer has left beside dK and dV."""

    SPARE = auto()  # dV starts before the gradient of the scores is known.
    SHORT = auto()
    LEAN = auto()  # The weights are kept in 16 bits only, and dP starts after them.


class Sums(Enum):
    """Where dQ adds up over the tiles of a head; see `query_sums`."""

    ON_CHIP = "on chip"
    NONE = "in one tile"
    IN_FLOAT32 = "in a float32 buffer"
    ELSEWHERE = "by a kernel of its own"


@dataclass(frozen=True)
class BackwardTiles:
    keys: int  # 64 for each consumer, or 64 that they share, with dQ elsewhere.
    registers: Registers
    query_apart: bool = False  # A third warpgroup computes dQ; otherwise each consumer, half.
    sums: Sums = Sums.IN_FLOAT32
    splits: int = 1  # Tiles that divide the queries of these keys, and leave dK and dV in parts.
    stages: int = 2  # Blocks of queries in flight.
    key_slots: int = 1  # Tiles of keys and values in flight.
    score_slots: int = 2  # Blocks of scores waiting for dQ, or for the consumer that holds dK.
    # Of a 16-bit gradient, or half as many of a float32 sum. With 0, threads store gradients.
    staged_features: int = 64
    # Whether the tensor cores subtract these; see `row_terms`.
    folds_shift: bool = False
    folds_delta: bool = False
    skips: bool = False  # A consumer lets pass the steps that only the other one's keys see.
    query_tiles: QueryTiles | None = None  # Where dQ is computed elsewhere.

    @property
    def resident(self) -> bool:
        """One block runs all the tiles of a head."""
        return self.sums == Sums.ON_CHIP

    @property
    def shares_keys(self) -> bool:
        return self.keys == WARPGROUP_ROWS

    @property
    def sums_query(self) -> bool:
        return self.sums != Sums.ELSEWHERE

    @property
    def query_lags(self) -> bool:
        """The consumers compute dQ a step late, so that neither waits for the other's scores."""
        return self.sums_query and not self.query_apart

    @property
    def overlaps_query(self) -> bool:
        """They do so between dV and dK."""
        return self.query_lags and self.registers == Registers.SPARE

    @property
    def query_shares(self) -> int:
        return CONSUMERS if self.query_lags else 1

    def __str__(self) -> str:
        shape = f"{self.keys} keys x {QUERIES} queries"
        shape += f", {self.splits} splits" * (self.splits > 1)
        return f"backward: {shape}, {self.stages} stages, dQ {self.sums.value}"


@dataclass(frozen=True)
class ShortTiles:
    """A whole head going backward, in one warpgroup."""

    keys: int
    teams: int
    slots: int  # Heads in flight for each team.
    consumers = 1

    def __str__(self) -> str:
        return f"backward: heads of {self.keys} keys, {self.teams} warpgroups, {self.slots} stages"


type Tiles = ForwardTiles | BackwardTiles | ShortTiles


class Allotment(NamedTuple):
    """The registers of a thread in each role, out of those that a block is launched with."""

    consumer: int
    producer: int
    query: int = 0


def registers_at_launch(warpgroups: int) -> int:
    return min(_REGISTER_FILE // (128 * warpgroups) // 8 * 8, _MOST_REGISTERS)


def allotment(tiles: Tiles, loads_by_threads: bool) -> Allotment:
    if isinstance(tiles, BackwardTiles) and tiles.query_apart:
        return Allotment(184, 80, 64) if loads_by_threads else Allotment(192, 32, 96)
    consumers, teams = (
        (CONSUMERS, 1) if isinstance(tiles, BackwardTiles) else (tiles.consumers, tiles.teams)
    )
    total = registers_at_launch(teams * (consumers + 1)) * (consumers + 1)
    least_for_producer = 80 if loads_by_threads else 24
    consumer = min((total - least_for_producer) // consumers // 8 * 8, _MOST_REGISTERS)
    return Allotment(consumer, total - consumers * consumer)
