"""How the producer warpgroup hands slots of shared memory to the consumers, and they take turns."""

from __future__ import annotations

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from rlx_jax.backends.hopper.branches import when
from rlx_jax.backends.hopper.intrinsics import Ref
from rlx_jax.core.integers import maximum


class Ring(NamedTuple):
    """The barriers of slots that are filled in turn. `count` is how many fills came before."""

    produced: Ref
    consumed: Ref

    @classmethod
    def types(cls, slots: int, copies: int, consumers: int) -> Ring:
        return cls(
            plgpu.Barrier(num_arrivals=copies, num_barriers=slots),
            plgpu.Barrier(num_arrivals=consumers, num_barriers=slots),
        )

    @property
    def slots(self) -> int:
        return self.produced.shape[0]

    def slot(self, count: Array) -> Array:
        return lax.rem(count.astype(jnp.uint32), jnp.uint32(self.slots)).astype(jnp.int32)

    def _wait_consumed(self, slot: Array) -> None:
        plgpu.barrier_wait(self.consumed.at[slot])

    def acquire(self, count: Array) -> Array:
        """The producer waits for a free slot."""
        slot = self.slot(count)
        when(count >= self.slots)(lambda: self._wait_consumed(slot))
        return slot

    def wait(self, count: Array) -> Array:
        """A consumer waits for a filled slot."""
        slot = self.slot(count)
        plgpu.barrier_wait(self.produced.at[slot])
        return slot

    def release(self, count: Array) -> None:
        plgpu.barrier_arrive(self.consumed.at[self.slot(count)])

    def drain(self, count: Array) -> None:
        """The producer sees the last releases, so that no barrier is left in mid-phase."""
        pl.loop(maximum(count - self.slots, 0), count)(lambda i: self._wait_consumed(self.slot(i)))


class Turns(NamedTuple):
    """Consumers start their matmuls in rotation, so one's softmax runs under another's matmuls."""

    barriers: Ref | None
    consumer: Array

    @staticmethod
    def types(consumers: int) -> Any:
        return plgpu.Barrier(num_barriers=consumers)

    def open(self) -> None:
        if self.barriers is not None:
            when(self.consumer == self.barriers.shape[0] - 1)(self.hand_on)

    def wait(self) -> None:
        if self.barriers is not None:
            plgpu.barrier_wait(self.barriers.at[self.consumer])

    def hand_on(self) -> None:
        if self.barriers is not None:
            last = self.consumer == self.barriers.shape[0] - 1
            following = jnp.where(last, 0, self.consumer + 1)
            plgpu.barrier_arrive(self.barriers.at[following])

    def close(self) -> None:
        if self.barriers is not None:
            when(self.consumer == 0)(self.wait)
