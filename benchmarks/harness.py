"""One workload, ready to time any function of its inputs and to check what that returns.

harness = Harness(load_workloads()["dense"]["d64-4k"])
compiled = harness.compile(pass_function(harness.workload, "train"))
seconds, accuracy = harness.measure(compiled, "train")
"""

import dataclasses
import functools
import time
from collections.abc import Callable, Iterable
from typing import Any

import jax

from benchmarks.check import Accuracy, Sample, judge, measure_errors, reference
from benchmarks.contenders import Outputs
from benchmarks.inputs import Inputs, make_inputs
from benchmarks.workloads import Pass, Workload
from rlx_jax import timing

# A GPU slows down under sustained load, so every contender starts after the same pause.
REST_SECONDS = 0.1
# XLA's search over matmul kernels takes minutes, and needs the GPU to itself.
UNTUNED = {"xla_gpu_autotune_level": 0, "xla_gpu_enable_triton_gemm": False}


@dataclasses.dataclass
class Unjitted:
    """A function to time as it is."""

    function: Callable
    trace = lower = NotImplemented  # Without these, the profiler would put a `jit` around it.

    def __call__(self, *arguments: Any) -> Any:
        return self.function(*arguments)


class Harness:
    """Compiles when it is built, but holds no device memory until `inputs` is first used."""

    def __init__(self, workload: Workload, passes: Iterable[Pass] | None = None) -> None:
        self.workload = workload
        self._make_inputs = _compile_untimed(functools.partial(make_inputs, workload))
        self.input_shapes: Inputs = _shapes(self._make_inputs)
        passes = set(passes or workload.passes)
        # A train pass's reference holds the forward pass's too.
        widest: Pass = "train" if "train" in passes else "forward"
        self._reference = _compile_untimed(
            functools.partial(reference, workload, widest), self.input_shapes
        )
        output, gradients = self.input_shapes.cotangent, self.input_shapes.operands
        self._measure_errors = {
            name: _compile_untimed(
                functools.partial(measure_errors, workload),
                (output, gradients if name == "train" else {}),
                _shapes(self._reference),
            )
            for name in passes
        }

    @functools.cached_property
    def inputs(self) -> Inputs:
        return self._make_inputs()

    @functools.cached_property
    def _expected(self) -> Sample:
        return self._reference(self.inputs)

    def compile(self, function: Callable[[Inputs], Outputs]) -> jax.stages.Compiled:
        return jax.jit(function).lower(self.input_shapes).compile()

    def check(self, outputs: Outputs, pass_name: Pass) -> Accuracy:
        return judge(self.workload, self._measure_errors[pass_name](outputs, self._expected))

    def measure(
        self, compiled: Callable, pass_name: Pass, to_jax: Callable[[Any], Outputs] = tuple
    ) -> tuple[float, Accuracy]:
        """Returns the median time in seconds, and the accuracy of a timed call's outputs."""
        jax.block_until_ready(self._expected)
        time.sleep(REST_SECONDS)
        outputs, seconds = timing.measure(compiled, self.inputs)
        return seconds, self.check(to_jax(outputs), pass_name)


def _compile_untimed(function: Callable, *shapes: Any) -> jax.stages.Compiled:
    return jax.jit(function).lower(*shapes).compile(UNTUNED)


def _shapes(compiled: jax.stages.Compiled) -> Any:
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), compiled.out_info)
