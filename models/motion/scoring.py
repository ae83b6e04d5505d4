"""How far the seven forecast points are from the truth, in mm, 500 ms ahead.

The score covers stretches in which every point is seen; `error_with_hidden_points` covers all.
"""

import numpy as np
import polars as pl

from ...cell.errors import CellError
from ...storage.tables import SKELETON_COLUMNS, episode_rows, stream_values
from ..examples import ahead, slide
from .features import FRAME_MS, HORIZONS_NS, PARENTS, WINDOW, MotionPredictor, features


def coasting_m(
    now_m: np.ndarray, frame_before_m: np.ndarray, horizon_ns: int = HORIZONS_NS[-1]
) -> np.ndarray:
    """The naive forecast: constant velocity over the last frame."""
    return now_m + (now_m - frame_before_m) * (horizon_ns / 1e6 / FRAME_MS)


def score(predictor: MotionPredictor, table: pl.DataFrame) -> tuple[dict[str, float | None], pl.DataFrame]:
    values = stream_values(table, "skeleton")
    rows, windows = slide(predictor.window, table, values)
    columns, horizon_ns = predictor.predict(windows), HORIZONS_NS[-1]
    forecast_m, poses_m = columns["points_m"][:, -1], features(windows.values)[0]
    naive_m = coasting_m(poses_m[:, 0], poses_m[:, 1])
    truth_m = ahead(table, values, rows, HORIZONS_NS[-1:]).reshape(forecast_m.shape)

    miss_m = np.linalg.norm(forecast_m - truth_m, axis=2)
    known = np.isfinite(miss_m)
    if not known.any():
        raise CellError("No episode runs for 1.5 s without a gap, so there is nothing to score.")
    scored = known & _is_complete(table, values, rows)[:, None]
    scored = scored if scored.any() else known
    last_m, later_m = (
        np.linalg.norm(at_m - at_m[:, PARENTS], axis=2) for at_m in (poses_m[:, 0], forecast_m)
    )
    bones = scored & (last_m > 0.01)
    scores = {
        "error": 1000 * miss_m[scored].mean(),
        "naive_error": 1000 * np.linalg.norm(naive_m - truth_m, axis=2)[scored].mean(),
        "coverage": (miss_m <= columns["radius_m"])[scored].mean(),
        "radius_mm": 1000 * columns["radius_m"][scored].mean(),
        "bone_error": np.nanmax(np.abs(later_m[bones] / last_m[bones] - 1), initial=0),
        "coverage_with_hidden_points": (miss_m <= columns["radius_m"])[known].mean(),
        "error_with_hidden_points": 1000 * miss_m[known].mean(),
        "samples": scored.any(axis=1).sum(),
    }
    # A forecast is filed under the time that it is for, spelled as the input spells it.
    times = table[rows].select("episode", time_ns=pl.col("time_ns") + int(horizon_ns), made_at_s="time_s")
    spelled = table.select("episode", "time_ns", "time_s").unique(["episode", "time_ns"])
    times = times.join(spelled, on=["episode", "time_ns"], how="left", maintain_order="left").select(
        "episode", pl.col("time_s").fill_null(pl.col("time_ns") / 1e9), "made_at_s"
    )
    return scores, times.hstack(
        pl.DataFrame(forecast_m.reshape(len(rows), -1), SKELETON_COLUMNS, orient="row")
    )


def _is_complete(table: pl.DataFrame, values: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """Whether no value is missing from the start of each row's window to the end of its forecast."""
    complete = np.ones(len(table), bool)
    for episode in episode_rows(table):
        time_ns = table["time_ns"][episode].to_numpy()
        missing_ns = time_ns[~np.isfinite(values[episode]).all(axis=1)]
        before = missing_ns.searchsorted(time_ns - WINDOW.warm_up_ms * 1e6)
        complete[episode] = before == missing_ns.searchsorted(time_ns + HORIZONS_NS[-1], "right")
    return complete[rows]
