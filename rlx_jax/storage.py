"""Reads the geometry of a call from the shapes of its Q, K and V."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from rlx_jax.indices import check_optional_sizes
from rlx_jax.layout import Geometry
from rlx_jax.layout.geometry import AxisOrder


class Storage(NamedTuple):
    geometry: Geometry
    qkv: tuple[Array, ...]  # Reshaped to rank 4.
    # The shapes that the caller gets back.
    output_shape: tuple[int, ...]
    residual_shape: tuple[int, ...]


def separate_storage(
    query: Array, key: Array, value: Array, layout: AxisOrder | None, num_heads: int | None
) -> Storage:
    seen = f"query {query.shape}, key {key.shape} and value {value.shape}"
    _check_dtypes(query=query, key=key, value=value)
    check_layout(layout)
    check_optional_sizes(num_heads=num_heads)
    if not all(2 <= array.ndim <= 4 for array in (query, key, value)):
        raise ValueError(
            f"query, key and value must be [B,S,H,D] or [S,H,D], got {seen}; "
            "use jax.vmap for more batch axes"
        )
    flat = num_heads is not None and query.ndim < 4
    if num_heads is not None and flat:
        arrays = _split_heads(query, key, value, layout, num_heads, seen)
    else:
        arrays = (query, key, value)
    qkv = tuple(array.reshape((1,) * (4 - array.ndim) + array.shape) for array in arrays)
    order = "BSHD" if flat else _axis_order(query.shape, layout, num_heads)
    geometry = _matching_geometry(qkv, order, seen)
    features = geometry.value_dim * (geometry.num_heads if flat else 1)
    residual_shape = (geometry.batch, geometry.query_length, geometry.num_heads)
    return Storage(
        geometry, qkv, (*query.shape[:-1], features), residual_shape[4 - arrays[0].ndim :]
    )


def packed_storage(
    qkv: Array, layout: AxisOrder | None, num_heads: int | None, num_kv_heads: int | None
) -> Storage:
    _check_dtypes(qkv=qkv)
    check_layout(layout)
    check_optional_sizes(num_heads=num_heads, num_kv_heads=num_kv_heads)
    if layout == "BHSD":
        raise ValueError(f"packed qkv {qkv.shape} has its sequence before its heads; drop layout")
    flat = num_heads is not None and qkv.ndim in (2, 3)
    leading, heads, kv_heads, dim = _packed_heads(qkv.shape, num_heads, num_kv_heads)
    if (num_heads or heads, num_kv_heads or kv_heads) != (heads, kv_heads):
        raise ValueError(
            f"qkv {qkv.shape} holds {heads} query and {kv_heads} key heads, but "
            f"num_heads={num_heads} and num_kv_heads={num_kv_heads}; correct or drop them"
        )
    _check_heads(heads, kv_heads, dim, f"qkv {qkv.shape} with num_kv_heads={num_kv_heads}")
    batch, length = (1, *leading)[-2:]
    heads, kv_heads, dim = int(heads), int(kv_heads), int(dim)  # They may be NumPy integers.
    geometry = Geometry(batch, length, length, heads, kv_heads, dim, dim, qkv.dtype, packed=True)
    features = (heads * dim,) if flat else (heads, dim)
    # No explicit sharding of the heads of `[3,H]` survives in `[3*H]`, so the thirds stay apart.
    apart = qkv.ndim == len(leading) + 3 and jax.typeof(qkv).sharding.spec[-2] is not None
    stored = qkv.reshape((batch, length, 3, heads, dim) if apart else geometry.query.stored_shape)
    return Storage(geometry, (stored,), (*leading, *features), (*leading, heads))


def as_batch_sequence_heads(
    query: Array, layout: AxisOrder | None, num_heads: int | None
) -> tuple[Array, Callable[[Array], Array]]:
    """A batched query as `[B,S,H,D]`, and the function that stores an output as it was stored."""
    check_layout(layout)
    check_optional_sizes(num_heads=num_heads)
    if query.ndim == 3 and num_heads and layout != "BHSD" and query.shape[2] % num_heads == 0:
        split = query.reshape(*query.shape[:2], num_heads, query.shape[2] // num_heads)
        return split, lambda output: lax.collapse(output, 2)
    if query.ndim != 4:
        raise ValueError(
            f"query must be [B,S,H,D], or [B,S,H*D] with num_heads, got {query.shape} with "
            f"num_heads={num_heads} and layout={layout!r}; one token has S = 1"
        )
    if _axis_order(query.shape, layout, num_heads) == "BSHD":
        return query, lambda output: output
    return query.swapaxes(1, 2), lambda output: output.swapaxes(1, 2)


def _packed_heads(
    shape: tuple[int, ...], num_heads: int | None, num_kv_heads: int | None
) -> tuple[tuple[int, ...], int, int, int]:
    """The batch and sequence axes, query heads, key heads and head size."""
    rank = len(shape)
    if num_heads is not None and rank in (2, 3):
        kv_heads = num_kv_heads or num_heads
        dim, excess = divmod(shape[-1], num_heads + 2 * kv_heads)
        if excess:
            raise ValueError(
                f"the last axis of qkv {shape} does not split into {num_heads} query heads and "
                f"twice {kv_heads} key heads; check num_heads and num_kv_heads"
            )
        return shape[:-1], num_heads, kv_heads, dim
    if num_kv_heads is not None and rank in (3, 4):
        return shape[:-2], shape[-2] - 2 * num_kv_heads, num_kv_heads, shape[-1]
    if rank in (4, 5) and shape[-3] == 3:
        return shape[:-3], shape[-2], shape[-2], shape[-1]
    raise ValueError(
        "qkv must be [B,S,3,H,D], [B,S,3*H*D] with num_heads=, or [B,S,H+2*Hkv,D] with "
        f"num_kv_heads=, got {shape}"
    )


def _split_heads(
    query: Array, key: Array, value: Array, layout: AxisOrder | None, heads: int, seen: str
) -> tuple[Array, Array, Array]:
    if layout == "BHSD" or not query.ndim == key.ndim == value.ndim:
        raise ValueError(
            f"with num_heads={heads}, rank 3 is [B,S,H*D] and rank 2 is [S,H*D] for all of query, "
            f"key and value, got {seen} with layout={layout!r}; drop num_heads or reshape"
        )

    def exact(name: str, array: Array, divisor: int) -> int:
        if not divisor or array.shape[-1] % divisor:
            raise ValueError(
                f"the last axis of {name} does not split into heads, got {seen} with "
                f"num_heads={heads}; pass [B,S,H*D] arrays, or drop num_heads for [S,H,D]"
            )
        return array.shape[-1] // divisor

    dim = exact("query", query, heads)
    kv_heads = exact("key", key, dim)
    return (
        query.reshape(*query.shape[:-1], heads, dim),
        key.reshape(*key.shape[:-1], kv_heads, dim),
        value.reshape(*value.shape[:-1], kv_heads, exact("value", value, kv_heads)),
    )


def _axis_order(shape: tuple[int, ...], layout: AxisOrder | None, heads: int | None) -> AxisOrder:
    if heads is None:
        return layout or "BSHD"
    orders: list[AxisOrder] = [layout] if layout else ["BSHD", "BHSD"]
    matches = [order for order in orders if shape[order.index("H")] == heads]
    if len(matches) == 1:
        return matches[0]
    if layout:
        raise ValueError(f"query {shape} in layout={layout!r} does not have num_heads={heads}")
    raise ValueError(
        f"the layout of query {shape} is ambiguous: {'both' if matches else 'neither'} of axes 1 "
        f"and 2 equal num_heads={heads}; pass layout='BSHD' or layout='BHSD'"
    )


def _matching_geometry(qkv: tuple[Array, ...], order: AxisOrder, seen: str) -> Geometry:
    query, key, value = (dict(zip(order, array.shape, strict=True)) for array in qkv)
    seen = f"{seen}, read as {order}"
    for rule, holds in {
        "query, key and value must have one batch size": query["B"] == key["B"] == value["B"],
        "key and value must have one length": key["S"] == value["S"],
        "key and value must have one number of heads": key["H"] == value["H"],
        "query and key must have one head size": query["D"] == key["D"],
    }.items():
        if not holds:
            raise ValueError(f"{rule}, got {seen}; check the shapes and layout")
    _check_heads(query["H"], key["H"], query["D"], seen)
    sizes = (query["B"], query["S"], key["S"], query["H"], key["H"], query["D"], value["D"])
    return Geometry(*sizes, dtype=qkv[0].dtype, layout=order)


def _check_heads(heads: int, kv_heads: int, dim: int, seen: str) -> None:
    if min(heads, kv_heads, dim) < 1:
        raise ValueError(f"there must be at least one head of at least one feature, got {seen}")
    if heads % kv_heads:
        raise ValueError(
            f"the {kv_heads} key heads must divide the {heads} query heads, got {seen}; "
            "check the head counts and layout"
        )


def check_layout(layout: AxisOrder | None) -> None:
    if layout not in (None, "BSHD", "BHSD"):
        raise ValueError(f"layout must be 'BSHD' or 'BHSD', got {layout!r}")


def _check_dtypes(**arrays: Array) -> None:
    dtypes = {array.dtype for array in arrays.values()}
    if len(dtypes) > 1 or not jnp.issubdtype(dtypes.pop(), jnp.floating):
        seen = ", ".join(f"{name} {x.dtype}{list(x.shape)}" for name, x in arrays.items())
        raise ValueError(f"inputs must share one floating dtype, got {seen}; cast with astype")
