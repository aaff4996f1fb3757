"""Compiles and then times the cases of one workload, reporting each step as it goes."""

import dataclasses
import functools
import math
import textwrap
import time
from collections.abc import Callable, Iterator
from typing import Literal, NamedTuple

import jax

from benchmarks import ours
from benchmarks.check import Accuracy
from benchmarks.contenders import OURS, TORCH, pass_function
from benchmarks.harness import Harness
from benchmarks.workers import Loss, Step
from benchmarks.workloads import Pass, Workload
from rlx_jax import timing

type Status = Literal["ok", "mismatch", "refused", "skipped", "out of memory", "failed"] | Loss


class Case(NamedTuple):
    group: str
    name: str
    workload: Workload
    pass_name: Pass
    contender: str


class Settings(NamedTuple):
    implementation: str | None = None  # of rlx_jax
    score_limit: float = 1e9  # bytes of scores past which the unfused peers are skipped


@dataclasses.dataclass
class Result:
    group: str
    name: str
    pass_name: Pass
    contender: str
    status: Status
    note: str = ""
    interface: str = ""  # through which rlx_jax is called
    implementation: str | None = None
    microseconds: float | None = None
    teraflops_per_second: float | None = None
    gigabytes_per_second: float | None = None
    temporary_megabytes: float | None = None
    compile_seconds: float | None = None
    error: float | None = None

    @classmethod
    def of(cls, case: Case, status: Status, note: str = "") -> "Result":
        interface = case.workload.interface_name if case.contender == OURS else ""
        return cls(case.group, case.name, case.pass_name, case.contender, status, note, interface)


class _Spelling(NamedTuple):
    """One way in which a contender can run a case, ready to time."""

    result: Result
    measure: Callable[[], tuple[float, Accuracy]]


def by_workload(cases: list[Case]) -> list[list[Case]]:
    """The workers' jobs. PyTorch compiles for long, so it gets jobs of its own."""
    return _grouped(cases, lambda case: (case.group, case.name, case.contender == TORCH))


def equal_calls(cases: list[Case]) -> list[list[Case]]:
    """Groups a peer's cases that make the very same call, so that only the first has to run."""

    def call(case: Case) -> tuple:
        is_ours = case.contender == OURS
        return (
            case if is_ours else (case.workload.as_peers_see_it(), case.pass_name, case.contender)
        )

    return _grouped(cases, call)


def _grouped(cases: list[Case], key: Callable[[Case], tuple]) -> list[list[Case]]:
    groups: dict[tuple, list[Case]] = {}
    for case in cases:
        groups.setdefault(key(case), []).append(case)
    return list(groups.values())


def run_cases(settings: Settings, cases: list[Case]) -> Iterator[Step | Result]:
    """Times nothing before its "wait" step. Stops early after a fault on the device."""
    yield Step("compile")
    harness = Harness(cases[0].workload, {case.pass_name for case in cases})
    ready = []
    for case in cases:
        yield Step("compile", case)
        if isinstance(spellings := _compile(harness, case, settings), Result):
            yield spellings
        else:
            ready.append((case, spellings))
    if not ready:
        return
    yield Step("compile")
    timing.measure(jax.jit(jax.numpy.exp), 0.0)  # The profiler loads while others compile too.
    yield Step("wait")
    for case, spellings in ready:
        yield Step("time", case)
        results = [_time(case, spelling) for spelling in spellings]
        yield min(results, key=fastest_first)
        if any(result.status == "failed" for result in results):
            return  # A CUDA fault would fail everything that follows in this process.


def fastest_first(result: Result) -> tuple[bool, float]:
    """A sort key, which puts unchecked times last."""
    return result.status != "ok", result.microseconds or math.inf


def _compile(harness: Harness, case: Case, settings: Settings) -> list[_Spelling] | Result:
    """Returns a result if there is nothing to time."""
    workload = case.workload
    score_bytes = 4 * workload.batch * workload.heads * workload.q_len * workload.kv_len
    scores_fit = score_bytes <= settings.score_limit
    if case.contender == "xla" and not scores_fit:
        return Result.of(case, "skipped", f"its scores take {score_bytes / 1e9:.2g} GB")
    try:
        if case.contender == TORCH:
            return _compile_torch(harness, case, scores_fit)
        return [_compile_jax(harness, case, settings)]
    except Exception as error:
        return _failure(case, error, "refused")


def _compile_jax(harness: Harness, case: Case, settings: Settings) -> _Spelling:
    result = Result.of(case, "ok")
    options = {"implementation": settings.implementation} if case.contender == OURS else {}
    start = time.perf_counter()
    function = pass_function(case.workload, case.pass_name, case.contender, **options)
    compiled = harness.compile(function)
    result.compile_seconds = time.perf_counter() - start
    if case.contender == OURS:
        plan = ours.plan(case.workload, harness.input_shapes, **options)
        result.implementation = plan.implementation
    if memory := compiled.memory_analysis():
        result.temporary_megabytes = memory.temp_size_in_bytes / 1e6
    return _Spelling(result, functools.partial(harness.measure, compiled, case.pass_name))


def _compile_torch(harness: Harness, case: Case, scores_fit: bool) -> list[_Spelling]:
    from benchmarks import torch_peer  # Late, since PyTorch is optional and slow to import.

    return [
        _Spelling(
            dataclasses.replace(Result.of(case, "ok"), implementation=name),
            functools.partial(harness.measure, call, case.pass_name, torch_peer.Pending.to_jax),
        )
        for name, call in torch_peer.spellings(case.workload, case.pass_name, scores_fit).items()
    ]


def _time(case: Case, spelling: _Spelling) -> Result:
    try:
        seconds, accuracy = spelling.measure()
    except Exception as error:
        return _failure(case, error, "failed")
    return dataclasses.replace(
        spelling.result,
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
