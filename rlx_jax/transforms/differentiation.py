"""Forward and reverse derivatives of every order; `primitives` gives the algebra."""

from collections.abc import Sequence
from dataclasses import replace
from functools import reduce
from operator import add
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.ad_checkpoint import checkpoint_name
from jax.extend.core import JaxprEqn, Primitive
from jax.interpreters import ad, partial_eval
from jax.tree_util import PyTreeDef

from rlx_jax.problem import Operands, Problem, Result
from rlx_jax.transforms import row_gradients
from rlx_jax.transforms.passes import restrict
from rlx_jax.transforms.primitives import Inputs, bind, forward_p

CHECKPOINT_NAMES = ("attention_output", "attention_residual", "attention_statistics")


def named[Saved: tuple](saved: Saved) -> Saved:
    """For `jax.checkpoint` policies: the output, the residual, and the rest as statistics."""
    output, residual, *rest = saved
    *fields, rest = map(checkpoint_name, (output, residual, rest), CHECKPOINT_NAMES)
    return type(saved)(*fields, *rest)


def register(primitive: Primitive) -> None:
    if primitive is forward_p:
        ad.primitive_jvps[primitive] = _forward_jvp
        partial_eval.dce_rules[primitive] = _drop_unused
    else:
        ad.primitive_jvps[primitive] = _derivative_jvp
        ad.primitive_transposes[primitive] = _transpose


def _forward_jvp(
    arrays: Sequence[Array], tangents: Sequence[Any], *, problem: Problem, tree: PyTreeDef
) -> tuple[list[Array], list[Any]]:
    inputs, direction = tree.unflatten(arrays), _nonzero(tree, tangents).operands
    differentiated = replace(problem, gradients=_fields(direction), return_statistics=True)
    if row_gradients.names(differentiated, inputs.operands):
        differentiated = replace(differentiated, return_residual=True)
    saved = named(bind(differentiated, inputs))
    tangent = bind(differentiated, inputs._replace(saved=saved, directions=(direction,)))

    outputs: list[tuple[Any, Any]] = [(saved.output, tangent.output)]
    if problem.return_residual:
        outputs.append((saved.residual, tangent.residual))
    if problem.return_statistics:
        # An inner derivative may await these, and other gradients may have meant another backend.
        is_awaited = problem.gradients and differentiated != problem
        own = bind(problem, inputs) if is_awaited else saved
        outputs += [(x, _zero(x)) for x in (own.statistics, own.remainder) if x is not None]
    return [primal for primal, _ in outputs], [tangent for _, tangent in outputs]


def _derivative_jvp(
    arrays: Sequence[Array], tangents: Sequence[Any], *, problem: Problem, tree: PyTreeDef
) -> tuple[list[Array], list[Any]]:
    """The product rule: one term for the operands, and one for each linear argument."""
    inputs, moving = tree.unflatten(arrays), _nonzero(tree, tangents)
    directions, terms = inputs.directions, []
    if jax.tree.leaves(moving.operands):
        terms.append(inputs._replace(saved=None, directions=(*directions, moving.operands)))
    if jax.tree.leaves(moving.cotangent):
        terms.append(inputs._replace(cotangent=_with_output(moving.cotangent, inputs.cotangent)))
    for index, direction in enumerate(moving.directions):
        if jax.tree.leaves(direction):
            terms.append(inputs._replace(directions=(*_without(directions, index), direction)))

    outputs = jax.tree.leaves(bind(problem, inputs))
    if not terms:
        return outputs, list(map(_zero, outputs))
    parts = (jax.tree.leaves(bind(problem, term)) for term in terms)
    return outputs, [reduce(add, summands) for summands in zip(*parts, strict=True)]


def _transpose(
    cotangents: Sequence[Any], *arguments: Any, problem: Problem, tree: PyTreeDef
) -> list[Array | None]:
    """Swaps the linear argument with the output."""
    if all(isinstance(cotangent, ad.Zero) for cotangent in cotangents):
        return [None] * len(arguments)
    inputs: Inputs = tree.unflatten(arguments)
    linear: Inputs = tree.unflatten(ad.is_undefined_primal(x) or None for x in arguments)

    index = next((i for i, d in enumerate(linear.directions) if jax.tree.leaves(d)), None)
    swapped = (
        inputs if index is None else inputs._replace(directions=_without(inputs.directions, index))
    )
    if inputs.cotangent is None:
        output, *residual = cotangents
        residual = [x for x in residual if not isinstance(x, ad.Zero)]
        swapped = swapped._replace(cotangent=Result(ad.instantiate_zeros(output), *residual))
    else:
        gradients = inputs.operands.only(problem.gradients)
        direction = _nonzero(jax.tree.structure(gradients), cotangents)
        swapped = swapped._replace(directions=(*swapped.directions, direction))

    wanted: Any
    if index is None:
        wanted, swapped = linear.cotangent, swapped._replace(cotangent=None)
    else:
        wanted = linear.directions[index]
        if inputs.saved is None:
            problem = replace(problem, gradients=_fields(wanted))
    results = iter(jax.tree.leaves(restrict(bind(problem, swapped), wanted)))
    return [next(results) if ad.is_undefined_primal(x) else None for x in arguments]


def _drop_unused(used: list[bool], *context: Any) -> tuple[list[bool], JaxprEqn | None]:
    """Spares the kernel the residual and the statistics when nothing reads them."""
    equation: JaxprEqn = context[-1]  # JAX 0.12 passes another argument before it.
    problem = equation.params["problem"]
    if not any(used):
        return [False] * len(equation.invars), None
    # While a backward pass awaits the statistics, both must keep choosing from the same problem.
    if not any(used[1 + problem.return_residual :]):
        residual = problem.return_residual and used[1]
        plain = replace(
            problem, return_residual=residual, return_statistics=False, gradients=frozenset()
        )
        equation = equation.replace(
            outvars=equation.outvars[: 1 + residual], params={**equation.params, "problem": plain}
        )
    return [True] * len(equation.invars), equation


def _nonzero(tree: PyTreeDef, tangents: Sequence[Any]) -> Any:
    return tree.unflatten(
        None if isinstance(x, ad.Zero) or x.dtype == jax.dtypes.float0 else x for x in tangents
    )


def _zero(array: Any) -> ad.Zero:
    return ad.Zero(jax.typeof(array).to_tangent_aval())


def _fields(direction: Operands) -> frozenset[str]:
    """The gradients that transposing `direction` takes: always `qkv`, which is never None."""
    return frozenset(name for name, value in direction._asdict().items() if value is not None)


def _with_output(cotangent: Result, like: Result) -> Result:
    if cotangent.output is not None:
        return cotangent
    return cotangent._replace(output=jnp.zeros_like(like.output))


def _without(directions: tuple[Operands, ...], index: int) -> tuple[Operands, ...]:
    return directions[:index] + directions[index + 1 :]
