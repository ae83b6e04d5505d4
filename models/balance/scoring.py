"""The share of frames put in the wrong one of five classes of tilt."""

import numpy as np
import polars as pl

from .features import BalancePredictor, table_pixels

CLASS_EDGES_DEG = [-4.0, -1.0, 1.0, 4.0]
CLASSES = "< −4°", "−4 to −1°", "level", "1 to 4°", "> 4°"


def tilt_classes(tilt_deg: np.ndarray) -> np.ndarray:
    return np.searchsorted(CLASS_EDGES_DEG, tilt_deg)


def class_errors(tilt_deg: np.ndarray, truth_deg: np.ndarray) -> tuple[float, float]:
    """The share of wrong classes, and that of always naming the commonest."""
    predicted, truth = tilt_classes(tilt_deg), tilt_classes(truth_deg)
    return (predicted != truth).mean(), 1 - np.bincount(truth).max() / len(truth)


def score(predictor: BalancePredictor, table: pl.DataFrame) -> tuple[dict[str, float | None], pl.DataFrame]:
    tilt_deg = np.degrees(predictor.tilt_rad(table_pixels(table, *predictor.picture)))
    truth_deg = np.degrees(table["tilt_rad"].to_numpy())
    error, naive_error = class_errors(tilt_deg, truth_deg)
    scores = {
        "error": error,
        "naive_error": naive_error,
        "tilt_error_deg": np.abs(tilt_deg - truth_deg).mean(),
        "samples": len(truth_deg),
    }
    return scores, table.select("episode", "time_s", file="episode", tilt_deg=tilt_deg)
