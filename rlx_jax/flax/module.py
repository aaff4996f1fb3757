"""An NNX attention layer with one fused QKV projection."""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any, Self, Unpack, cast

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array
from jax.typing import DTypeLike

from rlx_jax.cache import KVCache, PagedKVCache, cached_attention
from rlx_jax.flax import sharding
from rlx_jax.flax.function import Settings, attend, attention_fn, check_options
from rlx_jax.options import Options

# From the query, the key and the queries' positions `[batch...,Sq]` to a new query and key.
type Hook = Callable[[Array, Array, Array], tuple[Array, Array]]
_NNX_KEYWORDS = frozenset(inspect.signature(nnx.dot_product_attention).parameters) - {"bias"}


class MultiHeadAttention(nnx.MultiHeadAttention):
    """`nnx.MultiHeadAttention` on a packed projection, with our options and our caches.

    It stores the same parameters as Flax's, so checkpoints pass both ways.

    Args:
        num_heads, in_features, *args, **kwargs: As for `nnx.MultiHeadAttention`.
        hook: Changes the query and key after any `normalize_qk` and before the cache, as rotary
            embeddings do. It may be a module with parameters of its own.
        options: Static options of `rlx_jax.dot_product_attention`, for every call.
        head_axis: The mesh axis that shards the parameters over heads.
        feature_axis: The mesh axis that shards them over input and output features.
    """

    def __init__(
        self,
        num_heads: int,
        in_features: int,
        *args: Any,
        hook: Hook | None = None,
        options: Options | None = None,
        head_axis: str | None = None,
        feature_axis: str | None = None,
        **kwargs: Any,
    ) -> None:
        if "attention_fn" in kwargs:
            raise TypeError("this module takes no attention_fn; use hook= and options=")
        super().__init__(num_heads, in_features, *args, **kwargs)
        if head_axis or feature_axis:
            sharding.annotate(self, head_axis, feature_axis, given=kwargs.keys())
        self._extend(hook, options)

    def _extend(self, hook: Hook | None, options: Options | None) -> None:
        settings: dict[str, Any] = dict(options or {})
        _check_call_options(settings)
        for name, value in settings.items():
            if getattr(value, "ndim", 0) or isinstance(value, jax.Array | nnx.Variable):
                raise TypeError(f"options are static, so pass the array {name} to each call")
        self.hook, self.options = hook, tuple(settings.items())
        self.cache: nnx.Cache | None = nnx.data(None)

    @classmethod
    def from_flax(
        cls,
        module: nnx.MultiHeadAttention,
        *,
        hook: Hook | None = None,
        options: Options | None = None,
    ) -> Self:
        """Takes over the parameters, settings, random state and cache of `module`, left as is."""
        if type(module) is not nnx.MultiHeadAttention:
            raise TypeError(f"from_flax takes an nnx.MultiHeadAttention itself, got {type(module)}")
        function: Any = module.attention_fn
        if isinstance(function, functools.partial) and function.func is attention_fn:
            # NNX passes some keywords itself, so binding those had no effect.
            bound = {name: x for name, x in function.keywords.items() if name not in _NNX_KEYWORDS}
            options = cast(Options, bound | dict(options or {}))
        plain = function in (nnx.dot_product_attention, attention_fn)
        if not plain and hook is None and options is None:
            raise ValueError(
                f"the module has its own attention_fn, {module.attention_fn}, which would be lost; "
                "say what it does with hook= or options="
            )
        taken: Any = nnx.clone(module)
        taken.__class__ = cls
        taken.attention_fn = nnx.dot_product_attention
        taken._extend(hook, options)
        if taken.cached_key is not None:
            key, value = taken.cached_key[...], taken.cached_value[...]
            lengths = jnp.full(len(key), taken.cache_index[...])
            taken.cache = nnx.Cache(KVCache.from_arrays(key, value, lengths))
            taken.cached_key = taken.cached_value = taken.cache_index = nnx.data(None)
        return taken

    def init_cache(
        self,
        input_shape: Sequence[int],
        dtype: DTypeLike | None = None,
        *,
        batch_axis: str | None = None,
        **paging: int,
    ) -> None:
        """Makes an empty cache for inputs of up to `[B,capacity,features]`.

        With `page_size=` or `num_pages=` it is a `PagedKVCache`. `dtype` is by default the
        module's, or else float32. Its heads are sharded like the key projection's, and the rows
        of a `KVCache` along the mesh axis `batch_axis`.
        """
        if len(input_shape) != 3:
            raise ValueError(f"input_shape must be [B,capacity,features], got {input_shape}")
        sizes = (*input_shape[:2], self.num_kv_heads, self.head_dim)
        kind: Any = PagedKVCache if paging else KVCache
        if paging and batch_axis:
            raise ValueError("all rows share a paged cache's pool, so it takes no batch_axis")
        create = functools.partial(
            kind.create, *sizes, dtype or self.dtype or jnp.float32, **paging
        )
        self.cache = nnx.Cache(sharding.placed_cache(create, self.key, batch_axis))

    def __call__(  # type: ignore[override]
        self,
        inputs_q: Array,
        inputs_k: Array | None = None,
        inputs_v: Array | None = None,
        *,
        mask: Array | None = None,
        bias: Array | None = None,
        deterministic: bool | None = None,
        rngs: nnx.Rngs | nnx.RngStream | None = None,
        sow_weights: bool = False,
        decode: bool | None = None,
        input_positions: Array | None = None,
        qkv_sharding: Any = None,
        out_sharding: Any = None,
        **options: Unpack[Options],
    ) -> Array:
        """Attends from `[batch...,Sq,features]` to itself, or to `inputs_k` and `inputs_v`.

        With `decode`, the tokens, any number of them, join the cache and attend causally to it;
        `query_seq_lengths` then says how many of each row are real. `options` override the
        module's. The other arguments are Flax's.
        """
        inputs = self._inputs(inputs_q, inputs_k, inputs_v)
        _check_call_options(dict(options))
        if input_positions is not None and self.hook is None:
            raise ValueError("input_positions go to the hook, and this module has none")
        chosen = dict(self.options) | options | self._dropout(deterministic, rngs)
        chosen["precision"] = self.precision
        decode = self.decode if decode is None else decode
        settings = Settings(self.dtype, self.broadcast_dropout)
        sower = self if sow_weights else None

        if not decode and qkv_sharding is None and self._can_pack(inputs):
            settings = settings._replace(num_kv_heads=self.num_kv_heads)
            attended = attend((self._packed(inputs_q),), bias, mask, settings, chosen, sower)
        else:
            start = self._stored().lengths if decode else chosen.get("query_offset")
            qkv = self._separate(inputs, input_positions, start, qkv_sharding)
            if not decode:
                attended = attend(qkv, bias, mask, settings, chosen, sower)
            elif sow_weights or "dropout_rng" in chosen:
                raise ValueError("decode takes no sow_weights and no dropout; call eval() first")
            else:
                attended = self._decode(qkv, bias, mask, chosen)
        out_sharding = out_sharding or sharding.of_output(inputs_q, attended)
        return self.out(attended, out_sharding=out_sharding)

    def _inputs(self, query: Array, key: Array | None, value: Array | None) -> tuple[Array, ...]:
        if key is None and value is not None:
            raise ValueError("inputs_v needs inputs_k; to use one array for both, pass inputs_k")
        key = query if key is None else key
        inputs = (query, key, key if value is None else value)
        features = (self.in_features, self.in_kv_features, self.in_kv_features)
        if any(x.ndim < 2 or x.shape[-1] != n for x, n in zip(inputs, features, strict=True)):
            raise ValueError(
                f"the inputs of query, key and value must be [batch...,S,features] with {features} "
                f"features, got {[x.shape for x in inputs]}"
            )
        return inputs

    def _dropout(self, deterministic: bool | None, rngs: Any) -> dict[str, Any]:
        deterministic = self.deterministic if deterministic is None else deterministic
        if not self.dropout_rate or deterministic:
            return {}
        if deterministic is None:
            raise ValueError("dropout needs deterministic=; pass it, or call train() or eval()")
        stream = rngs.dropout if isinstance(rngs, nnx.Rngs) else self.rngs if rngs is None else rngs
        if stream is None:
            raise ValueError("dropout needs rngs=, since the module was built with keep_rngs=False")
        return {"dropout_rate": self.dropout_rate, "dropout_rng": stream()}

    def _can_pack(self, inputs: tuple[Array, ...]) -> bool:
        """Whether attention can read one matmul's output as it is."""
        layers = (self.query, self.key, self.value)
        return (
            inputs[0] is inputs[1] is inputs[2]
            and self.hook is None
            and not self.normalize_qk
            and all(map(_is_plain_linear, layers))
            and len({(x.dtype, x.precision, x.promote_dtype, x.bias is None) for x in layers}) == 1
            and not any(sharding.may_shard_heads(layer.kernel[...]) for layer in layers)
        )

    def _packed(self, inputs: Array) -> Array:
        """`[batch...,S,H+2*Hkv,D]`. The weights are joined, so that no activation has to be."""
        layers = (self.query, self.key, self.value)
        kernel = jnp.concatenate([layer.kernel[...] for layer in layers], axis=-2)
        biases = [layer.bias[...] for layer in layers if layer.bias is not None]
        bias = jnp.concatenate(biases) if biases else None
        inputs, kernel, bias = self.query.promote_dtype(
            (inputs, kernel, bias), dtype=self.query.dtype
        )
        packed = jnp.dot(inputs, kernel.reshape(len(kernel), -1), precision=self.query.precision)
        if bias is not None:  # XLA adds it inside the matmul only if it is a vector.
            packed += jnp.expand_dims(bias.ravel(), range(inputs.ndim - 1))
        return packed.reshape(*inputs.shape[:-1], *kernel.shape[1:])

    def _separate(
        self, inputs: tuple[Array, ...], positions: Array | None, start: Any, placement: Any
    ) -> tuple[Array, Array, Array]:
        layers = zip((self.query, self.key, self.value), inputs, strict=True)
        query, key, value = (layer(array, out_sharding=placement) for layer, array in layers)
        if self.query_ln is not None and self.key_ln is not None:
            query, key = self.query_ln(query), self.key_ln(key)
        if self.hook is not None:
            shape = query.shape[:-2]
            if positions is None:
                start = jnp.asarray(0 if start is None else start, int)
                start = jnp.broadcast_to(start, shape[:-1] or (1,)).reshape(*shape[:-1], 1)
                positions = start + jax.lax.broadcasted_iota(int, shape, len(shape) - 1)
            query, key = self.hook(query, key, jnp.broadcast_to(positions, shape))
        return query, key, value

    def _stored(self) -> KVCache | PagedKVCache:
        if self.cache is None:
            raise ValueError("decode needs a cache; call init_cache first")
        return self.cache.get_value()

    def _decode(self, qkv: tuple[Array, ...], bias: Any, mask: Any, options: Any) -> Array:
        cache = self._stored()
        query, key, value = (array.astype(cache.key.dtype) for array in qkv)
        cache = cache.append(key, value, options.pop("query_seq_lengths", None))
        mask = None if mask is None else mask.astype(bool)
        # As in Flax, decoding is causal whatever `is_causal` says.
        attended = cached_attention(query, cache, bias, mask, **options | {"is_causal": True})
        assert self.cache is not None
        self.cache.set_value(cache)
        return attended.astype(qkv[2].dtype)


def _check_call_options(options: dict[str, Any]) -> None:
    check_options(options)
    for name in options.keys() & {"dropout_rate", "dropout_rng", "precision"}:
        raise TypeError(f"{name} is no option here; use the module's dropout_rate, rngs, precision")


def _is_plain_linear(layer: Any) -> bool:
    """A replaced layer or a custom matmul, as for LoRA or quantisation, must itself be called."""
    return type(layer) is nnx.LinearGeneral and not (
        layer.dot_general or layer.dot_general_cls or layer.preferred_element_type
    )
