"""Seeded attention calls in NumPy, and their passage through the public API in any storage."""

import dataclasses

import chex
import jax
import jax.numpy as jnp
import numpy as np

import rlx_jax
from rlx_jax.core import dropout

DIFFERENTIABLE = ("bias", "scale", "sinks", "alibi_slopes")
# The rank at which an option's first axis is the batch.
_BATCHED_RANK = {"bias": 4, "mask": 4, "segment_ids": 2} | dict.fromkeys(
    ("query_seq_lengths", "key_value_seq_lengths", "query_offset"), 1
)


@dataclasses.dataclass(repr=False)
class Call:
    """Arrays are `[B,S,H,D]` here, whatever `storage` they are passed in.

    `storage` is made of the words BSHD, BHSD, inferred (from `num_heads`), flat, unbatched, packed
    and grouped (packed along the heads). Options that are arrays are traced, the others static.
    """

    query: np.ndarray
    key: np.ndarray
    value: np.ndarray
    d_output: np.ndarray
    d_residual: np.ndarray | None
    storage: str
    options: dict

    @property
    def dtype(self):
        return self.query.dtype

    def __repr__(self):
        def brief(x):
            return f"{x.dtype}{list(x.shape)}" if getattr(x, "size", 0) > 4 else x

        arrays = ", ".join(map(str, map(brief, (self.query, self.key, self.value))))
        return f"{self.storage} {arrays} {jax.tree.map(brief, self.options)}"

    def dropout_pattern(self):
        if not (rate := self.options.get("dropout_rate")):
            return None
        batch, queries, heads, _ = self.query.shape
        seeds = np.asarray(dropout.seeds(self.options["dropout_rng"], batch, heads))[
            ..., None, None
        ]
        query_hash = dropout.position_hash(seeds[:, :, 0], np.arange(queries)[:, None])
        key_hash = dropout.position_hash(seeds[:, :, 1], np.arange(self.key.shape[1]))
        return np.asarray(dropout.kept(query_hash, key_hash, rate))

    def repeated(self, times):
        """The same batch `times` over: more work for a GPU, and none for the oracle."""

        def tile(array):
            return np.tile(array, (times,) + (1,) * (array.ndim - 1))

        options = {
            name: jax.tree.map(tile, value) if self._has_batch(name) else value
            for name, value in self.options.items()
        }
        arrays = (self.query, self.key, self.value, self.d_output, self.d_residual)
        return Call(*jax.tree.map(tile, arrays), self.storage, options)

    def explain(self, **options):
        inputs, layout = self._stored_inputs()
        return rlx_jax.explain(*inputs, **layout, **self.options | options)

    def function(self, implementation):
        """One function that gives the results and all gradients, and its arguments."""
        inputs, layout = self._stored_inputs()
        attention = rlx_jax.packed_attention if len(inputs) == 1 else rlx_jax.dot_product_attention
        traced = {name: value for name, value in self.options.items() if _is_array(value)}
        static = {name: value for name, value in self.options.items() if name not in traced}
        static |= layout | {"implementation": implementation}
        varied = {name: traced.pop(name) for name in DIFFERENTIABLE if name in traced}
        cotangent = self._store(self.d_output)
        if self.d_residual is not None:
            cotangent = cotangent, self.d_residual[0 if "unbatched" in self.storage else ...]

        def both_passes(inputs, varied, traced, cotangent):
            result, pull_back = jax.vjp(
                lambda inputs, varied: attention(*inputs, **varied, **traced, **static),
                inputs,
                varied,
            )
            chex.assert_trees_all_equal_shapes_and_dtypes(result, cotangent)
            gradients = pull_back(cotangent)
            chex.assert_trees_all_equal_shapes_and_dtypes(gradients, (inputs, varied))
            return result, *gradients

        return both_passes, (inputs, varied, traced, cotangent)

    def run(self, implementation, repeats=1):
        function, arguments = self.repeated(repeats).function(implementation)
        return self.named(jax.jit(function)(*arguments), repeats)

    def named(self, results, repeats=1):
        """What `function` returned, named as in the oracle and with a leading axis of repeats."""
        result, d_inputs, d_options = jax.device_get(results)
        output, residual = (result, None) if self.d_residual is None else result
        if len(d_inputs) == 1:
            (heads, dim), kv_heads = self.query.shape[2:], self.key.shape[2]
            packed = d_inputs[0].reshape(-1, self.query.shape[1], heads + 2 * kv_heads, dim)
            d_inputs = np.split(packed, [heads, heads + kv_heads], axis=2)

        def load(array, like):
            array = array.swapaxes(-3, -2) if "BHSD" in self.storage else array
            return array.reshape(repeats, *like.shape)

        arrays = {"output": load(output, self.d_output)}
        if residual is not None:
            arrays["residual"] = residual.reshape(repeats, *self.d_residual.shape)
        for name, gradient in zip(("query", "key", "value"), d_inputs, strict=True):
            arrays[f"d_{name}"] = load(gradient, getattr(self, name))
        for name, gradient in d_options.items():
            if self._has_batch(name):
                arrays[f"d_{name}"] = gradient.reshape(repeats, *self.options[name].shape)
            else:  # Shared by the repeats. Dividing is exact for a power of two.
                arrays[f"d_{name}"] = (gradient[None].astype(float) / repeats).astype(
                    gradient.dtype
                )
        return arrays

    def _has_batch(self, name):
        array = next(iter(jax.tree.leaves(self.options[name])), None)
        return np.ndim(array) == _BATCHED_RANK.get(name) and len(array) == len(self.query)

    def _store(self, array):
        if "BHSD" in self.storage:
            array = array.swapaxes(1, 2)
        if "flat" in self.storage:
            array = array.reshape(*array.shape[:2], array.shape[2] * array.shape[3])
        return array[0] if "unbatched" in self.storage else array

    def _stored_inputs(self):
        words, arrays = self.storage.split(), (self.query, self.key, self.value)
        layout = {"num_heads": self.query.shape[2]} if {"flat", "inferred"} & {*words} else {}
        if "BHSD" in words and "inferred" not in words:
            layout["layout"] = "BHSD"
        if "packed" not in words:
            return tuple(map(self._store, arrays)), layout
        packed = self._store(np.concatenate(arrays, axis=2))
        if "grouped" in words:
            layout["num_kv_heads"] = self.key.shape[2]
        elif "flat" not in words:
            packed = packed.reshape(*packed.shape[:-2], 3, *self.query.shape[2:])
        return (packed,), layout


