"""Attention for JAX: flash kernels in Pallas, and a row-wise path that runs everywhere."""

from rlx_jax import layout
from rlx_jax.attention import dot_product_attention, packed_attention
from rlx_jax.merge import merge_attention
from rlx_jax.plan import Plan, explain
from rlx_jax.transforms import CHECKPOINT_NAMES

__all__ = [
    "CHECKPOINT_NAMES",
    "Plan",
    "dot_product_attention",
    "explain",
    "layout",
    "merge_attention",
    "packed_attention",
]
