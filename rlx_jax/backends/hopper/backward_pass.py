"""Launches the backward kernel, with the passes before and after it."""

from functools import partial

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from rlx_jax.backends.hopper import (
    chains,
    persistent,
    row_kernel,
    score_sums,
    sums,
    tables,
    transfers,
)
from rlx_jax.backends.hopper.backward_kernel import roles
from rlx_jax.backends.hopper.backward_memory import Kernel, Outputs, Passed, Shared
from rlx_jax.backends.hopper.intrinsics import Ref
from rlx_jax.backends.hopper.order import backward_order
from rlx_jax.backends.hopper.row_terms import Saved
from rlx_jax.backends.hopper.tiles import QUERIES, BackwardTiles, Sums
from rlx_jax.core import dropout
from rlx_jax.devices import Device
from rlx_jax.layout import Placement
from rlx_jax.problem import Operands, Problem, Result


def backward(
    problem: Problem,
    operands: Operands,
    device: Device,
    result: Result,
    cotangent: Result,
    tiles: BackwardTiles,
) -> Operands:
    geometry = problem.geometry
    order = backward_order(problem, operands, tiles, device.cores)
    passed = _passed(problem, operands, tiles, result, cotangent)
    schedules = tables.build(problem, operands, tiles.keys, QUERIES, True, geometry.group)
    d_qkv, parts = persistent.launch(
        "attention_backward",
        roles(tiles, transfers.for_geometry(geometry).by_threads),
        partial(Kernel, problem, tiles, order),
        (tables.readable(operands), schedules, passed),
        _output_types(problem, operands, tiles, passed),
        Shared.types(problem, operands, tiles),
        order,
        device.cores,
    )
    d_scale = None
    if passed.query_sums is not None and tiles.sums == Sums.NONE:
        d_qkv[0] = jax.freeze(passed.query_sums)
    elif passed.query_sums is not None:
        d_query, d_scale = _query_gradient(problem, operands, passed.query_sums)
        _write(d_qkv, geometry.query, d_query)
    for placement, part in zip((geometry.key, geometry.value), parts or (), strict=False):
        summed = part.reshape(tiles.splits, -1, *part.shape[1:]).sum(0)
        _write(d_qkv, placement, summed.swapaxes(1, 2).astype(geometry.dtype))
    return Operands(tuple(d_qkv), scale=d_scale, **score_sums.gradients(problem, operands, passed))


def _passed(
    problem: Problem, operands: Operands, tiles: BackwardTiles, result: Result, cotangent: Result
) -> Passed:
    geometry = problem.geometry
    passed = score_sums.prepared(problem, operands, tiles, Passed(cotangent.output))
    saved = Saved(result.output, result.remainder, result.statistics, cotangent.residual)
    if tiles.resident:
        return passed._replace(saved=saved)
    terms, parts, zeros = row_kernel.prepare(problem, operands, tiles, saved, cotangent.output)
    passed = passed._replace(row_terms=(terms, parts))
    if tiles.sums == Sums.NONE:
        if not tables.may_be_empty(problem, operands):
            return passed
        zeros = jnp.zeros(geometry.query.stored_shape, geometry.dtype)
        return passed._replace(query_sums=jax.new_ref(zeros))
    if problem.reproducible_grad:
        chained = (geometry.batch, geometry.num_kv_heads, tiles.splits, tiles.query_shares)
        counters = chains.counters(*chained, pl.cdiv(geometry.key_length, tiles.keys))
        passed = passed._replace(query_progress=counters)
    return passed._replace(query_sums=jax.new_ref(zeros))


def _output_types(
    problem: Problem, operands: Operands, tiles: BackwardTiles, passed: Passed
) -> Outputs:
    geometry, parts = problem.geometry, None
    written = [passed.query_sums is None or geometry.packed, *[tiles.splits == 1] * 2]
    qkv = [
        jax.ShapeDtypeStruct(array.shape, array.dtype) if is_written else None
        for array, is_written in zip(operands.qkv, written, strict=False)
    ]
    if tiles.splits > 1:
        rows = (tiles.splits * geometry.batch, geometry.num_kv_heads, geometry.key_length)
        dims = (geometry.head_dim, geometry.value_dim)
        parts = [jax.ShapeDtypeStruct((*rows, dim), jnp.float32) for dim in dims]
    return Outputs(qkv, parts)


def _write(arrays: list[Array | None], placement: Placement, gradient: Array) -> None:
    """Puts `[B,S,H,D]` in its place. XLA converts straight into a packed gradient."""
    gradient = gradient if placement.order == "BSHD" else gradient.swapaxes(1, 2)
    if (packed := arrays[placement.array]) is not None:
        gradient = lax.dynamic_update_slice_in_dim(packed, gradient, placement.first_head, 2)
    arrays[placement.array] = gradient


def _query_gradient(
    problem: Problem, operands: Operands, summed: Ref
) -> tuple[Array, Array | None]:
    """The gradients of the query and of a traced scale."""
    geometry = problem.geometry
    blocks = sums.read(summed)
    unscaled = blocks.reshape(*blocks.shape[:2], blocks.shape[2] * QUERIES, -1)
    unscaled = unscaled[:, :, : geometry.query_length, : geometry.head_dim].swapaxes(1, 2)
    unscaled *= dropout.gain(problem.dropout_rate)
    d_scale = None
    if "scale" in problem.gradients:
        query = geometry.query.read(operands.qkv).astype(jnp.float32)
        d_scale = jnp.where(unscaled == 0, 0, unscaled * query).sum((1, 2, 3))
    scale = problem.scale if operands.scale is None else operands.scale[:, None, None, None]
    assert scale is not None
    return (unscaled * scale).astype(geometry.dtype), d_scale
