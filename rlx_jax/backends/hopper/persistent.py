"""The frame of a persistent kernel: one block an SM, whose producer announces tile after tile."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental.pallas import mosaic_gpu as plgpu

from rlx_jax.backends.hopper import intrinsics
from rlx_jax.backends.hopper.intrinsics import Ref
from rlx_jax.backends.hopper.order import TileOrder
from rlx_jax.backends.hopper.rings import Ring
from rlx_jax.core.integers import split
from rlx_jax.core.schedule import Blocks

_DONE = -1
_REGISTER_FILE = 65536
_MOST_REGISTERS = 248


def registers(consumers: int, loads_by_threads: bool) -> tuple[int, int]:
    """For a thread of (a consumer, the producer), out of what the block is launched with."""
    if loads_by_threads:
        return {1: (248, 248), 2: (208, 88), 3: (144, 80), 4: (96, 96)}[consumers]
    return {1: (248, 248), 2: (240, 24), 3: (160, 32), 4: (112, 32)}[consumers]


class Tile(NamedTuple):
    """A block of rows of one head, and the blocks of columns that it visits."""

    batch: Array
    head: Array
    row_block: Array
    blocks: Blocks  # Under a dense mask they count only the blocks that it leaves; see `tables`.

    @property
    def rows(self) -> tuple[Array, Array, Array]:
        return self.batch, self.head, self.row_block


_TILE_WORDS = 7


class Source(NamedTuple):
    """Where a block gets its tiles: every nth run of them, or the next that `counter` hands out."""

    order: TileOrder
    counter: Ref | None

    def first(self, mailbox: Ref) -> Array:
        # A chained tile must never wait for one that belongs to a block that is yet to start.
        run = (
            intrinsics.claim(self.counter, mailbox)
            if self.order.chained
            else lax.axis_index("block")
        )
        return run * self.order.run

    def after(self, index: Array, mailbox: Ref) -> Array:
        order = self.order
        run, within = split(index, order.run)

        def next_run() -> Array:
            claimed = run if self.counter is None else intrinsics.claim(self.counter, mailbox)
            return (claimed + (0 if order.chained else lax.axis_size("block"))) * order.run

        if order.run == 1:
            return next_run()
        return lax.cond(within == order.run - 1, next_run, lambda: index + 1)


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
        schedule: Callable[[Array, Array, Array], Blocks],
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
            position = source.order.locate(index)
            tile = Tile(*position, schedule(*position))
            slot = self.ring.acquire(count)
            for field, value in enumerate(jax.tree.leaves(tile)):
                self.tiles[slot, field] = jnp.int32(value)
            arrive(slot, 1)
            empty = tile.blocks.start == tile.blocks.stop
            lax.cond(empty, lambda: arrive(slot, copies), lambda: load_rows(tile, slot))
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
            batch, head, row_block, *blocks = (
                self.tiles[slot, word] for word in range(_TILE_WORDS)
            )
            return Tile(batch, head, row_block, Blocks(*blocks))

        def step(carry: tuple[Tile, Array, T]) -> tuple[Tile, Array, T]:
            tile, count, state = carry
            state = compute(tile, count, state)
            return announced(count + 1), count + 1, state

        start = (announced(jnp.int32(0)), jnp.int32(0), state)
        _, count, state = lax.while_loop(lambda carry: carry[0].batch != _DONE, step, start)
        self.ring.release(count)
        return state


class Role(NamedTuple):
    """What some warpgroups do: `run(refs, source, index of the warpgroup)`."""

    run: Callable[[Any, Source, Array], None]
    warpgroups: int
    registers: int


def launch(
    name: str,
    roles: Sequence[Role],
    bind: Callable[..., Any],
    inputs: tuple[Any, ...],
    outputs: Any,
    scratch: Any,
    order: TileOrder,
    cores: int,
) -> Any:
    """Runs `roles` on `bind(*inputs, outputs, scratch)`, with a ref for each leaf of those."""
    warpgroups = sum(role.warpgroups for role in roles)
    at_launch = min(_REGISTER_FILE // (128 * warpgroups) // 8 * 8, _MOST_REGISTERS)

    def kernel(inputs: Any, counter: Ref | None, outputs: Any, scratch: Any) -> None:
        warpgroup = lax.axis_index("warpgroup")

        def play(role: Role) -> None:
            if role.registers > at_launch:
                plgpu.set_max_registers(role.registers, action="increase")
            elif role.registers < at_launch:
                plgpu.set_max_registers(role.registers, action="decrease")
            role.run(bind(*inputs, outputs, scratch), Source(order, counter), warpgroup)
            plgpu.wait_smem_to_gmem(0, wait_read_only=True)

        def choose(first: int, role: Role, *others: Role) -> None:
            if not others:
                return play(role)
            following = first + role.warpgroups
            return lax.cond(
                warpgroup < following, lambda: play(role), lambda: choose(following, *others)
            )

        choose(0, *roles)

    runs = order.size // order.run
    claims = order.chained or (order.uneven and runs > cores)
    counter = jax.new_ref(jnp.zeros(1, jnp.int32)) if claims else None
    (results,) = plgpu.kernel(
        kernel,
        out_type=(outputs,),
        scratch_types=(scratch,),
        grid=(min(cores, runs),),
        grid_names=("block",),
        num_threads=warpgroups,
        thread_name="warpgroup",
        kernel_name=name,
        compiler_params=plgpu.CompilerParams(
            approx_math=True,
            unsafe_no_auto_barriers=True,
            reduction_scratch_bytes=0,
            lowering_semantics=plgpu.LoweringSemantics.Lane,
        ),
    )(inputs, counter)
    return results
