"""Runs each workload in a process of its own: all compile at once, then they are timed in turn.

Tracing holds the GIL, so threads would not do. A crash or a hang costs one case: the rest of
its workload goes to a new process.
"""

import contextlib
import itertools
import multiprocessing
import time
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection, wait

from benchmarks.cases import Case, Result, Settings, Status, Step, run_cases

type Runner = Callable[[list[Case], Settings], Iterator[Step | Result]]

# Timing takes a second or so, and a hung kernel holds up every workload behind it.
_TIMING_SHARE_OF_TIMEOUT = 0.2


def run_in_process(cases: list[Case], settings: Settings) -> Iterator[Step | Result]:
    """For a TPU, which only one process can use."""
    for remaining in _by_workload(cases):
        while remaining:
            for event in run_cases(list(remaining), settings):
                _strike_off(remaining, event)
                yield event


def run_in_workers(
    cases: list[Case], settings: Settings, count: int, timeout: float, runner: Runner = run_cases
) -> Iterator[Step | Result]:
    """Yields one result for every case, from at most `count` processes at a time."""
    pending = _by_workload(cases)
    while pending:
        workers = [_Worker(remaining, settings, timeout, runner) for remaining in pending[:count]]
        try:
            yield from _follow(workers)
            for worker in workers:
                worker.resume()
                yield from _follow([worker])
        finally:
            for worker in workers:
                worker.stop()
        pending = [remaining for remaining in pending if remaining]


def _by_workload(cases: list[Case]) -> list[list[Case]]:
    return [list(row) for _, row in itertools.groupby(cases, lambda case: (case.group, case.name))]


def _strike_off(remaining: list[Case], event: Step | Result) -> None:
    if isinstance(event, Result):
        finished = (event.pass_name, event.contender)
        remaining[:] = [case for case in remaining if (case.pass_name, case.contender) != finished]


def _follow(workers: list["_Worker"]) -> Iterator[Step | Result]:
    """Relays the workers' events until each has ended or waits for its turn."""
    while busy := [worker for worker in workers if worker.is_busy]:
        patience = min(worker.deadline for worker in busy) - time.monotonic()
        wait([worker.connection for worker in busy], max(patience, 0))
        for worker in busy:
            for event in worker.poll():
                _strike_off(worker.remaining, event)
                yield event
            if not worker.remaining:
                worker.stop()


class _Worker:
    def __init__(
        self, remaining: list[Case], settings: Settings, timeout: float, runner: Runner
    ) -> None:
        self.remaining = remaining
        self._timeout = timeout
        self._has_stopped = False
        self._begin(Step("compile"))
        context = multiprocessing.get_context("spawn")
        self.connection, far_end = context.Pipe()
        arguments = (far_end, runner, remaining, settings)
        self._process = context.Process(target=_serve, args=arguments, daemon=True)
        self._process.start()
        far_end.close()

    @property
    def is_busy(self) -> bool:
        return not self._has_stopped and self._step.action != "wait"

    def resume(self) -> None:
        if not self._has_stopped:
            self._begin(Step("time"))
            with contextlib.suppress(ConnectionError):  # `poll` reports a worker that has died.
                self.connection.send(None)

    def stop(self) -> None:
        self._has_stopped = True
        self._process.kill()

    def poll(self) -> list[Step | Result]:
        if not self.connection.poll():
            if time.monotonic() < self.deadline:
                return []
            return self._give_up("timed out", f"no answer in {self._limit:g} s; see --timeout")
        try:
            event = self.connection.recv()
        except (EOFError, ConnectionError):
            self._process.join(timeout=5)
            return self._give_up("crashed", f"exit code {self._process.exitcode}")
        if event is None:
            self.stop()
            return []
        if isinstance(event, Step):
            self._begin(event)
        return [event]

    def _begin(self, step: Step) -> None:
        self._step = step
        self._limit = self._timeout * (_TIMING_SHARE_OF_TIMEOUT if step.action == "time" else 1)
        self.deadline = time.monotonic() + self._limit

    def _give_up(self, status: Status, note: str) -> list[Step | Result]:
        self.stop()
        self._process.join(timeout=5)  # A hung kernel must leave the GPU before the next is timed.
        cases = [self._step.case] if self._step.case in self.remaining else self.remaining
        return [Result.of(case, status, f"{self._step.action} step: {note}") for case in cases]


def _serve(connection: Connection, runner: Runner, cases: list[Case], settings: Settings) -> None:
    for event in runner(cases, settings):
        connection.send(event)
        if event == Step("wait"):
            connection.recv()
    connection.send(None)
