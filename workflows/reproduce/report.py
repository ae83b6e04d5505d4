"""Where an experiment puts its tables and plots, and how it tells its progress."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl
import torch
from matplotlib.figure import Figure

from ...cell.progress import Progress
from ...models.fitting import Run


class Report:
    def __init__(self, folder: Path, seed: int, effort: float, progress: Progress) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self.folder, self.seed, self.effort, self.progress = folder, seed, effort, progress
        self.tables: dict[str, list[dict[str, Any]]] = {}
        self._sections: list[str] = []

    def amount(self, full: int, least: int) -> int:
        """A lesser effort also takes less data."""
        return max(round(full * min(self.effort, 1)), least)

    def run(self, step: str) -> Run:
        """Every network starts from the same seed, whichever was trained before it."""
        torch.manual_seed(self.seed)
        self.progress(step, 0)
        return Run(self.seed, self.effort, report=lambda done: self.progress(step, done))

    def table(self, name: str, caption: str, rows: Sequence[Mapping[str, Any]]) -> None:
        frame = pl.DataFrame(rows, infer_schema_length=None)
        frame.write_csv(self.folder / f"{name}.csv")
        self.tables[name] = frame.to_dicts()
        lines = [
            frame.columns,
            ["---"] * frame.width,
            *([_text(cell) for cell in row] for row in frame.rows()),
        ]
        self._sections.append(f"## {caption}\n\n" + "\n".join(f"| {' | '.join(line)} |" for line in lines))

    @contextmanager
    def plot(
        self, name: str, caption: str, rows: int = 1, columns: int = 1, **options: Any
    ) -> Iterator[list[Any]]:
        """The axes of a new figure, row by row."""
        figure = Figure(figsize=(3 + 3 * columns, 1.5 + 2.6 * rows), layout="constrained")
        figure.suptitle(f"{caption} (simulated)")
        yield list(figure.subplots(rows, columns, squeeze=False, **options).flat)
        figure.savefig(self.folder / f"{name}.png", dpi=110)
        self._sections.append(f"![{caption}]({name}.png)")

    def write(self, title: str) -> Path:
        path = self.folder / "report.md"
        method = (
            f"Simulated, with seed {self.seed} and effort {self.effort:g}. Published figures are named so."
        )
        path.write_text("\n\n".join([f"# {title}", method, *self._sections]) + "\n", encoding="utf-8")
        return path


def confusion(truth: np.ndarray, predicted: np.ndarray, classes: int) -> np.ndarray:
    """Percent of each true class, by row, that went to each column."""
    counts = np.bincount(truth * classes + predicted, minlength=classes**2).reshape(classes, classes)
    return 100 * counts / np.maximum(counts.sum(axis=1, keepdims=True), 1)


def draw_confusion(axes: Any, percent: np.ndarray, names: Sequence[str]) -> None:
    axes.imshow(percent, cmap="Blues", vmin=0, vmax=100)
    axes.set(xticks=range(len(names)), xticklabels=names, yticks=range(len(names)), yticklabels=names)
    axes.set(xlabel="Predicted", ylabel="True")
    for (row, column), value in np.ndenumerate(percent):
        axes.text(
            column, row, f"{value:.0f}", ha="center", va="center", color="white" if value > 50 else "black"
        )


def _text(cell: Any) -> str:
    return (
        "" if cell is None else f"{cell:.3g}" if isinstance(cell, float) and abs(cell) < 1000 else str(cell)
    )
