"""The three kinds of matmul in a tile, on blocks of `[batch, heads, positions, dim]`."""

from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from rlx_jax.devices import H100, Device
from rlx_jax.problem import Problem

# Of the high, middle and low parts of two numbers, the products that float32 can tell from zero.
# The smallest come first, since a tensor core truncates whatever it adds to a large sum.
_PART_PAIRS = (2, 0), (0, 2), (1, 1), (1, 0), (0, 1), (0, 0)


@dataclass(frozen=True)
class Matmuls:
    problem: Problem
    device: Device

    @property
    def dtype(self) -> np.dtype:
        """Of the operands."""
        if self.device.platform == "cpu":
            return self.problem.accumulator_dtype
        dtype = np.dtype(self.problem.geometry.dtype)
        return dtype if dtype.itemsize > 1 else np.dtype(jnp.bfloat16)

    def pair(self, per_query: Array, per_key: Array) -> Array:
        """`[b,h,q,d] x [b,hkv,k,d] -> [b,h,q,k]`"""
        rows = self._fold(per_query)
        if self._splits(rows, per_key):
            products = _pair_by_parts(rows, per_key)
        else:
            products = self._matmul(rows, per_key, 3, 3)
        return products.reshape(*per_query.shape[:3], -1)

    def pair_less(self, per_query: Array, per_key: Array, shift: Array) -> Array:
        """`pair - shift`, where the difference need be no more exact than an operand."""
        rows, dim = self._fold(per_query), per_key.shape[3]
        if self.dtype != jnp.bfloat16 or min(rows.shape[2], per_key.shape[2]) < 8 * dim:
            return self.pair(per_query, per_key) - shift
        # With the shift as more columns it is subtracted before rounding, and half the bytes move.
        rows = jnp.concatenate([rows, *_parts(self._fold(-shift))], axis=3)
        width = -(-rows.shape[3] // 64) * 64
        # The keys' ones meet those columns, and then zeros.
        rows, per_key = _padded(rows, width, 0), _padded(per_key, width, 1)
        products = self._matmul(rows, per_key, 3, 3, self.dtype)
        return products.reshape(*per_query.shape[:3], -1).astype(shift.dtype)

    def sum_over_keys(self, weights: Array, per_key: Array, dtype: np.dtype | None = None) -> Array:
        """`[b,h,q,k] x [b,hkv,k,d] -> [b,h,q,d]`"""
        sums = self._matmul(self._fold(weights), per_key, 3, 2, dtype)
        return sums.reshape(*weights.shape[:3], -1)

    def sum_over_queries(self, weights: Array, per_query: Array) -> Array:
        """`[b,h,q,k] x [b,h,q,d] -> [b,hkv,k,d]`"""
        weights, per_query = self._fold(weights), self._fold(per_query)
        if self.device.platform != "cpu":
            # XLA would have the matmul add to a running sum, and copy that out and back for it.
            return lax.optimization_barrier(self._matmul(weights, per_query, 2, 2))
        if min(weights.shape[2:]) >= 4 * per_query.shape[3]:
            # XLA's fast CPU matmul takes no transposed left side, so transpose the small arrays.
            return self._matmul(per_query.swapaxes(2, 3), weights, 3, 2).swapaxes(2, 3)
        return self._matmul(weights, per_query, 2, 2)

    def _fold(self, block: Array) -> Array:
        """Makes the query heads of a group into more rows of their key head's matmul."""
        batch, heads, _, last = block.shape
        return block.reshape(batch, heads // self.problem.geometry.group, -1, last)

    def _splits(self, rows: Array, columns: Array) -> bool:
        """Whether six bfloat16 matmuls, and splitting for them, beat one in true float32."""
        return (
            self.device.compute_capability == H100.compute_capability
            and (self.dtype, self.problem.precision) == (jnp.float32, lax.Precision.HIGHEST)
            and min(rows.shape[2], columns.shape[2]) >= 1024
            and 64 <= rows.shape[3] <= 256  # Longer sums lose too much to truncation.
        )

    def _matmul(
        self,
        left: Array,
        right: Array,
        left_axis: int,
        right_axis: int,
        dtype: np.dtype | None = None,
    ) -> Array:
        precision = self.problem.precision
        if self.device.platform == "tpu" and precision == lax.Precision.DEFAULT:
            precision = lax.Precision.HIGH  # The default there rounds float32 to bfloat16.
        return lax.dot_general(
            left.astype(self.dtype),
            right.astype(self.dtype),
            (((left_axis,), (right_axis,)), ((0, 1), (0, 1))),
            precision=precision,
            preferred_element_type=self.problem.accumulator_dtype if dtype is None else dtype,
        )


def _pair_by_parts(rows: Array, columns: Array) -> Array:
    """True float32 products from one bfloat16 matmul that is six times as deep."""
    sides, lifts = [], []
    for block, order in zip((rows, columns), zip(*_PART_PAIRS, strict=True), strict=True):
        # The low part of a tiny number would underflow.
        largest = abs(block).max(3, keepdims=True)
        lift = jnp.where((largest > 0) & (largest < 2.0**-100), np.float32(2**26), 1)
        parts = _parts(block * lift)
        sides.append(jnp.concatenate([parts[index] for index in order], axis=3))
        lifts.append(lift)
    products = jnp.einsum(
        "bhqd,bhkd->bhqk", *sides, precision="default", preferred_element_type=jnp.float32
    )
    return products * (1 / lifts[0]) * (1 / lifts[1]).mT


def _parts(values: Array) -> list[Array]:
    """Three bfloat16 arrays whose sum is the float32 `values`. Only the last can be infinite."""
    kind = jnp.finfo(jnp.bfloat16)
    finite = jnp.where(jnp.isfinite(values), values, 0)
    high = lax.reduce_precision(finite.clip(float(kind.min), float(kind.max)), 8, kind.nmant)
    middle = lax.reduce_precision(finite - high, 8, kind.nmant)
    return [part.astype(jnp.bfloat16) for part in (high, middle, values - high - middle)]


def _padded(block: Array, width: int, value: int) -> Array:
    return jnp.pad(block, [(0, 0)] * 3 + [(0, width - block.shape[3])], constant_values=value)
