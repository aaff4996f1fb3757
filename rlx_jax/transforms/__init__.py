"""One set of transformation rules above all backends."""

from functools import partial

import jax
from jax import lax

from rlx_jax.backends import reference
from rlx_jax.problem import Operands, Problem, Result
from rlx_jax.transforms import batching, differentiation, lowering, primitives
from rlx_jax.transforms.differentiation import CHECKPOINT_NAMES

__all__ = ["CHECKPOINT_NAMES", "attend"]

for _primitive in (primitives.forward_p, primitives.tangent_p, primitives.backward_p):
    lowering.register(_primitive)
    batching.register(_primitive)
    differentiation.register(_primitive)


def attend(problem: Problem, operands: Operands) -> Result:
    """Runs a checked call. The backend is chosen later, when the device is known."""
    operands = _varying_alike(operands)
    meshes = (jax.typeof(array).sharding.mesh for array in jax.tree.leaves(operands))
    if (mesh := next((mesh for mesh in meshes if mesh.explicit_axes), None)) is None:
        return _attend(problem, operands)
    # Backends know nothing of explicit shardings, so the compiler partitions them.
    return jax.sharding.auto_axes(
        partial(_attend, problem),
        axes=mesh.explicit_axes,
        out_sharding=_sharded_like_query(problem, operands, mesh),
    )(operands)


def _attend(problem: Problem, operands: Operands) -> Result:
    # With a size of 0 the dense scores are empty too, or unused unless they give the residual.
    if problem.implementation == "reference" or problem.geometry.is_empty:
        return reference.forward(problem, operands)
    shapes = [array.shape for array in operands.qkv]
    if any(map(jax.export.is_symbolic_dim, jax.tree.leaves(shapes))):
        raise ValueError(
            f"tiles are chosen from fixed sizes, but query, key and value are {shapes}; "
            "export each shape on its own, or pass implementation='reference'"
        )
    return primitives.bind(problem, primitives.Inputs(operands))


def _varying_alike(operands: Operands) -> Operands:
    """Inside `shard_map`, makes the gradient of a replicated operand a sum over devices."""

    def varying(array: jax.Array) -> frozenset[str]:
        return jax.typeof(array).manual_axis_type.varying

    def cast(array: jax.Array) -> jax.Array:
        missing = tuple(sorted(axes - varying(array), key=str))
        return lax.pcast(array, missing, to="varying") if missing else array

    axes = frozenset().union(*map(varying, jax.tree.leaves(operands)))
    return jax.tree.map(cast, operands)


def _sharded_like_query(
    problem: Problem, operands: Operands, mesh: jax.sharding.AbstractMesh
) -> tuple:
    layout = problem.geometry.layout
    axes = dict(zip(layout, jax.typeof(operands.qkv[0]).sharding.spec, strict=True))
    axes["D"] = None
    output, residual = (
        jax.NamedSharding(mesh, jax.P(*map(axes.get, order))) for order in (layout, "BSH")
    )
    return Result(output, residual if problem.return_residual else None)  # type: ignore[arg-type]