def _is_array(value):
    return any(isinstance(leaf, np.ndarray | jax.Array) for leaf in jax.tree.leaves(value))


def random_call(
    queries=200,
    keys=None,
    *,
    batch=2,
    heads=2,
    kv_heads=None,
    dim=64,
    value_dim=None,
    dtype="bfloat16",
    storage="BSHD",
    magnitude=1.0,
    seed=0,
    **options,
):
    """Normal inputs, with queries and keys scaled by `magnitude`.

    An option may be a list, which becomes an array, or one of the generators below.
    """
    rng, dtype = np.random.default_rng(seed), jnp.dtype(dtype)
    batch = 1 if "unbatched" in storage else batch
    keys = queries if keys is None else keys
    kv_heads, value_dim = kv_heads or heads, value_dim or dim
    sizes = {"B": batch, "H": heads, "Q": queries, "K": keys, "1": 1}

    def resolve(value):
        if isinstance(value, list):
            return np.array(value, np.int32)
        return value(rng, sizes) if callable(value) else value

    def draw(*shape, size=1.0, dtype=dtype):
        return (size * rng.standard_normal((batch, *shape))).astype(dtype)

    options = {name: resolve(value) for name, value in options.items()}
    if options.get("dropout_rate"):
        options["dropout_rng"] = jax.random.key(seed)
    accumulator = np.float64 if dtype == np.float64 else np.float32
    return Call(
        draw(queries, heads, dim, size=magnitude),
        draw(keys, kv_heads, dim, size=magnitude),
        draw(keys, kv_heads, value_dim),
        draw(queries, heads, value_dim),
        draw(queries, heads, dtype=accumulator) if options.get("return_residual") else None,
        storage,
        options,
    )


def with_offsets(call):
    """In K and V. The gradients are then accurate only if the output's remainder is used."""
    two, eight = np.array([2, 8], call.dtype)
    return dataclasses.replace(call, key=call.key + two, value=call.value + eight)


def _shape(axes, sizes):
    return tuple(sizes[axis] for axis in axes)


def normal(axes, dtype="float32"):
    """`axes` is made of B, H, Q, K and 1."""
    return lambda rng, sizes: np.asarray(rng.standard_normal(_shape(axes, sizes)), jnp.dtype(dtype))


def booleans(axes, share=0.7):
    return lambda rng, sizes: np.asarray(rng.random(_shape(axes, sizes)) < share)


def patches(axes, side=128):
    """A mask of squares that are empty, full or scattered, one square in three each."""

    def generate(rng, sizes):
        *leading, rows, columns = shape = _shape(axes, sizes)
        shares = rng.choice([0, 0.7, 1], (*leading, -(-rows // side), -(-columns // side)))
        return rng.random(shape) < shares.repeat(side, -2).repeat(side, -1)[..., :rows, :columns]

    return generate


def slopes(dtype="float32"):
    return lambda rng, sizes: (2 ** -rng.uniform(3, 8, sizes["H"])).astype(dtype)


def traced(number, dtype="float32"):
    return np.array(number, dtype)


def segments(count, scattered=False, pair=False):
    """Ids that are neither ascending nor small. Unless `scattered`, each has one run."""

    def generate(rng, sizes):
        ids = rng.choice(2000, count, replace=False).astype(np.int32) - 1000

        def draw(axes):
            index = rng.integers(count, size=_shape(axes, sizes))
            return ids[index if scattered else np.sort(index)]

        return (draw("BQ"), draw("BK")) if pair else draw("BQ")

    return generate
