"""Mavsar's classifier as it serves: the last S positions in, one output for each slot that it was trained on."""

import numpy as np

from ...storage.modelstore import StoredModel
from ..predictor import Columns
from ..windows import Windows, WindowSpec
from .features import ReachPredictor, Slots


class PaperReachPredictor(ReachPredictor):
    def __init__(self, stored: StoredModel) -> None:
        super().__init__(stored)
        self.window = WindowSpec(lags_ms=tuple(self.settings["lags_ms"]))
        self._known_m = np.array([*self.settings["slots"].values()])

    def predict(self, windows: Windows) -> Columns:
        """The paper has no idle state, so every moment is a reach."""
        (probability,) = self.run(windows.values)
        return {
            "probability": probability,
            "end_m": probability @ self._known_m,
            "reaching": np.ones(len(probability)),
        }

    def probabilities(self, columns: Columns, slots: Slots) -> np.ndarray:
        """Each output counts for the slot that lies nearest to where its reaches ended."""
        apart_m = np.linalg.norm(self._known_m[:, None] - [*slots.values()], axis=2)
        return columns["probability"] @ (apart_m.argmin(axis=1)[:, None] == np.arange(len(slots)))
