"""Deleting a cell's old samples, if its cell file asks for that. Pinned episodes stay."""

import operator
from functools import reduce
from pathlib import Path

import polars as pl
import pyarrow.compute as pc
from filelock import FileLock

from .compaction import rewrite
from .labels import episodes_around
from .layout import BULK_TABLES, DAY_NS, LOCKS, span_of, table_files
from .spans import Span, read_files
from .swapping import swap


def pin_lock(archive: Path, cell: str) -> FileLock:
    """Held while pinning and while deleting, so that a pin never arrives just too late."""
    return FileLock(archive / LOCKS / f"pins-{cell}")


def prune(span: Span, now_ns: int) -> int:
    """Delete from each file that is wholly past the retention, and say how many rows went."""
    cell = span.between(0, now_ns).cell_file()
    if cell is None or cell.archive.keep_days is None:
        return 0
    cutoff_ns, deleted = now_ns - round(cell.archive.keep_days * DAY_NS), 0
    for table in BULK_TABLES:
        for path in table_files(span.archive, table, span.cell, 0, cutoff_ns):
            if span_of(path.name)[1] < cutoff_ns:
                with pin_lock(span.archive, span.cell):
                    deleted += _prune_file(table, path, span)
    return deleted


def _prune_file(table: str, path: Path, span: Span) -> int:
    first_ns, last_ns = span_of(path.name)
    pins = episodes_around(span.between(first_ns, last_ns)).filter("pinned")
    keep = reduce(
        operator.or_,
        (
            (pc.field("time_ns") >= start_ns) & (pc.field("time_ns") <= end_ns)
            for start_ns, end_ns in pins["start_ns", "end_ns"].rows()
        ),
        pc.field("origin") != span.origin,
    )
    rows = read_files(table, [path], pl.lit(True), columns=["time_ns", "origin"]).to_arrow()
    kept = rows.filter(keep).num_rows
    if not kept:
        swap([path], None)
    elif kept < rows.num_rows:
        rewrite([path], keep)
    return rows.num_rows - kept
