"""Times the Hopper tiles of a search space on one workload, beside those that the rule chooses."""

import argparse
import dataclasses
import itertools
import json
import os
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Annotated, Any, Literal
from unittest import mock

import jax
import pydantic
from tabulate import tabulate

from benchmarks import ours
from benchmarks.cases import Case, Result, Settings, by_workload, fastest_first, run_cases
from benchmarks.contenders import OURS
from benchmarks.inputs import make_inputs
from benchmarks.workers import Step, run_in_workers
from benchmarks.workloads import CONFIGS, ConfigError, Pass, Workload, load_workloads, read_config
from rlx_jax.backends.hopper import backward_rule, budget, forward_rule
from rlx_jax.backends.hopper.tiles import BackwardTiles, DecodeTiles, ForwardTiles

type Changes = dict[str, int]
type Space = dict[str, dict[str, list[int]]]
type _Values = Annotated[
    list[pydantic.StrictBool | pydantic.PositiveInt], pydantic.Field(min_length=1)
]

_KINDS = {"forward": ForwardTiles, "decode": DecodeTiles, "backward": BackwardTiles}
_FILE = pydantic.TypeAdapter(dict[Literal["forward", "decode", "backward"], dict[str, _Values]])
_RULES = {"forward": forward_rule, "train": backward_rule}
_TIMEOUT_SECONDS = 100


class _Unfit(ValueError):
    """The tile is over a budget, or no kernel is written for it."""


def load_space(path: Path) -> Space:
    space = read_config(path, _FILE)
    if not any(space.values()):
        raise ConfigError(f"{path}: nothing to search; see configs/tiles.toml for an example")
    for kind, table in space.items():
        known = [
            field.name for field in dataclasses.fields(_KINDS[kind]) if field.type in (int, bool)
        ]
        if unknown := [name for name in table if name not in known]:
            raise ConfigError(f"{path}: {kind}.{unknown[0]}: the fields are {', '.join(known)}")
    return space


def candidates(workload: Workload, pass_name: Pass, space: Space) -> list[Changes]:
    """The rule's own choice, which changes nothing, and then all else that fits."""
    inputs = jax.eval_shape(lambda: make_inputs(workload))
    plan = ours.plan(workload, inputs, device="H100", implementation="mosaic_gpu")
    kind = "backward" if pass_name == "train" else str(plan.tiles).partition(":")[0]
    table, found = space.get(kind, {}), []
    for values in itertools.product(*table.values()):
        changes = dict(zip(table, values, strict=True))
        try:
            with _changed(pass_name, changes):
                ours.plan(workload, inputs, device="H100")
        except _Unfit:
            continue
        found.append(changes)
    return [{}, *filter(None, found)]


def _changed(pass_name: Pass, changes: Changes) -> AbstractContextManager:
    choose = _RULES[pass_name].choose

    def choose_changed(problem: Any, operands: Any, device: Any) -> Any:
        tiles = dataclasses.replace(choose(problem, operands, device), **changes)
        if not budget.of(problem, operands, tiles).fits:
            raise _Unfit
        if pass_name == "forward" and not forward_rule.can_run(problem, operands, tiles):
            raise _Unfit
        return tiles

    return mock.patch.object(_RULES[pass_name], "choose", choose_changed)


def _run_changed(cases: list[Case]) -> Iterator[Step | Result]:
    with _changed(cases[0].pass_name, json.loads(cases[0].name)):
        yield from run_cases(Settings("mosaic_gpu"), cases)


def main(command_line: list[str]) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.tiles", description=__doc__)
    parser.add_argument("row", help="the name of a workload")
    parser.add_argument("pass_name", choices=list(_RULES), help="train varies the backward tile")
    parser.add_argument("--config", type=Path, default=CONFIGS / "accelerator.toml")
    parser.add_argument("--space", type=Path, default=CONFIGS / "tiles.toml")
    arguments = parser.parse_args(command_line)
    try:
        space, groups = load_space(arguments.space), load_workloads(arguments.config)
    except ConfigError as error:
        parser.exit(2, f"{error}\n")
    workloads = {name: row for group in groups.values() for name, row in group.items()}
    if (workload := workloads.get(arguments.row)) is None:
        parser.exit(2, f"{arguments.config}: {arguments.row} is none of {', '.join(workloads)}\n")
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # The workers share the GPU.
    if jax.default_backend() != "gpu":
        parser.exit(2, f"the tile search needs a Hopper GPU, not a {jax.default_backend()}\n")

    cases = [
        Case(arguments.row, json.dumps(changes), workload, arguments.pass_name, OURS)
        for changes in candidates(workload, arguments.pass_name, space)
    ]
    jobs, count = by_workload(cases), os.cpu_count() or 1
    preload = ["benchmarks.cases"]
    events = run_in_workers(jobs, _run_changed, Result.of, count, _TIMEOUT_SECONDS, preload)
    results = sorted((event for event in events if isinstance(event, Result)), key=fastest_first)
    lines = [("the rule" if x.name == "{}" else x.name, x.status, x.microseconds) for x in results]
    print(tabulate(lines, ["Tile", "Status", "µs"], "github", floatfmt=".1f"))


if __name__ == "__main__":
    main(sys.argv[1:])
