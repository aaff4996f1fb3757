"""Rewrites the attention calls of a jaxpr to read the array that Q, K and V were cut from."""

import math
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

import jax
from jax import Array
from jax.extend.core import Jaxpr, JaxprEqn, Literal, Var, jaxprs_in_params, primitives

from rlx_jax.fuse import views
from rlx_jax.fuse.views import View
from rlx_jax.layout import Geometry
from rlx_jax.layout.geometry import reordered
from rlx_jax.problem import Problem, Result
from rlx_jax.transforms.primitives import backward_p, bind, forward_p, tangent_p
from rlx_jax.transforms.shards import with_packed_shape

# A variable as a view of each array that it was cut from, the earliest first.
type Parents = dict[Var, View]

_ATTENTION = (forward_p, backward_p, tangent_p)
# The parameters of `jit` and `checkpoint` that may have an entry for each input.
_PER_INPUT = ("in_shardings", "in_layouts", "donated_invars", "prevent_cse")


class Site(NamedTuple):
    """One attention pass in the program."""

    equation: JaxprEqn
    path: tuple[str, ...]
    obstacle: str | None


@dataclass
class Rewriter:
    """Collects in `sites` what it finds. Leaves alone the differentiated passes of `excluded`."""

    excluded: Collection[Geometry] = ()
    sites: list[Site] = field(default_factory=list)

    def rewrite(self, jaxpr: Jaxpr, known: dict[Var, Parents], path: tuple[str, ...]) -> Jaxpr:
        """Adds the views of `jaxpr` to `known`. The result may read any parent named there."""
        equations: list[JaxprEqn] = []
        for equation in jaxpr.eqns:
            if equation.primitive in _ATTENTION:
                equations += self._attention(equation, known, path)
            elif _is_plain_call(equation):
                equations.append(self._call(equation, known, path))
            else:
                _follow(equation, known)
                equations.append(self._enclosing(equation, path))
        return jaxpr if equations == jaxpr.eqns else jaxpr.replace(eqns=equations)

    def _attention(
        self, equation: JaxprEqn, known: dict[Var, Parents], path: tuple[str, ...]
    ) -> list[JaxprEqn]:
        problem = equation.params["problem"]
        if problem.geometry.packed:
            return [equation]
        found = _packed_parent(equation, known)
        if problem.gradients and problem.geometry in self.excluded and isinstance(found, Var):
            found = "it is already differentiated; apply grad outside fuse_packed_qkv"
        self.sites.append(Site(equation, path, None if isinstance(found, Var) else found))
        return _reading(found, equation) if isinstance(found, Var) else [equation]

    def _call(
        self, equation: JaxprEqn, known: dict[Var, Parents], path: tuple[str, ...]
    ) -> JaxprEqn:
        """Views pass into the call and out of it, and parents that it needs become its inputs."""
        body = equation.params["jaxpr"]
        arguments = [_parents(atom, known) for atom in equation.invars]
        inner = dict(zip(body.invars, arguments, strict=True))
        outer = {parent for parents in arguments for parent in parents}
        rewritten = self.rewrite(body, inner, (*path, _name(equation)))
        for result, atom in zip(equation.outvars, body.outvars, strict=True):
            known[result] = {x: view for x, view in _parents(atom, inner).items() if x in outer}
        if rewritten is body:
            return equation
        read = (atom for x in rewritten.eqns for atom in x.invars if isinstance(atom, Var))
        needed = [parent for parent in dict.fromkeys(read) if parent in outer]
        params = equation.params | {"jaxpr": rewritten.replace(invars=[*body.invars, *needed])}
        for name in _PER_INPUT:
            if needed and isinstance(entries := params.get(name), tuple):
                entry = {"donated_invars": False, "prevent_cse": True}.get(name, entries[0])
                params[name] = entries + (entry,) * len(needed)
        return equation.replace(invars=[*equation.invars, *needed], params=params)

    def _enclosing(self, equation: JaxprEqn, path: tuple[str, ...]) -> JaxprEqn:
        """Rewrites the bodies of loops, branches and the like, each on its own."""

        def visit(value: Any) -> Any:
            if isinstance(value, Jaxpr):
                return self.rewrite(value, {}, (*path, _name(equation)))
            return tuple(map(visit, value)) if type(value) is tuple else value

        if not any(map(_attends, jaxprs_in_params(equation.params))):
            return equation
        return equation.replace(params={name: visit(x) for name, x in equation.params.items()})


def _attends(jaxpr: Jaxpr) -> bool:
    return any(
        x.primitive in _ATTENTION or any(map(_attends, jaxprs_in_params(x.params)))
        for x in jaxpr.eqns
    )


def _name(equation: JaxprEqn) -> str:
    if equation.primitive is primitives.remat_p:
        return "checkpoint"
    return equation.params.get("name", equation.primitive.name)


def _is_plain_call(equation: JaxprEqn) -> bool:
    """Whether it is a `checkpoint`, or a `jit` that asks for no sharding or layout."""
    if equation.primitive is not primitives.jit_p:
        return equation.primitive is primitives.remat_p
    params = equation.params
    shardings = (*params["in_shardings"], *params["out_shardings"])
    layouts = (*params["in_layouts"], *params["out_layouts"])
    return not any(isinstance(x, jax.sharding.Sharding) for x in shardings) and not any(layouts)


