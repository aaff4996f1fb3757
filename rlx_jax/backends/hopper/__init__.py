"""Flash attention for Hopper GPUs, in Pallas Mosaic GPU."""

import jax.numpy as jnp
from jax import lax

from rlx_jax.backends.contract import Strategy
from rlx_jax.backends.hopper import backward_pass, bias, forward_kernel, rules, value_halves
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
    if "alibi_slopes" in problem.gradients:
        # Distances would magnify the rounding of the saved output beyond the accuracy rule.
        return "it does not differentiate alibi_slopes"
    if (
        problem.reproducible_grad
        and "bias" in problem.gradients
        and bias.is_shared(problem, operands)
    ):
        return "it adds up the gradient of a broadcast bias in no fixed order"
    return None


def strategy(problem: Problem, operands: Operands, device: Device) -> Strategy:
    backward_tiles = rules.backward_tiles(problem, operands, device)
    copies = {
        "the mask, as int8": operands.mask is not None,
        "backward: the bias's gradient, if asked for, in float32": operands.bias is not None,
        "backward: Q, K, V and the output, to run on parts of the value": backward_tiles is None,
    }
    tiles = filter(None, (rules.forward_tiles(problem, operands, device), backward_tiles))
    return Strategy("\n".join(map(str, tiles)), tuple(name for name in copies if copies[name]))


def forward(problem: Problem, operands: Operands, device: Device) -> Result:
    operands = pages.gathered(problem, operands)
    tiles = rules.forward_tiles(problem, operands, device)
    return forward_kernel.forward(problem, operands, device, tiles)


def backward(
    problem: Problem, operands: Operands, device: Device, result: Result, cotangent: Result
) -> Operands:
    if (tiles := rules.backward_tiles(problem, operands, device)) is None:
        return value_halves.backward(
            lambda problem, operands, *results: backward(problem, operands, device, *results),
            problem,
            operands,
            result,
            cotangent,
        )
    return backward_pass.backward(problem, operands, device, result, cotangent, tiles)
