"""On an explicit mesh the types say where the data is, so `shard_map` runs each shard."""

from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any

import jax
from jax import Array
from jax.extend.core import mapped_aval
from jax.sharding import AbstractMesh, NamedSharding
from jax.tree_util import PyTreeDef

from rlx_jax.problem import Operands, Problem, Result
from rlx_jax.transforms.primitives import Inputs, bind, output_types
from rlx_jax.transforms.shards import Compute, MeshAxes, Split, label, varying_alike


def mesh_of(types: Iterable[Any]) -> AbstractMesh | None:
    """The mesh that `types` are explicitly sharded on, if any."""
    return next((aval.sharding.mesh for aval in types if aval.sharding.mesh.explicit_axes), None)


def _split(problem: Problem, types: Operands, mesh: AbstractMesh) -> Split:
    """Follows the query, and the key and the value where the query leaves a mesh axis unused."""
    letters = label(problem, types, types).qkv
    specs = map(_mesh_axes, types.qkv)
    return Split.following(problem, mesh.shape, zip(letters, specs, strict=True))


def aligned(problem: Problem, operands: Operands, mesh: AbstractMesh) -> Operands:
    """Shards all operands alike, and over nothing but batch rows and heads."""
    split = _split(problem, jax.tree.map(jax.typeof, operands), mesh)
    specs = jax.tree.map(split.spec, label(problem, operands, operands))
    return jax.tree.map(partial(_placed, mesh), operands, specs)


def like_query(problem: Problem, query: Array, mesh: AbstractMesh) -> Result:
    """The shardings of a call's results."""
    layout = problem.geometry.layout
    stored = "BS3HD" if query.ndim == 5 else layout
    axes = dict(zip(stored, _mesh_axes(jax.typeof(query)), strict=True), D=())
    if problem.geometry.num_heads % Split(mesh.shape).count(axes["H"]):
        axes["H"] = ()  # They divide the heads of a packed array, but not its query heads.
    output: Any
    residual: Any
    output, residual = (
        NamedSharding(mesh, jax.P(*(axes[letter] or None for letter in order)))
        for order in (layout, "BSH")
    )
    remainder = output if problem.return_remainder else None
    return Result(output, residual if problem.return_residual else None, remainder=remainder)


def on_each_shard(compute: Compute, mesh: AbstractMesh, problem: Problem, inputs: Inputs) -> Any:
    """`compute(problem, inputs)`. Along a mesh axis that no type names, all run the same."""
    mesh = mesh if (current := jax.sharding.get_abstract_mesh()).empty else current
    each_shard, in_specs, out_specs = _divided(
        compute, mesh, problem, jax.tree.map(jax.typeof, inputs)
    )
    run = jax.shard_map(
        each_shard, mesh=mesh, in_specs=(in_specs,), out_specs=out_specs, check_vma=False
    )
    return run(inputs)


def vmap_on_each_shard(
    mesh: AbstractMesh,
    along: MeshAxes,
    arrays: Sequence[Array],
    axes: Sequence[int | None],
    problem: Problem,
    tree: PyTreeDef,
) -> list[Array] | None:
    """A primitive mapped over `axes`, which `along` divide; None if nothing is divided.

    No sharding describes a sharded batch with another axis folded in, so each shard folds its own.
    """

    def instance(array: Array, axis: int | None) -> Any:
        aval = jax.typeof(array)
        return aval if axis is None else mapped_aval(aval.shape[axis], axis, aval)

    def with_axis(spec: jax.P, axis: int | None) -> jax.P:
        return spec if axis is None else jax.P(*spec[:axis], along or None, *spec[axis:])

    types = tree.unflatten(map(instance, arrays, axes))
    unmapped, in_specs, out_specs = _divided(bind, mesh, problem, types)
    specs = tuple(map(with_axis, jax.tree.leaves(in_specs), axes))
    if not any(map(any, specs)):
        return None

    def each_instance(*shards: Array) -> list[Array]:
        return jax.tree.leaves(unmapped(tree.unflatten(shards)))

    def each_shard(*shards: Array) -> list[Array]:
        return jax.vmap(each_instance, tuple(axes))(*varying_alike(shards))

    results = [with_axis(spec, 0) for spec in jax.tree.leaves(out_specs)]
    run = jax.shard_map(each_shard, mesh=mesh, in_specs=specs, out_specs=results)
    return run(*map(partial(_placed, mesh), arrays, specs))


def _divided(compute: Compute, mesh: AbstractMesh, problem: Problem, types: Inputs) -> tuple:
    """The function of one shard, and the specs of its inputs and of its outputs."""
    split = _split(problem, types.operands, mesh)
    letters = label(problem, types.operands, (types, output_types(problem, types)))
    return partial(split.compute, compute, problem, letters[1]), *jax.tree.map(split.spec, letters)


def _placed(mesh: AbstractMesh, array: Array, spec: jax.P) -> Array:
    if jax.typeof(array).sharding.spec == spec:
        return array
    return jax.sharding.reshard(array, NamedSharding(mesh, spec))


def _mesh_axes(aval: Any) -> list[MeshAxes]:
    spec = aval.sharding.spec.partitions
    return [() if axes is None else axes if isinstance(axes, tuple) else (axes,) for axes in spec]
