"""Times rlx_jax and every installed peer on this machine's device, and checks each output."""

import argparse
import dataclasses
import fnmatch
import functools
import importlib.metadata
import importlib.util
import os
import shlex
import sys
from collections.abc import Iterator
from pathlib import Path

import jax
from tqdm import tqdm

from benchmarks.cases import Case, Result, Settings, by_workload, equal_calls, run_cases
from benchmarks.contenders import CONTENDERS, OURS, TORCH, installed_peers
from benchmarks.report import Run, markdown, write_report
from benchmarks.workers import Step, run_in_process, run_in_workers
from benchmarks.workloads import CONFIGS, ConfigError, load_workloads

_PACKAGES = ("jax", "nvidia-cudnn-cu13", "nvidia-cudnn-cu12", "tokamax", "flash-attn3-jax")
_GPU_BYTES_PER_WORKER = 2e9


def main(command_line: list[str]) -> int:
    """Returns 0 if every case of rlx_jax ran and matched the reference."""
    parser = _parser()
    arguments = parser.parse_args(command_line)
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # The workers share the GPU.
    device = jax.devices()[0]
    try:
        cases = _select_cases(arguments, device.platform)
        arguments.output.mkdir(parents=True, exist_ok=True)
    except (ConfigError, OSError) as error:
        parser.exit(2, f"{error}\n")

    command = shlex.join(["python", "-m", "benchmarks", *command_line])
    name = f"{os.cpu_count()} CPU cores" if device.platform == "cpu" else device.device_kind
    run = Run(command, name, device.platform, _versions(cases), results=[])
    _record(_events(cases, arguments, device), cases, run, arguments.output)
    print(markdown(run), flush=True)
    if not arguments.no_plots:
        from benchmarks import plot  # Late, since matplotlib is slow to import.

        plot.write_plot(run, arguments.output / "results.png")
        plot.write_speed_ups(run, arguments.output / "speed_ups.png")
    print(f"\nWrote the results in {arguments.output}")
    return any(result.status != "ok" for result in run.results if result.contender == OURS)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    add = parser.add_argument
    peers = [contender for contender in CONTENDERS if contender != OURS]
    add("--config", type=Path, help="default: configs/cpu.toml or configs/accelerator.toml")
    add("--groups", nargs="+", metavar="PATTERN", help="only these groups")
    add("--rows", nargs="+", metavar="PATTERN", help="only these workloads, such as 'd128-*'")
    add("--passes", nargs="+", choices=("forward", "train"), default=("forward", "train"))
    add("--peers", nargs="*", choices=peers, help="default: all that are installed; may be empty")
    add(
        "--torch",
        nargs="*",
        metavar="PATTERN",
        help="time PyTorch too: on these groups, or else on all; needs the torch extra",
    )
    add("--implementation", help="of rlx_jax; default: its own choice")
    add("--output", type=Path, default=Path("results"), help="a folder; default: %(default)s")
    add("--no-plots", action="store_true", help="write only results.md and results.json")
    add(
        "--workers",
        type=int,
        help="processes that compile at once; default: two a core on a GPU, else 0 (this process)",
    )
    add(
        "--timeout",
        type=float,
        default=100,
        help="seconds a worker may take to compile a case, a fifth of it to time one; default: 100",
    )
    add(
        "--score-limit",
        type=float,
        default=Settings().score_limit / 1e9,
        metavar="GB",
        help="skip XLA and unfused PyTorch when the score matrix is larger; default: %(default)g",
    )
    return parser


def _select_cases(arguments: argparse.Namespace, platform: str) -> list[Case]:
    path = arguments.config or CONFIGS / ("cpu.toml" if platform == "cpu" else "accelerator.toml")
    workloads = load_workloads(path)
    groups = _matching(list(workloads), arguments.groups, f"{path}: --groups")
    names = [name for group in groups for name in workloads[group]]
    names = _matching(names, arguments.rows, f"{path}: --rows")
    peers = installed_peers(platform) if arguments.peers is None else arguments.peers
    with_torch = _torch_groups(list(workloads), arguments.torch, path, platform)
    cases = [
        Case(group, name, workload, pass_name, contender)
        for group in groups
        for name, workload in workloads[group].items()
        for pass_name in workload.passes
        for contender in dict.fromkeys([OURS, *peers, *[TORCH] * (group in with_torch)])
        if name in names and pass_name in arguments.passes
    ]
    if not cases:
        raise ConfigError(f"{path}: the filters leave nothing to time (decode has no train pass)")
    return cases


def _torch_groups(
    groups: list[str], patterns: list[str] | None, path: Path, platform: str
) -> list[str]:
    if patterns is None:
        return []
    if platform == "tpu":
        raise ConfigError("--torch needs a GPU or a CPU, not a TPU")
    if not importlib.util.find_spec("torch"):
        raise ConfigError("--torch needs PyTorch: install the torch extra, as with EXTRAS=torch")
    return _matching(groups, patterns, f"{path}: --torch")


def _matching(names: list[str], patterns: list[str] | None, source: str) -> list[str]:
    for pattern in patterns or ():
        if not fnmatch.filter(names, pattern):
            raise ConfigError(f"{source} {pattern} matches none of {', '.join(names)}")
    return [name for name in names if any(fnmatch.fnmatch(name, p) for p in patterns or ["*"])]


def _events(
    cases: list[Case], arguments: argparse.Namespace, device: jax.Device
) -> Iterator[Step | Result]:
    """Runs the first of each group of equal calls."""
    firsts = [first for first, *_ in equal_calls(cases)]
    runner = functools.partial(
        run_cases, Settings(arguments.implementation, arguments.score_limit * 1e9)
    )
    count = arguments.workers or 0
    if arguments.workers is None and device.platform == "gpu":
        memory = (device.memory_stats() or {}).get("bytes_limit", 0)
        count = max(1, min(2 * (os.cpu_count() or 1), int(memory / _GPU_BYTES_PER_WORKER)))
    if count <= 0:
        return run_in_process(by_workload(firsts), runner)
    preload = ["benchmarks.cases"]
    if any(case.contender == "tokamax" for case in cases):
        preload.append("benchmarks.tokamax_peer")
    return run_in_workers(by_workload(firsts), runner, Result.of, count, arguments.timeout, preload)


def _record(events: Iterator[Step | Result], cases: list[Case], run: Run, folder: Path) -> None:
    """Shows progress, and rewrites the report after each result so that a cut run loses none."""
    sharing = {_key(group[0]): group for group in equal_calls(cases)}
    order = {_key(case): index for index, case in enumerate(cases)}
    interval = 0.1 if sys.stderr.isatty() else 5  # Keeps a log short.
    with tqdm(total=len(cases), unit="case", mininterval=interval, miniters=0) as progress:
        for event in events:
            if isinstance(event, Result):
                run.results += [
                    dataclasses.replace(event, group=case.group, name=case.name)
                    for case in sharing[_key(event)]
                ]
                run.results.sort(key=lambda result: order[_key(result)])
                write_report(run, folder)
            elif case := event.case:
                step = f"{event.action} {case.name} {case.pass_name} {case.contender}"
                progress.set_postfix_str(step, refresh=False)
            progress.update(len(run.results) - progress.n)


def _key(case: Case | Result) -> tuple[str, ...]:
    return case.group, case.name, case.pass_name, case.contender


def _versions(cases: list[Case]) -> dict[str, str]:
    has_torch = any(case.contender == TORCH for case in cases)
    return {
        package: distribution.version
        for package in _PACKAGES + ("torch",) * has_torch
        for distribution in importlib.metadata.distributions(name=package)
    }


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
