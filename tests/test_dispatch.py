"""Which backend runs, and what it is asked for. A stand-in takes the Hopper kernels' place."""

import functools
import warnings
from dataclasses import replace
from types import SimpleNamespace
from unittest import mock

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

import rlx_jax
from rlx_jax import devices, dispatch
from rlx_jax.backends import rowwise
from rlx_jax.problem import Result
from tests.support.described_gpu import described_h100

X = np.random.default_rng(0).normal(size=(2, 4, 2, 3)).astype(np.float32)
BIAS = np.random.default_rng(1).normal(size=(4, 4)).astype(np.float32)


class StandIn:
    """Row-wise maths with statistics that no other backend can read, and a record of its calls."""

    def __init__(self):
        self.passes = []

    def refusal(self, problem, operands, device):
        if device.compute_capability != (9, 0):
            return "needs Hopper"
        if "bias" in problem.gradients:
            return "no bias gradient"
        return "batch above 8" if problem.geometry.batch > 8 else None

    def strategy(self, *call):
        return rowwise.strategy(*call)

    def forward(self, problem, operands, device):
        self.passes.append(SimpleNamespace(name="forward", problem=problem, device=device))
        return self._disguised(rowwise.forward(problem, operands, device))

    def backward(self, problem, operands, device, result, cotangent):
        self.passes.append(SimpleNamespace(name="backward", problem=problem, cotangent=cotangent))
        return rowwise.backward(problem, operands, device, self._disguised(result), cotangent)

    def _disguised(self, result):
        return result._replace(statistics=jax.tree.map(jnp.negative, result.statistics))


@pytest.fixture(autouse=True)
def kernel():
    """The stand-in. What it traces must not outlive the test, so the jit cache is a fresh one."""
    stand_in = StandIn()
    fresh = jax.jit(functools.partial(rlx_jax.attention._attention), static_argnums=0)
    dispatch._warn_once.cache_clear()
    with (
        mock.patch.dict(dispatch.BACKENDS, mosaic_gpu=stand_in),
        mock.patch.object(rlx_jax.attention, "_compiled", fresh),
    ):
        yield stand_in


@pytest.fixture
def as_h100():
    """Runs on this CPU what would be chosen for an H100."""
    with mock.patch.object(devices, "compiled_for", return_value=devices.H100):
        yield


def attend(x, **options):
    return rlx_jax.dot_product_attention(x, x, x, **options)


def loss(x, bias=None, **options):
    return jnp.sin(attend(x, bias=bias, **options)).sum()


def lower(function, platform, *arguments):
    traced = jax.jit(lambda *arguments: function(*arguments)).trace(*arguments or [X])
    return traced.lower(lowering_platforms=(platform,))


def for_this_process(device):
    return replace(device, ahead_of_time=jax.default_backend() != "gpu")


def on_mesh_of(kind, cores):
    device = jax.sharding.AbstractDevice(kind, cores, "gpu")
    return jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), (), abstract_device=device))


def test_the_choice_follows_the_platform_compiled_for(kernel):
    with warnings.catch_warnings(action="error"):
        lower(attend, "cpu")
        assert not kernel.passes
        lower(attend, "cuda")
    assert [each.device for each in kernel.passes] == [for_this_process(devices.H100)]


def test_an_export_for_several_platforms_has_a_choice_for_each(kernel):
    exported = jax.export.export(jax.jit(jax.grad(loss)), platforms=["cuda", "cpu"])(X)
    assert [each.name for each in kernel.passes] == ["forward", "backward"]
    expected = jax.jit(jax.grad(functools.partial(loss, implementation="reference")))(X)
    chex.assert_trees_all_close(exported.call(X), expected, atol=1e-5)


def test_symbolic_sizes_need_the_reference():
    x = jax.ShapeDtypeStruct(jax.export.symbolic_shape("batch, 4, 2, 3"), X.dtype)
    with pytest.raises(ValueError, match=r"fixed sizes.*implementation='reference'"):
        jax.export.export(jax.jit(attend))(x)
    exported = jax.export.export(jax.jit(functools.partial(attend, implementation="reference")))(x)
    assert exported.out_avals[0].shape == x.shape


def test_a_described_topology(kernel):
    sharding = jax.NamedSharding(jax.sharding.Mesh([described_h100()], ("device",)), jax.P())
    jax.jit(lambda x: attend(x)).lower(jax.ShapeDtypeStruct(X.shape, X.dtype, sharding=sharding))
    expected = replace(devices.H100, name="NVIDIA H100 80GB HBM3")
    assert kernel.passes[0].device == for_this_process(expected)


