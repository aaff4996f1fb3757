"""`attention_fn` and our module against NNX's own."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType

import rlx_jax
from rlx_jax.flax import attention_fn
from tests.support.described_gpu import compile_for_h100
from tests.test_flax_linen import B, D, F, H, S, X, assert_close, float_mask, normal
from tests.test_fuse import equations, packed_passes

nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)  # It lags behind new versions of JAX.
MultiHeadAttention = rlx_jax.flax.MultiHeadAttention


def built(kind=nnx.MultiHeadAttention, heads=H, features=F, **settings):
    """Every parameter is random, biases too, and the same for all kinds."""
    module = nnx.eval_shape(lambda: kind(heads, features, rngs=nnx.Rngs(0), **settings))
    for seed, (_, parameter) in enumerate(nnx.to_flat_state(nnx.state(module, nnx.Param))):
        parameter.set_value(jnp.asarray(normal(*parameter.shape, seed=seed) * features**-0.5))
    return module


def results(module, *inputs, **arguments):
    """The output, and the gradients of the parameters and the inputs."""

    def loss(module, inputs):
        output = module(*inputs, decode=False, **arguments)
        return jnp.sin(output).sum(), output

    (gradients, d_inputs), output = jax.jit(jax.grad(loss, (0, 1), has_aux=True))(module, inputs)
    return output, nnx.to_pure_dict(nnx.state(gradients)), d_inputs


CASES = {
    "float mask": ({}, (X,), {"mask": float_mask(B, 1, S, S)}),
    "causal grouped heads": ({"num_kv_heads": 2, "use_bias": False}, (X,), {"is_causal": True}),
    "cross attention with QK norm": (
        {"in_kv_features": 6, "out_features": 3, "normalize_qk": True},
        (X[0], normal(7, 6, seed=1), normal(7, 6, seed=2)),
        {},
    ),
    "batch axes": ({}, (normal(3, 2, S, F),), {"mask": float_mask(3, 2, 1, S, S)}),
}


@pytest.mark.parametrize("name", CASES)
def test_the_module_and_attention_fn_match_nnx(name):
    settings, inputs, arguments = CASES[name]
    stock = built(**settings)
    expected = results(stock, *inputs, **arguments)
    assert_close(results(MultiHeadAttention.from_flax(stock), *inputs, **arguments), expected)
    output = built(attention_fn=attention_fn, **settings)(*inputs, decode=False, **arguments)
    assert_close(output, expected[0])


def test_the_module_draws_new_dropout_in_training_and_none_in_evaluation():
    stock = nnx.MultiHeadAttention(H, F, dropout_rate=0.5, decode=False, rngs=nnx.Rngs(0))
    module = MultiHeadAttention.from_flax(stock)
    stock.attention_fn = attention_fn
    module.train()
    first, second = module(X), module(X)
    assert not np.allclose(first, second)
    assert_close(first, stock(X, deterministic=False))
    module.eval()
    assert_close(module(X), stock(X, deterministic=True))


def test_a_repeated_eager_call_compiles_nothing_more(caplog):
    module, qkv = built(MultiHeadAttention), normal(B, S, 3, H, D)

    def calls(length):
        options = {"is_causal": True, "key_value_seq_lengths": np.full(B, length)}
        module(X, **options)
        attention_fn(*np.moveaxis(qkv, 2, 0), **options)

    with jax.log_compiles():
        calls(2)
        assert "Compiling" in caplog.text
        caplog.clear()
        calls(3)
    assert not caplog.text


def test_nnx_sows_the_weights():
    def sown(module):
        call = functools.partial(type(module).__call__, decode=False, sow_weights=True)
        run = nnx.capture(call, nnx.Intermediate)
        output, intermediates = run(module, X, mask=float_mask(B, 1, S, S), is_causal=True)
        return output, jax.tree.leaves(intermediates)

    expected = jax.jit(sown)(built(num_kv_heads=2))
    assert expected[1][0].shape == (B, H, S, S)
    assert_close(jax.jit(sown)(built(MultiHeadAttention, num_kv_heads=2)), expected)


def test_flax_decodes_through_attention_fn():
    module = built(attention_fn=attention_fn)
    expected = module(X, decode=False, is_causal=True)
    module.init_cache(X.shape)
    tokens = [X[:, i : i + 1] for i in range(S)]
    assert_close(np.concatenate([module(x, decode=True) for x in tokens], 1), expected)


def test_the_stored_parameters_never_change():
    """Checkpoints hold these names and shapes, so every later release must keep them."""
    sizes = {"qkv_features": 12, "out_features": 7, "num_kv_heads": 2, "in_kv_features": 5}
    module = built(MultiHeadAttention, normalize_qk=True, **sizes)
    assert jax.tree.map(jnp.shape, nnx.to_pure_dict(nnx.state(module))) == {
        "query": {"kernel": (16, 4, 3), "bias": (4, 3)},
        "key": {"kernel": (5, 2, 3), "bias": (2, 3)},
        "value": {"kernel": (5, 2, 3), "bias": (2, 3)},
        "out": {"kernel": (4, 3, 7), "bias": (7,)},
        "query_ln": {"scale": (3,)},
        "key_ln": {"scale": (3,)},
    }


def test_self_attention_is_one_matmul_into_packed_attention():
    module = built(MultiHeadAttention, num_kv_heads=2)
    assert packed_passes(module, X) == [True]
    names = [equation.primitive.name for equation in equations(jax.make_jaxpr(module)(X))]
    assert names.count("dot_general") == 2 and "slice" not in names


def test_on_an_h100_the_kernel_reads_q_k_and_v_where_they_lie():
    module = built(MultiHeadAttention, features=256, use_bias=False, dtype=jnp.bfloat16)
    sliced = rlx_jax.fuse_packed_qkv(lambda qkv: attention_fn(*jnp.unstack(qkv, axis=2)))

    def program(module, inputs, separate, packed):
        return module(inputs), attention_fn(*separate), sliced(packed)

    shapes = [(2, 128, 256), (2, 1, 128, 4, 64), (2, 128, 3, 4, 64)]
    inputs, part, packed = (jax.ShapeDtypeStruct(shape, jnp.bfloat16) for shape in shapes)
    hlo = compile_for_h100(program, module, inputs, [part] * 3, packed).hlo
    lines = re.findall(r"(%\S+) = .*? ([\w-]+)\((.*)", hlo[hlo.index("ENTRY") :])
    instructions = {name: (kind, rest) for name, kind, rest in lines}

    def origin(name):
        kind, rest = instructions[name]
        if kind in ("bitcast", "get-tuple-element"):
            return origin(re.search(r"%[\w.-]+", rest)[0])
        return "matmul" if re.search("gemm|cublas", name + rest) else kind

    kernels = [rest.split(")")[0] for _, rest in instructions.values() if "mosaic_gpu" in rest]
    read = [origin(name) for operands in kernels for name in re.findall(r"%[\w.-]+", operands)]
    assert sorted(read) == ["matmul"] + 4 * ["parameter"]


MESH = jax.sharding.AbstractMesh((2, 2), ("data", "model"), (AxisType.Explicit,) * 2)


@pytest.mark.parametrize(
    ("heads", "kv_heads", "key_axis"), [("model", 2, "model"), ("model", 1, None), (None, 2, None)]
)
def test_annotations_shard_the_parameters_and_sharded_heads_are_not_joined(
    heads, kv_heads, key_axis
):
    inputs = jax.ShapeDtypeStruct(X.shape, X.dtype, sharding=jax.NamedSharding(MESH, jax.P("data")))

    def run(inputs):
        axes = {"head_axis": heads, "feature_axis": "data"}
        module = MultiHeadAttention(H, F, num_kv_heads=kv_heads, rngs=nnx.Rngs(0), **axes)
        return module(inputs), *(x.kernel[...] for x in (module.query, module.key, module.out))

    with jax.sharding.use_abstract_mesh(MESH):
        specs = [tuple(array.sharding.spec) for array in jax.eval_shape(run, inputs)]
        assert packed_passes(run, inputs) == [heads is None]
    assert specs[0] == ("data", None, None)
    assert specs[1:] == [("data", heads, None), ("data", key_axis, None), (heads, None, "data")]


@pytest.mark.parametrize(
    ("settings", "rows"), [({"batch_axis": "data"}, "data"), ({"page_size": 2}, None)]
)
def test_the_cache_is_sharded_like_the_heads(settings, rows):
    def run(inputs):
        module = MultiHeadAttention(H, F, head_axis="model", rngs=nnx.Rngs(0))
        module.init_cache(X.shape, **settings)
        module(inputs, decode=True)
        return module.cache.get_value().key

    with jax.sharding.use_abstract_mesh(MESH):
        assert jax.eval_shape(run, X).sharding.spec == jax.P(rows, None, "model", None)


def test_a_replaced_projection_is_called():
    class Bounded(nnx.LinearGeneral):
        def __call__(self, inputs, out_sharding=None):
            return jnp.tanh(super().__call__(inputs))

    stock = built(decode=False)
    stock.value.__class__ = Bounded
    assert_close(jax.jit(MultiHeadAttention.from_flax(stock))(X), jax.jit(stock)(X))


def test_a_projection_without_its_bias_is_not_joined():
    stock = built(decode=False)
    stock.key.bias = nnx.data(None)
    assert packed_passes(MultiHeadAttention.from_flax(stock), X) == [False]


def test_a_hook_may_have_parameters():
    class Norm(nnx.RMSNorm):
        def __call__(self, query, key, positions):
            return super().__call__(query), key

    module = MultiHeadAttention.from_flax(built(), hook=Norm(D, rngs=nnx.Rngs(0)))
    gradients = jax.jit(jax.grad(lambda module: module(X).sum()))(module)
    assert np.all(nnx.to_pure_dict(nnx.state(gradients))["hook"]["scale"] != 0)


def rotary(query, key, positions):
    rotate = jax.vmap(jax.vmap(nnx.RoPE(), (1, None), 1))
    return rotate(query, positions), rotate(key, positions)


def test_a_hook_stands_in_for_flax_rotary_embeddings():
    with_rope = functools.partial(nnx.nn.attention.dot_product_attention_with_rope, rope=nnx.RoPE())
    stock = built(attention_fn=with_rope, normalize_qk=True, decode=False)
    module = MultiHeadAttention.from_flax(stock, hook=rotary)
    assert_close(jax.jit(module)(X), jax.jit(stock)(X))


@pytest.mark.parametrize("paging", [{}, {"page_size": 2}])
def test_padded_prefill_and_decode_equal_one_causal_call(paging):
    options = {"local_window_size": 2, "softcap": 3.0}
    module = built(MultiHeadAttention, num_kv_heads=2, hook=rotary, options=options)
    expected = np.asarray(jax.jit(lambda x: module(x, is_causal=True))(X))
    module.init_cache(X.shape, **paging)
    decode = nnx.jit(lambda module, x, lengths: module(x, decode=True, query_seq_lengths=lengths))
    lengths, rows = np.array([3, 1]), np.arange(B)
    prefilled = decode(module, X[:, :3], lengths)
    assert_close((prefilled[0], prefilled[1, :1]), (expected[0, :3], expected[1, :1]))
    for position in (lengths, lengths + 1):
        output = decode(module, X[rows, position, None], np.ones(B, int))
        assert_close(output[:, 0], expected[rows, position])
    assert isinstance(module.cache.get_value(), rlx_jax.PagedKVCache) == bool(paging)


def test_from_flax_goes_on_decoding_and_leaves_the_original():
    stock = built(decode=True, attention_fn=attention_fn)
    stock.init_cache(X.shape)
    stock(X[:, :1])
    module = MultiHeadAttention.from_flax(stock)
    assert_close(module(X[:, 1:2]), stock(X[:, 1:2]))
    assert type(stock) is nnx.MultiHeadAttention and module.out is not stock.out


def test_from_flax_keeps_the_options_bound_to_attention_fn():
    function = functools.partial(attention_fn, softcap=0.5, scale=2.0, is_causal=True)
    module = MultiHeadAttention.from_flax(built(attention_fn=function), options={"scale": 3.0})
    assert dict(module.options) == {"softcap": 0.5, "scale": 3.0}  # NNX overrides `is_causal`.


def test_the_transform_refuses_to_lose_a_modules_random_state():
    module = MultiHeadAttention(H, F, dropout_rate=0.5, rngs=nnx.Rngs(0))
    fused = rlx_jax.fuse_packed_qkv(lambda module, **mode: module(X, **mode))
    assert fused.report(module, deterministic=True) == []
    with pytest.raises(ValueError, match="changes one of its arguments"):
        fused(module, deterministic=False)


def ours(**settings):
    return built(MultiHeadAttention, **settings)


BAD = {
    "takes no attention_fn": lambda: ours(attention_fn=attention_fn),
    "pass the array sinks": lambda: ours(options={"sinks": np.zeros(H)}),
    "dropout_rate is no option": lambda: ours()(X, dropout_rate=0.1),
    "features, got": lambda: ours()(X[..., :3]),
    "inputs_v needs inputs_k": lambda: ours()(X, inputs_v=X),
    "needs deterministic": lambda: ours(dropout_rate=0.1)(X),
    "call init_cache": lambda: ours()(X, decode=True),
    "takes no batch_axis": lambda: ours().init_cache(X.shape, batch_axis="data", page_size=2),
    "must be an axis of": lambda: ours().init_cache(X.shape, batch_axis="data"),
    "this module has none": lambda: ours()(X, input_positions=np.arange(S)),
    "would be lost": lambda: MultiHeadAttention.from_flax(built(attention_fn=jnp.add)),
    "nnx.MultiHeadAttention itself": lambda: MultiHeadAttention.from_flax(ours()),
}


@pytest.mark.parametrize("message", BAD)
def test_bad_input(message):
    with pytest.raises((TypeError, ValueError), match=message):
        BAD[message]()


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("dtype", "heads", "dim", "kv_heads", "tolerance"),
    [(jnp.float32, 8, 25, 8, 3e-3), (jnp.bfloat16, 4, 64, 2, 3e-2)],
)
def test_on_the_gpu(dtype, heads, dim, kv_heads, tolerance):
    sizes = {"heads": heads, "features": heads * dim, "num_kv_heads": kv_heads}
    inputs, mask = normal(4, 191, heads * dim), float_mask(4, 1, 1, 191)
    with jax.default_matmul_precision("highest"):
        output, _, (gradient,) = results(built(**sizes), inputs, mask=mask)
    for kind in (
        MultiHeadAttention,
        functools.partial(nnx.MultiHeadAttention, attention_fn=attention_fn),
    ):
        actual, _, (d_inputs,) = results(built(kind, dtype=dtype, **sizes), inputs, mask=mask)
        for array, expected in ((actual, output), (d_inputs, gradient)):
            error = np.linalg.norm(np.float32(array) - expected) / np.linalg.norm(expected)
            assert error < tolerance
