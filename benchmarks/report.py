"""Writes a run as JSON and as Markdown tables. As a command, prints a line for each workload."""

import argparse
import dataclasses
import statistics
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import pydantic
from tabulate import tabulate

from benchmarks.cases import Result
from benchmarks.contenders import COLUMNS, OURS, TORCH

# Below about this many operations a byte, memory sets the pace.
_MEMORY_BOUND_INTENSITY = {"cpu": 10, "gpu": 250, "tpu": 250}


class Row(NamedTuple):
    """One pass of one workload."""

    group: str
    name: str
    pass_name: str
    results: dict[str, Result]  # by contender

    def checked_time(self, contender: str) -> float | None:
        result = self.results.get(contender)
        return result.microseconds if result and result.status == "ok" else None

    @property
    def best_peer(self) -> str | None:
        peers = [peer for peer in self.results if peer not in (OURS, TORCH)]
        times = [(time, peer) for peer in peers if (time := self.checked_time(peer))]
        return min(times)[1] if times else None

    @property
    def speed_up(self) -> float | None:
        """Over the fastest JAX peer."""
        return self.speed_up_over(self.best_peer or "")

    def speed_up_over(self, contender: str) -> float | None:
        ours, theirs = self.checked_time(OURS), self.checked_time(contender)
        return theirs / ours if ours and theirs else None


@dataclasses.dataclass
class Run:
    command: str
    device: str
    platform: str
    versions: dict[str, str]
    results: list[Result]

    def rows(self) -> list[Row]:
        grouped: dict[tuple[str, str, str], dict[str, Result]] = defaultdict(dict)
        for result in self.results:
            grouped[result.group, result.name, result.pass_name][result.contender] = result
        return [Row(*key, results) for key, results in grouped.items()]

    def contenders(self) -> list[str]:
        present = {result.contender for result in self.results}
        return [contender for contender in COLUMNS if contender in present]


RUN_JSON = pydantic.TypeAdapter(Run)


def write_report(run: Run, folder: Path) -> None:
    (folder / "results.json").write_bytes(RUN_JSON.dump_json(run, indent=1) + b"\n")
    (folder / "results.md").write_text(markdown(run) + "\n", encoding="utf-8")


def markdown(run: Run) -> str:
    versions = ", ".join(f"{name} {version}" for name, version in run.versions.items())
    clock = "the device time of all kernels in a call" if run.platform == "gpu" else "wall clock"
    method = (
        f"`{run.command}` on {run.device} with {versions}.\n"
        f"Times are in µs: {clock}, median of 9. Speed-ups are over the best JAX peer.\n"
        "Rate, temporary memory, compile time and relative error are those of rlx_jax."
    )
    sections = (method, _notes(run), _times_table(run), _means_table(run))
    return "\n\n".join(filter(None, sections))


def compact_table(run: Run) -> str:
    """One line for each workload, with both of its passes."""
    lines: dict[tuple[str, str], dict[str, str]] = defaultdict(dict)
    for row in run.rows():
        ours, best = row.results.get(OURS), row.results.get(row.best_peer or "")
        title = row.pass_name.capitalize()
        lines[row.group, row.name] |= {
            "Group": row.group,
            "Workload": row.name,
            "Interface": ours.interface if ours else "",
            title: _time(ours),
            f"{title}: best peer": f"{_time(best)} {best.contender}" if best else "",
            f"{title}: speed-up": _ratio(row.speed_up),
            f"{title}: over PyTorch": _ratio(row.speed_up_over(TORCH)),
        }
    return _table(list(lines.values()))


