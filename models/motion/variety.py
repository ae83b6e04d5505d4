"""Examples for the motion model, and made-up variety that stretches a few minutes of them."""

from dataclasses import replace

import numpy as np
import polars as pl
import torch
from torch import Tensor

from ...cell.records import POINTS
from ..examples import ahead, slide, sparse
from ..windows import WindowSpec
from .features import HORIZONS_NS, WINDOW, features

MIRRORED = [0, 4, 5, 6, 1, 2, 3]
TEMPOS = 0.7, 0.85, 1, 1.15, 1.35, -0.85, -1.15
"""Below 0, time runs backwards. The network is told so, and never is when it serves."""
MOST_A_TEMPO = 30_000
OCCLUDED = 0.15


def examples(
    table: pl.DataFrame, values: np.ndarray, window: WindowSpec, horizons_ns: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Rows, their windows, and their truths `(rows, horizons, 7, 3)`, in which NaN is a hidden point."""
    rows, windows = slide(window, table, values)
    truth_m = ahead(table, values, rows, horizons_ns).reshape(len(rows), len(horizons_ns), len(POINTS), 3)
    usable = np.all(np.any(np.all(np.isfinite(truth_m), axis=3), axis=2), axis=1)
    return rows[usable], windows.values[usable], truth_m[usable]


def varied_examples(table: pl.DataFrame, values: np.ndarray, wanted: np.ndarray, seed: int) -> list[Tensor]:
    """Poses, hidden points, truths and whether time is reversed: the wanted rows at each tempo, some occluded."""
    rng, parts = np.random.default_rng(seed), []
    for tempo in TEMPOS:
        order = slice(None, None, 1 if tempo > 0 else -1)
        played = table[order].with_columns(pl.col("time_ns") * order.step)
        lags_ms = tuple(lag_ms * abs(tempo) for lag_ms in WINDOW.lags_ms)
        window = sparse(
            replace(WINDOW, lags_ms=lags_ms, warm_up_ms=WINDOW.warm_up_ms / 2), played, 50, MOST_A_TEMPO
        )
        rows, windows, truth_m = examples(
            played, values[order], window, (HORIZONS_NS * abs(tempo)).astype(int)
        )
        chosen = np.flatnonzero(wanted[order][rows])
        poses_m, hidden = features(occluded(windows[chosen], rng))
        parts.append(
            [poses_m, hidden.astype(np.float32), truth_m[chosen], np.full(len(chosen), tempo < 0, np.float32)]
        )
    return [torch.from_numpy(np.concatenate(arrays)) for arrays in zip(*parts, strict=True)]


def occluded(windows: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """In some windows, a few points vanish for a run of lags, which most often lasts up to now."""
    count, lags = windows.shape[:2]
    newest, length = rng.integers([-lags, 1], [lags, lags + 1], (count, 2)).clip(min=0).T[..., None]
    during = (np.arange(lags) >= newest) & (np.arange(lags) < newest + length)
    points = (rng.random((count, 1)) < OCCLUDED) & (rng.random((count, len(POINTS))) < 0.25)
    return np.where((during[..., None] & points[:, None]).repeat(3, axis=2), np.float32(np.nan), windows)


def mirror(points_m: Tensor) -> Tensor:
    return points_m[:, :, MIRRORED] * torch.tensor([-1.0, 1, 1])
