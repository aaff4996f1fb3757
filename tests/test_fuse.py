"""`fuse_packed_qkv` fuses the usual spellings, and never changes a result."""

import dataclasses

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.extend.core import check_jaxpr, jaxprs_in_params

from rlx_jax import CHECKPOINT_NAMES, dot_product_attention, fuse_packed_qkv
from rlx_jax.fuse.views import View

# Three heads and three positions, so that a cut along the wrong axis has the right shape.
B, S, H, D = 2, 3, 3, 4
QKV = np.random.default_rng(0).standard_normal((B, S, 3, H, D), np.float32)


def equations(jaxpr):
    for equation in jaxpr.eqns:
        yield equation
        for inner in jaxprs_in_params(equation.params):
            yield from equations(inner)


def packed_passes(function, *arguments):
    """Whether each attention pass of the function reads one array."""
    jaxpr = jax.make_jaxpr(function)(*arguments)
    check_jaxpr(jaxpr)
    problems = (x.params["problem"] for x in equations(jaxpr) if "problem" in x.params)
    return [problem.geometry.packed for problem in problems]


def loss(function):
    return lambda qkv: sum(jnp.sin(x).sum() for x in jax.tree.leaves(function(qkv)))


def assert_same_values_and_gradients(fused, function, qkv=QKV, tolerance=1e-5):
    both = jax.jit(lambda x: [(f(x), jax.grad(loss(f))(x)) for f in (fused, function)])
    chex.assert_trees_all_close(
        *jax.tree.map(np.float32, both(qkv)), atol=tolerance, rtol=tolerance
    )


def attend(*qkv, **options):
    return dot_product_attention(*qkv, is_causal=True, **options)


def indexed(qkv):
    return attend(qkv[:, :, 0], qkv[:, :, 1], qkv[:, :, 2])


def thirds(qkv):
    return jnp.split(qkv.reshape(B, S, -1), 3, axis=-1)


def heads_first(qkv):
    return attend(*qkv.transpose(2, 0, 3, 1, 4), layout="BHSD", return_residual=True)


def with_other_uses(qkv):
    query, key, value = jnp.unstack(qkv, axis=2)
    return attend(query, key, value) + value, key


def scanned(qkv):
    return lax.scan(lambda x, _: (x + indexed(x)[:, :, None], None), qkv, length=2)[0]


FUSED = {
    "indexing": indexed,
    "indexing from the end": lambda x: attend(*(x[..., i, :, :] for i in (-3, -2, -1))),
    "copies": lambda x: attend(*(x[:, :, i].copy() for i in range(3))),
    "split": lambda x: attend(*(part.squeeze(2) for part in jnp.split(x, 3, axis=2))),
    "unstack": lambda x: attend(*jnp.unstack(x, axis=2)),
    "moveaxis": lambda x: attend(*jnp.moveaxis(x, 2, 0)),
    "thirds": lambda x: attend(*(part.reshape(B, S, H, D) for part in thirds(x))),
    "flat thirds": lambda x: attend(*thirds(x), num_heads=H),
    "unbatched": lambda x: attend(*jnp.unstack(x[1], axis=1)),
    "cast before the cut": lambda x: indexed(x.astype(jnp.bfloat16)),
    "grouped heads": lambda x: attend(*jnp.split(x.reshape(B, S, 9, D)[:, :, :6], [4, 5], axis=2)),
    "heads first": heads_first,
    "other uses": with_other_uses,
    "jit": jax.jit(indexed),
    "cut in a jit": lambda x: attend(*jax.jit(lambda x: jnp.unstack(x, axis=2))(x)),
    "scan": scanned,
    "cond": lambda x: lax.cond(x.sum() < 1e3, indexed, lambda x: x[:, :, 0], x),
    "checkpoint": jax.checkpoint(indexed),
    "cut outside a checkpoint": lambda x: jax.checkpoint(attend)(*jnp.unstack(x, axis=2)),
    "vmap": lambda x: jax.vmap(indexed)(jnp.stack([x, -x])),
}
LEFT_ALONE = {
    "another order": lambda x: attend(x[:, :, 1], x[:, :, 0], x[:, :, 2]),
    "a slice twice": lambda x: attend(x[:, :, 0], x[:, :, 1], x[:, :, 1]),
    "two parents": lambda x: attend(x[:, :, 0], x[:, :, 1], (2 * x)[:, :, 2]),
    "a cut through the heads": lambda x: attend(*jnp.unstack(x, axis=3)),
    "a cut through the positions": lambda x: attend(*jnp.unstack(x, axis=1)),
    "interleaved": lambda x: attend(*(x.reshape(B, S, 9, D)[:, :, i::3] for i in range(3))),
    "a cast": lambda x: attend(*(part.astype(jnp.bfloat16) for part in jnp.unstack(x, axis=2))),
    "a reshape across heads": lambda x: attend(
        *(part.reshape(B, S, D, H).swapaxes(2, 3) for part in thirds(x))
    ),
    "a reshape across positions": lambda x: attend(
        *(part.reshape(B, H, S, D) for part in thirds(x)), layout="BHSD"
    ),
    "fewer queries": lambda x: attend(x[:, :1, 0], x[:, :, 1], x[:, :, 2]),
    "fewer keys": lambda x: attend(x[:, :, 0], x[:, :2, 1], x[:, :2, 2]),
    "a stopped gradient": lambda x: attend(x[:, :, 0], lax.stop_gradient(x[:, :, 1]), x[:, :, 2]),
}


