"""Attention and its derivatives as JAX primitives.

With `f` the forward pass, `x` the operands and `t1..tk` any number of directions:

- `forward_p` is `f(x)`.
- `tangent_p` is the derivative of `f(x)` along `t1..tk`.
- `backward_p` is the derivative of `gradient of <cotangent, f(x)>` along `t1..tk`, with k >= 0.

Derivatives are symmetric in their directions, so differentiating or transposing any of the three
gives these three again, at every order.
"""

from functools import partial
from typing import Any, NamedTuple

import jax
from jax.core import ShapedArray
from jax.experimental import pallas as pl
from jax.extend.core import Effects, Primitive, no_effects
from jax.interpreters import xla
from jax.tree_util import PyTreeDef

from rlx_jax import dispatch
from rlx_jax.problem import Operands, Problem, Result


class Inputs(NamedTuple):
    """The arguments of any of the primitives."""

    operands: Operands
    # What the forward pass saved, for first derivatives only. It is a cache: derivatives with
    # respect to the operands already account for it.
    saved: Result | None = None
    cotangent: Result | None = None
    directions: tuple[Operands, ...] = ()  # None stands for zeros, inside `qkv` too.


def bind(problem: Problem, inputs: Inputs) -> Any:
    """Applies the primitive that `inputs` call for: gradients if there is a cotangent."""
    primitive = backward_p if inputs.cotangent else tangent_p if inputs.directions else forward_p
    arrays, tree = jax.tree.flatten(inputs)
    outputs = primitive.bind(*arrays, problem=problem, tree=tree)
    types = output_types(problem, jax.tree.map(jax.typeof, inputs))
    return jax.tree.unflatten(jax.tree.structure(types), outputs)


def output_types(problem: Problem, inputs: Inputs) -> Result | Operands:
    """The abstract values of the outputs, from those of the inputs."""
    if inputs.cotangent:
        gradients = inputs.operands.only(problem.gradients)
        return jax.tree.map(lambda operand: operand.update(weak_type=False), gradients)

    geometry, dtype = problem.geometry, problem.accumulator_dtype
    query: Any = inputs.operands.qkv[0]
    spec = query.sharding.spec
    heads = spec[3] if query.ndim == 5 else spec[geometry.layout.index("H")]
    axes = {
        "B": (geometry.batch, spec[0]),
        "H": (geometry.num_heads, heads),
        "S": (geometry.query_length, None),
        "D": (geometry.value_dim, None),
        "2": (2, None),
    }

    def like_query(order: str, dtype: Any) -> Any:
        shape, names = zip(*map(axes.__getitem__, order), strict=True)
        sharding = query.sharding.update(spec=jax.P(*names))
        return query.update(shape=shape, dtype=dtype, weak_type=False, sharding=sharding)

    with_statistics = problem.return_statistics and not inputs.directions
    with_remainder = with_statistics and problem.return_remainder
    return Result(
        like_query(geometry.layout, geometry.dtype),
        like_query("BSH", dtype) if problem.return_residual else None,
        like_query("BH2S", dtype) if with_statistics else None,
        like_query(geometry.layout, "int8") if with_remainder else None,
    )


def is_none(value: object) -> bool:
    return value is None


def _abstract_eval(
    *types: ShapedArray, problem: Problem, tree: PyTreeDef
) -> tuple[list[ShapedArray], Effects]:
    inputs = tree.unflatten(types)
    if not (inputs.cotangent or inputs.directions or problem.geometry.is_empty):
        dispatch.check_request(problem, inputs.operands)
    effects = no_effects if inputs.directions else _empty_kernel.trace().jaxpr.effects
    return jax.tree.leaves(output_types(problem, inputs)), effects


@jax.jit
def _empty_kernel() -> None:
    """Has the effects of any kernel: none, or ordered callbacks while Pallas is interpreting."""
    pl.pallas_call(lambda: None, out_shape=())()


def _primitive(name: str) -> Primitive:
    primitive = Primitive(f"rlx_attention_{name}")
    primitive.multiple_results = True
    primitive.def_effectful_abstract_eval(_abstract_eval)
    primitive.def_impl(partial(xla.apply_primitive, primitive))
    return primitive


forward_p, tangent_p, backward_p = map(_primitive, ("forward", "tangent", "backward"))
