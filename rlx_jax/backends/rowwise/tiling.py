"""How large a tile of scores is."""

from typing import NamedTuple

from rlx_jax.backends.rowwise.spans import is_gathered
from rlx_jax.core.integers import divide_up
from rlx_jax.devices import Device
from rlx_jax.problem import Operands, Problem


class Tiles(NamedTuple):
    """A tile's extent along each axis. It holds every query head of its key heads."""

    batch: int
    kv_heads: int
    queries: int
    keys: int


def choose_tiles(problem: Problem, operands: Operands, device: Device) -> Tiles:
    geometry = problem.geometry
    scores, side = (2**18, 256) if device.platform == "cpu" else (2**27, 2048)
    queries = _even(geometry.query_length, side)
    keys = _even(geometry.key_length, side)
    spare = scores // (geometry.group * queries * keys)
    kv_heads = _even(geometry.num_kv_heads, spare)
    batch = _even(geometry.batch, spare // geometry.num_kv_heads)
    bias = operands.bias
    if problem.reproducible_grad and bias is not None and is_gathered(bias, problem.bias_rows):
        batch = 1  # A scatter adds the batch rows that share a bias in no fixed order.
    return Tiles(batch, kv_heads, queries, keys)


def _even(length: int, limit: int) -> int:
    """The smallest block that covers `length` in as few steps as blocks of `limit` do."""
    return divide_up(length, divide_up(length, max(limit, 1)))
