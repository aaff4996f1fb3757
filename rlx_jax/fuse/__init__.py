"""A function transform that makes attention read a hand-sliced QKV projection in place."""

import copy
import functools
import operator
from collections.abc import Callable
from dataclasses import dataclass
from types import MethodType
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend.core import Jaxpr, jaxpr_as_fun
from jax.interpreters import partial_eval
from jax.tree_util import PyTreeDef

from rlx_jax.fuse.rewrite import Rewriter, Site
from rlx_jax.layout import Geometry
from rlx_jax.transforms.primitives import backward_p, forward_p

__all__ = ["Finding", "Fused", "fuse_packed_qkv"]


def fuse_packed_qkv[**Arguments, Output](
    fn: Callable[Arguments, Output],
) -> "Fused[Arguments, Output]":
    """Makes each attention call in `fn` whose Q, K and V are slices of one array read that array.

    The array must be stored as `packed_attention` takes it. Other calls are left alone, so the
    result never changes; `fuse_packed_qkv(fn).report(*arguments)` says which are which.

    `fn` is compiled as by `jax.jit`, with every argument that is not an array static.
    """
    if not callable(fn):
        raise TypeError(f"fuse_packed_qkv takes a function, got {type(fn).__name__}")
    return Fused(fn)


@dataclass(frozen=True)
class Finding:
    """What became of one attention call. Print it for a summary."""

    path: tuple[str, ...]  # The functions, loops and branches around it, outermost first.
    geometry: Geometry
    obstacle: str | None  # Why it was left alone.

    @property
    def fused(self) -> bool:
        return self.obstacle is None

    def __str__(self) -> str:
        query = f"{self.geometry.dtype}{list(self.geometry.query.stored_shape)}"
        outcome = "fused" if self.fused else f"left alone: {self.obstacle}"
        return f"{'/'.join(self.path)}, query {query}: {outcome}"


class Fused[**Arguments, Output]:
    """What `fuse_packed_qkv` returns."""

    def __init__(self, function: Callable[Arguments, Output]) -> None:
        functools.update_wrapper(self, function, updated=())
        # A module is read anew at each call, or training it would leave its old parameters here.
        owner = function.__self__ if isinstance(function, MethodType) else function
        self._bound: tuple[Any, ...] = () if jax.tree_util.all_leaves([owner]) else (owner,)
        self._function: Callable[..., Output] = function
        if self._bound:
            self._function = getattr(function, "__func__", operator.call)
        self._compiled = jax.jit(functools.partial(_run, self._function), static_argnums=0)

    def __call__(self, *args: Arguments.args, **kwargs: Arguments.kwargs) -> Output:
        return self._compiled(*_Static.split((self._bound + args, kwargs)))

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        if instance is None:
            return self
        method = copy.copy(self)
        method._bound = (*self._bound, instance)
        return method

    def report(self, *args: Any, **kwargs: Any) -> list[Finding]:
        """A finding for each call on separate Q, K and V. Arrays may be `ShapeDtypeStruct`s."""
        jaxpr, _ = _trace(self._function, *_Static.split((self._bound + args, kwargs)))
        name = getattr(self, "__name__", "function")
        # The innermost function is `dot_product_attention` itself.
        return [
            Finding((name, *path[:-1]), equation.params["problem"].geometry, obstacle)
            for equation, path, obstacle in _fuse(jaxpr)[1]
            if equation.primitive is forward_p
        ]


class _Static(NamedTuple):
    """A pytree without its arrays."""

    tree: PyTreeDef
    leaves: tuple[tuple[type, Any] | None, ...]  # With their types, since 1 == 1.0 == True.

    @classmethod
    def split(cls, pytree: Any) -> tuple["_Static", list[Any]]:
        leaves, tree = jax.tree.flatten(pytree)
        static = tuple(None if isinstance(x, _ARRAYS) else (type(x), x) for x in leaves)
        return cls(tree, static), [x for x in leaves if isinstance(x, _ARRAYS)]

    def join(self, arrays: list[Any]) -> Any:
        remaining = iter(arrays)
        return self.tree.unflatten(x[1] if x else next(remaining) for x in self.leaves)


_ARRAYS = (jax.Array, np.ndarray, np.generic, jax.ShapeDtypeStruct)


def _run(function: Callable, static: _Static, arrays: list[Any]) -> Any:
    jaxpr, outputs = _trace(function, static, arrays)
    return outputs.unflatten(jaxpr_as_fun(_fuse(jaxpr)[0])(*arrays))


def _trace(function: Callable, static: _Static, arrays: list[Any]) -> tuple[Jaxpr, PyTreeDef]:
    def flat(*arrays: Any) -> Any:
        args, kwargs = static.join(list(arrays))
        before = jax.tree.leaves((args, kwargs))
        outputs = function(*args, **kwargs)
        after = jax.tree.leaves((args, kwargs))
        if len(before) != len(after) or any(map(operator.is_not, before, after)):
            raise ValueError(
                "the function changes one of its arguments, such as a module's random state or "
                "cache, and under fuse_packed_qkv that change would be lost; return the new state"
            )
        return outputs

    jaxpr, shapes = jax.make_jaxpr(flat, return_shape=True)(*arrays)
    return jaxpr, jax.tree.structure(shapes)


def _fuse(jaxpr: Jaxpr) -> tuple[Jaxpr, list[Site]]:
    rewriter = Rewriter()
    rewritten = rewriter.rewrite(jaxpr, {}, ())
    if excluded := _unpaired(rewriter.sites):
        rewriter = Rewriter(excluded)
        rewritten = rewriter.rewrite(jaxpr, {}, ())
    # Drops the slices that nothing else reads.
    pruned, _ = partial_eval.dce_jaxpr(rewritten, [True] * len(jaxpr.outvars), instantiate=True)
    return pruned, rewriter.sites


def _unpaired(sites: list[Site]) -> set[Geometry]:
    """The sizes at which a forward pass and its backward pass might not both be rewritten.

    The two must choose the same backend, since the statistics that they share are private to it.
    """
    passes: dict[Geometry, list[Site]] = {}
    for site in sites:
        if (problem := site.equation.params["problem"]).gradients:
            passes.setdefault(problem.geometry, []).append(site)
    return {
        geometry
        for geometry, group in passes.items()
        if any(site.obstacle for site in group)
        or {site.equation.primitive for site in group} != {forward_p, backward_p}
    }
