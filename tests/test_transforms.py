"""JAX's transformations, against the dense reference that JAX itself transforms."""

import collections
import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.extend.core import jaxprs_in_params

import rlx_jax
from rlx_jax.layout import Layout

B, SQ, SK, H, HKV, D = 2, 5, 7, 4, 2, 3


def normal(*shape, seed=0, dtype=np.float32):
    return np.random.default_rng([seed, *shape]).normal(size=shape).astype(dtype)


def differentiable(*lead, dtype=np.float32):
    """Every argument that has a derivative, each with the leading axes `lead`."""
    shapes = {
        "query": (B, SQ, H, D),
        "key": (B, SK, HKV, D),
        "value": (B, SK, HKV, D),
        "bias": (1, H, SQ, SK),
        "scale": (),
        "sinks": (H,),
        "alibi_slopes": (H,),
    }
    return {
        name: normal(*lead, *shape, seed=seed, dtype=dtype)
        for seed, (name, shape) in enumerate(shapes.items())
    }


def pick(arguments, *names):
    return {name: arguments[name] for name in names}


QKV = pick(differentiable(), "query", "key", "value")
# The first query sees no key, and both batch rows have padding.
MASKS = {
    "is_causal": True,
    "query_offset": -1,
    "query_seq_lengths": np.array([5, 3]),
    "key_value_seq_lengths": np.array([3, 7]),
}


def attend(arguments, **options):
    return rlx_jax.dot_product_attention(**arguments, **options)


def loss(arguments, **options):
    output, residual = attend(arguments, return_residual=True, **options)
    residual = jnp.where(residual == -jnp.inf, 0, residual)
    return jnp.sin(output.astype(residual.dtype)).sum() + jnp.cos(residual).sum()


def assert_close(actual, expected, tolerance=2e-5):
    chex.assert_trees_all_equal_shapes_and_dtypes(actual, expected)
    for got, want in zip(*map(jax.tree.leaves, (actual, expected)), strict=True):
        got, want = np.asarray(got, float), np.asarray(want, float)
        size = np.abs(want[np.isfinite(want)]).max(initial=0)
        np.testing.assert_allclose(got, want, atol=tolerance * size, rtol=0, equal_nan=False)


def assert_like_reference(transform, *arguments, function=loss, tolerance=2e-5, **options):
    """Checks `transform(function)`, and returns its primitives."""
    ours, reference = (
        jax.jit(transform(functools.partial(function, **options | extra))).trace(*arguments)
        for extra in ({}, {"implementation": "reference"})
    )
    assert_close(*(x.lower().compile()(*arguments) for x in (ours, reference)), tolerance)
    return primitives(ours.jaxpr)


def primitives(jaxpr):
    """Our equations by the last word of their name, those of inner programs included."""
    found = collections.defaultdict(list)
    for equation in jaxpr.eqns:
        if equation.primitive.name.startswith("rlx_attention_"):
            found[equation.primitive.name.rsplit("_")[-1]].append(equation)
        for inner in jaxprs_in_params(equation.params):
            for name, equations in primitives(inner).items():
                found[name] += equations
    return found


def counts(found):
    return {name: len(equations) for name, equations in found.items()}


def two_orders(function):
    """The gradient, and the Hessian times the argument."""
    return lambda x: jax.jvp(jax.grad(function), (x,), (x,))


def square_norm(function):
    return lambda x: sum(jnp.sum(leaf**2) for leaf in jax.tree.leaves(function(x)))


def test_grad_is_one_forward_and_one_backward_pass():
    found = assert_like_reference(jax.value_and_grad, differentiable(), softcap=2.0, **MASKS)
    assert counts(found) == {"forward": 1, "backward": 1}


def test_grad_of_packed_input_and_sinks_alone():
    def packed(arguments, **options):
        return jnp.sin(rlx_jax.packed_attention(**arguments, **options)).sum()

    arguments = {"qkv": normal(B, SQ, 3 * H * D), "sinks": np.float32([0, 1, -np.inf, -1])}
    assert_like_reference(jax.grad, arguments, function=packed, num_heads=H, **MASKS)


def test_a_nan_cotangent_past_the_length_does_not_reach_the_sinks():
    @jax.jit
    def gradient(filler):
        call = functools.partial(attend, return_residual=True, **MASKS)
        results, pull_back = jax.vjp(call, QKV | pick(differentiable(), "sinks"))
        return pull_back(tuple(jnp.ones_like(x).at[1, 3:].set(filler) for x in results))

    assert_close(gradient(np.nan), gradient(0.0))


TANGENT = jax.tree.map(np.cos, differentiable())
DERIVATIVES = {
    "linearize": lambda f: lambda x: jax.linearize(f, x)[1](TANGENT),
    "grad of jvp": lambda f: jax.grad(square_norm(lambda x: jax.jvp(f, (x,), (TANGENT,)))),
    "grad of grad": lambda f: jax.grad(square_norm(jax.grad(f))),
}


