"""Combines attention over disjoint sets of keys."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from rlx_jax.core import softmax
from rlx_jax.layout.geometry import AxisOrder
from rlx_jax.storage import check_layout


@jax.jit(static_argnames="layout")
def merge_attention(
    outputs: Sequence[ArrayLike] | ArrayLike,
    residuals: Sequence[ArrayLike] | ArrayLike,
    *,
    layout: AxisOrder | None = None,
) -> tuple[Array, Array]:
    """The output and residual of attention over all keys, from those over disjoint parts of them.

    A part in which a query sees no key has a residual of `-inf` there, and adds nothing.
    Sinks count as keys, so pass them to one part only.

    Args:
        outputs: One output per part, as a sequence or stacked on a new first axis. Each is
            `[B,Sq,H,D]` or `[B,Sq,H*D]`; the batch axis may be left out.
        residuals: Their `[B,Sq,H]` residuals, likewise.
        layout: "BHSD" if the outputs are `[B,H,Sq,D]`. As in attention, the default is "BSHD".
    """
    check_layout(layout)
    outputs, residuals = _stacked("outputs", outputs), _stacked("residuals", residuals)
    if len(outputs) != len(residuals):
        raise ValueError(f"got {len(outputs)} outputs but {len(residuals)} residuals")
    dtype = jnp.float64 if jnp.float64 in (outputs.dtype, residuals.dtype) else jnp.float32
    # The parts' residuals are the logits of a softmax, whose weights are the parts' shares.
    weights, residual = softmax.dense(jnp.moveaxis(residuals.astype(dtype), 0, -1))
    shares = _per_element(jnp.moveaxis(weights, -1, 0), outputs.shape, layout)
    output = (shares * jnp.where(shares == 0, 0, outputs.astype(dtype))).sum(0)
    return output.astype(outputs.dtype), residual


def _stacked(name: str, parts: Sequence[ArrayLike] | ArrayLike) -> Array:
    if isinstance(parts, Sequence):
        arrays = [jnp.asarray(part) for part in parts]
        if len({(array.shape, array.dtype) for array in arrays}) != 1:
            seen = ", ".join(f"{array.dtype}{list(array.shape)}" for array in arrays) or "none"
            raise ValueError(f"{name} must be one or more arrays of equal type, got {seen}")
        parts = jnp.stack(arrays)
    stacked = jnp.asarray(parts)
    if stacked.ndim < 3 or not jnp.issubdtype(stacked.dtype, jnp.floating):
        raise ValueError(
            f"{name} must be floats of rank 2 or more, one array per part; "
            f"stacked, they are {stacked.dtype}{list(stacked.shape)}"
        )
    return stacked


def _per_element(shares: Array, shape: tuple[int, ...], layout: AxisOrder | None) -> Array:
    """Makes `[..., queries, heads]` broadcast against outputs of `shape`."""
    heads = shares.shape[-1]
    if layout == "BHSD":
        if shape[:-1] == shares.swapaxes(-1, -2).shape:
            return shares.swapaxes(-1, -2)[..., None]
    elif shape[:-1] == shares.shape:
        return shares[..., None]
    elif shape[:-1] == shares.shape[:-1] and heads and shape[-1] % heads == 0:
        return jnp.repeat(shares, shape[-1] // heads, axis=-1)
    raise ValueError(
        f"outputs {shape[1:]} in layout {layout or 'BSHD'!r} do not match residuals "
        f"[B,Sq,H] = {shares.shape[1:]}; pass the layout that attention was called with"
    )
