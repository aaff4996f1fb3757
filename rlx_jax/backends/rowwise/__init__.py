"""Attention in plain jnp, one tile of scores at a time: any device, option, size and dtype."""

from rlx_jax.backends.contract import Strategy
from rlx_jax.backends.rowwise.backward_pass import backward
from rlx_jax.backends.rowwise.forward_pass import forward
from rlx_jax.backends.rowwise.tiling import choose_tiles
from rlx_jax.devices import Device
from rlx_jax.problem import Operands, Problem

__all__ = ["backward", "forward", "refusal", "strategy"]


def refusal(problem: Problem, operands: Operands, device: Device) -> str | None:
    return None


def strategy(problem: Problem, operands: Operands, device: Device) -> Strategy:
    return Strategy(choose_tiles(problem, operands, device))
