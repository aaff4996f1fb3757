"""Launches the backward kernel, with the passes before and after it."""

from collections.abc import Sequence
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array, lax

from rlx_jax.backends.hopper import (
    persistent,
    query_kernel,
    row_kernel,
    score_sums,
    sums,
    tables,
    transfers,
)
from rlx_jax.backends.hopper.backward_block import Kernel
from rlx_jax.backends.hopper.backward_kernel import roles
from rlx_jax.backends.hopper.backward_memory import Outputs, Passed, Shared
from rlx_jax.backends.hopper.order import backward_order, by_length
from rlx_jax.backends.hopper.row_terms import Saved
from rlx_jax.backends.hopper.tiles import QUERIES, BackwardTiles, Sums
from rlx_jax.core import dropout
from rlx_jax.devices import Device
from rlx_jax.layout import Geometry
from rlx_jax.layout.geometry import reordered
from rlx_jax.problem import Operands, Problem, Result


def backward(
    problem: Problem,
    operands: Operands,
    device: Device,
    result: Result,
    cotangent: Result,
    tiles: BackwardTiles,
) -> Operands:
    geometry, order = problem.geometry, backward_order(problem, operands, tiles, device.cores)
    saved = Saved(result.output, result.remainder, result.statistics, *cotangent[:2])
    passed, unscaled = _prepared(problem, operands, device, tiles, saved)
    passed = score_sums.prepared(problem, operands, tiles, passed)
    schedules = tables.build(problem, operands, tiles.keys, QUERIES, True, geometry.group)
    xla_finishes_query = unscaled is not None or passed.query_sums is not None
    written, parts = persistent.launch(
        "attention_backward",
        roles(tiles, transfers.by_threads(geometry)),
        partial(Kernel, problem, tiles, order),
        (tables.readable(operands), schedules, passed),
        _output_types(problem, operands, tiles, passed, xla_finishes_query),
        Shared.types(problem, operands, tiles),
        order,
        device.cores,
        by_length=by_length(operands, order, device.cores),
    )
    if passed.begun is not None:
        written[0] = jax.freeze(passed.begun)
    if passed.query_sums is not None:
        unscaled = sums.read(passed.query_sums)[:, :, : geometry.query_length, : geometry.head_dim]
    d_query, d_scale = (None, None) if unscaled is None else _scaled(problem, operands, unscaled)
    d_key, d_value = (None, None) if parts is None else _summed(geometry, parts)
    qkv = _completed(geometry, written, (d_query, d_key, d_value))
    return Operands(qkv, scale=d_scale, **score_sums.gradients(problem, operands, passed))


def _prepared(
    problem: Problem, operands: Operands, device: Device, tiles: BackwardTiles, saved: Saved
) -> tuple[Passed, Array | None]:
    """Runs the pass before the kernel. Also returns dQ, if that pass leaves it unscaled."""
    geometry, passed = problem.geometry, Passed(saved.d_output)
    if tiles.resident:
        return passed._replace(saved=saved), None
    if tiles.query_tiles is not None:
        gradient, terms = query_kernel.backward(problem, operands, device, saved, tiles.query_tiles)
        if "scale" in problem.gradients:
            return passed._replace(row_terms=terms), gradient
        return passed._replace(row_terms=terms, begun=jax.new_ref(gradient)), None
    terms, zeros = row_kernel.prepare(problem, operands, tiles, saved)
    if tiles.sums == Sums.IN_FLOAT32:
        passed = passed._replace(query_sums=jax.new_ref(zeros))
    elif tables.may_be_empty(problem, operands):
        passed = passed._replace(begun=jax.new_ref(jnp.zeros_like(operands.qkv[0], geometry.dtype)))
    return passed._replace(row_terms=terms), None


def _output_types(
    problem: Problem,
    operands: Operands,
    tiles: BackwardTiles,
    passed: Passed,
    xla_finishes_query: bool,
) -> Outputs:
    """What the kernel creates. It stores into an array that an earlier pass has begun."""
    geometry, stores_keys = problem.geometry, tiles.splits == 1
    stores_into_first = not xla_finishes_query or (geometry.packed and stores_keys)
    creates = (stores_into_first and passed.begun is None, stores_keys, stores_keys)
    qkv = [
        jax.ShapeDtypeStruct(array.shape, array.dtype) if is_created else None
        for array, is_created in zip(operands.qkv, creates, strict=False)
    ]
    rows = (2 * tiles.splits * geometry.batch, geometry.num_kv_heads, geometry.key_length)
    parts = jax.ShapeDtypeStruct((*rows, max(geometry.head_dim, geometry.value_dim)), jnp.float32)
    return Outputs(qkv, None if stores_keys else parts)


def _summed(geometry: Geometry, parts: Array) -> tuple[Array, Array]:
    """dK and dV as `[B,S,H,D]`, from the parts that splits leave."""
    parts = parts.reshape(2, -1, geometry.batch, *parts.shape[1:]).swapaxes(3, 4)
    return parts[0, ..., : geometry.head_dim].sum(0), parts[1, ..., : geometry.value_dim].sum(0)


def _scaled(problem: Problem, operands: Operands, unscaled: Array) -> tuple[Array, Array | None]:
    """The gradients of the query, as `[B,S,H,D]`, and of a traced scale."""
    unscaled, d_scale = unscaled.swapaxes(1, 2) * dropout.gain(problem.dropout_rate), None
    if "scale" in problem.gradients:
        query = problem.geometry.query.read(operands.qkv).astype(jnp.float32)
        d_scale = jnp.where(unscaled == 0, 0, unscaled * query).sum((1, 2, 3))
    scale = problem.scale if operands.scale is None else operands.scale[:, None, None, None]
    assert scale is not None
    return unscaled * scale, d_scale


def _completed(
    geometry: Geometry, written: list[Array | None], gradients: Sequence[Array | None]
) -> tuple[Array, ...]:
    """What the kernels have written, with these of dQ, dK and dV put in their places."""
    placements = (geometry.query, geometry.key, geometry.value)
    left = {
        placement: gradient.astype(geometry.dtype)
        for placement, gradient in zip(placements, gradients, strict=True)
        if gradient is not None
    }
    if geometry.packed and written[0] is None:
        return (jnp.concatenate([*left.values()], axis=2),)
    for placement, gradient in left.items():
        gradient = reordered(placement.order, gradient)
        if (packed := written[placement.array]) is not None:  # XLA converts straight into it.
            gradient = lax.dynamic_update_slice_in_dim(packed, gradient, placement.first_head, 2)
        written[placement.array] = gradient
    return tuple(array for array in written if array is not None)
