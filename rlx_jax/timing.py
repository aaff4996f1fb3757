"""Times a compiled function on whichever device runs it."""

import statistics
import time
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.experimental.mosaic.gpu import profiler


def measure[Output](
    function: Callable[..., Output], *arguments: Any, repeats: int = 9
) -> tuple[Output, float]:
    """Returns a jitted function's output and its median time in seconds, after one warm-up call.

    On a GPU that is the device time of all the kernels in a call; elsewhere, the wall clock.
    """
    timer = _kernel_times if jax.default_backend() == "gpu" else _wall_clock_times
    output, seconds = timer(function, arguments, repeats)
    return output, statistics.median(seconds)


def _kernel_times(function: Callable, arguments: tuple, repeats: int) -> tuple[Any, list[float]]:
    def profile(iterations: int) -> tuple[Any, list[float]]:
        output, milliseconds = profiler.measure(function, iterations=iterations)(*arguments)
        if milliseconds is None:
            raise RuntimeError("the GPU profiler recorded no kernel; is another profiler attached?")
        return output, (np.atleast_1d(milliseconds) / 1e3).tolist()

    try:
        return profile(repeats)
    except jax.errors.JaxRuntimeError:
        raise
    except RuntimeError:
        # The profiler cannot tell calls apart when their kernels overlap and so change order.
        outputs, seconds = zip(*(profile(1) for _ in range(repeats)), strict=True)
        return outputs[0], np.concatenate(seconds).tolist()


def _wall_clock_times(
    function: Callable, arguments: tuple, repeats: int
) -> tuple[Any, list[float]]:
    seconds = []
    for _ in range(1 + repeats):
        start = time.perf_counter()
        output = jax.block_until_ready(function(*arguments))
        seconds.append(time.perf_counter() - start)
    return output, seconds[1:]
