"""Launches the backward kernel, with the passes before and after it."""

from functools import partial

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from rlx_jax.backends.hopper import bias, persistent, row_terms, sums, tables, transfers
from rlx_jax.backends.hopper.backward_kernel import roles
from rlx_jax.backends.hopper.backward_memory import Kernel, Passed, Shared
from rlx_jax.backends.hopper.intrinsics import Ref
from rlx_jax.backends.hopper.order import backward_order
from rlx_jax.backends.hopper.tiles import QUERIES, BackwardTiles, Sums
from rlx_jax.core import dropout
from rlx_jax.devices import Device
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
    passed = Passed(cotangent.output)
    if tiles.resident:
        passed = passed._replace(result=result, d_residual=cotangent.residual)
    else:
        terms = row_terms.prepare(problem, operands, tiles, result, cotangent)
        passed = passed._replace(row_terms=terms, query_sums=_query_sums(problem, tiles))
    if order.chained:
        counters = (geometry.batch, geometry.num_kv_heads, tiles.query_shares, order.row_blocks)
        passed = passed._replace(progress=jax.new_ref(jnp.zeros(counters, jnp.int32)))
    if operands.bias is not None and "bias" in problem.gradients:
        passed = passed._replace(bias_sums=bias.zero_gradient(operands.bias))
    writes_first = tiles.resident or geometry.packed
    outputs = [
        jax.ShapeDtypeStruct(array.shape, array.dtype) if index or writes_first else None
        for index, array in enumerate(operands.qkv)
    ]
    schedules = tables.build(problem, operands, tiles.keys, QUERIES, transposed=True)
    d_qkv = persistent.launch(
        "attention_backward",
        roles(tiles, transfers.for_geometry(geometry).by_threads),
        partial(Kernel, problem, tiles, order),
        (tables.readable(operands), schedules, passed),
        outputs,
        Shared.types(problem, operands, tiles),
        order,
        device.cores,
    )
    d_bias = d_scale = None
    if passed.query_sums is not None and tiles.sums == Sums.IN_PLACE:
        d_qkv[0] = jax.freeze(passed.query_sums)
    elif passed.query_sums is not None:
        d_query, d_scale = _query_gradient(problem, operands, passed.query_sums)
        # XLA converts straight into the packed gradient.
        d_qkv[0] = (
            lax.dynamic_update_slice(d_qkv[0], d_query, (0,) * 4) if writes_first else d_query
        )
    if operands.bias is not None and passed.bias_sums is not None:
        d_bias = bias.read_gradient(operands.bias, passed.bias_sums)
        d_bias = (d_bias * dropout.gain(problem.dropout_rate)).astype(operands.bias.dtype)
    return Operands(tuple(d_qkv), bias=d_bias, scale=d_scale)


def _query_sums(problem: Problem, tiles: BackwardTiles) -> Ref:
    """Zeros: the gradient itself, or `[B, H, query blocks]` sums."""
    geometry = problem.geometry
    if tiles.sums == Sums.IN_PLACE:
        return jax.new_ref(jnp.zeros(geometry.query.stored_shape, geometry.dtype))
    blocks = pl.cdiv(geometry.query_length, QUERIES)
    return sums.zeros((geometry.batch, geometry.num_heads, blocks), geometry.head_dim)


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
    d_query = (unscaled * scale).astype(geometry.dtype)
    return d_query if geometry.layout == "BSHD" else d_query.swapaxes(1, 2), d_scale