def _parents(atom: Var | Literal, known: dict[Var, Parents]) -> Parents:
    """Every array that `atom` is a view of, itself included."""
    aval = atom.aval
    if isinstance(atom, Literal) or not isinstance(aval, jax.core.ShapedArray):
        return {}
    if any(map(jax.export.is_symbolic_dim, aval.shape)):
        return {}
    return known.get(atom, {}) | {atom: View.whole(aval.shape)}


def _follow(equation: JaxprEqn, known: dict[Var, Parents]) -> None:
    if equation.primitive.name in views.PRIMITIVES:
        for parent, view in _parents(equation.invars[0], known).items():
            for result, cut in zip(equation.outvars, views.through(equation, view), strict=False):
                if cut is not None:
                    known.setdefault(result, {})[parent] = cut


def _packed_parent(equation: JaxprEqn, known: dict[Var, Parents]) -> Var | str:
    """The array that holds this call's Q, K and V as `packed_attention` reads them, or why not."""
    problem = equation.params["problem"]
    inputs = equation.params["tree"].unflatten(equation.invars)
    if inputs.directions:
        return "it is a forward-mode or higher derivative"
    query, key, value = (_parents(atom, known) for atom in inputs.operands.qkv)
    shared = [parent for parent in query if parent in key and parent in value]
    if not shared:
        return "query, key and value are not plain slices of one array"
    size, expected = _packed_views(problem.geometry)
    for parent in shared:
        aval: Any = parent.aval
        if aval.size == size and [query[parent], key[parent], value[parent]] == expected:
            return parent if _keeps_sharding(aval, problem) else "its sharding would be lost"
    return "the array is not all query heads, then key heads, then value heads at each position"


def _keeps_sharding(parent: Any, problem: Problem) -> bool:
    """A packed array can be sharded over the batch, and over the heads of `[B,S,3,H,D]`."""
    mesh, sizes = parent.sharding.mesh, problem.geometry
    sharded = {axis for axis, names in enumerate(parent.sharding.spec) if names}
    if problem.gradients:  # Its three gradients would be cut from merged heads.
        return sharded <= {0} and not (mesh.auto_axes and mesh.size > 1)
    in_thirds = parent.shape[1:] == (sizes.query_length, 3, sizes.num_heads, sizes.head_dim)
    return sharded <= ({0, 3} if in_thirds else {0})


def _packed_views(geometry: Geometry) -> tuple[int, list[View]]:
    """The size of a packed array with the query's length and head size, and Q, K and V in it."""
    packed = replace(geometry, packed=True, layout="BSHD")
    whole = View.whole(packed.query.stored_shape)
    order = ["BSHD".index(axis) for axis in geometry.layout]
    parts = (packed.query, packed.key, packed.value)
    cuts = [whole.sliced(2, part.first_head, part.heads).transposed(order) for part in parts]
    return math.prod(whole.shape), cuts


def _reading(parent: Var, equation: JaxprEqn) -> list[JaxprEqn]:
    """Equations with the outputs of `equation` that take its Q, K and V from `parent`."""
    problem, tree = equation.params["problem"], equation.params["tree"]
    packed = replace(problem.geometry, packed=True, layout="BSHD")
    reorder = partial(reordered, problem.geometry.layout)

    def with_output_reordered(result: Result | None) -> Result | None:
        if result is None:
            return None
        output, remainder = jax.tree.map(reorder, (result.output, result.remainder))
        return result._replace(output=output, remainder=remainder)

    def attend(qkv: Array, *arrays: Array) -> list[Array]:
        inputs = tree.unflatten(arrays)
        inputs = inputs._replace(
            operands=inputs.operands._replace(qkv=(qkv,)),
            saved=with_output_reordered(inputs.saved),
            cotangent=with_output_reordered(inputs.cotangent),
        )
        mesh = jax.typeof(qkv).sharding.mesh
        thirds = mesh.size > 1 and not mesh.are_all_axes_manual
        result = with_packed_shape(bind, replace(problem, geometry=packed), inputs, thirds=thirds)
        if inputs.cotangent is None:
            return jax.tree.leaves(with_output_reordered(result))
        stored = [result.qkv[0].reshape(packed.query.stored_shape)]
        parts = (part.read(stored) for part in (packed.query, packed.key, packed.value))
        return jax.tree.leaves(result._replace(qkv=tuple(map(reorder, parts))))

    arguments = [parent, *equation.invars]
    with equation.ctx.manager:
        traced = jax.make_jaxpr(attend)(*(atom.aval for atom in arguments))
    return list(_spliced(traced, arguments, equation))


def _spliced(jaxpr: Jaxpr, arguments: list[Any], original: JaxprEqn) -> Iterator[JaxprEqn]:
    names = dict(zip([*jaxpr.invars, *jaxpr.outvars], [*arguments, *original.outvars], strict=True))
    for equation in jaxpr.eqns:
        yield equation.replace(
            invars=[names.get(atom, atom) for atom in equation.invars],
            outvars=[names.get(atom, atom) for atom in equation.outvars],
            source_info=original.source_info,
        )
