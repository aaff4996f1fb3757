"""One set of transformation rules above all backends."""

from rlx_jax.backends import reference
from rlx_jax.problem import Operands, Problem, Result


def attend(problem: Problem, operands: Operands) -> Result:
    return reference.forward(problem, operands)
