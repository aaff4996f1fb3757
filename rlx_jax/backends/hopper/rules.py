"""Chooses tile shapes, and the order in which tiles run."""

from rlx_jax.backends.hopper.tiles import BackwardTiles, ForwardTiles
from rlx_jax.devices import Device
from rlx_jax.problem import Operands, Problem


def forward_tiles(problem: Problem, operands: Operands, device: Device) -> ForwardTiles:
    g = problem.geometry
    if max(g.head_dim, g.value_dim) <= 64:
        if 192 < g.query_length <= 256:
            return ForwardTiles(4, 64, 4, 2, g.value_dim, True)
        return ForwardTiles(3, 128, 2, 2, g.value_dim, True)
    if g.head_dim <= 128 and g.value_dim <= 128:
        return ForwardTiles(2, 128, 2, 2, g.value_dim, True)
    return ForwardTiles(2, 64, 2, 1, 128, False)


def backward_tiles(problem: Problem, operands: Operands, device: Device) -> BackwardTiles:
    g = problem.geometry
    dim = max(g.head_dim, g.value_dim)
    if dim <= 64:
        busy = any(
            x is not None
            for x in (
                operands.bias,
                operands.mask,
                operands.alibi_slopes,
                operands.dropout_seeds,
                operands.query_segments,
                problem.softcap,
            )
        )
        if (
            g.query_length * g.group <= 256
            and g.group == 1
            and g.head_dim == g.value_dim
            and "scale" not in problem.gradients
        ):
            return BackwardTiles(128, 64, 2, 2, 2, 64, True)
        return (
            BackwardTiles(128, 64, 4, 2, 2, 128)
            if busy
            else BackwardTiles(128, 128, 2, 1, 2, 128, spare_registers=False)
        )
    if dim <= 128:
        return BackwardTiles(128, 64, 2, 1, 2, 128, splits_features=True)
    return BackwardTiles(64, 64, 2, 1, 1, 32, splits_features=True)
