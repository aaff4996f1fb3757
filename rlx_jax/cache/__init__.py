"""Key and value caches for decoding, and attention over them."""

from rlx_jax.cache.attention import cached_attention
from rlx_jax.cache.contiguous import KVCache
from rlx_jax.cache.paged import PagedKVCache

__all__ = ["KVCache", "PagedKVCache", "cached_attention"]
