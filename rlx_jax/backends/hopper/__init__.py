"""Flash attention for Hopper GPUs, in Pallas Mosaic GPU."""

from functools import partial

import jax.numpy as jnp
from jax import lax

from rlx_jax.backends.contract import Strategy
from rlx_jax.backends.hopper import (
    backward_pass,
    backward_rule,
    budget,
    decode_kernel,
    forward_kernel,
    forward_rule,
    short_kernel,
    transfers,
    value_halves,
)
from rlx_jax.backends.hopper.buffers import piece_width
from rlx_jax.backends.hopper.tiles import DecodeTiles, ShortTiles
from rlx_jax.core import pages
from rlx_jax.devices import Device
from rlx_jax.problem import Operands, Problem, Result

_LARGEST_HEAD = 256


def refusal(problem: Problem, operands: Operands, device: Device) -> str | None:
    geometry = problem.geometry
    dims = (geometry.head_dim, geometry.value_dim)
    if device.compute_capability != (9, 0):
        return f"it needs a Hopper GPU, not {device.name}"
    if geometry.dtype not in (jnp.bfloat16, jnp.float16, jnp.float32):
        return f"it takes bfloat16, float16 and float32, not {geometry.dtype}"
    if geometry.dtype == jnp.float32 and problem.precision == lax.Precision.HIGHEST:
        return "it multiplies float32 with 16 bits of precision, and 'highest' asks for all 24"
    if max(dims) > _LARGEST_HEAD:
        return f"it takes head sizes up to {_LARGEST_HEAD}, not {max(dims)}"
    return None


def strategy(problem: Problem, operands: Operands, device: Device) -> Strategy:
    backward_tiles = backward_rule.choose(problem, operands, device)
    copies = {
        "the pages, which have too odd a size": not _reads_in_place(problem, operands),
        "the mask, as int8": operands.mask is not None,
        "backward: the bias's gradient, if asked for, in float32": operands.bias is not None,
        "backward: Q, K, V and the output, to run on parts of the value": backward_tiles is None,
    }
    forward_tiles = forward_rule.choose(problem, operands, device)
    tiles = filter(
        None, (forward_tiles, getattr(backward_tiles, "query_tiles", None), backward_tiles)
    )
    lines = (f"{tile}; {budget.of(problem, operands, tile)}" for tile in tiles)
    return Strategy("\n".join(lines), tuple(name for name in copies if copies[name]))


def forward(problem: Problem, operands: Operands, device: Device) -> Result:
    if not _reads_in_place(problem, operands):
        operands = pages.gathered(problem, operands)
    tiles = forward_rule.choose(problem, operands, device)
    if isinstance(tiles, DecodeTiles):
        return decode_kernel.forward(problem, operands, device, tiles)
    return forward_kernel.forward(problem, operands, device, tiles)


def _reads_in_place(problem: Problem, operands: Operands) -> bool:
    """Threads load eight rows at a time, and TMA whole lines of 128 bytes."""
    if operands.page_table is None:
        return True
    geometry, page_size = problem.geometry, operands.qkv[1].shape[1]
    if transfers.by_threads(geometry):
        return page_size % 8 == 0
    width = min(map(piece_width, (geometry.head_dim, geometry.value_dim)))
    return page_size * width * geometry.dtype.itemsize % 128 == 0


def backward(
    problem: Problem, operands: Operands, device: Device, result: Result, cotangent: Result
) -> Operands:
    gradients = _backward(device, problem, operands, result, cotangent)
    if gradients.bias is None or operands.bias is None:
        return gradients
    return gradients._replace(bias=gradients.bias.astype(operands.bias.dtype))


def _backward(
    device: Device, problem: Problem, operands: Operands, result: Result, cotangent: Result
) -> Operands:
    """Leaves the gradient of a bias in float32."""
    if (tiles := backward_rule.choose(problem, operands, device)) is None:
        whole = partial(_backward, device)
        return value_halves.backward(whole, problem, operands, result, cotangent)
    if isinstance(tiles, ShortTiles):
        return short_kernel.backward(problem, operands, device, cotangent, tiles)
    return backward_pass.backward(problem, operands, device, result, cotangent, tiles)
