"""Attention for Flax models. Needs the `flax` extra."""

import importlib
from typing import TYPE_CHECKING

from rlx_jax.flax.function import attention_fn

if TYPE_CHECKING:
    from rlx_jax.flax.module import MultiHeadAttention
else:

    def __getattr__(name: str) -> type:
        """Imports NNX on first use, since Linen works on versions of JAX that NNX does not."""
        if name == "MultiHeadAttention":
            return importlib.import_module("rlx_jax.flax.module").MultiHeadAttention
        raise AttributeError(f"module 'rlx_jax.flax' has no attribute {name!r}")


__all__ = ["MultiHeadAttention", "attention_fn"]
