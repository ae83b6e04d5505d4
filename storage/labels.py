"""An archive's samples with their truths beside them, in the columns of a plain table."""

import numpy as np
import polars as pl

from ..cell.records import MAX_TIME_NS
from .spans import Span
from .sql import query_frame
from .tables import HAND_COLUMNS, WRISTS

MARKER = "marker"
TILT_GAP_NS = 250_000_000
"""A frame's tilt is interpolated between inclinometer readings that are at most this far apart."""
TOUCH_NS = 100_000_000, 600_000_000
"""Around each of the worker's contact records, which repeat every 500 ms while a touch lasts."""
FALSE_ALARM, NO_COMMANDS = "false_alarm", "no_commands"
_SAME_NS = 2 * 10**9
IS_ONSET = pl.col("time_ns").diff().fill_null(_SAME_NS + 1) > _SAME_NS
"""A hold that comes back within this time, for the same cause, is the same incident."""
LONGEST_EPISODE_NS = 30 * 60 * 10**9
_LONGEST_LABEL_NS = 60 * 10**9


def episodes_around(span: Span) -> pl.DataFrame:
    """The episodes that touch the span and their neighbours, with people's corrections."""
    wide = span.widened(LONGEST_EPISODE_NS, _LONGEST_LABEL_NS)
    query = (
        "SELECT * FROM episodes WHERE origin = $origin AND time_ns BETWEEN $start AND $end ORDER BY time_ns"
    )
    parameters = {"origin": span.origin, "start": wide.start_ns, "end": wide.end_ns}
    return query_frame(span.archive, query, parameters, span.cell, wide.start_ns, wide.end_ns)


def hand_tracks(span: Span, by_wrist: bool) -> dict[tuple[int, str], pl.DataFrame]:
    """`time_ns` and `hand_x`… of each marker, or of each person's wrists, by its place in the list and its name."""
    if by_wrist:
        rows = span.rows("skeleton", pl.col("person").is_not_null()).rename({"person": "hand"})
        names = {wrist: [f"{wrist}_{axis}" for axis in "xyz"] for wrist in WRISTS}
    else:
        rows, names = span.rows("markers", pl.col("hand").is_not_null()), {MARKER: HAND_COLUMNS}
    by_hand = rows.unique(["time_ns", "hand"], maintain_order=True).partition_by("hand", as_dict=True)
    return {
        (hand, point): track.select("episode", "time_ns", **dict(zip(HAND_COLUMNS, columns, strict=True)))
        for (hand,), track in by_hand.items()
        for point, columns in names.items()
    }


def within(time_ns: pl.Series, spans: pl.DataFrame) -> np.ndarray:
    """Which of these times lie in any of the spans from `start_ns` to `end_ns`."""
    starts_ns, ends_ns = (np.sort(spans[name].to_numpy()) for name in ("start_ns", "end_ns"))
    return starts_ns.searchsorted(time_ns.to_numpy(), "right") > ends_ns.searchsorted(time_ns.to_numpy())


def with_slots(samples: pl.DataFrame, reaches: pl.DataFrame) -> pl.DataFrame:
    """Add `slot`, from the labels of one hand's reaches, and `reach_ns`, when that reach began."""
    spans = reaches.select("end_ns", slot="label", reach_ns="start_ns").sort("reach_ns")
    joined = samples.join_asof(spans, left_on="time_ns", right_on="reach_ns", check_sortedness=False)
    during = pl.when(pl.col("time_ns") <= pl.col("end_ns"))
    return joined.with_columns(during.then("slot"), during.then("reach_ns")).drop("end_ns")


def label_events(span: Span, label: str) -> pl.DataFrame:
    """The events that give this kind of truth, from a little before the span to a little after."""
    events = span.widened(_LONGEST_LABEL_NS, 5 * 10**9).rows("events", pl.col(label).is_not_null())
    return events.select(label, start_ns="time_ns", end_ns=pl.max_horizontal("time_ns", "end_ns"))


def true_tilts(span: Span, time_ns: pl.Series) -> pl.Series:
    """The inclinometer's `tilt_rad` at these times, or null."""
    readings = label_events(span, "tilt_rad").filter(pl.col("tilt_rad").is_finite())
    if readings.is_empty():
        return pl.Series("tilt_rad", [None] * len(time_ns), pl.Float64)
    points = pl.concat(readings.select("tilt_rad", at_ns=edge) for edge in ("start_ns", "end_ns")).sort(
        "at_ns"
    )
    at_ns, wanted_ns = points["at_ns"].to_numpy(), time_ns.to_numpy()
    padded_ns, after = (
        np.concatenate([[-MAX_TIME_NS // 2], at_ns, [MAX_TIME_NS]]),
        at_ns.searchsorted(wanted_ns),
    )
    known = (padded_ns[after + 1] - padded_ns[after] <= TILT_GAP_NS) | within(time_ns, readings)
    tilt_rad = np.interp(wanted_ns - at_ns[0], at_ns - at_ns[0], points["tilt_rad"].to_numpy())
    return pl.Series("tilt_rad", np.where(known, tilt_rad, np.nan), nan_to_null=True)


def touches(span: Span, incidents: pl.DataFrame) -> pl.DataFrame:
    """Label events, the worker's contacts unless someone has called them false alarms, and those that it missed."""
    found = span.widened(TOUCH_NS[1], TOUCH_NS[0]).rows(
        "state", pl.col("type") == "contact", columns=["time_ns"]
    )
    verdicts = incidents.filter(original_label="contact").select("time_ns", "label")
    found = found.join_asof(verdicts, on="time_ns").filter(pl.col("label").ne_missing(FALSE_ALARM))
    missed = incidents.filter(pl.col("label") == "contact", pl.col("original_label") != "contact")
    return pl.concat(
        [
            label_events(span, "contact").filter("contact").drop("contact"),
            found.select(start_ns=pl.col("time_ns") - TOUCH_NS[0], end_ns=pl.col("time_ns") + TOUCH_NS[1]),
            missed["start_ns", "end_ns"],
        ]
    )
