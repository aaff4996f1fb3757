"""A table of labelled cells that prints as text and draws as a picture."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from matplotlib.axes import Axes

# Of a larger table, only the top left corner is shown.
LARGEST_SIDE = 256
_LARGEST_LABELLED_SIDE = 64
_COLOURS = ("#a6cee3", "#b2df8a", "#fdbf6f", "#cab2d6", "#fb9a99", "#ffff99", "#8dd3c7", "#d9d9d9")


def colour(index: int) -> str:
    """A pale colour that differs from those of the neighbouring indices."""
    return _COLOURS[index % len(_COLOURS)]


class Cell(NamedTuple):
    label: str
    colour: str


class Grid(NamedTuple):
    title: str
    axes: tuple[str, str]  # What the rows and the columns count.
    shape: tuple[int, int]
    cell: Callable[[int, int], Cell]


class Drawable(ABC):
    """`print` gives a grid of text, and `draw` a picture of the same."""

    @abstractmethod
    def grid(self) -> Grid: ...

    def __str__(self) -> str:
        title, cells = _shown(self.grid())
        header = ["", *map(str, range(len(cells[0]) if cells else 0))]
        rows = [[str(index), *(cell.label for cell in row)] for index, row in enumerate(cells)]
        width = max(len(text) for row in (header, *rows) for text in row)
        lines = (" ".join(text.rjust(width) for text in row) for row in (header, *rows))
        return "\n".join([title, *lines])

    def draw(self, axes: Axes | None = None) -> Axes:
        """Draws on `axes`, or on a new figure. Save it with `.figure.savefig(path)`."""
        try:
            from matplotlib import colors, pyplot, ticker
        except ImportError as error:
            raise ImportError("drawing needs matplotlib; install rlx_jax[draw]") from error
        grid = self.grid()
        if 0 in grid.shape:
            raise ValueError(f"there is nothing to draw in a grid of {grid.shape}")
        title, cells = _shown(grid)
        rows, columns = len(cells), len(cells[0])
        labelled = max(rows, columns) <= _LARGEST_LABELLED_SIDE
        if axes is None:
            letters = max(len(cell.label) for row in cells for cell in row)
            width, height = (max(0.25, 0.07 * letters + 0.08), 0.25) if labelled else (0.04, 0.04)
            size = (max(columns * width + 0.7, 3.4), rows * height + 1.1)
            _, axes = pyplot.subplots(figsize=size, layout="constrained")
        axes.pcolormesh(
            [edge - 0.5 for edge in range(columns + 1)],
            [edge - 0.5 for edge in range(rows + 1)],
            [[colors.to_rgb(cell.colour) for cell in row] for row in cells],
            edgecolors="white" if labelled else "none",
            linewidth=0.5,
        )
        for row, line in enumerate(cells if labelled else []):
            for column, cell in enumerate(line):
                axes.text(column, row, cell.label, ha="center", va="center", fontsize=7)
        axes.set(ylabel=grid.axes[0], xlabel=grid.axes[1], ylim=(rows - 0.5, -0.5))
        axes.set_title(title, fontsize=9)
        for axis in (axes.xaxis, axes.yaxis):
            axis.set_major_locator(
                ticker.MaxNLocator(integer=True, steps=[1, 2, 4, 8], min_n_ticks=1)
            )
        return axes


def _shown(grid: Grid) -> tuple[str, list[list[Cell]]]:
    rows, columns = (min(side, LARGEST_SIDE) for side in grid.shape)
    cells = [[grid.cell(row, column) for column in range(columns)] for row in range(rows)]
    if (rows, columns) == grid.shape:
        return grid.title, cells
    return f"{grid.title}\nthe first {rows} x {columns} of {grid.shape[0]} x {grid.shape[1]}", cells
