"""Attention for JAX: flash kernels in Pallas, and a row-wise path that runs everywhere."""

import importlib
from types import ModuleType
from typing import TYPE_CHECKING

from rlx_jax import layout, onnx, ragged
from rlx_jax.attention import dot_product_attention, packed_attention
from rlx_jax.cache import KVCache, PagedKVCache, cached_attention
from rlx_jax.fuse import fuse_packed_qkv
from rlx_jax.merge import merge_attention
from rlx_jax.plan import Plan, explain
from rlx_jax.ragged import ragged_attention
from rlx_jax.ring import ring_attention
from rlx_jax.transforms import CHECKPOINT_NAMES

if TYPE_CHECKING:
    from rlx_jax import flax as flax
else:

    def __getattr__(name: str) -> ModuleType:
        """Imports `rlx_jax.flax` on first use, since Flax is optional."""
        if name == "flax":
            return importlib.import_module("rlx_jax.flax")
        raise AttributeError(f"module 'rlx_jax' has no attribute {name!r}")


__all__ = [
    "CHECKPOINT_NAMES",
    "KVCache",
    "PagedKVCache",
    "Plan",
    "cached_attention",
    "dot_product_attention",
    "explain",
    "fuse_packed_qkv",
    "layout",
    "merge_attention",
    "onnx",
    "packed_attention",
    "ragged",
    "ragged_attention",
    "ring_attention",
]
