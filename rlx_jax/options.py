"""The keywords of the attention functions. See `dot_product_attention` for their meaning."""

from typing import Literal, TypedDict

from jax import Array
from jax.lax import PrecisionLike
from jax.typing import ArrayLike

type Implementation = Literal["mosaic_gpu", "mosaic_tpu", "cudnn", "xla", "reference"]


class SharedOptions(TypedDict, total=False):
    """Those that every function takes."""

    scale: ArrayLike | None
    is_causal: bool
    local_window_size: int | tuple[int | None, int | None] | None
    implementation: Implementation | None
    return_residual: bool
    num_heads: int | None
    softcap: float | None
    sinks: ArrayLike | None
    alibi_slopes: ArrayLike | None
    dropout_rate: float
    dropout_rng: Array | None
    precision: PrecisionLike
    reproducible_grad: bool


class CachedOptions(SharedOptions, total=False):
    """Those that make sense beside a cache, which knows the key lengths and the positions."""

    query_seq_lengths: ArrayLike | None
    layout: Literal["BSHD", "BHSD"] | None
    segment_ids: ArrayLike | tuple[ArrayLike, ArrayLike] | None


class Options(CachedOptions, total=False):
    """All of them."""

    key_value_seq_lengths: ArrayLike | None
    query_offset: ArrayLike
