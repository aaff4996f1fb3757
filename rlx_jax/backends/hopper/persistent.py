"""The frame of a persistent kernel: one block an SM, whose producer announces tile after tile."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental.pallas import mosaic_gpu as plgpu

from rlx_jax.backends.hopper import intrinsics
from rlx_jax.backends.hopper.branches import cond, either
from rlx_jax.backends.hopper.intrinsics import Ref
from rlx_jax.backends.hopper.order import TileOrder
from rlx_jax.backends.hopper.rings import Ring
from rlx_jax.backends.hopper.tiles import registers_at_launch
from rlx_jax.core.integers import split
from rlx_jax.core.schedule import Blocks

_DONE = -1
COMPILER_PARAMETERS = plgpu.CompilerParams(
    approx_math=True,
    unsafe_no_auto_barriers=True,
    reduction_scratch_bytes=0,
    lowering_semantics=plgpu.LoweringSemantics.Lane,
)


class Tile(NamedTuple):
    """A block of rows of one head, and the blocks of columns that it visits."""

    batch: Array
    head: Array
    row_block: Array
    split: Array
    blocks: Blocks  # Under a dense mask they count only the blocks that it leaves; see `tables`.

    @property
    def rows(self) -> tuple[Array, Array, Array]:
        return self.batch, self.head, self.row_block


_TILE_WORDS = 8


class Source(NamedTuple):
    """Where a team gets its tiles: every nth run of them, or the next that `counter` hands out."""

    order: TileOrder
    counter: Ref | None
    by_length: Ref | None  # The batch rows, to be run from the last to the first.
    team: Array
    teams: int  # Of the whole launch.

    def locate(self, index: Array) -> tuple[Any, Any, Any, Any]:
        batch, head, row_block, part = self.order.locate(index)
        if self.by_length is not None:
            batch = self.by_length[self.order.batch - 1 - batch]
        return batch, head, row_block, part

    def first(self, mailbox: Ref) -> Array:
        # A chained tile must never wait for one that belongs to a team that is yet to start.
        run = intrinsics.claim(self.counter, mailbox) if self.order.chained else self.team
        return run * self.order.run

    def after(self, index: Array, mailbox: Ref) -> Array:
        order = self.order
        run, within = split(index, order.run)

        def next_run() -> Array:
            claimed = run if self.counter is None else intrinsics.claim(self.counter, mailbox)
            return (claimed + (0 if order.chained else self.teams)) * order.run

        if order.run == 1:
            return next_run()
        return cond(within == order.run - 1, next_run, lambda: index + 1)


class Queue(NamedTuple):
    """Announces each tile in the slot of `ring` that holds its rows."""

    ring: Ring
    tiles: Ref  # One row a slot, and one for the producer's own use.

    @classmethod
    def types(cls, slots: int, copies: int, consumers: int) -> Queue:
        return cls(
            Ring.types(slots, copies + 1, consumers),
            plgpu.SMEM((slots + 1, _TILE_WORDS), jnp.int32),
        )

    def produce(
        self,
        source: Source,
        schedule: Callable[[Array, Array, Array, Array], Blocks],
        load_rows: Callable[[Tile, Array], None],
        copies: int,
        stream: Callable[[Tile, Array], Array],
    ) -> Array:
        """Announces each tile, loads its rows and streams its columns.

        `load_rows(tile, slot)` arrives `copies` times at the slot. `stream(tile, loaded)` returns
        the count of blocks loaded so far, and so does this.
        """
        mailbox = self.tiles.at[self.ring.slots, :1]

        def arrive(slot: Array, times: int) -> None:
            for _ in range(times):
                plgpu.barrier_arrive(self.ring.produced.at[slot])

        def step(carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            index, count, loaded = carry
            position = source.locate(index)
            tile = Tile(*position, schedule(*position))
            slot = self.ring.acquire(count)
            for field, value in enumerate(jax.tree.leaves(tile)):
                self.tiles[slot, field] = jnp.int32(value)
            arrive(slot, 1)
            empty = tile.blocks.start == tile.blocks.stop
            either(empty, lambda: arrive(slot, copies), lambda: load_rows(tile, slot))
            loaded = stream(tile, loaded)
            return source.after(index, mailbox), count + 1, loaded

        start = (source.first(mailbox), jnp.int32(0), jnp.int32(0))
        _, count, loaded = lax.while_loop(lambda carry: carry[0] < source.order.size, step, start)
        slot = self.ring.acquire(count)
        self.tiles[slot, 0] = jnp.int32(_DONE)
        arrive(slot, 1 + copies)
        self.ring.drain(count + 1)
        return loaded

    def consume[T](self, compute: Callable[[Tile, Array, T], T], state: T) -> T:
        """Calls `compute(tile, count, state)` for each tile. It releases the ring's slot."""

        def announced(count: Array) -> Tile:
            slot = self.ring.wait(count)
            batch, head, row_block, part, *blocks = (
                self.tiles[slot, word] for word in range(_TILE_WORDS)
            )
            return Tile(batch, head, row_block, part, Blocks(*blocks))

        def step(carry: tuple[Tile, Array, T]) -> tuple[Tile, Array, T]:
            tile, count, state = carry
            state = compute(tile, count, state)
            return announced(count + 1), count + 1, state

        start = (announced(jnp.int32(0)), jnp.int32(0), state)
        _, count, state = lax.while_loop(lambda carry: carry[0].batch != _DONE, step, start)
        self.ring.release(count)
        return state

    def consume_steps(self, compute: Callable[[Tile, Array, Array], None], heads: int = 1) -> Array:
        """`consume`, where the state counts the steps so far: one a block for each of `heads`."""

        def counted(tile: Tile, count: Array, steps_before: Array) -> Array:
            compute(tile, count, steps_before)
            return steps_before + (tile.blocks.stop - tile.blocks.start) * heads

        return self.consume(counted, jnp.int32(0))


