"""Compiles and then times the cases of one workload, reporting each step as it goes."""

import dataclasses
import math
import textwrap
import time
from collections.abc import Iterator
from typing import Literal, NamedTuple

import jax

from benchmarks import ours
from benchmarks.contenders import OURS, pass_function
from benchmarks.harness import Harness
from benchmarks.workloads import Pass, Workload
from rlx_jax import timing

type Status = Literal[
    "ok", "mismatch", "refused", "skipped", "out of memory", "failed", "crashed", "timed out"
]


class Case(NamedTuple):
    group: str
    name: str
    workload: Workload
    pass_name: Pass
    contender: str


class Settings(NamedTuple):
    implementation: str | None = None  # of rlx_jax
    score_limit: float = 1e9  # bytes of scores past which the xla peer is skipped


@dataclasses.dataclass
class Result:
    group: str
    name: str
    pass_name: Pass
    contender: str
    status: Status
    note: str = ""
    implementation: str | None = None
    microseconds: float | None = None
    teraflops_per_second: float | None = None
    gigabytes_per_second: float | None = None
    temporary_megabytes: float | None = None
    compile_seconds: float | None = None
    error: float | None = None

    @classmethod
    def of(cls, case: Case, status: Status, note: str = "") -> "Result":
        return cls(case.group, case.name, case.pass_name, case.contender, status, note)


class Step(NamedTuple):
    """Announces what comes next, so that a crash or a hang can be laid at its door."""

    action: Literal["compile", "wait", "time"]
    case: Case | None = None  # None: work that all the cases share


def run_cases(cases: list[Case], settings: Settings) -> Iterator[Step | Result]:
    """Times nothing before its "wait" step. Stops early after a fault on the device."""
    yield Step("compile")
    harness = Harness(cases[0].workload, {case.pass_name for case in cases})
    ready = []
    for case in cases:
        yield Step("compile", case)
        compiled, result = _compile(harness, case, settings)
        if compiled is None:
            yield result
        else:
            ready.append((case, compiled, result))
    if not ready:
        return
    yield Step("compile")
    timing.measure(jax.jit(jax.numpy.exp), 0.0)  # The profiler loads while others compile too.
    yield Step("wait")
    for case, compiled, result in ready:
        yield Step("time", case)
        yield (result := _time(harness, case, compiled, result))
        if result.status == "failed":
            return  # A CUDA fault would fail everything that follows in this process.


def _compile(
    harness: Harness, case: Case, settings: Settings
) -> tuple[jax.stages.Compiled | None, Result]:
    workload = case.workload
    score_bytes = 4 * workload.batch * workload.heads * workload.q_len * workload.kv_len
    if case.contender == "xla" and score_bytes > settings.score_limit:
        return None, Result.of(case, "skipped", f"its scores take {score_bytes / 1e9:.2g} GB")
    result = Result.of(case, "ok")
    options = {"implementation": settings.implementation} if case.contender == OURS else {}
    try:
        start = time.perf_counter()
        function = pass_function(workload, case.pass_name, case.contender, **options)
        compiled = harness.compile(function)
        result.compile_seconds = time.perf_counter() - start
        if case.contender == OURS:
            result.implementation = ours.plan(
                workload, harness.input_shapes, **options
            ).implementation
    except Exception as error:
        return None, _failure(case, error, "refused")
    if memory := compiled.memory_analysis():
        result.temporary_megabytes = memory.temp_size_in_bytes / 1e6
    return compiled, result


def _time(harness: Harness, case: Case, compiled: jax.stages.Compiled, result: Result) -> Result:
    try:
        seconds, accuracy = harness.measure(compiled, case.pass_name)
    except Exception as error:
        return _failure(case, error, "failed")
    return dataclasses.replace(
        result,
        status="mismatch" if accuracy.mismatch else "ok",
        note=accuracy.mismatch,
        error=accuracy.error if math.isfinite(accuracy.error) else None,
        microseconds=seconds * 1e6,
        teraflops_per_second=case.workload.flops(case.pass_name) / seconds / 1e12,
        gigabytes_per_second=case.workload.bytes_moved(case.pass_name) / seconds / 1e9,
    )


def _failure(case: Case, error: Exception, status: Status) -> Result:
    message = textwrap.shorten(f"{type(error).__name__}: {error}", 300)
    return Result.of(case, "out of memory" if "RESOURCE_EXHAUSTED" in message else status, message)