def _times_table(run: Run) -> str:
    contenders = [contender for contender in run.contenders() if contender != TORCH]
    lines = []
    for row in run.rows():
        ours, torch = row.results.get(OURS), row.results.get(TORCH)
        line = {"Workload": row.name, "Pass": row.pass_name}
        line["Implementation"] = (ours and ours.implementation) or ""
        line |= {contender: _time(row.results.get(contender)) for contender in contenders}
        line |= {"Best peer": row.best_peer or "", "Speed-up": _ratio(row.speed_up)}
        line["PyTorch"] = f"{_time(torch)} {torch.implementation or ''}" if torch else ""
        line["Over PyTorch"] = _ratio(row.speed_up_over(TORCH))
        lines.append(line | _details(ours, run.platform))
    return _table(lines)


def _details(result: Result | None, platform: str) -> dict[str, str]:
    if not (result and result.teraflops_per_second and result.gigabytes_per_second):
        return {}
    operations, traffic = result.teraflops_per_second, result.gigabytes_per_second
    is_memory_bound = 1e3 * operations / traffic < _MEMORY_BOUND_INTENSITY[platform]
    return {
        "Rate": f"{_number(traffic)} GB/s" if is_memory_bound else f"{_number(operations)} TFLOP/s",
        "Temp. MB": _number(result.temporary_megabytes),
        "Compile s": _number(result.compile_seconds),
        "Error": "" if result.error is None else f"{result.error:.0e}",
    }


def _means_table(run: Run) -> str:
    groups = defaultdict(list)
    for row in run.rows():
        groups[row.group].append(row)
    lines = [
        {
            "Geometric mean": group,
            "Forward": _mean([row for row in rows if row.pass_name == "forward"]),
            "Train": _mean([row for row in rows if row.pass_name == "train"]),
            "Both": _mean(rows),
            "Lowest row": _summary(min, [row.speed_up for row in rows]),
            "Lowest over PyTorch": _summary(min, [row.speed_up_over(TORCH) for row in rows]),
        }
        for group, rows in groups.items()
    ]
    return _table(lines) if run.contenders() != [OURS] else ""


def _mean(rows: list[Row]) -> str:
    return _summary(statistics.geometric_mean, [row.speed_up for row in rows])


def _summary(reduce: Callable[[list[float]], float], ratios: list[float | None]) -> str:
    if not (known := [ratio for ratio in ratios if ratio]):
        return ""
    coverage = f" ({len(known)} of {len(ratios)} rows)" if len(known) < len(ratios) else ""
    return _ratio(reduce(known)) + coverage


def _notes(run: Run) -> str:
    """What went wrong. A JAX peer's reason for refusing is routine, and stays in the JSON."""
    return "\n".join(
        f"- {result.contender}, {result.name} {result.pass_name}, {result.status}: {result.note}"
        for result in run.results
        if result.status != "ok"
        and (result.contender in (OURS, TORCH) or result.status not in ("refused", "skipped"))
    )


def _table(lines: list[dict[str, str]]) -> str:
    """Leaves out the columns that are empty."""
    titles = dict.fromkeys(title for line in lines for title in line)
    columns = {title: [line.get(title, "") for line in lines] for title in titles}
    filled = {title: cells for title, cells in columns.items() if any(cells)}
    return tabulate(filled, "keys", "github", disable_numparse=True)


def _time(result: Result | None) -> str:
    if result is None:
        return ""
    return _number(result.microseconds) if result.status == "ok" else result.status


def _number(value: float | None) -> str:
    if value is None:
        return ""
    return f"{value:.0f}" if value >= 100 else f"{value:.1f}" if value >= 1 else f"{value:.2g}"


def _ratio(value: float | None) -> str:
    return f"{value:.2f}×" if value else ""  # noqa: RUF001


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.report", description=__doc__)
    parser.add_argument("path", type=Path, help="the results.json of a run")
    path = parser.parse_args().path
    try:
        run = RUN_JSON.validate_json(path.read_bytes())
    except (OSError, pydantic.ValidationError) as error:
        parser.exit(2, f"{path}: cannot read a run's results: {error}\n")
    print(compact_table(run), _means_table(run), sep="\n\n")


if __name__ == "__main__":
    main()
