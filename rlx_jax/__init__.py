"""Attention for JAX: flash kernels in Pallas, and a row-wise path that runs everywhere."""

from rlx_jax import layout
from rlx_jax.attention import dot_product_attention, packed_attention
from rlx_jax.plan import Plan, explain

__all__ = ["Plan", "dot_product_attention", "explain", "layout", "packed_attention"]
