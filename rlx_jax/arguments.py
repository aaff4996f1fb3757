"""Checks the options of a public call and turns them into a `Problem` and its `Operands`."""

import difflib
import math
import numbers
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from rlx_jax import indices
from rlx_jax.core import dropout
from rlx_jax.indices import FARTHEST
from rlx_jax.layout import Geometry, Layout
from rlx_jax.options import Options
from rlx_jax.problem import Operands, Problem, Window
from rlx_jax.storage import Storage


def check_names(options: Mapping[str, Any], known: type = Options) -> None:
    for name in options.keys() - known.__annotations__.keys():
        close = difflib.get_close_matches(name, known.__annotations__, n=1)
        hint = f"; did you mean {close[0]!r}?" if close else ""
        if name in Options.__annotations__:
            hint = "; it belongs to dot_product_attention and has no meaning here"
        raise TypeError(f"unexpected keyword argument {name!r}{hint}")


def before_tracing(options: Mapping[str, Any]) -> dict[str, Any]:
    """Settles what tracing would lose: NumPy's 64 bits, a list's meaning and a window's values."""
    settled = dict(options)
    for name in options.keys() & {"query_seq_lengths", "key_value_seq_lengths", "query_offset"}:
        value = _gathered(options[name])
        if indices.is_host_integers(value):
            settled[name] = indices.narrow_distances(value)
        elif isinstance(value, int | np.integer) and not isinstance(value, bool):
            settled[name] = _near(int(value))
    if (ids := options.get("segment_ids")) is not None:
        is_pair = isinstance(ids, tuple) or (
            isinstance(ids, list) and len(ids) == 2 and all(getattr(x, "ndim", 0) for x in ids)
        )
        parts = indices.narrow_host_ids(tuple(map(_gathered, ids if is_pair else [ids])))
        settled["segment_ids"] = parts if is_pair else parts[0]
    if (size := options.get("local_window_size")) is not None and not indices.is_traced(size):
        settled["local_window_size"] = jax.tree.map(
            lambda side: side.tolist() if isinstance(side, np.ndarray | Array) else side, size
        )
    return settled


def _gathered(value: Any) -> Any:
    """Nested lists of host values as one NumPy array, and anything else as it is."""
    on_host = (isinstance(x, int | np.integer | np.ndarray) for x in jax.tree.leaves(value))
    return np.asarray(value) if isinstance(value, list | tuple) and all(on_host) else value


def describe(
    storage: Storage, bias: ArrayLike | None, mask: ArrayLike | None, options: Options
) -> tuple[Problem, Operands]:
    geometry = storage.geometry
    bias, mask = _score_shaped("bias", bias, geometry), _score_shaped("mask", mask, geometry)
    problem = _problem(geometry, bias, mask, options)
    return problem, _operands(problem, storage.qkv, bias, mask, options)


def _problem(
    geometry: Geometry, bias: Array | None, mask: Array | None, options: Options
) -> Problem:
    scale = options.get("scale")
    scale = geometry.head_dim**-0.5 if scale is None else scale
    offset = options.get("query_offset", 0)
    return Problem(
        geometry,
        scale=float(scale) if isinstance(scale, numbers.Real) else None,
        window=_window(options),
        query_offset=_near(int(offset)) if isinstance(offset, numbers.Integral) else 0,
        softcap=_softcap(options),
        dropout_rate=_dropout_rate(options),
        precision=_precision(options.get("precision")),
        reproducible_grad=_flag(options, "reproducible_grad"),
        implementation=options.get("implementation"),
        bias_rows=_rows(bias, geometry),
        mask_rows=_rows(mask, geometry),
        return_residual=_flag(options, "return_residual"),
    )


