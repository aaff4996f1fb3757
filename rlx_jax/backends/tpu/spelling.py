"""Runs the shared maths in only those operations that JAX's own TPU kernels use.

Lowering accepts more than each chip's compiler may, and those kernels are known to compile.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.core import Literal

from rlx_jax.core.softmax import LOG2_E


def _signed(bits: Array) -> Array:
    """Keeps the order."""
    return (bits ^ np.uint32(2**31)).astype(jnp.int32)


# By the primitive, and the kind of vector that it is applied to.
_SPELLINGS: dict[tuple[str, str], Callable[..., Array]] = {
    ("exp2", "f"): lambda x: jnp.exp(x * (1 / LOG2_E)),
    ("log2", "f"): lambda x: jnp.log(x) * LOG2_E,
    ("max", "i"): lambda a, b: jnp.where(a > b, a, b),
    ("min", "i"): lambda a, b: jnp.where(a < b, a, b),
    ("abs", "i"): lambda x: jnp.where(x < 0, 0 - x, x),
    ("gt", "u"): lambda a, b: _signed(a) > _signed(b),
}


def respelt[Arrays](function: Callable[..., Arrays], *arguments: Any) -> Arrays:
    """`function(*arguments)`, for a function that touches no ref."""
    traced, shapes = jax.make_jaxpr(lambda: function(*arguments), return_shape=True)()
    return jax.tree.unflatten(jax.tree.structure(shapes), _evaluate(traced, ()))


def _evaluate(closed: Any, arguments: Sequence[Any]) -> list[Any]:
    jaxpr = closed.jaxpr
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*closed.consts, *arguments], strict=True))

    def read(variable: Any) -> Any:
        return variable.val if isinstance(variable, Literal) else values[variable]

    for equation in jaxpr.eqns:
        primitive, inputs = equation.primitive, list(map(read, equation.invars))
        kind = next((x.aval.dtype.kind for x in equation.invars if x.aval.shape), "")
        if primitive.name == "jit":
            results = _evaluate(equation.params["jaxpr"], inputs)
        elif spelling := _SPELLINGS.get((primitive.name, kind)):
            results = [spelling(*inputs)]
        else:
            results = jax.tree.leaves(primitive.bind(*inputs, **equation.params))
        values.update(zip(equation.outvars, results, strict=True))
    return list(map(read, jaxpr.outvars))
