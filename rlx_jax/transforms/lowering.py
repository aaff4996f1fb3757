"""Lowers the primitives for the platform and the device that are compiled for."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.core import ShapedArray
from jax.extend.core import Primitive
from jax.interpreters import mlir
from jax.tree_util import PyTreeDef

from rlx_jax import devices
from rlx_jax.problem import Problem
from rlx_jax.transforms import passes


def register(primitive: Primitive) -> None:
    # One rule each, so that a multi-platform export gets a branch for each.
    for platform in (None, "cpu", "cuda", "rocm", "tpu"):
        mlir.register_lowering(primitive, partial(_lower, platform), platform)


def _lower(
    platform: str | None,
    context: mlir.LoweringRuleContext,
    *values: Any,
    problem: Problem,
    tree: PyTreeDef,
) -> Sequence[Any]:
    device = devices.compiled_for(context, platform)

    def compute(*arrays: jax.Array) -> list[jax.Array]:
        if problem.geometry.is_empty:  # A `vmap` over nothing.
            return [jnp.zeros(aval.shape, aval.dtype) for aval in context.avals_out]
        return jax.tree.leaves(passes.compute(problem, device, tree.unflatten(arrays)))

    # Backends see plain local arrays, with no varying axes for their loop carries to match.
    types: Sequence[Any] = context.avals_in
    local = context.replace(avals_in=[ShapedArray(aval.shape, aval.dtype) for aval in types])
    outputs = mlir.lower_fun(compute)(local, *values)
    context.set_tokens_out(local.tokens_out)
    return outputs
