"""Counts the matmul FLOPs and the bytes that the TPU kernels' grids visit, beside splash's.

Needs no TPU. Both libraries are traced, and their index maps and the conditions around their
matmuls are evaluated at every grid point. What XLA does around the kernels is not counted.
"""

import argparse
import dataclasses
import math
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Literal, subjaxprs
from tabulate import tabulate

from benchmarks.contenders import OURS, pass_function
from benchmarks.inputs import make_inputs
from benchmarks.workloads import CONFIGS, ConfigError, Pass, Workload, load_workloads
from rlx_jax.devices import Device
from rlx_jax.transforms import passes

# The primitives that wrap a jaxpr, and the parameter that holds it.
_CALLS = {"jit": "jaxpr", "custom_vmap_call": "call"} | dict.fromkeys(
    ("custom_jvp_call", "custom_vjp_call", "closed_call"), "call_jaxpr"
)


@dataclasses.dataclass
class Work:
    flops: int = 0
    bytes: int = 0
    # Of each kernel call: its `pallas_call` equation, and the copies of each block it makes.
    launches: list[tuple[Any, list[int]]] = dataclasses.field(default_factory=list)


def count(function: Callable, *arguments: Any, device: str = "TPU v5e") -> Work:
    """Floats may be `jax.ShapeDtypeStruct`s: only integers and booleans are evaluated."""
    known = [x if hasattr(x, "__array__") else None for x in jax.tree.leaves(arguments)]
    counter = _Counter(Device.describe(device), Work())
    counter.evaluate(jax.make_jaxpr(function)(*arguments), known)
    return counter.work


@dataclasses.dataclass
class _Counter:
    """Evaluates the integers of a jaxpr. In a kernel, a scalar has one value a grid point."""

    device: Device
    work: Work
    grid: Sequence[int] = ()
    coordinates: Any = None  # [axes, grid points]
    runs: Any = None  # [grid points]: whether the code at hand runs.

    def evaluate(self, closed: Any, arguments: Sequence[Any]) -> list[Any]:
        """None stands for a value that is not known."""
        jaxpr = getattr(closed, "jaxpr", closed)
        values = dict(zip(jaxpr.invars, arguments, strict=True))
        values |= zip(jaxpr.constvars, getattr(closed, "consts", ()), strict=True)

        def read(variable: Any) -> Any:
            return variable.val if isinstance(variable, Literal) else values.get(variable)

        for equation in jaxpr.eqns:
            results = self._apply(equation, list(map(read, equation.invars)))
            values |= zip(equation.outvars, results or (), strict=False)
        return list(map(read, jaxpr.outvars))

    def _apply(self, equation: Any, inputs: list[Any]) -> list[Any] | None:
        name, parameters = equation.primitive.name, equation.params
        types = [variable.aval for variable in equation.invars]
        if name == "pallas_call":
            self._launch(equation, inputs)
        elif name.startswith("rlx_attention"):  # Which is replaced by kernels only when lowered.
            problem, tree = parameters["problem"], parameters["tree"]
            compute = jax.make_jaxpr(lambda x: passes.compute(self.device, problem, x))
            self.evaluate(compute(tree.unflatten(types)), inputs)
        elif name == "scan" and (self.grid or any(x is None for x in inputs)):
            inner = parameters["jaxpr"].in_avals
            for index in range(parameters["length"]):
                triples = zip(inputs, types, inner, strict=True)
                sliced = [
                    x[index] if x is not None and a.ndim > b.ndim else x for x, a, b in triples
                ]
                self.evaluate(parameters["jaxpr"], sliced)
        elif name == "cond":
            for index, branch in enumerate(parameters["branches"]):
                runs = self.runs & (np.asarray(inputs[0]) == index)
                dataclasses.replace(self, runs=runs).evaluate(branch, inputs[1:])
        elif name in _CALLS:
            return self.evaluate(parameters[_CALLS[name]], inputs)
        elif name == "dot_general" and self.grid:
            (contracted, _), _ = parameters["dimension_numbers"]
            depth = math.prod(types[0].shape[axis] for axis in contracted)
            self.work.flops += 2 * depth * equation.outvars[0].aval.size * int(self.runs.sum())
        else:
            return self._bind(equation, inputs)
        return None

    def _bind(self, equation: Any, inputs: list[Any]) -> list[Any] | None:
        name, parameters = equation.primitive.name, equation.params
        types = [variable.aval for variable in equation.outvars]
        is_float = any(jnp.issubdtype(each.dtype, jnp.floating) for each in types)
        if is_float or any(x is None for x in inputs) or (self.grid and any(x.ndim for x in types)):
            return None
        if name == "program_id":
            return [self.coordinates[parameters["axis"]]]
        if name == "num_programs":
            return [np.int32(self.grid[parameters["axis"]])]
        if name == "get":
            (indexer,) = parameters["tree"].unflatten(inputs[1:])
            return [np.asarray(inputs[0])[tuple(map(np.asarray, indexer.indices))]]
        if self.grid:
            pairs = zip(inputs, equation.invars, strict=True)
            inputs = [
                np.broadcast_to(np.asarray(x, v.aval.dtype), self.runs.shape) for x, v in pairs
            ]
        results = equation.primitive.bind(*inputs, **parameters)
        return results if equation.primitive.multiple_results else [results]

    def _launch(self, equation: Any, inputs: list[Any]) -> None:
        mapping, kernel = equation.params["grid_mapping"], equation.params["jaxpr"]
        remaining = iter(inputs)
        grid = [size if isinstance(size, int) else int(next(remaining)) for size in mapping.grid]
        scalars = [next(remaining) for _ in range(mapping.num_index_operands)]
        points = np.indices(grid, np.int32).reshape(len(grid), -1)
        own = [axis for axis in range(len(grid)) if axis not in mapping.vmapped_dims]
        runs = np.ones(points.shape[1], bool)
        inside = _Counter(self.device, self.work, [grid[axis] for axis in own], points[own], runs)
        inside.evaluate(kernel, scalars + [None] * (len(kernel.invars) - len(scalars)))
        copies = []
        for block in mapping.block_mappings:
            axes = inside.evaluate(block.index_map_jaxpr, [*points, *scalars])
            index = np.stack([np.broadcast_to(axis, runs.shape) for axis in axes], 1)
            # The pipeline copies a block only when its index changes, and only what exists of it.
            index = index[np.diff(index, axis=0, prepend=-1).any(1)].astype(np.int64)
            sizes = np.array([getattr(size, "block_size", 1) for size in block.block_shape])
            array = block.array_aval
            elements = np.minimum(sizes, array.shape - index * sizes).prod(1).sum()
            self.work.bytes += int(elements) * array.dtype.itemsize
            copies.append(len(index))
        self.work.launches.append((equation, copies))


