"""Shin, Kang and Baek's networks as they serve: ten steps of 10 ms, from the state 100 ms ago."""

import numpy as np

from ..predictor import Columns
from ..windows import Windows
from .features import DynamicsPredictor, features, is_full


class PaperDynamicsPredictor(DynamicsPredictor):
    def predict(self, windows: Windows) -> Columns:
        """The paper expects no efforts, so a contact shows only as an angle far from the expected one."""
        state, full = features(windows), is_full(windows)
        (position_rad,) = self.run(state)
        miss = np.abs(position_rad - state[:, 0, 0]) / self.settings["threshold_rad"]
        position_rad[~full] = np.nan
        return {
            "position_rad": position_rad,
            "residual_nm": np.full_like(position_rad, np.nan),
            "contact_score": np.where(full, miss.max(axis=1), 0),
        }