def test_a_mesh_names_the_device_and_its_cores(kernel):
    with on_mesh_of("NVIDIA H100 PCIe", 114):
        lower(attend, "cuda")
    expected = replace(devices.H100, name="NVIDIA H100 PCIe", cores=114)
    assert kernel.passes[0].device == for_this_process(expected)


@pytest.mark.parametrize("kind", ["NVIDIA A100-SXM4-80GB", "NVIDIA B200", "A GPU of the future"])
def test_other_gpus_get_no_hopper_kernel_and_one_warning(kernel, kind):
    with on_mesh_of(kind, 100), pytest.warns(UserWarning, match=f"{kind}.*needs Hopper") as caught:
        lower(jax.grad(loss), "cuda")
        lower(attend, "cuda")
    assert len(caught) == 1 and not kernel.passes


def test_a_mesh_of_h100s_sends_no_hopper_kernel_to_amd(kernel):
    with on_mesh_of("NVIDIA H100", 132), pytest.warns(UserWarning, match="row-wise"):
        lower(attend, "rocm")
    assert not kernel.passes


@pytest.mark.parametrize(
    ("capabilities", "expected"),
    [(["8.0"], (8, 0)), (["9.0", "9.0"], (9, 0)), (["9.0", "8.6"], None), (["9.0", "10.0"], None)],
)
def test_the_gpus_that_are_present(capabilities, expected):
    gpus = [
        mock.Mock(platform="gpu", device_kind="GPU", compute_capability=capability, core_count=8)
        for capability in capabilities
    ]
    context = mock.Mock(avals_in=[], **{"module_context.backend.devices.return_value": gpus})
    assert devices.compiled_for(context, "cuda").compute_capability == expected


def test_an_amd_gpu_that_is_present():
    gpu = mock.Mock(platform="gpu", device_kind="AMD Instinct MI300X", compute_capability="gfx942")
    assert rlx_jax.explain(X, X, X, device=gpu).device.platform == "rocm"


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        ("hopper, H100, NVIDIA GH200 480GB, sm_90a", "mosaic_gpu"),
        ("ampere, NVIDIA A100-SXM4-80GB, A10G, RTX 3090, sm_86, sm_87", "cudnn"),
        ("ada, L4, L40S, NVIDIA GeForce RTX 4090, NVIDIA RTX 6000 Ada Generation", "cudnn"),
        ("blackwell, B200, GB300, RTX 5090, sm_100, sm_120", "cudnn"),
        ("T4, V100, sm_75, rocm, AMD Instinct MI300X, MI250, gfx1100, gfx1201, cpu", "xla"),
    ],
)
def test_explain_answers_for_absent_devices(names, expected):
    x = jax.ShapeDtypeStruct((2, 64, 2, 64), jnp.bfloat16)
    for name in names.split(", "):
        assert rlx_jax.explain(x, x, x, device=name).implementation == expected, name


@pytest.mark.parametrize(("platform", "kind"), [("rocm", "AMD Instinct MI300X"), ("cuda", "A100")])
def test_an_export_for_another_gpu_is_plain_stablehlo(platform, kind):
    gradient = jax.jit(jax.grad(functools.partial(loss, is_causal=True)))
    x = jax.ShapeDtypeStruct((1, 8192, 2, 64), jnp.bfloat16)
    with on_mesh_of(kind, 100), pytest.warns(UserWarning, match=f"row-wise on {kind}"):
        module = jax.export.export(gradient, platforms=[platform])(x).mlir_module()
    assert "dot_general" in module and "custom_call" not in module


def test_a_named_implementation_that_cannot_run_says_why():
    named = functools.partial(loss, implementation="mosaic_gpu")
    with pytest.raises(ValueError, match="'mosaic_gpu' cannot run this call: batch above 8"):
        jax.eval_shape(jax.vmap(named), np.stack([X] * 5))
    with pytest.raises(ValueError, match="no bias gradient"):
        jax.eval_shape(jax.grad(named, 1), X, BIAS)
    jax.eval_shape(named, X)
    with pytest.raises(ValueError, match="needs Hopper"):
        lower(named, "cpu")
    with pytest.raises(ValueError, match="implementation must be None or one of"):
        attend(X, implementation="flash")


