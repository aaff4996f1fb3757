"""Plots a run."""

from pathlib import Path

from matplotlib.figure import Figure

from benchmarks.contenders import COLUMNS, OURS
from benchmarks.report import Run

_PANELS = {
    "microseconds": "Time (µs)",
    "teraflops_per_second": "TFLOP/s",
    "gigabytes_per_second": "GB/s",
    "temporary_megabytes": "Temporary memory (MB)",
    "compile_seconds": "Compile time (s)",
}
_STYLES = {
    contender: {"marker": marker, "color": f"C{index}", "fillstyle": "none"}
    for index, (contender, marker) in enumerate(zip(COLUMNS, "os^vDPX", strict=True))
}
_STYLES[OURS]["fillstyle"] = "full"


def write_plot(run: Run, path: Path) -> None:
    """A panel for each quantity, a line for each row, a mark for each contender."""
    rows = run.rows()
    figure = Figure(figsize=(16, 1.6 + 0.25 * len(rows)), layout="constrained")
    panels = figure.subplots(1, len(_PANELS), sharey=True)
    for panel, (field, title) in zip(panels, _PANELS.items(), strict=True):
        for contender in run.contenders():
            lines = [line for line, row in enumerate(rows) if row.checked_time(contender)]
            values = [getattr(rows[line].results[contender], field) for line in lines]
            style = {"clip_on": False, "in_layout": False, **_STYLES[contender]}
            panel.plot(values, lines, linestyle="", label=contender, **style)
        if field in ("microseconds", "temporary_megabytes"):
            panel.set_xscale("symlog", linthresh=1)
            panel.set_xlim(right=max(10, panel.get_xlim()[1]))
        panel.set_xlim(left=1 if field == "microseconds" else 0)
        panel.set_title(title)
        panel.grid(alpha=0.3)
    panels[0].set_yticks(range(len(rows)), [f"{row.name} {row.pass_name}" for row in rows])
    panels[0].set_ylim(len(rows) - 0.5, -0.5)
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=7)
    figure.suptitle(f"{run.device}, JAX {run.versions['jax']}")
    figure.savefig(path, dpi=100)


def write_speed_ups(run: Run, path: Path) -> None:
    """One pair of bars for each workload."""
    names = list(dict.fromkeys(row.name for row in run.rows()))
    figure = Figure(figsize=(2 + 0.3 * len(names), 4.5), layout="constrained")
    panel = figure.subplots()
    for pass_name, shift in (("forward", -0.2), ("train", 0.2)):
        rows = [row for row in run.rows() if row.pass_name == pass_name]
        bars = {names.index(row.name) + shift: row.speed_up - 1 for row in rows if row.speed_up}
        panel.bar([*bars], [*bars.values()], width=0.4, bottom=1, label=pass_name)
    panel.axhline(1, color="black", linewidth=0.8)
    panel.set_yscale("log", base=2)
    low, high = panel.get_ylim()
    panel.set_yticks([x for x in (0.25, 0.5, 0.8, 1, 1.5, 2, 4, 8, 16, 32) if low <= x <= high])
    panel.yaxis.set_major_formatter("{x:g}\N{MULTIPLICATION SIGN}")
    panel.set_xticks(range(len(names)), names, rotation=45, ha="right")
    panel.set(title=f"Speed-up over the fastest JAX peer, {run.device}")
    panel.grid(axis="y", alpha=0.3)
    panel.legend()
    figure.savefig(path, dpi=100)
