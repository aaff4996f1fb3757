"""cuDNN's flash attention, through `jax.nn.dot_product_attention`, for other NVIDIA GPUs.

The statistics are the row-wise path's, so that it can stand in for either pass.
"""

from functools import partial

import jax.numpy as jnp
from jax import Array, lax

from rlx_jax.backends import rowwise
from rlx_jax.backends.contract import Strategy
from rlx_jax.backends.cudnn import centring
from rlx_jax.backends.cudnn.binding import HIDDEN, Binding, has_lengths, head_size, on_one_device
from rlx_jax.backends.cudnn.limits import refusal as refusal
from rlx_jax.core import softmax
from rlx_jax.core.score import pending_unit
from rlx_jax.devices import Device
from rlx_jax.problem import Operands, Problem, Result


def strategy(problem: Problem, operands: Operands, device: Device) -> Strategy:
    geometry = problem.geometry
    size = head_size(geometry)
    reasons = {
        "as separate BSHD arrays": geometry.packed or geometry.layout != "BSHD",
        f"with heads padded to {size}": min(geometry.head_dim, geometry.value_dim) < size,
        "padded to even lengths": geometry.query_length % 2 or geometry.key_length % 2,
        "with zeros past the lengths": has_lengths(operands),
    }
    copies = [f"Q, K and V, {reason}" for reason in reasons if reasons[reason]]
    copies += ["the mask, as a bias"] * (operands.mask is not None)
    return Strategy("chosen by cuDNN", tuple(copies))


def forward(problem: Problem, operands: Operands, device: Device) -> Result:
    if operands.sinks is not None and problem.gradients:
        # Their gradient is summed from the output, and needs the bits that cuDNN rounds away.
        return rowwise.forward(problem, operands, device)
    call = Binding(problem, operands)
    output, own = on_one_device(Binding.forward, call)
    empty = ~call.valid(call.rows, own.shape[2])[:, None, :, 0, 0]
    if operands.mask is not None:
        empty |= jnp.isclose(own, HIDDEN)
    unit = pending_unit(problem, operands)
    seen = softmax.RowStatistics(
        jnp.where(empty, 0, own / unit), jnp.where(empty, 0, jnp.ones_like(own))
    )
    sink = None if operands.sinks is None else operands.sinks[..., None]
    factor, residual, log2_total = softmax.finish(seen, unit, sink)
    if sink is not None:
        output = output.astype(factor.dtype) * factor.swapaxes(1, 2)[..., None]
    if operands.mask is not None or has_lengths(operands):
        output = jnp.where(empty.swapaxes(1, 2)[..., None], 0, output)
    statistics = jnp.stack([seen.maximum, jnp.where(empty, jnp.inf, log2_total)], axis=2)
    output = call.store(output)
    result = Result(
        output,
        residual.swapaxes(1, 2) if problem.return_residual else None,
        statistics if problem.return_statistics else None,
        jnp.zeros_like(output, jnp.int8) if problem.return_remainder else None,  # cuDNN keeps none.
    )
    if operands.bias is None:
        return result
    # A row whose bias is all the lowest float overflows, and comes out as if it were empty.
    by_rows = partial(rowwise.forward, problem, operands, device, frugal=True)
    return lax.cond(_is_moderate(problem, own), lambda: result, by_rows)


def backward(
    problem: Problem, operands: Operands, device: Device, result: Result, cotangent: Result
) -> Operands:
    if operands.sinks is not None:
        return rowwise.backward(problem, operands, device, result, cotangent)
    assert result.statistics is not None
    maximum, log2_total = result.statistics[:, :, 0], result.statistics[:, :, 1]
    residual = maximum * pending_unit(problem, operands) + log2_total / softmax.LOG2_E
    sees_keys = log2_total != jnp.inf
    residual = jnp.where(sees_keys, residual, 0)
    offset = centring.value_offset(problem.geometry, result.output, cotangent.output, sees_keys)
    is_moderate = _is_moderate(problem, residual) & centring.is_removable(offset)
    has_offset = offset.any()

    def afresh() -> Operands:
        saved = rowwise.forward(problem, operands, device, frugal=True)
        return rowwise.backward(problem, operands, device, saved, cotangent, frugal=True)

    # cuDNN takes no cotangent of the residual, and gets a float32 bias's gradient wrong.
    bias = operands.bias if "bias" in problem.gradients else None
    if cotangent.residual is not None or (bias is not None and bias.dtype == jnp.float32):
        by_rows = partial(rowwise.backward, problem, operands, device, result, cotangent)
        return lax.cond(is_moderate & ~has_offset, by_rows, afresh)

    call, rows = Binding(problem, operands), (residual, cotangent.output)
    plain = partial(on_one_device, Binding.backward, call, result.output, *rows)
    centred = partial(on_one_device, centring.backward, call, offset, sees_keys, *rows)
    branch = jnp.where(is_moderate, has_offset.astype(jnp.int32), 2)
    return lax.switch(branch, (plain, centred, afresh))


def _is_moderate(problem: Problem, residual: Array) -> Array:
    """cuDNN keeps one float32 for each row, whose rounding must vanish beside the dtype's."""
    ratio = float(jnp.finfo(problem.geometry.dtype).eps) / float(jnp.finfo(jnp.float32).eps)
    return (abs(residual) < ratio / 8).all()
