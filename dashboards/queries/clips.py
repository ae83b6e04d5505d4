"""Some seconds of one cell with all its streams, and what they show at any one moment."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import polars as pl

from ...cell.cellfile import Cell
from ...cell.geometry import ArmGeometry
from ...cell.records import POINTS
from ...cell.separation import needed_gap_m
from ...storage.labels import label_events
from ...storage.layout import newest_ns
from ...storage.spans import Span, usual_arm
from ...storage.tables import HAND_COLUMNS, SKELETON_COLUMNS
from .cells import Broker, Status, status_of

LIVE_S = 20
LAG_NS = 3 * 10**9
"""The archive grows in steps of two seconds. The live page plays it this far behind, and so moves evenly."""
SEEN_NS = 250_000_000
"""Anything older than this at a moment is not drawn there."""
STEP_NS = 100_000_000
VIEWS = {"above": (1, 0), "side": (0, 2)}
_ARM_TO_ARM = [3, 2, 1, 0, 4, 5, 6]
_CIRCLE = np.stack([np.cos(turn := np.linspace(0, 2 * np.pi, 20, endpoint=False)), np.sin(turn)], axis=1)
_ROOM_M, _FAR_M, _MOST_SLOTS = 1.35, 1e6, 5


@dataclass(frozen=True)
class Clip:
    span: Span
    cell: Cell | None
    arm: ArmGeometry | None
    tables: dict[str, pl.DataFrame]
    traces: dict[str, pl.DataFrame]
    """Ten rows a second of `time_ns`, `series` and `value`, by what they show."""

    def at(self, table: str, time_ns: int) -> pl.DataFrame:
        """The newest rows at that moment: one for each hand or person."""
        rows = self.tables[table]
        stop = rows["time_ns"].search_sorted(time_ns, "right")
        newest = rows["time_ns"][stop - 1] if stop else -SEEN_NS
        return (
            rows[rows["time_ns"].search_sorted(newest, "left") : stop]
            if time_ns - newest < SEEN_NS
            else rows[:0]
        )

    def command(self, time_ns: int) -> dict[str, Any] | None:
        """The one in force, if it had not expired."""
        rows = self.at("commands", time_ns).filter(pl.col("expires_ns") >= time_ns)
        return rows.row(-1, named=True) if len(rows) else None


def read_clip(span: Span, poses_from_ns: int = 0) -> Clip:
    poses, cell = span.between(max(span.start_ns, poses_from_ns), span.end_ns), span.cell_file()
    tables = {
        "commands": span.rows(
            "commands",
            columns=["time_ns", "expires_ns", "hold", "cause", "reason", "slot", "speed_scale", "gap_m"],
        ),
        "joints": usual_arm(poses.rows("joints", columns=["time_ns", r"^position_\d+$"])),
        "markers": poses.rows("markers"),
        "skeleton": poses.rows("skeleton"),
        "forecasts": poses.rows("motion_predictions", pl.col("horizon_ms") == 500),
    }
    scores = span.rows("dynamics_predictions", columns=["time_ns", "contact_score"])
    reach = span.rows("reach_predictions", columns=["time_ns", "slots", "probabilities", "reaching"])
    tilts = span.rows("balance_predictions", columns=["time_ns", "tilt_rad"])
    true_tilts = label_events(span, "tilt_rad").rename({"start_ns": "time_ns"}).filter(span.holds())
    traces = {
        "speed": _trace(tables["commands"], Commanded=100 * pl.min("speed_scale")),
        "gap": _trace(tables["commands"], Distance=pl.min("gap_m")),
        "contact": _trace(scores, Score=pl.max("contact_score")),
        "slots": _slot_probabilities(reach),
        "tilt": pl.concat(
            _trace(rows, **{name: pl.last("tilt_rad").degrees()})
            for name, rows in (("Camera", tilts), ("Inclinometer", true_tilts))
        ),
    }
    return Clip(span, cell, ArmGeometry(cell.arm) if cell and cell.arm else None, tables, traces)


def newest_files(span: Span, now_ns: int) -> tuple[int, ...]:
    """Changes whenever the archiver has written more of the cell."""
    return tuple(
        newest_ns(span.archive, table, span.cell, now_ns) or 0
        for table in ("commands", "markers", "skeleton", "joints", "motion_predictions")
    )


def live_clip(span: Span, heard_ns: int) -> Clip:
    return read_clip(span.between(heard_ns - LIVE_S * 10**9 - 2 * LAG_NS, heard_ns), heard_ns - 2 * LAG_NS)


def live_moment(clip: Clip, now_ns: int) -> int:
    return min(now_ns - LAG_NS, clip.span.end_ns)


def status_at(clip: Clip, time_ns: int, now: Status) -> Status:
    """In step with the picture, unless something has gone wrong since."""
    if now.needs_someone or (command := clip.command(time_ns)) is None:
        return now
    return status_of(clip.cell, command, time_ns, time_ns, Broker(None, is_down=False))


def trace(clip: Clip, name: str, zero_ns: int, seconds: tuple[float, float]) -> pl.DataFrame:
    """With `at_s` counted from `zero_ns`, and a new `run` after each gap, so that no line bridges one."""
    rows = clip.traces[name].with_columns(at_s=(pl.col("time_ns") - zero_ns) / 1e9)
    is_gap = pl.col("time_ns").diff().fill_null(0) > 3 * STEP_NS
    rows = rows.with_columns(run=is_gap.cum_sum().over("series").cast(pl.Int32))
    return rows.filter(pl.col("at_s").is_between(*seconds)).drop("time_ns")


def slot_names(clip: Clip) -> list[str]:
    listed = list(clip.cell.slots) if clip.cell else []
    return listed if 0 < len(listed) <= _MOST_SLOTS else sorted(clip.traces["slots"]["series"].unique())


def gap_limits_m(cell: Cell | None) -> dict[str, float]:
    if not (cell and cell.arm):
        return {}
    speeds_mps = {"holds below": 0, "full speed above": cell.arm.top_speed_mps}
    return {name: needed_gap_m(mps, cell.arm, cell.separation) for name, mps in speeds_mps.items()}


def extents_m(clip: Clip) -> list[tuple[float, float]]:
    """Of x, y and z, all of one length. They follow the cell file, so the view stays put while people move."""
    cell = clip.cell
    places_m = np.reshape(
        [*cell.slots.values()] or ([cell.arm.position_m] if cell.arm else []) if cell else [], (-1, 3)
    )
    if not len(places_m):
        seen = [clip.tables["markers"][HAND_COLUMNS], clip.tables["skeleton"][SKELETON_COLUMNS[:3]]]
        seen_m = np.concatenate([rows.drop_nulls().to_numpy() for rows in seen])
        places_m = np.median(seen_m, axis=0, keepdims=True).round() if len(seen_m) else np.zeros((1, 3))
    middle_m = (places_m.min(axis=0) + places_m.max(axis=0)) / 2
    if cell and cell.arm:  # people stand on the side away from the robot
        middle_m[:2] += (middle_m - cell.arm.position_m)[:2].clip(-0.3, 0.3)
    half_m = max(_ROOM_M, np.ptp(places_m, axis=0).max() / 2 + 0.7)
    return [(round(float(at_m - half_m), 2), round(float(at_m + half_m), 2)) for at_m in middle_m]


def scene(clip: Clip, time_ns: int, view: str) -> pl.DataFrame:
    """Points `u`, `v` in metres, in order along each `line` of each `part`."""
    axes, lines = list(VIEWS[view]), []
    joints = clip.at("joints", time_ns).drop("time_ns").to_numpy()
    if clip.arm and len(joints) and joints.shape[1] == clip.arm.joints:
        lines.append(("Robot", "", clip.arm.points_m(joints[-1])[:, axes]))
    forecasts = clip.at("forecasts", time_ns)
    radii_m = forecasts.select(f"{point}_radius_m" for point in POINTS).to_numpy()
    for pose_m, own_m in zip(_poses_m(forecasts), radii_m, strict=True):
        lines += [
            ("Uncertainty", "", at_m + radius_m * _CIRCLE)
            for at_m, radius_m in zip(pose_m[:, axes], own_m, strict=True)
        ]
        lines.append(("In 0.5 s", "", pose_m[_ARM_TO_ARM][:, axes]))
    lines += [
        ("Person", "", pose_m[_ARM_TO_ARM][:, axes]) for pose_m in _poses_m(clip.at("skeleton", time_ns))
    ]
    lines += [
        ("Marker", "", at_m[None, axes]) for at_m in clip.at("markers", time_ns)[HAND_COLUMNS].to_numpy()
    ]
    chosen = (clip.command(time_ns) or {}).get("slot")
    for name, at_m in clip.cell.slots.items() if clip.cell else ():
        lines.append(("Robot's slot" if name == chosen else "Slot", name, np.array(at_m)[None, axes]))
    points = [
        (part, label, line, order, u, v)
        for line, (part, label, points_m) in enumerate(lines)
        for order, (u, v) in enumerate(points_m.tolist())
        if abs(u) < _FAR_M and abs(v) < _FAR_M
    ]
    schema = {
        "part": pl.String,
        "label": pl.String,
        "line": pl.Int32,
        "order": pl.Int32,
        "u": pl.Float64,
        "v": pl.Float64,
    }
    return pl.DataFrame(points, schema, orient="row")


def _poses_m(rows: pl.DataFrame) -> np.ndarray:
    return rows[SKELETON_COLUMNS].to_numpy().reshape(-1, len(POINTS), 3)


def _step() -> pl.Expr:
    return pl.col("time_ns") // STEP_NS * STEP_NS + STEP_NS // 2


def _trace(rows: pl.DataFrame, **series: pl.Expr) -> pl.DataFrame:
    thinned = rows.group_by(_step(), maintain_order=True).agg(**series)
    return thinned.unpivot(index="time_ns", variable_name="series").cast({"value": pl.Float64}).drop_nulls()


def _slot_probabilities(reach: pl.DataFrame) -> pl.DataFrame:
    """That some hand is on its way to each slot; only the likeliest slots, if there are many."""
    rows = (
        reach.explode("slots", "probabilities")
        .drop_nulls()
        .group_by(_step(), series="slots", maintain_order=True)
    )
    rows = rows.agg(value=(100 * pl.col("probabilities") * pl.col("reaching")).max().cast(pl.Float64))
    likeliest = rows.group_by("series").agg(pl.max("value")).top_k(_MOST_SLOTS, by="value")
    return rows.join(likeliest, on="series", how="semi", maintain_order="left")
