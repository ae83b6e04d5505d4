"""Chosen pieces of the archive as one plain table, with their labels."""

from collections.abc import Iterator

import polars as pl

from ...cell.errors import CellError
from ...storage.labels import MARKER, episodes_around, touches, true_tilts, with_slots, within
from ...storage.spans import Span, usual_arm
from ..curation.reaches import JUMP_M

LEAD_NS, TAIL_NS = 4 * 10**9, 3 * 10**9
"""A reach comes with this much idling around it, unless another reach is nearer."""
SET_DOWN_NS = 10**9
FRAMES_A_CARRY = 40


def plain_table(target: str, span: Span, pieces: pl.DataFrame) -> pl.DataFrame:
    """Each piece is an episode, though reaches that follow each other closely stay in one."""
    span = span.between(pieces["start_ns"][0], max(pieces["end_ns"]))
    if target == "levelling":
        return span.rows("moves", pl.col("time_ns").is_in(pieces["start_ns"].implode()))
    read = {"reach": _reaches, "motion": _skeletons, "dynamics": _joints, "balance": _frames}[target]
    parts = [
        part.with_columns(
            episode=pl.format("{}/{}/{}", pl.lit(span.cell), pl.lit(at), pl.col("episode").rle_id())
        )
        for at, part in enumerate(read(span, pieces))
        if len(part)
    ]
    if not parts:
        raise CellError(f"The archive no longer has the samples of these episodes of {span.cell}.")
    table = usual_arm(pl.concat(parts, how="diagonal"))
    return table.drop("cell", "origin").with_columns(time_s=pl.col("time_ns") / 1e9)


def _by_hour(span: Span, pieces: pl.DataFrame) -> Iterator[tuple[pl.DataFrame, pl.DataFrame]]:
    """The pieces of each hour, with the episodes around them."""
    hours = pieces.with_columns(hour=pl.col("start_ns") // (3600 * 10**9))
    for some in hours.partition_by("hour", include_key=False):
        yield some, episodes_around(span.between(some["start_ns"][0], max(some["end_ns"])))


def _reaches(span: Span, pieces: pl.DataFrame) -> Iterator[pl.DataFrame]:
    before, after = (
        pl.col(edge).shift(by).over("hand", "point") for edge, by in (("end_ns", 1), ("start_ns", -1))
    )
    for some, episodes in _by_hour(span, pieces):
        padded = (
            episodes.filter(kind="reach")
            .with_columns(
                from_ns=pl.max_horizontal(pl.col("start_ns") - LEAD_NS, before + 1),
                to_ns=pl.min_horizontal(pl.col("end_ns") + TAIL_NS, after - 1),
            )
            .join(some, on="id", how="semi", maintain_order="left")
        )
        is_apart = (pl.col("from_ns") > pl.col("to_ns").shift()).fill_null(True)
        runs = padded.with_columns(run=is_apart.cum_sum().over("hand", "point"))
        for (hand, point, _), run in runs.partition_by("hand", "point", "run", as_dict=True).items():
            stream, index = ("markers", "hand") if point == MARKER else ("skeleton", "person")
            samples = span.between(run["from_ns"][0], run["to_ns"][-1]).rows(stream, pl.col(index) == hand)
            yield with_slots(samples.unique("time_ns", maintain_order=True), run).drop("reach_ns", index)


def _skeletons(span: Span, pieces: pl.DataFrame) -> Iterator[pl.DataFrame]:
    """A jump of the neck is the tracker listing someone else in this place."""
    jumps = pl.max_horizontal(pl.col(r"^neck_[xyz]$").forward_fill().diff().abs()).fill_null(0) > JUMP_M
    for start_ns, end_ns in pieces["start_ns", "end_ns"].rows():
        for person in (
            span.between(start_ns, end_ns).rows("skeleton").drop_nulls("person").partition_by("person")
        ):
            yield person.drop("person").with_columns(episode=pl.format("{}{}", "episode", jumps.cum_sum()))


def _joints(span: Span, pieces: pl.DataFrame) -> Iterator[pl.DataFrame]:
    """Without the carries, whose loads the model must not learn as the arm's own."""
    for some, episodes in _by_hour(span, pieces):
        carries = episodes.filter(kind="carry").select("start_ns", pl.col("end_ns") + SET_DOWN_NS)
        incidents = episodes.filter(kind="incident")
        for start_ns, end_ns in some["start_ns", "end_ns"].rows():
            piece = span.between(start_ns, end_ns)
            joints = piece.rows("joints")
            touched = within(joints["time_ns"], touches(piece, incidents))
            yield joints.with_columns(contact=pl.Series(touched, dtype=pl.Int8)).filter(
                ~within(joints["time_ns"], carries)
            )


def _frames(span: Span, pieces: pl.DataFrame) -> Iterator[pl.DataFrame]:
    for start_ns, end_ns in pieces["start_ns", "end_ns"].rows():
        carry = span.between(start_ns, end_ns)
        times = carry.rows("camera", columns=["time_ns"]).unique("time_ns", maintain_order=True)
        tilts = times.with_columns(true_tilts(carry, times["time_ns"])).drop_nulls()
        tilts = tilts.gather_every(1 + len(tilts) // FRAMES_A_CARRY)
        frames = carry.rows("camera", pl.col("time_ns").is_in(tilts["time_ns"].implode()))
        yield frames.join(tilts, on="time_ns", maintain_order="left").with_columns(episode=pl.lit(""))
