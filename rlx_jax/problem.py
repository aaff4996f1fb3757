"""One description of an attention call, shared by dispatch and every backend."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Bool, Float, Int8, Int32, UInt32

from rlx_jax.layout import Geometry, Layout

type Window = tuple[int | None, int | None]


@dataclass(frozen=True)
class Problem:
    """Everything about a call that is known at trace time. Hashable."""

    geometry: Geometry
    scale: float | None  # None when it is traced, and so an operand.
    window: Window = (None, None)  # Causal attention has a right side of at most 0.
    query_offset: int = 0  # Unused when it is traced, and so an operand.
    softcap: float | None = None
    dropout_rate: float = 0.0
    precision: lax.Precision = lax.Precision.DEFAULT
    reproducible_grad: bool = False
    implementation: str | None = None
    # From a batch index to an index of the array's first axis. Nested under vmap, so that a
    # quadratic array is never repeated in memory.
    bias_rows: Layout | None = None
    mask_rows: Layout | None = None
    # What the forward pass returns beside the output.
    return_residual: bool = False
    return_statistics: bool = False
    # The fields of `Operands` that the backward pass differentiates.
    gradients: frozenset[str] = frozenset()

    @property
    def accumulator_dtype(self) -> np.dtype:
        """The dtype of scores, sums and the residual."""
        return np.dtype(jnp.float64 if self.geometry.dtype == jnp.float64 else jnp.float32)

    @property
    def return_remainder(self) -> bool:
        return self.return_statistics and self.geometry.dtype != self.accumulator_dtype


class Operands(NamedTuple):
    """The arrays of a call, or their gradients. Each has the batch as its first axis.

    Only `bias` and `mask` broadcast. `scale`, `sinks` and `alibi_slopes` have the accumulator's
    dtype, and lengths may lie outside the arrays. The one exception to the batch axis is K and V
    beside a `page_table`.
    """

    qkv: tuple[Array, ...]  # Rank 4: Q, K and V, or one packed array. See `Geometry`.
    bias: Float[Array, " rows #heads #queries #keys"] | None = None
    mask: Bool[Array, " rows #heads #queries #keys"] | None = None
    scale: Float[Array, " batch"] | None = None
    query_lengths: Int32[Array, " batch"] | None = None
    key_lengths: Int32[Array, " batch"] | None = None
    query_offset: Int32[Array, " batch"] | None = None
    query_segments: Int32[Array, "batch queries"] | None = None
    key_segments: Int32[Array, "batch keys"] | None = None
    sinks: Float[Array, "batch heads"] | None = None
    alibi_slopes: Float[Array, "batch heads"] | None = None
    dropout_seeds: UInt32[Array, "batch heads 2"] | None = None
    # Stands in for a query's index wherever that gives its position: in the window and in ALiBi.
    query_positions: Int32[Array, "batch queries"] | None = None
    # Where segments are runs in ascending order, the start and stop of the keys in each query's
    # segment, and the reverse. A backend may read these in place of the ids.
    query_spans: Int32[Array, "batch 2 queries"] | None = None
    key_spans: Int32[Array, "batch 2 keys"] | None = None
    # Makes K and V pools `[pages, page_size, kv_heads, dim]` that all batch rows share; see
    # `core.pages`. Comes with `key_lengths`, and reaches only a backend's forward pass.
    page_table: Int32[Array, "batch pages"] | None = None

    @property
    def segments(self) -> tuple[Array, Array] | None:
        """The ids of the queries and of the keys, which come together."""
        if self.query_segments is None or self.key_segments is None:
            return None
        return self.query_segments, self.key_segments

    def only(self, names: Iterable[str]) -> "Operands":
        """With every other field left empty."""
        return Operands(**{"qkv": (), **{name: getattr(self, name) for name in names}})


class Result(NamedTuple):
    """What a forward pass returns, or the cotangents of that."""

    output: Array  # Rank 4, in the query's layout.
    residual: Float[Array, "batch queries heads"] | None = None
    # Each row's maximum and sum, in units private to the backend. The backward pass cannot work
    # from the residual alone: beside a bias of -1e9 it rounds the sum away.
    statistics: Float[Array, "batch heads 2 queries"] | None = None
    # What rounding took from the output, in the output's shape; see `core.rounding`.
    remainder: Int8[Array, "..."] | None = None
