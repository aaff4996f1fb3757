"""Lowers the primitives for the platform and the device that are compiled for."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.core import ShapedArray
from jax.extend.core import Primitive, jaxpr_as_fun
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
    expected = [(aval.shape, aval.dtype) for aval in context.avals_out]

    def compute(*arrays: jax.Array) -> list[jax.Array]:
        if problem.geometry.is_empty:  # A `vmap` over nothing.
            return [jnp.zeros(*shape_and_dtype) for shape_and_dtype in expected]
        return jax.tree.leaves(passes.compute(problem, device, tree.unflatten(arrays)))

    # Backends see plain local arrays, with no varying axes for their loop carries to match.
    types = [ShapedArray(aval.shape, aval.dtype) for aval in context.avals_in]  # type: ignore[attr-defined]
    jaxpr = jax.make_jaxpr(compute)(*types)
    assert [(aval.shape, aval.dtype) for aval in jaxpr.out_avals] == expected, jaxpr.out_avals
    # The primitives are pure, but Pallas interprets kernels with ordered callbacks.
    inner = context.replace(avals_in=types, tokens_in=mlir.TokenSet.create(list(jaxpr.effects)))
    return mlir.lower_fun(jaxpr_as_fun(jaxpr))(inner, *values)
