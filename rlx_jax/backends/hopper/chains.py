"""Puts the additions of several tiles to one sum in a fixed order, so that it is repeatable."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from rlx_jax.backends.hopper import intrinsics
from rlx_jax.backends.hopper.branches import when
from rlx_jax.backends.hopper.intrinsics import Ref
from rlx_jax.core.integers import Integer


def counters(*shape: int) -> Ref:
    return jax.new_ref(jnp.zeros(shape, jnp.int32))


class Chain(NamedTuple):
    """One warpgroup's place among the tiles that walk the same blocks of queries.

    Each counts the blocks, from the last down, that it and all tiles before it have finished or
    will skip.
    """

    progress: Ref
    own: Array
    previous: Array  # Negative for the first.

    def advance(self, awaited: Integer, finished: Integer) -> None:
        @when(self.previous >= 0)
        def _() -> None:
            intrinsics.await_count(self.progress.at[self.previous], jnp.int32(awaited))

        intrinsics.publish_count(self.progress.at[self.own], jnp.int32(finished))
