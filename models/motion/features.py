"""The motion model as it serves: one second of each person's seven points in, half a second out."""

from typing import Any

import numpy as np

from ...cell.cellfile import Cell
from ...cell.records import POINTS, MotionPrediction, Skeleton
from ..predictor import Columns, Predictor
from ..windows import Windows, WindowSpec

PARENTS = [0, 0, 1, 2, 0, 4, 5]
FRAME_MS = 1000 / 30
WINDOW = WindowSpec(
    lags_ms=tuple(frames * FRAME_MS for frames in (0, 1, 2, 3, 4, 6, 9, 13, 20, 29)),
    rate_hz=30,
    warm_up_ms=29 * FRAME_MS,
    allows_hidden=True,
)
HORIZONS_NS = np.array(MotionPrediction.HORIZONS_MS) * 1_000_000


def features(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Windows of poses, `(windows, lags, 7, 3)`, with hidden points filled in; and which those were."""
    poses_m = values.reshape(*values.shape[:2], len(POINTS), 3)
    hidden = np.any(np.isnan(poses_m), axis=3)
    if len(gappy := np.flatnonzero(hidden.any(axis=(1, 2)))):
        poses_m = poses_m.copy()
        poses_m[gappy] = _filled(poses_m[gappy], hidden[gappy])
    return poses_m, hidden


def _filled(poses_m: np.ndarray, hidden: np.ndarray) -> np.ndarray:
    """A hidden point keeps the offset from its parent that it had at the nearest lag that shows it."""
    lag = np.arange(poses_m.shape[1])
    apart = np.abs(lag[:, None] - lag).astype(np.int8)[:, None]
    nearest = (apart + np.int8(64) * hidden.transpose(0, 2, 1)[:, None]).argmin(axis=3)[..., None]
    filled_m, unseen = np.nan_to_num(np.take_along_axis(poses_m, nearest, axis=1)), hidden.all(axis=1)
    seen = np.expand_dims(~unseen, (1, 3))
    centre_m = (filled_m * seen).sum(axis=2) / np.maximum(seen.sum(axis=2), 1)
    for point, parent in enumerate(PARENTS):
        parent_m = filled_m[:, :, parent] if point else centre_m
        moved_m = parent_m - np.take_along_axis(parent_m, nearest[:, :, point], axis=1)
        filled_m[:, :, point] = np.where(seen[:, :, point], filled_m[:, :, point] + moved_m, parent_m)
    return filled_m


class MotionPredictor(Predictor):
    name, stream, window = "motion", "skeleton", WINDOW

    def readings(self, record: Skeleton) -> list[np.ndarray]:
        return [points_m.reshape(len(points_m), -1) for points_m in record.points_m.swapaxes(0, 1)]

    def predict(self, windows: Windows) -> Columns:
        poses_m, hidden = features(windows.values)
        points_m, radius_m = self.forecast(poses_m, hidden)
        unseen = hidden.all(axis=1)
        points_m.swapaxes(1, 2)[unseen] = radius_m[unseen] = np.nan
        return {"points_m": points_m, "radius_m": radius_m}

    def forecast(self, poses_m: np.ndarray, hidden: np.ndarray) -> list[np.ndarray]:
        """Points `(windows, horizons, 7, 3)`, and the radius around the last of each."""
        return self.run(poses_m, hidden)

    def record(self, columns: Columns, cell: Cell, source: int, header: dict[str, Any]) -> MotionPrediction:
        return MotionPrediction(
            **header, person=source, points_m=columns["points_m"], radius_m=columns["radius_m"]
        )
