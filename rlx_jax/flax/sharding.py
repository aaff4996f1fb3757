"""Where the NNX module's parameters, output and cache lie on a mesh."""

import math
from collections.abc import Callable, Collection
from dataclasses import replace
from typing import Any

import jax
from flax import nnx
from jax import Array

from rlx_jax.cache.base import Cache


def annotate(
    module: nnx.MultiHeadAttention, heads: str | None, features: str | None, given: Collection[str]
) -> None:
    """Shards the parameters, except those whose metadata is among the `given` arguments."""
    sizes = jax.sharding.get_abstract_mesh().shape
    devices = math.prod(sizes.get(axis, 1) for axis in jax.tree.leaves(heads))
    # Key heads that do not divide stay whole, and each device reads those that it needs.
    key_heads = None if module.num_kv_heads % devices else heads
    for layer, prefix, kernel, bias in (
        (module.query, "", (features, heads, None), (heads, None)),
        (module.key, "", (features, key_heads, None), (key_heads, None)),
        (module.value, "", (features, key_heads, None), (key_heads, None)),
        (module.out, "out_", (heads, None, features), (None,)),
    ):
        for name, spec in (("kernel", kernel), ("bias", bias)):
            parameter = getattr(layer, name)
            if parameter is not None and f"{prefix}{name}_metadata" not in given:
                setattr(layer, name, nnx.Param(parameter[...], out_sharding=spec))


def may_shard_heads(kernel: Array) -> bool:
    """Joining kernels along a sharded axis would move them between devices."""
    sharding = jax.typeof(kernel).sharding
    mesh = sharding.mesh if sharding.mesh.axis_names else jax.sharding.get_abstract_mesh()
    return sharding.spec[1] is not None or math.prod(map(mesh.shape.get, mesh.auto_axes)) > 1


def of_output(inputs: Array, attended: Array) -> jax.NamedSharding | None:
    """A sum over explicitly sharded heads must be told its sharding: that of the input's rows."""
    mesh, rows = jax.typeof(attended).sharding.mesh, jax.typeof(inputs).sharding.spec[:-1]
    return jax.NamedSharding(mesh, jax.P(*rows)) if mesh.explicit_axes else None


def placed_cache(create: Callable[[], Cache], key_layer: Any, batch_axis: str | None) -> Cache:
    """`create()`, with no device ever holding more than its shard."""
    kernel = getattr(key_layer, "kernel", None)
    mesh = jax.sharding.get_abstract_mesh()
    heads = None if kernel is None or mesh.empty else jax.typeof(kernel[...]).sharding.spec[1]
    if not (heads or batch_axis):
        return create()
    if batch_axis and not set(jax.tree.leaves(batch_axis)) <= set(mesh.axis_names):
        raise ValueError(f"batch_axis={batch_axis!r} must be an axis of jax.set_mesh's, {mesh}")
    storage = jax.P(batch_axis, None, heads)
    specs = jax.tree.map(
        lambda _: jax.P(batch_axis) if batch_axis else jax.P(), jax.eval_shape(create)
    )
    place: Any = jax.sharding.reshard if mesh.explicit_axes else jax.lax.with_sharding_constraint
    return jax.jit(lambda: place(create(), replace(specs, key=storage, value=storage)))()
