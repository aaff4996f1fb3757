"""The implementations under test, and the places where each can run. A new one is a row here."""

import contextlib
import dataclasses
from collections.abc import Callable

import jax
import numpy as np
import pytest

from tests.support.accuracy import assert_accurate
from tests.support.interpreter import interpret_gpu
from tests.support.tpu import CHIP, interpret_tpu_in_small_tiles


@dataclasses.dataclass(frozen=True, eq=False)
class Backend:
    name: str
    implementation: str
    # The device whose dispatch decides which calls it takes; None if it must take them all.
    device: str | None = None
    context: Callable = contextlib.nullcontext
    marks: tuple = ()
    # The batch is repeated until there are this many tiles of 192 queries.
    tiles: int = 0

    @property
    def tensor_float(self):
        """Whether float32 matmuls may be TF32 by default."""
        return self.device is not None or jax.default_backend() != "cpu"

    def run(self, call, repeats=None):
        """Both passes of `call`. Skips the test if this implementation does not take it."""
        with jax.enable_x64(call.dtype == np.float64):
            plan = self.device and call.explain(device=self.device)
            if plan and plan.implementation != self.implementation:
                pytest.skip(plan.passed_over[self.implementation])
            with self.context():
                return call.run(self.implementation, repeats or self._repeats(call))

    def check(self, call, repeats=None, per_row=False):
        """Holds both passes of `call` to the accuracy rule, and returns the results."""
        results = self.run(call, repeats)
        precision = call.options.get("precision") or jax.config.jax_default_matmul_precision
        assert_accurate(results, call, self.tensor_float and precision != "highest", per_row)
        return results

    def _repeats(self, call):
        batch, queries, heads, _ = call.query.shape
        tiles = batch * heads * -(-queries // 192)
        if not tiles or "unbatched" in call.storage or call.options.get("dropout_rate"):
            return 1
        return 1 << (max(self.tiles - 1, 0) // tiles).bit_length()


REFERENCE = Backend("reference", "reference", marks=(pytest.mark.any_jax,))
XLA = Backend("xla", "xla")
INTERPRETER = Backend("mosaic_gpu_interpreted", "mosaic_gpu", "H100", interpret_gpu)
# At least two tiles for each of an H100's 132 persistent blocks, and some get more.
HOPPER = Backend("mosaic_gpu", "mosaic_gpu", "H100", marks=(pytest.mark.gpu,), tiles=300)
# Runs by name what an A100 would send to it, and joins every case that the Hopper kernels run.
CUDNN = Backend("cudnn", "cudnn", "A100", marks=(pytest.mark.gpu,))
XLA_ON_GPU = Backend("xla_on_gpu", "xla", marks=(pytest.mark.gpu,))
# Joins every case that a tiled backend runs, but only under `--tpu-suite`.
TPU = Backend(
    "mosaic_tpu_interpreted",
    "mosaic_tpu",
    CHIP,
    interpret_tpu_in_small_tiles,
    marks=(pytest.mark.tpu_suite,),
)

TILED = (XLA, HOPPER, CUDNN)
USUAL = (REFERENCE, *TILED)
# Interpreting is slow, so it gets only the cases that ask for it.
EVERY = (*USUAL, INTERPRETER)


def on(*backends):
    """Runs a test with each as its `backend`."""
    return pytest.mark.parametrize(
        "backend", [pytest.param(x, id=x.name, marks=x.marks) for x in _with_tpu(backends)]
    )


def case(*backends, **arguments):
    """A row of a table for `each_case`: where it runs, and the arguments of `random_call`."""
    return backends or USUAL, arguments


def each_case(table):
    """Runs a test with the `backend` and `arguments` of each named case."""
    parameters = [
        pytest.param(backend, arguments, id=f"{name}-{backend.name}", marks=backend.marks)
        for name, (backends, arguments) in table.items()
        for backend in dict.fromkeys(_with_tpu(backends) + (CUDNN,) * (HOPPER in backends))
    ]
    return pytest.mark.parametrize(("backend", "arguments"), parameters)


def _with_tpu(backends):
    return (*backends, TPU) if XLA in backends or HOPPER in backends else backends
