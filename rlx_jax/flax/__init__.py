"""Attention for Flax models. Needs the `flax` extra."""

from rlx_jax.flax.function import attention_fn
from rlx_jax.flax.module import Hook, MultiHeadAttention

__all__ = ["Hook", "MultiHeadAttention", "attention_fn"]