@pytest.mark.parametrize("name", DERIVATIVES)
def test_derivatives_of_every_argument(name):
    assert_like_reference(DERIVATIVES[name], differentiable(), softcap=2.0, **MASKS)


def test_second_derivatives_of_extreme_logits_over_several_blocks():
    length = 1100
    bias = normal(1, 1, 3, length)
    bias[..., 0, :], bias[..., 1, :600], bias[..., 2, :] = -np.inf, -np.inf, -300
    arguments = {"query": normal(1, 3, 3, D), "key": normal(1, length, 1, D), "bias": bias}
    arguments |= {"value": -arguments["key"], "sinks": np.float32([-np.inf, 0, 200])}
    ones = jax.tree.map(np.ones_like, arguments)

    def transform(f):
        return lambda x: jax.jvp(jax.value_and_grad(f), (x,), (ones,))

    assert_like_reference(transform, arguments, tolerance=2e-4)


def of_query(query, **options):
    return loss(QKV | {"query": query}, **MASKS, **options)


@pytest.mark.parametrize(
    "transform",
    [jax.hessian, lambda f: jax.grad(square_norm(jax.grad(square_norm(jax.grad(f)))))],
    ids=["hessian", "third order"],
)
def test_higher_derivatives_with_empty_rows(transform):
    assert_like_reference(transform, QKV["query"], function=of_query)


def test_the_gradient_of_one_argument_with_respect_to_another():
    def transform(f):
        def inner(bias):
            return jax.grad(lambda query: f(QKV | {"query": query, "bias": bias}))(QKV["query"])

        return jax.grad(square_norm(inner))

    assert_like_reference(transform, differentiable()["bias"], **MASKS)


@pytest.mark.parametrize("jacobian", [jax.jacfwd, jax.jacrev])
def test_jacobian(jacobian):
    arguments = pick(differentiable(), "query", "key", "value", "bias")
    assert_like_reference(jacobian, arguments, function=attend, **MASKS)


def test_second_derivatives_need_linear_memory():
    def energy(x):
        return jnp.sin(rlx_jax.dot_product_attention(x, x, x, is_causal=True)).sum()

    length = 32768
    x = jax.ShapeDtypeStruct((1, length, 1, 8), jnp.float32)
    compiled = jax.jit(jax.grad(square_norm(jax.grad(energy)))).lower(x).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < length * length // 8


MAPPED = differentiable(3) | {
    "mask": normal(3, B, 1, SQ, SK) > -1,
    "key_value_seq_lengths": np.array([[7, 0], [2, 5], [6, 6]]),
    "segment_ids": (np.int32(normal(3, B, SQ) > 0), np.int32(normal(3, B, SK) > 0)),
    "dropout_rng": np.arange(6, dtype=np.uint32).reshape(3, 2),
}


@jax.jit
def gradient_with_dropout(arguments):
    moving = pick(arguments, *differentiable())
    return jax.value_and_grad(lambda x: loss(arguments | x, dropout_rate=0.25))(moving)


@pytest.mark.parametrize(
    "axes",
    [
        dict.fromkeys(MAPPED, 0),
        {"query": 2, "mask": 4},
        {"value": 4, "bias": 1, "sinks": 1},
        {"key_value_seq_lengths": 1, "dropout_rng": 0},
    ],
    ids=lambda axes: "+".join(axes)[:40],
)
def test_vmap_of_grad_equals_a_loop(axes):
    def instance(index):
        return {
            name: jax.tree.map(lambda x, i=index * (name in axes): x[i], value)
            for name, value in MAPPED.items()
        }

    stacked = instance(0) | {
        name: jax.tree.map(lambda x, axis=axis: np.moveaxis(x, 0, axis), MAPPED[name])
        for name, axis in axes.items()
    }
    mapped = jax.jit(jax.vmap(gradient_with_dropout, ({name: axes.get(name) for name in MAPPED},)))
    loop = [gradient_with_dropout(instance(index)) for index in range(3)]
    assert_close(mapped(stacked), jax.tree.map(lambda *x: jnp.stack(x), *loop))
    assert counts(primitives(mapped.trace(stacked).jaxpr)) == {"forward": 1, "backward": 1}


def test_nested_vmap_reads_bias_and_mask_in_place():
    def call(query, bias, mask, **options):
        return loss(QKV | {"query": query}, bias=bias, mask=mask, **options)

    def transform(f):
        nested = jax.vmap(jax.vmap(f, (0, 0, None)), (0, None, 0))
        return jax.value_and_grad(square_norm(lambda x: nested(*x, mask)))

    query, bias, mask = normal(2, 3, B, SQ, H, D), normal(3, B, H, SQ, SK), normal(2, SQ, SK) > -1
    found = assert_like_reference(transform, (query, bias), function=call)
    for name in ("forward", "backward"):
        [equation] = found[name]
        problem = equation.params["problem"]
        assert problem.bias_rows == Layout((6, 2), (1, 0))
        assert problem.mask_rows == Layout((6, 2), (0, 1))
        assert [x.aval.size for x in equation.invars[3:5]] == [bias.size, mask.size]


