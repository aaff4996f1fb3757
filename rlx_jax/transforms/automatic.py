"""On an automatic mesh only the compiler knows where the data is, so it asks us for each shard."""

import functools
import hashlib
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.experimental.custom_partitioning import custom_partitioning
from jax.interpreters import mlir
from jax.sharding import AbstractMesh, Mesh, NamedSharding

from rlx_jax.problem import Problem
from rlx_jax.transforms.primitives import Inputs, bind, output_types
from rlx_jax.transforms.shards import MeshAxes, Split, label


def mesh_of(context: mlir.LoweringRuleContext) -> AbstractMesh | None:
    """The mesh, if the compiler is left to divide the call among several devices."""
    axes = context.module_context.axis_context
    if isinstance(axes, mlir.ShardingContext):
        if axes.num_devices == 1:
            return None
        mesh, unnamed = axes.abstract_mesh, AbstractMesh((axes.num_devices,), ("devices",))
        return mesh if mesh is not None and mesh.size == axes.num_devices else unnamed
    manual = {*axes.manual_axes, *axes.mesh.manual_axes}
    return axes.mesh.abstract_mesh if set(axes.mesh.axis_names) - manual else None


def with_devices(
    context: mlir.LoweringRuleContext, mesh: AbstractMesh
) -> mlir.ModuleContext | None:
    """The context that `partitioned` lowers in, or None where the compiler cannot call back."""
    module = context.module_context
    if (
        not isinstance(module.axis_context, mlir.ShardingContext)
        or module.lowering_parameters.for_export
        or module.backend is None
        or len(module.backend.devices()) < mesh.size
        or context.tokens_in.effects()
    ):
        return None
    # Shardings name devices by their place in the mesh, so which devices these are is immaterial.
    devices = tuple(module.backend.devices()[: mesh.size])
    # The compiler may use a part of an axis, as for 2 key heads on 8 devices.
    primes = tuple(prime for size in mesh.axis_sizes for prime in _prime_factors(size))
    finest = AbstractMesh(primes, tuple(f"axis{index}" for index in range(len(primes))))
    return module.replace(axis_context=mlir.ShardingContext(mesh.size, devices, finest))


def partitioned(mesh: AbstractMesh, problem: Problem, inputs: Inputs) -> Any:
    """`bind(problem, inputs)`, as an operation that the compiler divides."""
    outputs = output_types(problem, jax.tree.map(jax.typeof, inputs))
    input_letters, output_letters = label(problem, inputs.operands, (inputs, outputs))

    # A shard is traced during compilation, under whatever mesh is current by then.
    device_only = AbstractMesh((), (), abstract_device=mesh.abstract_device)

    def partition(mesh: Mesh, arguments: tuple[Inputs], results: Any) -> tuple:
        letters = (*input_letters.operands.qkv, jax.tree.leaves(output_letters)[0])
        leaders = (*arguments[0].operands.qkv, jax.tree.leaves(results)[0])
        specs = (_mesh_axes(array, mesh) for array in leaders)
        split = Split.following(problem, mesh.shape, zip(letters, specs, strict=True))

        def each_shard(shard: Inputs) -> Any:
            with jax.sharding.use_abstract_mesh(device_only):
                return split.compute(bind, problem, output_letters, shard)

        shardings = jax.tree.map(
            lambda x: NamedSharding(mesh, split.spec(x)), (output_letters, (input_letters,))
        )
        return mesh, each_shard, *shardings

    whole = custom_partitioning(lambda arrays: bind(problem, arrays))
    rule, sizes = _sharding_rule(problem, (inputs, outputs), (input_letters, output_letters))
    whole.def_partition(partition, decode_shardings=False, sharding_rule=rule, **sizes)
    return whole(inputs)


def fingerprint(problem: Problem, *others: object) -> str:
    """Stands for a partitioned call in the key of the compilation cache, which cannot see in."""
    ordered = replace(problem, gradients=tuple(sorted(problem.gradients)))  # type: ignore[arg-type]
    return hashlib.sha256(_source() + repr((ordered, others)).encode()).hexdigest()


@functools.cache
def _source() -> bytes:
    return b"".join(map(Path.read_bytes, sorted(Path(__file__).parents[1].rglob("*.py"))))


def _sharding_rule(problem: Problem, arrays: tuple, letters: tuple) -> tuple[str, dict[str, int]]:
    """Shardy's einsum notation, and the sizes that it cannot infer."""
    geometry = problem.geometry
    grouped = geometry.num_kv_heads > 1 and geometry.group > 1
    heads = "(K G)" if grouped else "G" if geometry.group > 1 else "K"
    factors = {
        ("B", geometry.batch): "B",
        ("K", geometry.num_kv_heads): "K",
        ("H", geometry.num_heads): heads,
    }
    counter = iter(range(1000))

    def term(array: Any, own: Sequence[str]) -> str:
        axes = zip(own, array.shape, strict=True)
        return " ".join(factors.get(axis) or f"whole{next(counter)}" for axis in axes)

    sides = (", ".join(jax.tree.leaves(side)) for side in jax.tree.map(term, arrays, letters))
    sizes = {"G": geometry.group} if grouped else {}
    if grouped and geometry.packed:
        sizes["K"] = geometry.num_kv_heads
    return " -> ".join(sides), sizes


def _mesh_axes(array: Any, mesh: Mesh) -> list[MeshAxes]:
    """The mesh axes along each axis of `array`. Unlike JAX's decoding, this takes any sharding."""
    slices = array.sharding.devices_indices_map((mesh.size,) * array.ndim)
    neighbours = {
        name: slices[mesh.devices[tuple(unit)]]
        for name, unit in zip(mesh.axis_names, np.eye(mesh.devices.ndim, dtype=int), strict=True)
    }

    def along(axis: int) -> MeshAxes:
        steps = {name: step for name, index in neighbours.items() if (step := index[axis].start)}
        return tuple(sorted(steps, key=steps.__getitem__, reverse=True))

    return list(map(along, range(array.ndim)))


def _prime_factors(number: int) -> list[int]:
    prime = next((factor for factor in range(2, number + 1) if number % factor == 0), None)
    return [prime, *_prime_factors(number // prime)] if prime else []