def _operands(
    problem: Problem,
    qkv: tuple[Array, ...],
    bias: Array | None,
    mask: Array | None,
    options: Options,
) -> Operands:
    geometry, offset = problem.geometry, options.get("query_offset", 0)

    def distances(name: str, value: Any) -> Array | None:
        if value is None:
            return None
        return indices.narrow_distances(_per_batch_row(name, value, "[B]", (geometry.batch,)))

    def per_head(name: str) -> Array | None:
        return _reals(name, options.get(name), (geometry.num_heads,), "[H]", problem)

    ids = segments(options, geometry)
    query_segments, key_segments = indices.narrow_ids(*ids) if ids else (None, None)
    traced_offset = None if isinstance(offset, numbers.Integral) else offset
    offsets = distances("query_offset", traced_offset)
    traced_scale = options.get("scale") if problem.scale is None else None
    return Operands(
        qkv,
        bias,
        mask,
        scale=_reals("scale", traced_scale, (), "a scalar", problem),
        query_lengths=distances("query_seq_lengths", options.get("query_seq_lengths")),
        key_lengths=distances("key_value_seq_lengths", options.get("key_value_seq_lengths")),
        query_offset=None if offsets is None else offsets.clip(-FARTHEST, FARTHEST),
        query_segments=query_segments,
        key_segments=key_segments,
        sinks=per_head("sinks"),
        alibi_slopes=per_head("alibi_slopes"),
        dropout_seeds=_dropout_seeds(options.get("dropout_rng"), problem),
    )


def _score_shaped(name: str, value: ArrayLike | None, geometry: Geometry) -> Array | None:
    if value is None:
        return None
    array = jnp.asarray(value)
    seen = f"{array.dtype}{list(array.shape)}"
    if name == "mask" and array.dtype != bool:
        raise ValueError(
            f"mask must be boolean, got {seen}; pass `mask != 0`, or pass additive values as bias"
        )
    if name == "bias" and array.dtype == bool:
        raise ValueError(f"bias is added to the scores, got {seen}; pass booleans as mask")
    _check_real(name, array)
    full = (geometry.batch, geometry.num_heads, geometry.query_length, geometry.key_length)
    shape = (1,) * (4 - array.ndim) + array.shape
    if array.ndim > 4 or any(size not in (1, want) for size, want in zip(shape, full, strict=True)):
        raise ValueError(
            f"{name} {array.shape} does not broadcast to [B,H,Sq,Sk] = {full}; "
            "axes align from the right, so key padding is [B,1,1,Sk]"
        )
    if jnp.issubdtype(array.dtype, jnp.integer):
        array = array.astype(jnp.float32)
    elif jnp.issubdtype(array.dtype, jnp.floating) and array.dtype.itemsize < 2:
        array = array.astype(jnp.bfloat16)  # Exact for every narrower float; kernels read none.
    return array.reshape(shape)


def _rows(array: Array | None, geometry: Geometry) -> Layout | None:
    return None if array is None else Layout(geometry.batch, int(array.shape[0] != 1))


def _per_batch_row(name: str, value: Any, axes: str, shape: tuple[int, ...]) -> Array:
    """Integers of `shape`, from an array that may also give one row for the whole batch."""
    array = jnp.asarray(value)
    wanted = array.shape if array.shape in (shape[1:], (1, *shape[1:])) else shape
    indices.integers(name, array, axes, wanted)
    return jnp.broadcast_to(array, shape)  # Not yet narrowed: ids and distances differ in that.


def _reals(
    name: str, value: Any, shape: tuple[int, ...], axes: str, problem: Problem
) -> Array | None:
    """An array in the accumulator's dtype, repeated over the batch."""
    if value is None:
        return None
    array = jnp.asarray(value)
    _check_real(name, array)
    if array.shape != shape and (shape or array.size != 1):
        raise ValueError(f"{name} must be {axes} with shape {shape}, got {array.shape}")
    array = array.astype(problem.accumulator_dtype).reshape(shape)
    return jnp.broadcast_to(array, (problem.geometry.batch, *shape))