def test_vmap_over_nothing():
    gradient = jax.jit(jax.vmap(jax.grad(of_query)))(normal(0, B, SQ, H, D))
    assert gradient.shape == (0, B, SQ, H, D)


@pytest.mark.parametrize("with_sinks", [False, True])
def test_no_keys(with_sinks):
    arguments = QKV | dict.fromkeys(("key", "value"), normal(B, 0, HKV, D))
    arguments |= pick(differentiable(), "sinks") if with_sinks else {}
    output, residual = attend(arguments, return_residual=True, implementation="mosaic_gpu")
    np.testing.assert_array_equal(output, np.zeros((B, SQ, H, D)))
    np.testing.assert_array_equal(residual, np.full((B, SQ, H), arguments.get("sinks", -np.inf)))
    gradient = jax.jit(jax.grad(loss))(arguments)
    assert not gradient["query"].any()
    if with_sinks:
        np.testing.assert_allclose(gradient["sinks"], -B * SQ * np.sin(arguments["sinks"]), 1e-5)


def test_lengths_and_masks_traced_in_loops():
    def layer(query, length, **options):
        mask = jnp.arange(SK) != length - 2
        return attend(QKV | {"query": query}, mask=mask, key_value_seq_lengths=length, **options)

    def loops(f):
        def scanned(query):
            return lax.scan(lambda x, n: (f(x, n), None), query, np.arange(3, 7))[0].sum()

        def step(state):
            return f(*state), state[1] + 1

        return lambda x: (jax.grad(scanned)(x), lax.while_loop(lambda s: s[1] < 7, step, (x, 3)))

    found = assert_like_reference(loops, QKV["query"], function=layer)
    assert counts(found) == {"forward": 2, "backward": 1}


def checkpointed(names):
    policy = jax.checkpoint_policies.save_only_these_names(*names)
    return lambda f: jax.value_and_grad(jax.checkpoint(f, policy=policy))


@pytest.mark.parametrize(("names", "passes"), [((), 2), (rlx_jax.CHECKPOINT_NAMES, 1)])
def test_a_checkpoint_policy_can_skip_the_second_forward_pass(names, passes):
    found = assert_like_reference(checkpointed(names), QKV, is_causal=True)
    assert counts(found) == {"forward": passes, "backward": 1}


@pytest.mark.parametrize(("dtype", "transform"), [(np.float32, jax.grad), (np.float64, two_orders)])
def test_strict_configuration(dtype, transform):
    arguments = differentiable(dtype=dtype)
    with (
        jax.enable_x64(),
        jax.debug_nans(),
        jax.numpy_dtype_promotion("strict"),
        jax.numpy_rank_promotion("raise"),
    ):
        tolerance = 200 * np.finfo(dtype).eps
        assert_like_reference(transform, arguments, tolerance=tolerance, **MASKS)


def test_debug_nans_reports_a_nan():
    with jax.debug_nans(), pytest.raises(FloatingPointError):
        attend(QKV | {"value": QKV["value"] * np.nan})


def test_disable_jit():
    gradient = jax.grad(lambda x: attend(x).sum())
    with jax.disable_jit():
        eager = gradient(QKV)
    assert_close(eager, jax.jit(gradient)(QKV))


def exported(function):
    return lambda x: jax.export.export(jax.jit(function))(x).call(x)


def test_the_gradient_of_an_export():
    assert_like_reference(lambda f: jax.value_and_grad(exported(f)), QKV, **MASKS)


def both_signs(function):
    return lambda x: jax.vmap(function)(jax.tree.map(lambda leaf: jnp.stack([leaf, -leaf]), x))


ON_KERNELS = {
    "vmap of grad": lambda f: both_signs(jax.grad(f)),
    "checkpoint": checkpointed(rlx_jax.CHECKPOINT_NAMES),
    "jvp": two_orders,
    "export": lambda f: exported(jax.grad(f)),
    "x64": jax.grad,
}


@pytest.mark.gpu
@pytest.mark.parametrize("name", ON_KERNELS)
def test_on_the_kernels(name):
    arguments = {x: normal(2, 200, 2, 64, seed=i, dtype=jnp.bfloat16) for i, x in enumerate(QKV)}
    with jax.enable_x64(name == "x64"):
        options = {"implementation": "mosaic_gpu", "is_causal": True}
        # Four roundings to bfloat16 of the largest element.
        assert_like_reference(ON_KERNELS[name], arguments, tolerance=2**-6, **options)
