"""How a call divides among devices. Batch rows and heads are independent; nothing else is."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import jax
from jax import lax

from rlx_jax.layout import Layout
from rlx_jax.problem import Operands, Problem, Result
from rlx_jax.transforms.primitives import Inputs

type MeshAxes = tuple[Hashable, ...]
type Compute = Callable[[Problem, Inputs], Any]


def label(problem: Problem, operands: Operands, arrays: Any) -> Any:
    """A letter for each axis of each array in any tree of `Operands` and `Result`s.

    B is the batch, H the query heads, K the key heads, and a dot is an axis that stays whole.
    """

    def of_array(path: Sequence[Any], array: Any) -> str:
        paged = operands.page_table is not None
        return _letters(problem, paged, path, array.shape).ljust(array.ndim, ".")

    def of_group(group: Operands | Result) -> Any:
        return jax.tree.map_with_path(of_array, group)

    return jax.tree.map(of_group, arrays, is_leaf=lambda x: isinstance(x, Operands | Result))


def _letters(problem: Problem, paged: bool, path: Sequence[Any], shape: tuple[int, ...]) -> str:
    geometry = problem.geometry
    query = "B.H" if geometry.layout == "BSHD" else "BH"
    match name := path[0].name:
        case "qkv" if geometry.packed:
            # A run of the heads of `[B,S,H+2*Hkv,D]` would hold queries without their keys.
            return "B..H" if len(shape) == 5 else "B"
        case "qkv" if path[1].idx and paged:
            return "..K"
        case "qkv" if path[1].idx:
            return query.replace("H", "K")
        case "qkv" | "output" | "remainder":
            return query
        case "bias" | "mask":
            rows: Layout = getattr(problem, f"{name}_rows")
            return ("B" if rows.flat_strides[-1] else ".") + ("H" if shape[1] > 1 else ".")
        case "residual":
            return "B.H"
        case "sinks" | "alibi_slopes" | "dropout_seeds" | "statistics":
            return "BH"
    return "B"


class Split(NamedTuple):
    """The mesh axes that divide a call, slowest first."""

    sizes: Mapping[Hashable, int]
    batch: MeshAxes = ()
    key_heads: MeshAxes = ()
    group: MeshAxes = ()  # These divide the query heads further, but not the key heads.

    @classmethod
    def following(
        cls,
        problem: Problem,
        sizes: Mapping[Hashable, int],
        arrays: Iterable[tuple[str, Sequence[MeshAxes]]],
    ) -> Split:
        """Keeps what it can of how `arrays`, each its letters and their mesh axes, are sharded."""
        roles: dict[Hashable, str] = {}
        for letters, spec in arrays:
            for letter, axes in zip(letters, spec, strict=True):
                roles |= {axis: letter for axis in axes if letter != "." and axis not in roles}

        def dividing(size: int, letters: str) -> MeshAxes:
            axes = tuple(axis for axis, role in roles.items() if role in letters)
            while size % cls(sizes).count(axes):
                axes = axes[:-1]
            return axes

        geometry = problem.geometry
        # Under `vmap` a shared bias or mask repeats, and a shard must hold whole periods of it.
        periods = (rows.flat_shape[-1] for rows in (problem.bias_rows, problem.mask_rows) if rows)
        batch = dividing(math.gcd(geometry.batch, *periods), "B")
        key_heads = dividing(geometry.num_kv_heads, "HK")
        return cls(sizes, batch, key_heads, dividing(geometry.num_heads, "HK")[len(key_heads) :])

    def count(self, axes: MeshAxes) -> int:
        """The number of shards along `axes`."""
        return math.prod(self.sizes[axis] for axis in axes)

    def axes(self, letters: str) -> list[MeshAxes]:
        known = {"B": self.batch, "H": self.key_heads + self.group, "K": self.key_heads}
        return [known.get(letter, ()) for letter in letters]

    def spec(self, letters: str) -> jax.P:
        return jax.P(*(axes or None for axes in self.axes(letters)))

    def sharers(self, letters: str) -> MeshAxes:
        """The mesh axes along which shards read one array, and so each add to its gradient."""
        own = sum(self.axes(letters), ())
        return tuple(axis for axis in self.batch + self.key_heads + self.group if axis not in own)

    def local(self, problem: Problem) -> Problem:
        """One shard of `problem`. Key heads count once for each shard that reads them."""
        geometry = problem.geometry
        batch_shards, head_shards = map(self.count, self.axes("BH"))

        def rows(whole: Layout | None) -> Layout | None:
            if whole is None:
                return None
            *fast, slowest = whole.flat_shape
            shape = (*fast, slowest // batch_shards)
            return Layout(shape if fast else shape[0], whole.strides)

        smaller = replace(
            geometry,
            batch=geometry.batch // batch_shards,
            num_heads=geometry.num_heads // head_shards,
            num_kv_heads=math.lcm(geometry.num_kv_heads, head_shards) // head_shards,
        )
        return replace(
            problem,
            geometry=smaller,
            bias_rows=rows(problem.bias_rows),
            mask_rows=rows(problem.mask_rows),
        )

    def compute(self, compute: Compute, problem: Problem, letters: Any, shard: Inputs) -> Any:
        """This device's share of `compute(problem, inputs)`, whose outputs have `letters`."""
        held = problem.geometry.num_kv_heads // self.count(self.key_heads)
        sharers, local = self.count(self.group), self.local(problem)
        if 1 in (held, sharers):
            parts = compute(local, shard)
        else:
            # The key heads do not divide among the devices, so each picks those that it reads.
            count = local.geometry.num_kv_heads
            repeated = lax.axis_index(self.group) * count + lax.iota("int32", count)
            heads = repeated // (sharers * count // held)
            axis = label(problem, shard.operands, shard.operands).qkv[1].index("K")

            def pick(qkv: tuple) -> tuple:
                return qkv[:1] + jax.tree.map(lambda x: x.take(heads, axis, mode="clip"), qkv[1:])

            parts = through(pick, compute, local, shard)
        return jax.tree.map(lambda x, own: lax.psum(x, self.sharers(own)), parts, letters)


