"""What each primitive computes, once the device is known."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import jax

from rlx_jax import dispatch
from rlx_jax.backends import rowwise
from rlx_jax.backends.contract import Backend
from rlx_jax.devices import Device
from rlx_jax.problem import Operands, Problem, Result
from rlx_jax.transforms import row_gradients
from rlx_jax.transforms.primitives import Inputs, is_none
from rlx_jax.transforms.shards import with_packed_shape

type Pass = Callable[[Operands], Any]


def compute(device: Device, problem: Problem, inputs: Inputs) -> Result | Operands:
    """The chosen backend runs the forward and backward passes; all else is row-wise."""
    return with_packed_shape(partial(_compute, device), problem, inputs, thirds=False)


def _compute(device: Device, problem: Problem, inputs: Inputs) -> Result | Operands:
    operands, saved, cotangent, directions = inputs
    if directions:
        function = _rowwise_pass(problem, device, cotangent)
        for direction in directions:
            function = _derivative(function, direction)
        return function(operands)
    backend = dispatch.backend(problem, operands, device)
    if cotangent is None:
        return backend.forward(problem, operands, device)
    assert saved is not None
    return _gradients(backend, problem, operands, device, saved, cotangent)


def _rowwise_pass(problem: Problem, device: Device, cotangent: Result | None) -> Pass:
    """The forward or the backward pass, as a function of the operands alone."""
    if cotangent is None:
        plain = replace(problem, return_statistics=False, gradients=frozenset())
        return lambda operands: rowwise.forward(plain, operands, device)
    problem = replace(problem, return_residual=True, return_statistics=True)

    def backward(operands: Operands) -> Operands:
        saved = rowwise.forward(problem, operands, device)
        return _gradients(rowwise, problem, operands, device, saved, cotangent)

    return backward


def _derivative(function: Pass, direction: Operands) -> Pass:
    """Forward mode keeps no scores, so memory stays linear in the length at every order."""

    def derivative(operands: Operands) -> Any:
        def moved(moving: Operands) -> Any:
            return function(
                jax.tree.map(lambda m, x: x if m is None else m, moving, operands, is_leaf=is_none)
            )

        return jax.jvp(moved, (restrict(operands, direction),), (direction,))[1]

    return derivative


def restrict[T](tree: T, pattern: Any) -> T:
    """`tree` with None wherever `pattern` has None."""
    return jax.tree.map(lambda p, x: None if p is None else x, pattern, tree, is_leaf=is_none)


def _gradients(
    backend: Backend,
    problem: Problem,
    operands: Operands,
    device: Device,
    saved: Result,
    cotangent: Result,
) -> Operands:
    by_rows = row_gradients.names(problem, operands)
    rest = replace(problem, gradients=problem.gradients - by_rows)
    gradients = backend.backward(rest, operands, device, saved, cotangent)
    if by_rows:
        found: dict[str, Any] = row_gradients.compute(problem, operands, saved, cotangent)
        gradients = gradients._replace(**found)
    return gradients.only(problem.gradients)