class Role(NamedTuple):
    """What some warpgroups do: `run(refs, source, index of the warpgroup)`."""

    run: Callable[[Any, Source, Array], None]
    warpgroups: int
    registers: int

    def play(self, registers_at_launch: int, refs: Any, source: Source, warpgroup: Array) -> None:
        if self.registers != registers_at_launch:
            grows = self.registers > registers_at_launch
            plgpu.set_max_registers(self.registers, action="increase" if grows else "decrease")
        self.run(refs, source, warpgroup)
        plgpu.wait_smem_to_gmem(0, wait_read_only=True)


def launch(
    name: str,
    roles: Sequence[Role],
    bind: Callable[..., Any],
    inputs: tuple[Any, ...],
    outputs: Any,
    scratch: Any,
    order: TileOrder,
    cores: int,
    teams: int = 1,
    by_length: Array | None = None,
) -> Any:
    """Runs `roles` on `bind(*inputs, outputs, scratch)`, with a ref for each leaf of those.

    Each of a block's `teams` has all the roles, and scratch and tiles of its own.
    """
    warpgroups, runs = sum(role.warpgroups for role in roles), order.size // order.run
    at_launch, blocks = registers_at_launch(teams * warpgroups), min(cores, runs)

    def kernel(inputs: Any, ordering: tuple[Ref, Ref], outputs: Any, scratch: Any) -> None:
        team, warpgroup = 0, lax.axis_index("warpgroup")
        if teams > 1:
            team, warpgroup = split(warpgroup, warpgroups)
            scratch = jax.tree.map(lambda ref: ref.at[team], scratch, is_leaf=_is_ref)
        source = Source(order, *ordering, team * blocks + lax.axis_index("block"), teams * blocks)
        refs = bind(*inputs, outputs, scratch)
        _play_own(roles, warpgroup, lambda role: role.play(at_launch, refs, source, warpgroup))

    if teams > 1:
        scratch = jax.tree.map(partial(_repeated, teams), scratch)
    claims = order.chained or (order.uneven and runs > teams * blocks)
    counter = jax.new_ref(jnp.zeros(1, jnp.int32)) if claims else None
    (results,) = plgpu.kernel(
        kernel,
        out_type=(outputs,),
        scratch_types=(scratch,),
        grid=(blocks,),
        grid_names=("block",),
        num_threads=teams * warpgroups,
        thread_name="warpgroup",
        kernel_name=name,
        compiler_params=COMPILER_PARAMETERS,
    )(inputs, (counter, by_length))
    return results


def _play_own(
    roles: Sequence[Role], warpgroup: Array, play: Callable[[Role], None], first: int = 0
) -> None:
    role, *others = roles
    if not others:
        return play(role)
    following = first + role.warpgroups
    play_another = partial(_play_own, others, warpgroup, play, following)
    return either(warpgroup < following, lambda: play(role), play_another)


def _repeated(times: int, kind: Any) -> Any:
    if isinstance(kind, plgpu.Barrier):
        return replace(kind, num_barriers=(times, *np.atleast_1d(kind.num_barriers).tolist()))
    return plgpu.SMEM((times, *kind.shape), kind.dtype, transforms=kind.transforms)


def _is_ref(value: Any) -> bool:
    return hasattr(value, "at")