def through(
    change: Callable[[tuple], tuple], compute: Compute, problem: Problem, inputs: Inputs
) -> Any:
    """`compute` on a linear `change` of Q, K and V, with their gradients changed back."""
    operands, *directions = (
        x._replace(qkv=change(x.qkv)) for x in (inputs.operands, *inputs.directions)
    )
    outputs = compute(problem, inputs._replace(operands=operands, directions=tuple(directions)))
    if inputs.cotangent is None:
        return outputs
    [gradients] = jax.linear_transpose(change, inputs.operands.qkv)(tuple(outputs.qkv))
    return outputs._replace(qkv=gradients)


def with_packed_shape(compute: Compute, problem: Problem, inputs: Inputs, *, thirds: bool) -> Any:
    """Backends read a packed array as `[B,S,3*H,D]`, but only `[B,S,3,H,D]` can shard its heads."""
    geometry = problem.geometry
    shape: tuple[int, ...] = geometry.query.stored_shape
    if thirds and geometry.group == 1:
        shape = (*shape[:2], 3, geometry.num_heads, shape[3])
    if not geometry.packed or inputs.operands.qkv[0].shape == shape:
        return compute(problem, inputs)
    return through(partial(jax.tree.map, lambda x: x.reshape(shape)), compute, problem, inputs)


def varying_alike[T](operands: T) -> T:
    """Inside `shard_map`, makes the gradient of a replicated operand a sum over devices."""

    def varying(array: jax.Array) -> frozenset[str]:
        return jax.typeof(array).manual_axis_type.varying

    def cast(array: jax.Array) -> jax.Array:
        missing = tuple(sorted(axes - varying(array), key=str))
        return lax.pcast(array, missing, to="varying") if missing else array

    axes = frozenset().union(*map(varying, jax.tree.leaves(operands)))
    return jax.tree.map(cast, operands)
