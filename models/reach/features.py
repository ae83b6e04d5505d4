"""The reach model as it serves.

The network says where the hand will stop, as a mixture of heavy-tailed blobs, and whether this is a
reach at all. Slots are then weighed by their likelihood, so a cell can have any number of them.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ...cell.cellfile import Cell
from ...cell.records import POINTS, Markers, ReachPrediction, Skeleton
from ..predictor import Columns, Predictor
from ..windows import Windows, WindowSpec

WINDOW = WindowSpec(lags_ms=(0, 20, 40, 70, 100, 150, 200, 300, 450, 700, 1100, 2500))
TAIL = 6
"""The degrees of freedom of each blob, a Student's t."""

Slots = Mapping[str, Sequence[float]]


def likelihood(points_m: Any, centre_m: Any, whiten: Any, weight: Any) -> Any:
    """`(windows, points)` densities, up to a constant, in numpy or torch. Points may vary by window."""
    off = (points_m[:, None] - centre_m[:, :, None]) @ whiten
    return (weight[..., None] * (1 + (off * off).sum(3) / TAIL) ** (-(TAIL + 3) / 2)).sum(1)


class ReachPredictor(Predictor):
    name, stream, window = "reach", "markers", WINDOW

    @classmethod
    def stream_in(cls, cell: Cell) -> str:
        return "skeleton" if cell.skeleton and not cell.markers else "markers"

    def readings(self, record: Markers | Skeleton) -> list[np.ndarray]:
        hands_m = record.points_m
        if isinstance(record, Skeleton):
            hands_m = hands_m[:, :, POINTS.index(self.settings["wrist"])]
        return list(hands_m.swapaxes(0, 1))

    def predict(self, windows: Windows) -> Columns:
        names = "centre_m", "whiten", "weight", "end_m", "reaching"
        return dict(zip(names, self.run(windows.values), strict=True))

    def probabilities(self, columns: Columns, slots: Slots) -> np.ndarray:
        """Of each slot, given that this is a reach."""
        slots_m = np.array([*slots.values()])[None]
        weights = likelihood(slots_m, columns["centre_m"], columns["whiten"], columns["weight"])
        weights **= self.settings["sharpness"]
        return weights / weights.sum(axis=1, keepdims=True)

    def slots_in(self, cell: Cell) -> Slots:
        """Trained on this very cell, it knows best where hands stop, until the cell file moves that slot."""
        learned, listed = self.settings["slots"], self.settings.get("listed_slots", {}).get(cell.id, {})
        return {
            name: learned[name] if name in learned and listed.get(name) == list(at_m) else at_m
            for name, at_m in cell.slots.items()
        } or learned

    def record(self, columns: Columns, cell: Cell, source: int, header: dict[str, Any]) -> ReachPrediction:
        slots = self.slots_in(cell)
        return ReachPrediction(
            **header,
            hand=source,
            slots=list(slots),
            probability=self.probabilities(columns, slots),
            reaching=columns["reaching"],
            end_m=columns["end_m"],
        )
