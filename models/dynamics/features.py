"""The dynamics model as it serves. It looks back, since only then are the efforts known.

One head expects the present angles, from the state 100 ms ago and the efforts since. The other
expects the last 130 ms of effort, from the motion alone; what is left over reveals a contact.
"""

from dataclasses import replace
from typing import Any

import numpy as np

from ...cell.cellfile import Cell
from ...cell.errors import CellError
from ...cell.geometry import ArmGeometry
from ...cell.records import DynamicsPrediction, Joints
from ...storage.modelstore import StoredModel
from ..predictor import Columns, Predictor
from ..windows import Windows, WindowSpec

HORIZON_MS, FULL_MS = 100, 200
SPAN_MS, SPANS = 10, 13
WINDOW = WindowSpec(
    lags_ms=tuple(range(0, SPANS * SPAN_MS + 1, SPAN_MS // 2)),
    sealed_ms=(HORIZON_MS, 110, 120, 130, 140, 150, 170, 200, 250, 300, 400),
    rate_hz=100,
    warm_up_ms=SPAN_MS,
)
THEN = len(WINDOW.lags_ms)
"""Where the sealed lags begin, with the newest sample that is at least 100 ms old."""


def features(windows: Windows) -> np.ndarray:
    """`(windows, lags + 1, 3, joints)`: position, velocity and effort. The last row holds the true horizon, in s."""
    count, lags, width = windows.values.shape
    horizon_s = (
        (HORIZON_MS / 1000 + windows.slack_ns / 1e9).astype(np.float32).repeat(width).reshape(count, 1, width)
    )
    return np.concatenate([windows.values, horizon_s], axis=1).reshape(count, lags + 1, 3, -1)


def coasting_rad(then: Any, seconds: Any = HORIZON_MS / 1000) -> Any:
    """Where constant velocity leads from a `(windows, 3, joints)` state, in numpy or torch."""
    return then[:, 0] + then[:, 1] * seconds


def is_full(windows: Windows) -> np.ndarray:
    return windows.age_ns >= FULL_MS * 1e6


class DynamicsPredictor(Predictor):
    name, stream = "dynamics", "joints"

    def __init__(self, stored: StoredModel) -> None:
        super().__init__(stored)
        self.window = replace(WINDOW, **self.settings["window"])

    def require_joints(self, joints: int) -> None:
        if joints != self.settings["joints"]:
            raise CellError(
                f"Dynamics version {self.version} is for {self.settings['joints']} joints, and this arm has "
                f"{joints}. Train one on this arm."
            )

    def require_fit(self, cell: Cell) -> None:
        if cell.arm:
            self.require_joints(ArmGeometry(cell.arm).joints)

    def readings(self, record: Joints) -> list[np.ndarray]:
        self.require_joints(record.position_rad.shape[1])
        return [np.concatenate([record.position_rad, record.velocity_radps, record.effort_nm], axis=1)]

    def predict(self, windows: Windows) -> Columns:
        spans = windows.age_ns // (SPAN_MS * 1_000_000)
        position_rad, residual_nm, contact_score = self.run(features(windows), spans)
        position_rad[~is_full(windows)] = np.nan
        return {"position_rad": position_rad, "residual_nm": residual_nm, "contact_score": contact_score}

    def record(self, columns: Columns, cell: Cell, source: int, header: dict[str, Any]) -> DynamicsPrediction:
        return DynamicsPrediction(**header, **columns)
