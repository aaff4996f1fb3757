"""One set of transformation rules above all backends."""

from functools import partial

import jax

from rlx_jax.backends import reference
from rlx_jax.problem import Operands, Problem, Result
from rlx_jax.transforms import batching, differentiation, explicit, lowering, primitives, shards
from rlx_jax.transforms.differentiation import CHECKPOINT_NAMES, named

__all__ = ["CHECKPOINT_NAMES", "attend", "named"]

for _primitive in (primitives.forward_p, primitives.tangent_p, primitives.backward_p):
    lowering.register(_primitive)
    batching.register(_primitive)
    differentiation.register(_primitive)


def attend(problem: Problem, operands: Operands) -> Result:
    """Runs a checked call. The backend is chosen later, when the device is known.

    The result has no statistics, which mean something only to that backend.
    """
    operands = shards.varying_alike(operands)
    if (mesh := explicit.mesh_of(map(jax.typeof, jax.tree.leaves(operands)))) is None:
        return _attend(problem, operands)
    shardings = explicit.like_query(problem, operands.qkv[0], mesh)
    if not mesh.manual_axes and (_is_dense(problem) or mesh.auto_axes):
        # The compiler divides plain `jnp`, and any call that automatic axes may divide too.
        return jax.sharding.auto_axes(
            partial(_attend, problem), axes=mesh.explicit_axes, out_sharding=shardings
        )(operands)
    if _is_dense(problem):
        # Inside `shard_map`, JAX differentiates neither `auto_axes` nor another `shard_map`.
        operands = jax.sharding.reshard(operands, jax.NamedSharding(mesh, jax.P()))
    else:
        operands = explicit.aligned(problem, operands, mesh)
    return jax.sharding.reshard(_attend(problem, operands), shardings)


def _attend(problem: Problem, operands: Operands) -> Result:
    inputs = primitives.Inputs(operands)
    if _is_dense(problem):
        return shards.with_packed_shape(_dense, problem, inputs, thirds=False)
    shapes = [array.shape for array in operands.qkv]
    if any(map(jax.export.is_symbolic_dim, jax.tree.leaves(shapes))):
        raise ValueError(
            f"tiles are chosen from fixed sizes, but query, key and value are {shapes}; "
            "export each shape on its own, or pass implementation='reference'"
        )
    mesh = jax.typeof(operands.qkv[0]).sharding.mesh
    bind: shards.Compute = primitives.bind
    if mesh.auto_axes and mesh.size > 1:
        # This is the array that is saved for the backward pass, so it must keep its sharding.
        bind = partial(shards.with_packed_shape, bind, thirds=True)
    return bind(problem, inputs)._replace(statistics=None)


def _is_dense(problem: Problem) -> bool:
    # With a size of 0 the dense scores are empty too, or unused unless they give the residual.
    return problem.implementation == "reference" or problem.geometry.is_empty


def _dense(problem: Problem, inputs: primitives.Inputs) -> Result:
    return reference.forward(problem, inputs.operands)