def _check_real(name: str, array: Array) -> None:
    if jnp.iscomplexobj(array):
        raise ValueError(f"{name} must be real, got {array.dtype}{list(array.shape)}")


def segments(options: Options, geometry: Geometry) -> tuple[Array, Array] | None:
    """The ids of the queries and of the keys, still as wide as they came."""
    ids: Any = options.get("segment_ids")
    if isinstance(ids, tuple) and len(ids) != 2:
        raise ValueError(f"segment_ids must be an array or a pair of them, got {len(ids)} items")
    query_ids, key_ids = ids if isinstance(ids, tuple) else (ids, ids)
    if (query_ids is None) != (key_ids is None):
        raise ValueError("segment_ids must have ids for both the queries and the keys, got a None")
    if query_ids is None:
        return None
    name, batch = "segment_ids, or each of a (query_ids, key_ids) pair,", geometry.batch
    return (
        _per_batch_row(name, query_ids, "[B,Sq]", (batch, geometry.query_length)),
        _per_batch_row(name, key_ids, "[B,Sk]", (batch, geometry.key_length)),
    )


def _window(options: Options) -> Window:
    size = options.get("local_window_size")
    sides = tuple(size) if isinstance(size, tuple | list) else (size, size)
    if len(sides) != 2 or not all(isinstance(side, numbers.Integral | None) for side in sides):
        raise ValueError(
            "local_window_size must be an int or a (left, right) pair of ints or None "
            f"(static in jit), got {size}"
        )
    left, right = (None if side is None else _near(int(side)) for side in sides)
    return left, min(right or 0, 0) if _flag(options, "is_causal") else right


def _near(distance: int) -> int:
    return max(-FARTHEST, min(distance, FARTHEST))


def _flag(options: Options, name: str) -> bool:
    value = options.get(name, False)
    if isinstance(value, jax.core.Tracer):
        raise ValueError(f"{name} must be a Python bool; add it to jit's static_argnames")
    return bool(value)


def _softcap(options: Options) -> float | None:
    softcap = options.get("softcap")
    if softcap is None:
        return None
    if not isinstance(softcap, numbers.Real) or not 0 < softcap < math.inf:
        raise ValueError(f"softcap must be a positive float (static in jit) or None, got {softcap}")
    return float(softcap)


def _dropout_rate(options: Options) -> float:
    rate = options.get("dropout_rate", 0.0)
    if not isinstance(rate, numbers.Real) or not 0 <= rate <= 1:
        raise ValueError(f"dropout_rate must be a float from 0 to 1 (static in jit), got {rate}")
    return float(rate)


def _dropout_seeds(rng: Array | None, problem: Problem) -> Array | None:
    if not problem.dropout_rate:
        return None
    if rng is None:
        raise ValueError(f"dropout_rate={problem.dropout_rate} needs a key; pass dropout_rng")
    try:
        return dropout.seeds(rng, problem.geometry.batch, problem.geometry.num_heads)
    except (TypeError, ValueError) as error:
        raise ValueError(f"dropout_rng must be one key from jax.random.key, got {rng}") from error


def _precision(precision: Any) -> lax.Precision:
    """The strictest precision asked for, by the argument or `jax.default_matmul_precision`."""
    precision = precision or jax.config.jax_default_matmul_precision or lax.Precision.DEFAULT
    if isinstance(precision, tuple | list):
        return max(map(_precision, precision), key=lambda level: level.value)
    if isinstance(precision, lax.DotAlgorithmPreset | lax.DotAlgorithm) or (
        precision in lax.DotAlgorithmPreset.__members__
    ):
        # We choose our own algorithms, so a named one gets what is no less accurate than any.
        return lax.Precision.HIGHEST
    try:
        return lax.Precision(precision)
    except ValueError:
        raise ValueError(
            f"precision must be 'default', 'high', 'highest' or a lax.Precision, got {precision!r}"
        ) from None
