"""The keywords that every attention function shares."""

from typing import Literal, TypedDict

from jax import Array
from jax.lax import PrecisionLike
from jax.typing import ArrayLike

type Implementation = Literal["mosaic_gpu", "mosaic_tpu", "xla", "reference"]


class Options(TypedDict, total=False):
    """See `dot_product_attention` for their meaning."""

    scale: ArrayLike | None
    is_causal: bool
    query_seq_lengths: ArrayLike | None
    key_value_seq_lengths: ArrayLike | None
    local_window_size: int | tuple[int | None, int | None] | None
    implementation: Implementation | None
    return_residual: bool
    layout: Literal["BSHD", "BHSD"] | None
    num_heads: int | None
    query_offset: ArrayLike
    segment_ids: ArrayLike | tuple[ArrayLike, ArrayLike] | None
    softcap: float | None
    sinks: ArrayLike | None
    alibi_slopes: ArrayLike | None
    dropout_rate: float
    dropout_rng: Array | None
    precision: PrecisionLike
    reproducible_grad: bool
