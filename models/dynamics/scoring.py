"""The mean angle error 100 ms ahead, in degrees, and how well contacts are found."""

import numpy as np
import polars as pl

from ...cell.errors import CellError
from ...storage.tables import episode_rows, joint_columns, label_runs, stream_values
from ..examples import ahead, answers
from .features import HORIZON_MS, DynamicsPredictor, coasting_rad

SETTLE_NS = 300_000_000
"""An arm rings for a moment after it is let go; an alarm then belongs to that contact."""
LATE_NS = 50_000_000
"""A label can start this long after the efforts show the touch."""


def near_contact(table: pl.DataFrame, before_ns: int) -> np.ndarray:
    """Which rows lie in a labelled contact, in its aftermath, or up to `before_ns` ahead of it."""
    near = np.zeros(len(table), bool)
    for episode in episode_rows(table) if "contact" in table.columns else []:
        time_ns = table["time_ns"][episode].to_numpy()
        for run in label_runs(table[episode], "contact"):
            span_ns = [time_ns[run.start] - before_ns, time_ns[run.stop - 1] + SETTLE_NS]
            near[episode][slice(*time_ns.searchsorted(span_ns))] = True
    return near


def score(predictor: DynamicsPredictor, table: pl.DataFrame) -> tuple[dict[str, float | None], pl.DataFrame]:
    values = stream_values(table, "joints")
    joints = values.shape[1] // 3
    predictor.require_joints(joints)
    rows, columns = answers(predictor, table, values)
    full = np.isfinite(columns["position_rad"][:, 0]) if columns else np.zeros(0, bool)
    if not full.any():
        raise CellError(
            f"No episode runs for 200 ms without a gap of over {predictor.window.max_gap_ns / 1e6:g} ms, so there is "
            "nothing to score. A dynamics model needs about the rate that it was trained on."
        )
    later_rad = ahead(table, values[:, :joints], rows, np.array([HORIZON_MS * 1_000_000]))[:, 0]
    scores = {
        "error": np.degrees(np.abs(columns["position_rad"] - values[rows, :joints])[full].mean()),
        "naive_error": np.degrees(
            np.nanmean(np.abs(coasting_rad(values[rows].reshape(-1, 3, joints)) - later_rad))
        ),
        "samples": full.sum(),
    }
    effort_nm = np.abs(columns["residual_nm"][~near_contact(table, LATE_NS)[rows]]).mean(axis=1)
    scores["effort_error_nm"] = np.median(effort_nm) if np.isfinite(effort_nm).any() else None
    alarm = columns["contact_score"] > 1
    if "contact" in table.columns:
        scores |= _score_contacts(table, rows, alarm)
    angles = pl.DataFrame(columns["position_rad"], joint_columns(joints)[:joints], orient="row")
    times = table[rows].select("episode", "time_s")
    return scores, times.hstack(angles).with_columns(contact=alarm.astype(np.int8)).filter(full)


def _score_contacts(table: pl.DataFrame, rows: np.ndarray, alarm: np.ndarray) -> dict[str, float | None]:
    time_ns, alarmed, contacts = table["time_ns"].to_numpy(), rows[alarm], label_runs(table, "contact")
    during = [alarmed[slice(*alarmed.searchsorted([run.start, run.stop]))] for run in contacts]
    delays_ns = [
        time_ns[hits[0]] - time_ns[run.start] for run, hits in zip(contacts, during, strict=True) if len(hits)
    ]
    is_near, is_due = (near_contact(table, before_ns)[rows] for before_ns in (0, LATE_NS))
    return {
        "contacts": len(contacts),
        "detected": len(delays_ns),
        "median_delay_ms": float(np.median(delays_ns)) / 1e6 if delays_ns else None,
        "detected_within_50_ms": sum(bool(delay_ns <= 50_000_000) for delay_ns in delays_ns),
        "false_alarms": _runs(alarm & ~is_due),
        "early_alarms": _runs(alarm & is_due & ~is_near),
    }


def _runs(flags: np.ndarray) -> int:
    return int((flags & ~np.append(False, flags[:-1])).sum())
