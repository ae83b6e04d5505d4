"""Cutting carries and incidents, from what the worker decided."""

import polars as pl

from ...storage.episodes import episode_id
from ...storage.labels import IS_ONSET, LONGEST_EPISODE_NS, NO_COMMANDS
from ...storage.spans import Span

AROUND_NS = 5 * 10**9
"""An incident runs from this long before its onset to this long after."""


def carries_in(span: Span, heard_ns: int) -> pl.DataFrame:
    """`start_ns` and `end_ns` of each carry that touches the span. One still going on ends at `heard_ns`."""
    tasks = span.widened(LONGEST_EPISODE_NS, LONGEST_EPISODE_NS).rows(
        "state", pl.col("type") == "task", columns=["time_ns", "task"]
    )
    next_ns = pl.col("time_ns").shift(-1).fill_null(pl.max_horizontal("time_ns", heard_ns))
    return (
        tasks.unique("time_ns", maintain_order=True)
        .with_columns(
            start_ns="time_ns", end_ns=pl.min_horizontal(next_ns, pl.col("time_ns") + LONGEST_EPISODE_NS)
        )
        .filter(
            pl.col("task") == "carry", pl.col("start_ns") <= span.end_ns, pl.col("end_ns") >= span.start_ns
        )
        .select("start_ns", "end_ns")
    )


def cut_carries(span: Span, carries: pl.DataFrame) -> list[dict[str, object]]:
    return [
        {
            "id": episode_id("carry", span, start_ns),
            "kind": "carry",
            "time_ns": start_ns,
            "start_ns": start_ns,
            "end_ns": end_ns,
        }
        for start_ns, end_ns in carries.rows()
    ]


def cut_incidents(span: Span, commands: pl.DataFrame, heard_ns: int) -> list[dict[str, object]]:
    """A contact, the onset of any other hold, or commands running out."""
    contacts = span.rows("state", pl.col("type") == "contact", columns=["time_ns"]).filter(IS_ONSET)
    holds = commands.with_row_index().filter("hold", pl.col("cause") != "contact")
    holds = holds.filter(IS_ONSET.over("cause"), pl.col("index") > 0)  # every cell starts held
    # Samples may be archived a few seconds ahead of the commands that answered them.
    next_ns = pl.col("time_ns").shift(-1).fill_null(heard_ns - AROUND_NS)
    lapses = commands.filter(pl.col("expires_ns") < next_ns).select(time_ns="expires_ns").filter(IS_ONSET)
    onsets = [
        *((time_ns, "contact") for time_ns in contacts["time_ns"]),
        *holds["time_ns", "cause"].rows(),
        *((time_ns, NO_COMMANDS) for time_ns in lapses["time_ns"]),
    ]
    return [
        {
            "id": episode_id("incident", span, time_ns, cause),
            "kind": "incident",
            "time_ns": time_ns,
            "start_ns": max(time_ns - AROUND_NS, 0),
            "end_ns": time_ns + AROUND_NS,
            "label": cause,
            "labelled_by": "worker",
        }
        for time_ns, cause in onsets
    ]
