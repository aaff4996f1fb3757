"""Runs each job in a process of its own: all compile at once, then they are timed in turn.

A job is a list of cases. Its runner announces each step, and gives a case's result after a step
that names that case. Tracing holds the GIL, so threads would not do. A crash or a hang costs one
case: the rest of its job goes to a new process.
"""

import contextlib
import multiprocessing
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from multiprocessing.connection import Connection, wait
from typing import Any, Literal, NamedTuple

# Timing takes a second or so, and a hung kernel holds up every job behind it.
_TIMING_SHARE_OF_TIMEOUT = 0.2
_START_METHOD = "forkserver" if sys.platform == "linux" else "spawn"


class Step(NamedTuple):
    """Announces what comes next, so that a crash or a hang can be laid at its door."""

    action: Literal["compile", "wait", "time"]
    case: Any = None  # None: work that all the cases share


type Runner[Case, Result] = Callable[[list[Case]], Iterator[Step | Result]]
type Loss = Literal["crashed", "timed out"]


def run_in_process[Case, Result](
    jobs: list[list[Case]], runner: Runner[Case, Result]
) -> Iterator[Step | Result]:
    """For a TPU, which only one process can use."""
    for remaining in map(list, jobs):
        while remaining:
            for event in runner(list(remaining)):
                if isinstance(event, Step):
                    case = event.case
                else:
                    remaining.remove(case)
                yield event


def run_in_workers[Case, Result](
    jobs: list[list[Case]],
    runner: Runner[Case, Result],
    lost: Callable[[Case, Loss, str], Result],
    count: int,
    timeout: float,
    preload: Sequence[str] = (),
) -> Iterator[Step | Result]:
    """Yields one result for every case, from at most `count` processes at a time.

    `lost` makes the result of a case that gave none. The modules in `preload` are imported once
    for all workers, and must not touch the device.
    """
    multiprocessing.set_forkserver_preload(list(preload))
    pending = [list(job) for job in jobs]
    while pending:
        workers = [_Worker(remaining, runner, lost, timeout) for remaining in pending[:count]]
        try:
            yield from _follow(workers)
            for worker in workers:
                worker.resume()
                yield from _follow([worker])
        finally:
            for worker in workers:
                worker.stop()
        pending = [remaining for remaining in pending if remaining]


def _follow(workers: list["_Worker"]) -> Iterator[Any]:
    """Relays the workers' events until each has ended or waits for its turn."""
    while busy := [worker for worker in workers if worker.is_busy]:
        patience = min(worker.deadline for worker in busy) - time.monotonic()
        wait([worker.connection for worker in busy], max(patience, 0))
        for worker in busy:
            yield from worker.poll()


class _Worker:
    """Strikes each case off `remaining` as its result comes."""

    def __init__(self, remaining: list, runner: Runner, lost: Callable, timeout: float) -> None:
        self._remaining, self._lost, self._timeout = remaining, lost, timeout
        self._has_stopped = False
        context: Any = multiprocessing.get_context(_START_METHOD)
        self.connection, far_end = context.Pipe()
        arguments = (far_end, runner, remaining)
        self._process = context.Process(target=_serve, args=arguments, daemon=True)
        self._process.start()
        far_end.close()
        self._begin(Step("compile"))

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

    def poll(self) -> list:
        if not self.connection.poll():
            if time.monotonic() < self.deadline:
                return []
            return self._give_up("timed out", f"no answer in {self._limit:g} s; see --timeout")
        try:
            event = self.connection.recv()
        except (EOFError, ConnectionError):
            self._process.join(timeout=5)
            return self._give_up("crashed", f"exit code {self._process.exitcode}")
        if isinstance(event, Step):
            self._begin(event)
        elif event is not None:
            self._remaining.remove(self._step.case)
        if event is None or not self._remaining:
            self.stop()
        return [] if event is None else [event]

    def _begin(self, step: Step) -> None:
        self._step = step
        self._limit = self._timeout * (_TIMING_SHARE_OF_TIMEOUT if step.action == "time" else 1)
        self.deadline = time.monotonic() + self._limit

    def _give_up(self, loss: Loss, note: str) -> list:
        self.stop()
        self._process.join(timeout=5)  # A hung kernel must leave the GPU before the next is timed.
        cases = [self._step.case] if self._step.case in self._remaining else list(self._remaining)
        for case in cases:
            self._remaining.remove(case)
        return [self._lost(case, loss, f"{self._step.action} step: {note}") for case in cases]


def _serve(connection: Connection, runner: Runner, cases: list) -> None:
    for event in runner(cases):
        connection.send(event)
        if isinstance(event, Step) and event.action == "wait":
            connection.recv()
    connection.send(None)