@pytest.mark.parametrize("name", FUSED)
def test_fuses_in_both_passes(name):
    fused = fuse_packed_qkv(FUSED[name])
    assert [finding.fused for finding in fused.report(QKV)] == [True]
    assert set(packed_passes(jax.grad(loss(fused)), QKV)) == {True}


@pytest.mark.parametrize(
    "name", ["grouped heads", "heads first", "other uses", "scan", "cut outside a checkpoint"]
)
def test_fusing_keeps_values_and_gradients(name):
    assert_same_values_and_gradients(fuse_packed_qkv(FUSED[name]), FUSED[name])


@pytest.mark.parametrize("name", LEFT_ALONE)
def test_leaves_alone(name):
    fused = fuse_packed_qkv(LEFT_ALONE[name])
    [finding] = fused.report(jax.ShapeDtypeStruct(QKV.shape, QKV.dtype))
    assert not finding.fused and "left alone" in str(finding)
    assert packed_passes(fused, QKV) == [False]


def test_no_slice_or_gradient_assembly_remains():
    jaxpr = jax.make_jaxpr(jax.grad(loss(fuse_packed_qkv(indexed))))(QKV)
    names = {equation.primitive.name for equation in equations(jaxpr)}
    assert not names & {"slice", "squeeze", "pad", "concatenate", "add_any"}


def test_a_gradient_inside_fuses_both_passes():
    """With an offset in V, so that the saved remainder must be reordered with the output."""
    gradient = jax.grad(loss(heads_first))
    qkv = (QKV + np.float32([0, 0, 8])[:, None, None]).astype(jnp.bfloat16)
    assert packed_passes(fuse_packed_qkv(gradient), qkv) == [True, True]
    np.testing.assert_array_equal(fuse_packed_qkv(gradient)(qkv), jax.jit(gradient)(qkv))


def test_a_checkpoint_policy_saves_the_remainder_of_a_fused_call():
    policy = jax.checkpoint_policies.save_only_these_names(*CHECKPOINT_NAMES)
    fused = jax.checkpoint(fuse_packed_qkv(heads_first), policy=policy)
    assert packed_passes(jax.grad(loss(fused)), QKV.astype(jnp.bfloat16)) == [True, True]


def test_a_forward_pass_is_not_fused_without_its_backward_pass():
    fused = fuse_packed_qkv(jax.grad(loss(scanned)))
    assert packed_passes(fused, QKV) == [False, False]
    assert "grad outside" in fused.report(QKV)[0].obstacle


def test_fuses_inside_shard_map():
    mesh = jax.make_mesh((1,), ("batch",), (jax.sharding.AxisType.Auto,))
    function = jax.shard_map(indexed, mesh=mesh, in_specs=jax.P("batch"), out_specs=jax.P("batch"))
    assert packed_passes(jax.grad(loss(fuse_packed_qkv(function))), QKV) == [True, True]


def test_fuses_inside_a_while_loop_and_a_jit_with_no_arguments():
    def loop():
        return lax.while_loop(lambda x: x.sum() < 0, lambda x: x + indexed(x)[:, :, None], QKV)

    assert packed_passes(fuse_packed_qkv(jax.jit(loop))) == [True]


