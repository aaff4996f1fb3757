"""Follows which elements of which arrays a variable of a jaxpr holds."""

from __future__ import annotations

import math
from collections.abc import Sequence
from itertools import accumulate
from typing import Any, NamedTuple

from jax.extend.core import JaxprEqn

# They only select and rearrange the elements of their one input.
PRIMITIVES = frozenset(
    {"slice", "split", "unstack", "transpose", "squeeze", "reshape", "broadcast_in_dim", "copy"}
)


class View(NamedTuple):
    """Element `index` is element `offset + sum(index * strides)` of a flattened parent."""

    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # 0 on axes of size 1, so that equal views compare equal.

    @classmethod
    def whole(cls, shape: Sequence[int]) -> View:
        strides = (0 if n == 1 else math.prod(shape[axis + 1 :]) for axis, n in enumerate(shape))
        return cls(0, tuple(shape), tuple(strides))

    def sliced(self, axis: int, start: int, size: int, step: int = 1) -> View:
        shape, strides = list(self.shape), list(self.strides)
        shape[axis], strides[axis] = size, 0 if size == 1 else strides[axis] * step
        return View(self.offset + start * self.strides[axis], tuple(shape), tuple(strides))

    def transposed(self, order: Sequence[int]) -> View:
        shape, strides = (tuple(x[axis] for axis in order) for x in (self.shape, self.strides))
        return View(self.offset, shape, strides)

    def reshaped(self, shape: Sequence[int]) -> View | None:
        """None if no strides describe the result."""
        runs: list[tuple[int, int]] = []  # Of evenly spaced elements: their count and stride.
        for size, stride in zip(self.shape, self.strides, strict=True):
            if runs and runs[-1][1] == size * stride:
                runs[-1] = (runs[-1][0] * size, stride)
            elif size > 1:
                runs.append((size, stride))
        strides: list[int] = []
        for size in reversed(shape):
            count, stride = runs.pop() if size > 1 else (1, 0)
            if count % size:
                return None
            if count > size:
                runs.append((count // size, stride * size))
            strides.insert(0, stride)
        return View(self.offset, tuple(shape), tuple(strides))


def through(equation: JaxprEqn, view: View) -> Sequence[View | None]:
    """The views that `equation` gives from that of its input, where there are any."""
    params = equation.params
    outputs: Sequence[Any] = equation.outvars
    shapes = [output.aval.shape for output in outputs]
    if any(0 in shape for shape in shapes):
        return []
    match equation.primitive.name:
        case "slice":
            steps = params["strides"] or [1] * len(view.shape)
            for axis, cut in enumerate(zip(params["start_indices"], *shapes, steps, strict=True)):
                view = view.sliced(axis, *cut)
            return [view]
        case "split":
            starts = accumulate(params["sizes"], initial=0)
            cuts = zip(starts, params["sizes"], strict=False)
            return [view.sliced(params["axis"], *cut) for cut in cuts]
        case "unstack":
            return [view.sliced(params["axis"], i, 1).reshaped(x) for i, x in enumerate(shapes)]
        case "transpose":
            return [view.transposed(params["permutation"])]
        case "squeeze" | "reshape" | "broadcast_in_dim" | "copy" if _keeps_order(equation):
            return [view.reshaped(*shapes)]
    return []


def _keeps_order(equation: JaxprEqn) -> bool:
    source: Any = equation.invars[0].aval
    result: Any = equation.outvars[0].aval
    if equation.primitive.name == "reshape":
        return equation.params["dimensions"] is None
    axes = list(equation.params.get("broadcast_dimensions", ()))
    return source.size == result.size and axes == sorted(axes)
