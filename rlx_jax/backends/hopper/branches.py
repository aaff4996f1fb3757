"""`lax.cond` and `pl.when` for kernels, which lower faster than those do.

They cast their condition to an integer, and Mosaic GPU starts `ptxas` to ask for its version at
each cast of a boolean. A `select` gives the same code.
"""

from collections.abc import Callable
from typing import Any

from jax import lax

from rlx_jax.core.integers import select


def cond(condition: Any, if_true: Callable, if_false: Callable, *operands: Any) -> Any:
    """`if_false` is lowered twice, so it should be the shorter one."""
    if isinstance(condition, bool):
        return (if_true if condition else if_false)(*operands)
    return lax.switch(select(condition, 1, 0), (if_false, if_true), *operands)


def either(condition: Any, if_true: Callable[[], None], if_false: Callable[[], None]) -> None:
    """`cond` with no results. A first branch that is never taken is the one lowered twice."""
    lax.switch(select(condition, 2, 1), (lambda: None, if_false, if_true))


def when(condition: Any) -> Callable[[Callable[[], None]], None]:
    return lambda action: cond(condition, action, lambda: None)
