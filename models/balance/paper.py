"""The published method as it serves: AlexNet names one of five tilts, and a Q-table one of five moves."""

import numpy as np

from .features import BalancePredictor

SIDE = 67
"""AlexNet's own input is 227 pixels a side. This is the least that leaves all of its layers."""
CLASS_TILTS_DEG = [-6.0, -2.5, 0.0, 2.5, 6.0]
"""The tilt that each class stands for, and that each move takes out."""


class PaperBalancePredictor(BalancePredictor):
    picture = "RGB", (SIDE, SIDE)

    def tilt_rad(self, pixels: np.ndarray) -> np.ndarray:
        return np.radians(CLASS_TILTS_DEG)[self.run(pixels)[0].argmax(axis=1)]