def workload_work(
    workload: Workload, pass_name: Pass, device: str, contender: str = OURS, **options: Any
) -> Work:
    def integers() -> Any:
        return jax.tree.map(lambda x: x if x.dtype.kind in "ib" else None, make_inputs(workload))

    shapes = jax.eval_shape(lambda: make_inputs(workload))
    inputs = jax.tree.map(lambda shape, x: shape if x is None else x, shapes, jax.jit(integers)())
    return count(pass_function(workload, pass_name, contender, **options), inputs, device=device)


def compare(workload: Workload, pass_name: Pass, device: str) -> tuple[Work, Work | None]:
    """Ours, and splash's least of each count over its two backward passes, in our blocks."""
    ours = workload_work(workload, pass_name, device)
    first, last = ours.launches[0][0], ours.launches[-1][0]
    blocks = {"forward": score_block(first), "backward": score_block(last)}
    try:
        theirs = [
            workload_work(workload, pass_name, device, "splash", fused=fused, **blocks)
            for fused in ((True, False) if pass_name == "train" else (True,))
        ]
    except NotImplementedError:
        return ours, None
    return ours, Work(min(work.flops for work in theirs), min(work.bytes for work in theirs))


def score_block(launch: Any) -> tuple[int, ...]:
    """Its queries and keys, from the result of its first matmul."""

    def matmuls(jaxpr: Any) -> Iterator[Any]:
        yield from (each for each in jaxpr.eqns if each.primitive.name == "dot_general")
        for inner in subjaxprs(jaxpr):
            yield from matmuls(inner)

    return next(matmuls(launch.params["jaxpr"])).outvars[0].aval.shape


def main(command: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--config", type=Path, default=CONFIGS / "accelerator.toml")
    parser.add_argument("--device", default="TPU v5e", help="default: %(default)s")
    arguments = parser.parse_args(command)
    if not arguments.device.lower().startswith("tpu"):
        parser.error(f"--device must name a TPU, such as 'TPU v5e', got {arguments.device!r}")
    try:
        groups = load_workloads(arguments.config)
    except ConfigError as error:
        parser.error(str(error))
    rows = []
    for name, workload in (item for group in groups.values() for item in group.items()):
        for pass_name in workload.passes:
            both = compare(workload, pass_name, arguments.device)
            flops = (work and work.flops / 1e9 for work in both)
            rows.append([name, pass_name, *flops, *(work and work.bytes / 1e6 for work in both)])
    headers = ["workload", "pass", "GFLOP", "splash", "MB", "splash"]
    print(tabulate(rows, headers, "github", floatfmt=".1f", missingval="-"))


if __name__ == "__main__":
    main()