def test_the_environment_forces_row_wise_at_trace_time(kernel, monkeypatch):
    lower(attend, "cuda")
    monkeypatch.setenv("RLX_FORCE_ATTENTION_ROW", "1")
    assert rlx_jax.explain(X, X, X, device="H100").implementation == "xla"
    forced = jax.jit(lambda x: attend(x)).trace(X)
    monkeypatch.delenv("RLX_FORCE_ATTENTION_ROW")
    with warnings.catch_warnings(action="error"):
        forced.lower(lowering_platforms=("cuda",))
    assert len(kernel.passes) == 1


def test_explain_gives_the_choice_and_the_reasons():
    assert rlx_jax.explain(X, X, X, device="H100").implementation == "mosaic_gpu"
    plan = rlx_jax.explain(jax.ShapeDtypeStruct((2, 4, 3, 2, 8), jnp.float32), device="A100")
    assert (plan.implementation, plan.passed_over["mosaic_gpu"]) == ("xla", "needs Hopper")
    assert "xla on NVIDIA A100" in str(plan) and plan.strides["key"] == (192, 8, 48)


def test_twelve_layers_trace_each_pass_once(kernel):
    def model(x):
        return functools.reduce(lambda x, _: attend(x), range(12), x).sum()

    lower(jax.grad(model), "cuda")
    assert [each.name for each in kernel.passes] == ["forward", "backward"]


def test_eager_calls_compile_once(kernel, as_h100):
    for length in (1, 2, 3):
        attend(X, key_value_seq_lengths=[length, 4], local_window_size=[1, 1])
    assert len(kernel.passes) == 1


def test_a_backend_is_asked_only_for_what_is_needed(kernel):
    def with_residual(x, scale, slopes):
        return attend(x, scale=scale, alibi_slopes=slopes, return_residual=True)[0].sum()

    arguments = (X, np.array(0.5, np.float32), np.ones(2, np.float32))
    lower(with_residual, "cuda", *arguments)
    lower(lambda *x: jax.value_and_grad(with_residual)(*x)[0], "cuda", *arguments)
    lower(jax.grad(with_residual, 1), "cuda", *arguments)
    plain, unused_gradient, forward, backward = kernel.passes
    assert not (plain.problem.return_residual or plain.problem.return_statistics)
    assert unused_gradient.problem == plain.problem
    assert forward.problem == backward.problem
    assert backward.problem.gradients == {"qkv", "scale"}
    assert backward.cotangent.residual is None


@pytest.mark.filterwarnings("ignore:attention runs row-wise")
@pytest.mark.parametrize(
    "transform",
    [
        lambda f: jax.jacrev(lambda x, bias: f(x, bias=bias)),
        lambda f: jax.value_and_grad(
            lambda x, bias: jax.grad(lambda x: jnp.sin(f(x, bias=bias)).sum())(x).std(), 1
        ),
    ],
    ids=["a larger backward batch", "an outer bias gradient"],
)
def test_statistics_stay_with_their_backend(kernel, as_h100, transform):
    reference = functools.partial(attend, implementation="reference")
    actual, expected = (jax.jit(transform(f))(X, BIAS) for f in (attend, reference))
    chex.assert_trees_all_close(actual, expected, atol=1e-5)


def test_interpreted_kernels_run_one_at_a_time(kernel, as_h100):
    """The interpreter's memory is global, so its ordered effects must reach the caller."""

    def double(source, target):
        target[...] = 2 * source[...]

    def forward(problem, operands, device):
        query = operands.qkv[0]
        total = jax.new_ref(jnp.ones_like(query))
        total[...] += pl.pallas_call(double, jax.ShapeDtypeStruct(query.shape, query.dtype))(query)
        return Result(jax.freeze(total))

    kernel.forward = forward
    assert not jax.make_jaxpr(attend)(X).effects
    with pltpu.force_tpu_interpret_mode():
        assert jax.make_jaxpr(attend)(X).effects
        outputs = jax.jit(lambda x: (attend(x), attend(-x)))(X)
    chex.assert_trees_all_close(outputs, (1 + 2 * X, 1 - 2 * X))


@pytest.mark.gpu
def test_cpu_arrays_on_a_gpu_machine(kernel):
    jax.jit(lambda x: attend(x)).lower(jax.device_put(X, jax.devices("cpu")[0]))
    assert not kernel.passes
    jax.jit(lambda x: attend(x)).lower(X)
    assert [each.device for each in kernel.passes] == [devices.Device.describe(jax.devices()[0])]
