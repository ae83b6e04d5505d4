"""A cell's shifts, and how each went. Every figure is the cell's; none is any one person's."""

from dataclasses import dataclass
from datetime import date, datetime, timedelta
from itertools import pairwise

import polars as pl

from ...cell.cellfile import Shifts
from ...storage.export import as_text
from ...storage.labels import FALSE_ALARM, episodes_around
from ...storage.schemas import FLUENCY, HOLDS
from ...storage.spans import Span
from .cells import CAUSES, cell_name, last_curated_ns, on_the_clock

FLUENCIES = dict(
    zip(FLUENCY, ("Human idle", "Robot idle", "Concurrent activity", "Functional delay"), strict=True)
)
LOSSES = {"slowed_lost_s": CAUSES["slowed"], **{f"{cause}_s": CAUSES[cause] for cause in HOLDS}}
_BARS, _BAR_SIZES_S = 48, (10, 30, 60, 120, 300, 600, 1200, 1800)


@dataclass(frozen=True)
class Report:
    shift: Span
    previous: Span | None
    """The last shift before it that has any data."""
    figures: pl.DataFrame
    """`group`, `figure`, `unit`, `this` and `previous`."""

    def shown(self, figure: str, column: str = "this") -> str:
        row = self.figures.row(by_predicate=pl.col("figure") == figure, named=True)
        digits = {"": 0, "m": 2}.get(row["unit"], 1)
        return (
            "–"
            if row[column] is None
            else f"{row[column]:,.{digits}f} {row['unit']}".strip().replace(" %", "%")
        )

    def table(self) -> list[dict[str, str]]:
        return [
            {"Figure": name, "This shift": self.shown(name), "Previous shift": self.shown(name, "previous")}
            for name in self.figures["figure"]
        ]

    def beside(self, group: str) -> pl.DataFrame:
        """One group's figures, with a row for each shift."""
        rows = self.figures.filter(group=group).select(
            "figure", **{"This shift": "this", "Previous shift": "previous"}
        )
        return rows.unpivot(index="figure", variable_name="series").drop_nulls()

    def csv(self) -> str:
        named = self.figures.select(
            pl.lit(cell_name(self.shift)).alias("cell"),
            pl.lit(shift_name(self.shift)).alias("shift"),
            pl.lit(shift_name(self.previous) if self.previous else None, pl.String).alias("previous_shift"),
            pl.exclude("this", "previous"),
            pl.col("this", "previous").round(3),
        )
        return as_text(named.lazy()).collect().write_csv()


def shifts_of(span: Span, day: date) -> list[Span]:
    """Those that start on this local day. A clock change makes one an hour longer or shorter."""
    starts = sorted(set((cell.shifts if (cell := span.cell_file()) else Shifts()).starts))
    moments = [
        *(datetime.combine(day, start) for start in starts),
        datetime.combine(day + timedelta(1), starts[0]),
    ]
    edges_ns = sorted({round(moment.timestamp()) * 10**9 for moment in moments})
    return [span.between(start_ns, end_ns - 1) for start_ns, end_ns in pairwise(edges_ns)]