@pytest.mark.parametrize("spec", [jax.P("batch"), jax.P("batch", None, None, "heads")], ids=str)
def test_fuses_on_an_explicit_mesh(spec):
    explicit = (jax.sharding.AxisType.Explicit,) * 2
    mesh = jax.sharding.AbstractMesh((B, H), ("batch", "heads"), explicit)
    qkv = jax.ShapeDtypeStruct(QKV.shape, QKV.dtype, sharding=jax.NamedSharding(mesh, spec))
    with jax.sharding.use_abstract_mesh(mesh):
        assert packed_passes(jax.grad(loss(fuse_packed_qkv(indexed))), qkv) == [True, True]


def test_decorates_a_method():
    class Layer:
        @fuse_packed_qkv
        def __call__(self, qkv):
            return indexed(qkv)

    assert packed_passes(Layer(), QKV) == [True]
    assert [finding.fused for finding in Layer().__call__.report(QKV)] == [True]


def test_a_module_that_was_trained_meanwhile_gives_its_new_result():
    @jax.tree_util.register_dataclass
    @dataclasses.dataclass
    class Module:
        weight: np.ndarray

        def __call__(self, x):
            return self.weight * x

    module = Module(np.float32(1))
    for fused in (fuse_packed_qkv(module), fuse_packed_qkv(module.__call__)):
        for module.weight in np.float32([2, 3]):
            assert fused(1) == module.weight


def test_options_closures_and_static_arguments_pass_through():
    def model(bias, qkv, transform):
        @transform
        def layer(inputs, *, causal, kind):
            assert kind == "local" and causal is True
            query, key, value = jnp.unstack(inputs["qkv"], axis=2)
            lengths, rng = jnp.array([3, 2]), jax.random.key(0)
            options = {"key_value_seq_lengths": lengths, "dropout_rate": 0.5, "dropout_rng": rng}
            return dot_product_attention(query, key, value, bias, is_causal=causal, **options)

        return jnp.sin(layer({"qkv": qkv}, causal=True, kind="local")).sum()

    gradients = jax.jit(jax.grad(model, (0, 1)), static_argnums=2)
    arguments = (QKV[0, :, 0, :, 0], QKV)
    assert packed_passes(lambda *x: gradients(*x, fuse_packed_qkv), *arguments) == [True, True]
    expected = gradients(*arguments, lambda layer: layer)
    chex.assert_trees_all_close(gradients(*arguments, fuse_packed_qkv), expected, atol=1e-5)


def test_a_repeated_call_is_traced_once():
    traces = []
    fused = fuse_packed_qkv(lambda x: traces.append(x) or indexed(x))
    fused(QKV), fused(QKV + 1)
    assert len(traces) == 1


def test_a_change_to_an_argument_is_refused_and_not_lost():
    def count(state):
        state["calls"] += 1

    for change in (count, lambda state: state.update(sown=state["calls"])):
        with pytest.raises(ValueError, match="changes one of its arguments"):
            fuse_packed_qkv(change)({"calls": jnp.zeros(())})


def test_the_report_says_where():
    [finding] = fuse_packed_qkv(scanned).report(QKV)
    assert str(finding) == "scanned/scan, query float32[2, 3, 3, 4]: fused"


def test_views_hold_the_elements_that_numpy_holds():
    rng, described = np.random.default_rng(0), 0
    for _ in range(500):
        shape = tuple(rng.permutation([1, 2, 4, 6]))
        array, view = np.arange(48).reshape(shape), View.whole(shape)
        axis, order, step = rng.integers(4), rng.permutation(4), rng.integers(1, 3)
        start = rng.integers(shape[axis])
        array = array.take(range(start, shape[axis], step), axis)
        view = view.sliced(axis, start, array.shape[axis], step).transposed(order)
        array = array.transpose(order)
        first = rng.choice([n for n in range(1, array.size + 1) if array.size % n == 0])
        array = array.reshape(first, 1, -1)
        if view := view.reshaped(array.shape):
            described += 1
            held = view.offset + np.tensordot(view.strides, np.indices(view.shape), 1)
            np.testing.assert_array_equal(held, array)
    assert described > 50


@pytest.mark.gpu
@pytest.mark.parametrize("function", [indexed, heads_first])
def test_on_the_gpu(function):
    qkv = jax.random.normal(jax.random.key(0), (4, 197, 3, 4, 64), jnp.bfloat16)
    assert_same_values_and_gradients(fuse_packed_qkv(function), function, qkv, tolerance=2e-2)
