"""Which pieces of the archive a model learns from and is tried on. However large the archive, only so many."""

import time
from dataclasses import dataclass

import polars as pl

from ...cell.errors import CellError
from ...cell.times import local_time
from ...storage.labels import LONGEST_EPISODE_NS
from ...storage.layout import DAY_NS
from ...storage.modelstore import Selection
from ...storage.spans import Span
from ...storage.sql import query_frame
from ..curation.stretches import STRETCH_NS

UNSEEN = 0.25
STILL_WEIGHT = 8
"""A still stretch is this many times less likely to be picked than one with motion."""


class TooLittleData(CellError):
    """More of the same would do."""


@dataclass(frozen=True)
class Need:
    pieces: str
    """SQL for `id`, `start_ns`, `end_ns` and `counts`, which is whether a piece goes towards the least."""
    short: str
    unit: str
    least: int
    most: int


def _stretches(stream: str) -> str:
    return (
        f"SELECT '{stream}-' || time_ns AS id, origin, time_ns AS start_ns, time_ns + {STRETCH_NS - 1} AS end_ns, "
        f"moving AS counts FROM stretches WHERE stream = '{stream}' AND NOT refused"
    )


NEEDS = {
    "reach": Need(
        """SELECT id, origin, start_ns, end_ns, true AS counts FROM reaches WHERE NOT aborted
        AND point = (SELECT mode(point) FROM reaches WHERE NOT aborted AND origin = $origin)
        AND start_ns // $stretch * $stretch NOT IN
            (SELECT time_ns FROM stretches WHERE refused AND stream != 'joints' AND origin = $origin)""",
        "reaches",
        "completed reaches",
        least=32,
        most=1500,
    ),
    "motion": Need(
        _stretches("skeleton"), "stretches", "10 s stretches in which a person moves", least=24, most=240
    ),
    "dynamics": Need(
        _stretches("joints"), "stretches", "10 s stretches in which the arm moves", least=24, most=120
    ),
    "balance": Need(
        """SELECT id, origin, start_ns, end_ns, true AS counts FROM carries AS carry WHERE EXISTS (
            SELECT 1 FROM stretches WHERE stream = 'camera' AND origin = carry.origin
            AND time_ns BETWEEN carry.start_ns - $stretch AND carry.end_ns)""",
        "carries",
        "carries with archived frames and inclinometer readings",
        least=24,
        most=400,
    ),
    "levelling": Need(
        """SELECT 'move-' || time_ns AS id, origin, time_ns AS start_ns, done_ns AS end_ns, true AS counts
        FROM moves WHERE turn_deg IS NOT NULL AND reward IS NOT NULL""",
        "moves",
        "acknowledged levelling moves",
        least=40,
        most=20_000,
    ),
}


def pick(target: str, span: Span, seed: int, most: int | None = None) -> pl.DataFrame:
    """A seeded sample of the pieces that lie in the span, oldest first, less any that touch an ignored episode."""
    need = NEEDS[target]
    query = f"""SELECT id, start_ns, end_ns, counts FROM ({need.pieces}) AS piece
        WHERE origin = $origin AND start_ns BETWEEN $start AND $end AND $stretch > 0 AND NOT EXISTS (
            SELECT 1 FROM episodes AS bad WHERE bad.ignored AND bad.origin = piece.origin
            AND bad.start_ns <= piece.end_ns AND piece.start_ns <= bad.end_ns)
        ORDER BY hash(id, $seed) // CASE WHEN counts THEN {STILL_WEIGHT} ELSE 1 END LIMIT {most or need.most}"""
    start_ns = max(span.start_ns, _oldest_kept_ns(target, span))
    parameters = {
        "origin": span.origin,
        "start": start_ns,
        "end": span.end_ns,
        "seed": seed,
        "stretch": STRETCH_NS,
    }
    since_ns = max(start_ns - LONGEST_EPISODE_NS, 0)
    return query_frame(span.archive, query, parameters, span.cell, since_ns, span.end_ns).sort("start_ns")


def split(
    target: str, span: Span, seed: int, learned: list[Selection], to_train: bool
) -> tuple[pl.DataFrame, pl.DataFrame]:
    """Pieces to train on, and later ones that neither the candidate nor any version in `learned` has seen."""
    need, sample = NEEDS[target], pick(target, span, seed, most=20_000).filter("counts")
    least_unseen = round(UNSEEN * need.least)
    where = f"{span.cell} from {local_time(span.start_ns)} to {local_time(span.end_ns)}"
    if len(sample) < (least := need.least if to_train else least_unseen):
        raise TooLittleData(
            f"There is too little data: {where} has {len(sample)} {need.unit}, and {least} are needed. "
            "Let the cell run on, or widen --since and --until."
        )
    cutoff_ns = (
        sample["start_ns"][-max(round(UNSEEN * len(sample)), least_unseen)] if to_train else span.start_ns
    )
    for seen in sorted(learned, key=lambda seen: seen.start_ns):
        if (seen.cell, seen.origin) == (span.cell, span.origin) and seen.start_ns <= span.end_ns:
            cutoff_ns = max(cutoff_ns, seen.end_ns + 1)
    unseen = pick(target, span.between(cutoff_ns, span.end_ns), seed, most=round(UNSEEN * need.most))
    if (count := unseen["counts"].sum()) < least_unseen:
        raise TooLittleData(
            f"There is too little new data: {where} has {count} {need.unit} that the versions to compare were not "
            f"trained on, and {least_unseen} are needed. Let the cell run on."
        )
    training = pick(target, span.between(span.start_ns, cutoff_ns - 1), seed).filter(
        pl.col("end_ns") < cutoff_ns
    )
    return training, unseen


def describe(span: Span, pieces: pl.DataFrame) -> Selection:
    return Selection(
        span.cell, span.origin, pieces["start_ns"][0], max(pieces["end_ns"]), pieces["id"].to_list()
    )


def _oldest_kept_ns(target: str, span: Span) -> int:
    """Episodes stay listed when a retention has deleted their samples. Moves need none."""
    cell = span.between(0, time.time_ns()).cell_file()
    days = cell.archive.keep_days if cell and target != "levelling" else None
    return time.time_ns() - round(days * DAY_NS) if days else 0
