"""Sets the process up before NumPy and JAX load, and picks the tests that this machine can run."""

import os

import pytest

# Many test processes share one GPU and the CPU's cores.
os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
# An interpreted warpgroup that waits holds one of XLA's threads, of which there is one a core.
os.environ.setdefault("PJRT_NPROC", "8")
# A test's own time limit. The hub's client overflows on a timeout that stands for "never".
os.environ["HF_HUB_ETAG_TIMEOUT"] = "600"


def pytest_addoption(parser):
    parser.addoption("--sweep", type=int, metavar="N", help="random cases for each backend")
    parser.addoption("--sweep-start", type=int, default=0, metavar="SEED", help="their first seed")
    parser.addoption("--tpu-suite", action="store_true", help="only all cases on the TPU kernels")


def pytest_configure(config):
    config.addinivalue_line("markers", "tpu_suite: runs under --tpu-suite, in the TPU interpreter")
    config.addinivalue_line("markers", "any_jax: checks our own logic, so one JAX version suffices")


def pytest_collection_modifyitems(config, items):
    import jax

    has_hopper = getattr(jax.devices()[0], "compute_capability", "").startswith("9.")

    def is_wanted(item):
        can_run = has_hopper or not item.get_closest_marker("gpu")
        return can_run and bool(item.get_closest_marker("tpu_suite")) == config.option.tpu_suite

    config.hook.pytest_deselected(items=[item for item in items if not is_wanted(item)])
    items[:] = filter(is_wanted, items)


@pytest.fixture(autouse=True)
def quick_compilation(request):
    """Turns off LLVM's optimisations on a CPU, where they take half of a small program's time.

    XLA's own passes still run. LLVM may fuse roundings, so from JAX 0.12 on the row-wise backend
    keeps it wherever it is held to the accuracy rule.
    """
    import jax

    from tests.support.backends import XLA

    parameters = request.node.callspec.params if hasattr(request.node, "callspec") else {}
    checks_rounding = parameters.get("backend") is XLA and jax.__version_info__ >= (0, 12)
    is_quick = jax.default_backend() == "cpu" and not checks_rounding
    jax.config.update("jax_disable_most_optimizations", is_quick)
