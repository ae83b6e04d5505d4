"""Archived predictions against the truth that came later, beside the naive yardsticks, ten seconds at a time."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import polars as pl

from ...cell.cellfile import Cell
from ...cell.errors import CellError
from ...cell.records import POINTS
from ...models.balance.scoring import tilt_classes
from ...models.dynamics.features import HORIZON_MS, coasting_rad
from ...models.examples import ahead
from ...models.measures import MEASURES
from ...models.motion.features import FRAME_MS, HORIZONS_NS
from ...models.motion.scoring import coasting_m
from ...models.reach.labels import find_reaches
from ...models.reach.scoring import nearest_slot
from ...storage.labels import true_tilts, with_slots, within
from ...storage.spans import Span, usual_arm
from ...storage.tables import SKELETON_COLUMNS, stream_values
from .reaches import Hand
from .stretches import STRETCH

Misses = Iterator[tuple[str, pl.DataFrame]]
"""A measure, with rows of `time_ns`, `version`, `error` and `naive_error`.

A breakdown's rows also have `part`, and those of a confusion matrix `predicted`.
"""
Rows = list[dict[str, Any]]


def by_stretch(misses: Misses) -> tuple[Rows, Rows]:
    """Rows of `scores`, and of `breakdowns`. A median keeps a touch, or a lift of the table, from being an error."""
    wholes, parts = [], []
    for measure, each in misses:
        error = pl.median("error") if measure.startswith(("effort", "tilt_left")) else pl.mean("error")
        known = each.cast({"error": pl.Float64, "naive_error": pl.Float64}).filter(
            pl.col("error").is_finite()
        )
        keys = [
            pl.col(name).cast(pl.String) for name in ("version", "part", "predicted") if name in each.columns
        ]
        scores = known.group_by(STRETCH, *keys, maintain_order=True).agg(
            error, pl.col("naive_error").fill_nan(None).mean(), samples=pl.len(), measure=pl.lit(measure)
        )
        if "part" in each.columns:
            parts += scores.to_dicts()
        else:
            wholes += scores.with_columns(model=pl.lit(MEASURES[measure].model)).to_dicts()
    return wholes, parts


def reach_misses(
    span: Span, tracks: dict[Hand, pl.DataFrame], reaches: pl.DataFrame, cell: Cell | None
) -> Misses:
    """Between 10% and 95% of each reach's path, filed under the reach's start."""
    predicted = span.rows("reach_predictions", columns=["time_ns", "hand", "version", "slot"])
    served = reaches.sort("time_ns").join_asof(
        predicted["time_ns", "version"], on="time_ns", strategy="nearest"
    )
    yield (
        "aborted",
        served.select("time_ns", "version", error=pl.col("label").is_null(), naive_error=None).drop_nulls(
            "version"
        ),
    )
    parts = []
    for (hand, point), own in reaches.drop_nulls("label").partition_by("hand", "point", as_dict=True).items():
        track = with_slots(tracks[hand, point], own).with_columns(episode="reach_ns")
        try:
            found = find_reaches(track, stream_values(track, "markers"))
        except CellError:  # the hand never moved
            continue
        tenths = pl.Series(10 * found.share_done, nan_to_null=True).floor().clip(0, 9).cast(pl.Int64)
        scored = track.with_columns(percent=10 * tenths + 5, counts=found.scored).drop_nulls("percent")
        scored = scored.join(predicted.filter(hand=hand), on="time_ns", suffix="_predicted")
        naive = None
        if cell and cell.slots and len(scored):
            naive = pl.Series(nearest_slot(stream_values(scored, "markers"), cell.slots)) != scored["slot"]
        wrong = pl.col("slot") != pl.col("slot_predicted")
        parts.append(
            scored.with_columns(time_ns="reach_ns", error=wrong, naive_error=pl.lit(naive, pl.Boolean))
        )
    if parts:
        yield "slot_by_share", (every := pl.concat(parts)).with_columns(part="percent")
        yield "slot", (counted := every.filter("counts"))
        yield "slot_confusion", counted.with_columns(part="slot", predicted="slot_predicted")


def motion_misses(span: Span, skeleton: pl.DataFrame) -> Misses:
    """Of every person, with hidden points or without."""
    forecasts, by_horizon, by_point = span.rows("motion_predictions"), [], []
    for (person,), samples in skeleton.drop_nulls("person").partition_by("person", as_dict=True).items():
        for horizon_ns in HORIZONS_NS:
            own = forecasts.filter(person=person, horizon_ms=horizon_ns // 10**6)
            matched, values = _around(
                samples, "skeleton", own, np.array([-round(FRAME_MS * 1e6), 0, horizon_ns])
            )
            before_m, now_m, truth_m = values.reshape(-1, 3, len(POINTS), 3).swapaxes(0, 1)
            forecast_m = matched.select(SKELETON_COLUMNS).to_numpy().reshape(truth_m.shape)
            guesses_m = forecast_m, coasting_m(now_m, before_m, horizon_ns)
            misses_mm = [1000 * np.linalg.norm(at_m - truth_m, axis=2) for at_m in guesses_m]
            by_horizon.append(_mean_misses(matched, *misses_mm).with_columns(part=horizon_ns // 10**6))
            if horizon_ns == HORIZONS_NS[-1]:
                by_point += _each_miss(matched, POINTS, *misses_mm)
    if by_horizon:
        yield "position_by_horizon", (every := pl.concat(by_horizon))
        yield "position", every.filter(part=HORIZONS_NS[-1] // 10**6).drop("part")
        yield "position_by_point", pl.concat(by_point)


def dynamics_misses(span: Span, joints: pl.DataFrame, carries: pl.DataFrame) -> Misses:
    """In a carry the table's weight is on the arm, so its efforts are not scored."""
    expected = usual_arm(span.rows("dynamics_predictions"))
    if joints.is_empty() or expected.is_empty():
        return
    matched, values = _around(joints, "joints", expected, np.array([-HORIZON_MS * 1_000_000, 0]))
    then, now = values.reshape(-1, 2, 3, values.shape[2] // 3).swapaxes(0, 1)
    guesses_rad = matched.select(pl.col(r"^position_\d+$")).to_numpy(), coasting_rad(then)
    if guesses_rad[0].shape == guesses_rad[1].shape:
        misses_deg = [np.degrees(np.abs(rad - now[:, 0])) for rad in guesses_rad]
        yield "angle", _mean_misses(matched, *misses_deg)
        yield "angle_by_joint", pl.concat(_each_miss(matched, range(1, now.shape[2] + 1), *misses_deg))
    free = expected.filter(~within(expected["time_ns"], carries))
    effort_nm = free.select(pl.col(r"^residual_\d+$").abs())
    yield "effort", free.select("time_ns", "version", error=effort_nm.mean_horizontal(), naive_error=None)
    yield "effort_by_joint", pl.concat(_each_miss(free, range(1, effort_nm.width + 1), effort_nm.to_numpy()))


def balance_misses(span: Span, moves: pl.DataFrame) -> Misses:
    """The yardstick takes the table to be level, and so makes no move."""
    yield (
        "tilt_left",
        moves.select("time_ns", "version", error=-pl.col("reward"), naive_error=pl.col("tilt_deg").abs()),
    )
    frames = span.rows("balance_predictions")
    frames = frames.with_columns(true_rad=true_tilts(span, frames["time_ns"])).drop_nulls(
        ["tilt_rad", "true_rad"]
    )
    seen_deg, true_deg = np.degrees(frames["tilt_rad", "true_rad"].to_numpy()).T
    seen, truth, level = (tilt_classes(tilt_deg) for tilt_deg in (seen_deg, true_deg, 0 * true_deg))
    yield "tilt_class", (classes := frames.with_columns(error=seen != truth, naive_error=level != truth))
    yield "tilt_confusion", classes.with_columns(part=truth, predicted=seen)
    yield (
        "tilt",
        frames.select("time_ns", "version", error=abs(seen_deg - true_deg), naive_error=abs(true_deg)),
    )


def _around(
    samples: pl.DataFrame, stream: str, predictions: pl.DataFrame, lags_ns: np.ndarray
) -> tuple[pl.DataFrame, np.ndarray]:
    """The predictions whose sample is archived, and the stream's values at these times around each."""
    rows = samples.with_row_index().select("index", "time_ns").unique("time_ns")
    matched = predictions.join(rows, on="time_ns").sort("index")
    return matched, ahead(samples, stream_values(samples, stream), matched["index"].to_numpy(), lags_ns)


def _mean_misses(predictions: pl.DataFrame, misses: np.ndarray, naive_misses: np.ndarray) -> pl.DataFrame:
    """Over the points or joints that both the model and the yardstick can be scored on."""
    known = np.isfinite(misses + naive_misses)
    counts = np.where(known.any(axis=1), known.sum(axis=1), np.nan)
    error, naive_error = (np.where(known, each, 0).sum(axis=1) / counts for each in (misses, naive_misses))
    return predictions.select("time_ns", "version", error=error, naive_error=naive_error)


def _each_miss(
    predictions: pl.DataFrame,
    parts: Iterable[object],
    misses: np.ndarray,
    naive_misses: np.ndarray | None = None,
) -> list[pl.DataFrame]:
    """Likewise, for each point or joint by itself."""
    known = misses if naive_misses is None else np.where(np.isfinite(naive_misses), misses, np.nan)
    return [
        predictions.select(
            "time_ns",
            "version",
            part=pl.lit(str(part)),
            error=known[:, at],
            naive_error=None if naive_misses is None else naive_misses[:, at],
        )
        for at, part in enumerate(parts)
    ]
