"""How each version's predictions have fared against the truth that came later."""

from dataclasses import dataclass

import polars as pl

from ...cell.records import POINTS
from ...models.balance.scoring import CLASSES
from ...models.measures import MEASURES
from ...storage.spans import Span
from .cells import on_the_clock

PERIODS_H = {"Hour": 1, "8 hours": 8, "Day": 24, "Week": 168}
YARDSTICKS = {
    "slot": "Nearest slot",
    "position": "Constant velocity",
    "angle": "Constant velocity",
    "tilt_class": "Always level",
    "tilt": "Always level",
    "tilt_left": "No move",
}
SHARES = "slot", "aborted", "tilt_class"
_POINTS = 60
_PART_NAMES = {
    "position_by_point": {point: point.replace("_", " ").capitalize() for point in POINTS},
    "tilt_confusion": {str(at): name for at, name in enumerate(CLASSES)},
}


@dataclass(frozen=True)
class Standing:
    version: str
    error: float
    naive_error: float | None
    samples: int


def period_scores(span: Span, last_ns: int, period: str) -> tuple[Span, pl.DataFrame]:
    """The period ends with the cell's data, however old that is."""
    within = span.between(last_ns - PERIODS_H[period] * 3600 * 10**9 + 1, last_ns)
    return within, within.rows(
        "scores", columns=["time_ns", "model", "version", "measure", "error", "naive_error", "samples"]
    )


def standings(scores: pl.DataFrame, measure: str) -> list[Standing]:
    """The version last scored comes first."""
    rows = scores.filter(measure=measure).group_by("version").agg(*_means(), last_ns=pl.max("time_ns"))
    return [Standing(*row) for row in rows.sort("last_ns", descending=True).drop("last_ns").rows()]


def over_time(scores: pl.DataFrame, measure: str) -> pl.DataFrame:
    """A `series` for each version, and one for the yardstick. Shares are in percent."""
    own = scores.filter(measure=measure)
    length_ns = own["time_ns"][-1] - own["time_ns"][0] if len(own) else 0
    step_ns = (length_ns // (_POINTS * 10**10) + 1) * 10**10
    step = pl.col("time_ns") // step_ns * step_ns
    versions = own.group_by(step, series="Version " + pl.col("version")).agg(value=_means()[0])
    naive = own.group_by(step, series=pl.lit(YARDSTICKS.get(measure, ""))).agg(value=_means()[1])
    rows = pl.concat([versions, naive]).drop_nulls().sort("time_ns", "series")
    run = (pl.col("time_ns").diff().fill_null(0) > 6 * step_ns).cum_sum().over("series").cast(pl.Int32)
    scale = 100 if measure in SHARES else 1
    return rows.select("series", pl.col("value") * scale, run=run, time=on_the_clock(rows["time_ns"]))


def breakdowns(period: Span, measures: list[str], version: str) -> pl.DataFrame:
    """Over the whole period, a row for each part of each measure."""
    rows = period.rows(
        "breakdowns",
        pl.col("measure").is_in(measures),
        pl.col("version") == version,
        columns=["time_ns", "measure", "part", "predicted", "error", "naive_error", "samples"],
    )
    return rows.group_by("measure", "part", "predicted").agg(_means())


def by_part(parts: pl.DataFrame, measure: str) -> pl.DataFrame:
    """`part`, `series` and `value`, in the parts' own order. Slots are given as the percentage right."""
    rows, names = parts.filter(measure=measure), _PART_NAMES.get(measure)
    if names:
        rows = rows.sort(pl.col("part").cast(pl.Enum(list(names)))).with_columns(
            pl.col("part").replace(names)
        )
    else:
        rows = rows.cast({"part": pl.Int32}).sort("part")
    yardstick = YARDSTICKS.get(measure.partition("_by_")[0], "")
    rows = rows.select("part", **{"Model": "error", yardstick or "None": "naive_error"})
    rows = rows.unpivot(index="part", variable_name="series").drop_nulls()
    return rows.with_columns(value=100 * (1 - pl.col("value"))) if measure == "slot_by_share" else rows


def confusion(parts: pl.DataFrame, measure: str) -> tuple[pl.DataFrame, list[str]]:
    """The percentage of each `truth`'s samples that were `predicted` so, and the classes in order."""
    rows, names = parts.filter(measure=measure), _PART_NAMES.get(measure, {})
    rows = rows.select(
        pl.col("part").replace(names).alias("truth"),
        pl.col("predicted").replace(names),
        pl.col("samples").cast(pl.Float64),
        value=100 * pl.col("samples") / pl.sum("samples").over("part"),
    )
    return rows, list(names.values()) or sorted({*rows["truth"], *rows["predicted"]})


def version_table(scores: pl.DataFrame, model: str) -> list[dict[str, str]]:
    return [
        {
            "Measure": measure.title.capitalize(),
            "Version": standing.version,
            "Error": measure.show(standing.error),
            "Naive yardstick": measure.show(standing.naive_error),
            "Samples": f"{standing.samples:,}",
        }
        for name, measure in MEASURES.items()
        for standing in (standings(scores, name) if measure.model == model else ())
    ]


def _means() -> list[pl.Expr]:
    """`error` and `naive_error`, each weighted by the samples that it has, then `samples`."""
    errors = [
        (
            (pl.col(name) * pl.col("samples")).sum() / (pl.col(name).is_not_null() * pl.col("samples")).sum()
        ).fill_nan(None)
        for name in ("error", "naive_error")
    ]
    return [*errors, pl.sum("samples")]
