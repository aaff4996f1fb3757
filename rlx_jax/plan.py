"""What a call would do, without running it."""

from dataclasses import dataclass, replace
from typing import Any, Unpack

import jax
import jax.numpy as jnp

from rlx_jax import arguments, dispatch
from rlx_jax.attention import describe_packed, describe_separate
from rlx_jax.backends.contract import Strategy
from rlx_jax.cache.attention import describe_cached
from rlx_jax.cache.base import Cache
from rlx_jax.devices import Device
from rlx_jax.layout import Geometry
from rlx_jax.options import Options
from rlx_jax.problem import Operands, Problem


@dataclass(frozen=True)
class Plan:
    """The answer of `explain`. Print it for a summary."""

    implementation: str
    device: Device
    geometry: Geometry
    # In elements: (batch, head, sequence), and (batch, head, query, key) for a mask or bias.
    strides: dict[str, tuple[int, ...]]
    tiles: object
    copies: tuple[str, ...]
    passed_over: dict[str, str]

    def __str__(self) -> str:
        sizes = self.geometry
        rows = {
            "implementation": [f"{self.implementation} on {self.device.name}"],
            "geometry": [
                f"batch {sizes.batch}, {sizes.query_length} queries x {sizes.key_length} keys, "
                f"{sizes.dtype}, {'packed' if sizes.packed else sizes.layout}",
                f"{sizes.num_heads} query heads on {sizes.num_kv_heads} key heads, "
                f"head size {sizes.head_dim}, value size {sizes.value_dim}",
            ],
            "strides": [f"{name} {strides}" for name, strides in self.strides.items()],
            "tiles": str(self.tiles or "none").splitlines(),
            "copies": list(self.copies or ["none"]),
            "passed over": [f"{name}: {why}" for name, why in self.passed_over.items()],
        }
        return "\n".join(
            f"{'' if index else title:<16}{line}"
            for title, lines in rows.items()
            for index, line in enumerate(lines)
        )


def explain(
    query: Any,
    key: Any = None,
    value: Any = None,
    bias: Any = None,
    mask: Any = None,
    *,
    num_kv_heads: int | None = None,
    device: jax.Device | str | None = None,
    **options: Unpack[Options],
) -> Plan:
    """Says how `dot_product_attention` would run, or `packed_attention` if given one array,
    or `cached_attention` if `key` is a cache.

    Any array may be a `jax.ShapeDtypeStruct`. `device` is a JAX device or a name such as "H100",
    which need not be present; the default is the device that JAX would use.
    """
    cached = isinstance(key, Cache)
    if (key is None or cached) != (value is None) or (key is not None and num_kv_heads is not None):
        raise ValueError(
            "pass query, key and value, query and a cache, or one packed array and any num_kv_heads"
        )
    settled = arguments.before_tracing(options)
    leaves, tree = jax.tree.flatten((query, key, value, bias, mask, settled))
    abstract = {
        i: x for i, x in enumerate(leaves) if isinstance(x, jax.Array | jax.ShapeDtypeStruct)
    }
    problems: list[Problem] = []
    casts: list[str] = []

    def describe(arrays: dict[int, jax.Array]) -> Operands:
        traced = jax.tree.unflatten(tree, (arrays.get(i, leaf) for i, leaf in enumerate(leaves)))
        if key is None:
            call = describe_packed(traced[0], num_kv_heads, *traced[3:])
        elif cached:
            call, _ = describe_cached(*traced[:2], *traced[3:])
        else:
            call = describe_separate(*traced)
        problems.append(call.problem)
        if (used := call.operands.bias) is not None and used.dtype != jnp.asarray(traced[3]).dtype:
            casts.append(f"bias, cast to {used.dtype}")
        return call.operands

    operands = jax.eval_shape(describe, abstract)
    plan = _plan(problems[0], operands, Device.describe(device))
    return replace(plan, copies=(*casts, *plan.copies))


def _plan(problem: Problem, operands: Operands, device: Device) -> Plan:
    geometry = problem.geometry
    name, passed_over = dispatch.choose(problem, operands, device)
    if name in dispatch.BACKENDS and not problem.geometry.is_empty:
        strategy = dispatch.BACKENDS[name].strategy(problem, operands, device)
    else:
        strategy = Strategy(copies=() if geometry.is_empty else ("all [B,H,Sq,Sk] scores",))
    strides = {
        part: getattr(geometry, part).strides for part in ("query", "key", "value", "output")
    }
    for part, rows in (("bias", problem.bias_rows), ("mask", problem.mask_rows)):
        if rows is not None:
            strides[part] = geometry.score_layout(getattr(operands, part).shape, rows).flat_strides
    return Plan(name, device, geometry, strides, strategy.tiles, strategy.copies, passed_over)
