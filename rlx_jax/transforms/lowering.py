"""Lowers the primitives for the platform and the device that are compiled for."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.core import ShapedArray
from jax.experimental.xla_metadata import set_xla_metadata
from jax.extend.core import Primitive
from jax.interpreters import mlir
from jax.tree_util import PyTreeDef

from rlx_jax import devices, dispatch
from rlx_jax.devices import Device
from rlx_jax.problem import Problem
from rlx_jax.transforms import automatic, explicit, passes
from rlx_jax.transforms.primitives import Inputs
from rlx_jax.transforms.shards import Compute, with_packed_shape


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
    types: Sequence[Any] = context.avals_in
    device, explicit_mesh = devices.compiled_for(context, platform), explicit.mesh_of(types)

    def lower(compute: Compute, module: mlir.ModuleContext = context.module_context) -> Any:
        # Backends see plain local arrays, with no varying axes for their loop carries to match.
        plain = [
            ShapedArray(aval.shape, aval.dtype, sharding=explicit_mesh and aval.sharding)
            for aval in types
        ]
        local = context.replace(avals_in=plain, module_context=module)
        flat = mlir.lower_fun(lambda *x: jax.tree.leaves(compute(problem, tree.unflatten(x))))
        outputs = flat(local, *values)
        context.set_tokens_out(local.tokens_out)
        return outputs

    if problem.geometry.is_empty:  # A `vmap` over nothing.
        return lower(lambda *_: [jnp.zeros(aval.shape, aval.dtype) for aval in context.avals_out])
    compute = partial(passes.compute, device)
    if explicit_mesh:
        return lower(partial(explicit.on_each_shard, compute, explicit_mesh))
    if (mesh := automatic.mesh_of(context)) is None:
        return lower(compute)

    problem = _with_one_backend(problem, tree.unflatten(types), device)
    if module := automatic.with_devices(context, mesh):
        divided = partial(with_packed_shape, partial(automatic.partitioned, mesh), thirds=True)
        with set_xla_metadata(rlx_attention=automatic.fingerprint(problem, tree, device)):
            return lower(divided, module)
    # XLA can divide plain operations by itself, but a kernel must run whole on every device.
    whole = partial(explicit.on_each_shard, compute, mesh)
    return lower(compute if problem.implementation == "xla" else whole)


def _with_one_backend(problem: Problem, inputs: Inputs, device: Device) -> Problem:
    """Chooses for the whole call, since its two passes may be divided differently."""
    if inputs.directions:
        return replace(problem, implementation="xla")
    backend = dispatch.backend(problem, inputs.operands, device)
    name = next(name for name, known in dispatch.BACKENDS.items() if known is backend)
    return replace(problem, implementation=name)
