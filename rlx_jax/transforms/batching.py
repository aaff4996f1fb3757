"""`vmap` folds its axis into the batch, so that it costs no further kernel launch."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import Primitive
from jax.interpreters import batching
from jax.tree_util import PyTreeDef

from rlx_jax.layout import Layout
from rlx_jax.problem import Operands, Problem
from rlx_jax.transforms import explicit
from rlx_jax.transforms.primitives import Inputs, bind


def register(primitive: Primitive) -> None:
    def rule(axis: Any, arrays: Sequence[Array], axes: Sequence[int | None], **params: Any) -> Any:
        if all(mapped is None for mapped in axes):
            outputs = primitive.bind(*arrays, **params)
            return outputs, [None] * len(outputs)
        outputs = None
        if mesh := explicit.mesh_of(map(jax.typeof, arrays)):
            along = axis.explicit_mesh_axis or ()
            outputs = explicit.vmap_on_each_shard(mesh, along, arrays, axes, **params)
        outputs = outputs or _fold(axis.size, arrays, axes, **params)
        return outputs, [0] * len(outputs)

    batching.fancy_primitive_batchers[primitive] = rule


def _fold(
    size: int,
    arrays: Sequence[Array],
    axes: Sequence[int | None],
    problem: Problem,
    tree: PyTreeDef,
) -> list[Array]:
    """The outputs of one call on `size` times the batch, with the mapped axis first."""
    inputs: Inputs = tree.unflatten(arrays)
    mapped: Inputs = tree.unflatten(axis is not None for axis in axes)
    # A shared bias or mask is read in place, unless each instance has its own bias derivative.
    shared = {
        "bias": "bias" not in problem.gradients
        and not any(group.bias for group in (mapped.operands, *mapped.directions)),
        "mask": not mapped.operands.mask,
    }
    in_place = {name for name, is_shared in shared.items() if is_shared}

    def fold(path: Any, array: Array, axis: int | None) -> Array:
        if getattr(path[-1], "name", None) in in_place:
            return array
        if axis is None:
            array = jnp.broadcast_to(array, (size, *array.shape))
        return jax.lax.collapse(jnp.moveaxis(array, axis or 0, 0), 0, 2)

    def rows(name: str) -> Layout | None:
        if (array := getattr(unmapped, name)) is None:
            return None
        stride = 0 if name in in_place else array.shape[0]
        return _repeated(getattr(problem, f"{name}_rows"), size, stride)

    unmapped: Operands = tree.unflatten(map(_instance, arrays, axes)).operands
    folded = jax.tree.map_with_path(fold, inputs, tree.unflatten(axes))
    geometry = replace(problem.geometry, batch=size * problem.geometry.batch)
    larger = replace(problem, geometry=geometry, bias_rows=rows("bias"), mask_rows=rows("mask"))
    if mapped.saved and not mapped.saved.statistics:
        # As in `jacrev`. The larger call may get another backend, which needs its own statistics.
        folded = folded._replace(saved=bind(larger, Inputs(folded.operands)))

    def unfold(path: Any, array: Array) -> Array:
        is_bias = getattr(path[-1], "name", None) == "bias"
        leading = unmapped.bias.shape[0] if is_bias else problem.geometry.batch  # type: ignore[union-attr]
        return array.reshape(size, leading, *array.shape[1:])

    return jax.tree.leaves(jax.tree.map_with_path(unfold, bind(larger, folded)))


def _instance(array: Array, axis: int | None) -> jax.ShapeDtypeStruct:
    shape = [size for index, size in enumerate(array.shape) if index != axis]
    return jax.ShapeDtypeStruct(shape, array.dtype)


def _repeated(rows: Layout, size: int, stride: int) -> Layout:
    """`rows` with a slower mode added, coalesced so that kernels divide as little as possible."""
    modes: list[tuple[int, int]] = []
    for count, step in (*zip(rows.flat_shape, rows.flat_strides, strict=True), (size, stride)):
        if modes and step == modes[-1][0] * modes[-1][1]:
            modes[-1] = (modes[-1][0] * count, modes[-1][1])
        elif count != 1:
            modes.append((count, step))
    if len(modes) > 1:
        return Layout(*zip(*modes, strict=True))
    return Layout(*modes[0]) if modes else Layout(1, 0)