def last_shift(span: Span, before_ns: int) -> Span | None:
    """The last one with any data before that time."""
    if not (last_ns := last_curated_ns(span, before_ns)):
        return None
    day = datetime.fromtimestamp(last_ns // 10**9).date()
    return [
        shift
        for days in (-1, 0)
        for shift in shifts_of(span, day + timedelta(days))
        if shift.start_ns <= last_ns
    ][-1]


def day_of(shift: Span) -> date:
    return datetime.fromtimestamp(shift.start_ns // 10**9).date()


def shift_name(shift: Span) -> str:
    start, end = (datetime.fromtimestamp(at_ns // 10**9) for at_ns in (shift.start_ns, shift.end_ns + 1))
    return f"{start:%a %d %b %Y, %H:%M} to {end:%H:%M}"


def shift_report(span: Span, shift: Span) -> Report:
    previous = last_shift(span, shift.start_ns)
    this, before = _figures(shift), _figures(previous) if previous else {}
    rows = [(*key, value, before.get(key)) for key, value in this.items()]
    schema = {"group": str, "figure": str, "unit": str, "this": float, "previous": float}
    return Report(shift, previous, pl.DataFrame(rows, schema, orient="row"))


def shift_so_far(span: Span, now_ns: int) -> str:
    """In a few words, for the floor."""
    shift = last_shift(span, now_ns)
    if shift is None or shift.end_ns < now_ns:
        return "This shift: no data yet"
    rows = shift.rows("activity", columns=["time_ns", "cycles", "on_s", *LOSSES])
    lost_min, on_min = rows.select(pl.sum_horizontal(*LOSSES), "on_s").sum().to_numpy()[0] / 60
    return f"This shift: {lost_min:.1f} of {on_min:.1f} min lost; robot cycles: {rows['cycles'].sum():,}"


def losses_over_time(shift: Span) -> pl.DataFrame:
    """The percentage of each bar's time that each cause took, stacked from `low` to `high`."""
    rows = shift.rows("activity")
    length_s = (rows["time_ns"][-1] - rows["time_ns"][0]) / 1e9 if len(rows) else 0
    bar_ns = 10**9 * next(
        size for size in _BAR_SIZES_S if length_s / size <= _BARS or size == _BAR_SIZES_S[-1]
    )
    bars = rows.group_by(pl.col("time_ns") // bar_ns * bar_ns, maintain_order=True).agg(
        (100 * pl.sum(column) / pl.sum("on_s")).alias(name) for column, name in LOSSES.items()
    )
    bars = bars.unpivot(index="time_ns", variable_name="series").filter(pl.col("value") > 0)
    start, high = on_the_clock(bars["time_ns"]), pl.col("value").cum_sum().over("time_ns")
    return bars.select(
        "series", "value", start=start, end=start + 0.9 * bar_ns / 1e6, low=high - pl.col("value"), high=high
    )


def _figures(shift: Span) -> dict[tuple[str, str, str], float | None]:
    rows, episodes = shift.rows("activity"), episodes_around(shift).filter(shift.holds())
    total = rows.select(pl.col("^.*_s$", "cycles").sum(), pl.col("^closest.*$").min().clip(0)).row(
        0, named=True
    )
    lost_s, reaches = sum(total[column] for column in LOSSES), episodes.filter(kind="reach")
    incidents = episodes.filter(kind="incident")

    def per(part: float, whole: str, scale: float) -> float | None:
        return scale * part / total[whole] if total[whole] else None

    figures = {
        ("Work", "Time with data", "min"): total["on_s"] / 60,
        ("Work", "Robot cycles", ""): total["cycles"],
        ("Work", "Robot cycles an hour", ""): per(total["cycles"], "on_s", 3600),
        ("Work", "Completed reaches", ""): len(reaches.filter(~pl.col("aborted"))),
        ("Work", "Carries", ""): len(episodes.filter(kind="carry")),
        ("Work", "Time lost", "min"): lost_s / 60,
        ("Work", "Share of time lost", "%"): per(lost_s, "on_s", 100),
        **{("Lost", name, "min"): total[column] / 60 for column, name in LOSSES.items()},
        ("Safety", "Closest approach", "m"): total["closest_m"],
        ("Safety", "Closest while free to move", "m"): total["closest_moving_m"],
        ("Safety", "Contacts", ""): len(incidents.filter(label="contact")),
        ("Safety", "False alarms", ""): len(incidents.filter(label=FALSE_ALARM)),
        ("Safety", "Other holds", ""): len(
            incidents.filter(~pl.col("label").is_in(["contact", FALSE_ALARM]))
        ),
        **{
            ("Fluency", name, "%"): per(total[f"{key}_s"], "together_s", 100)
            for key, name in FLUENCIES.items()
        },
    }
    return figures if len(rows) else dict.fromkeys(figures)
