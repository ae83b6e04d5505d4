"""Writing the tables that hold no records. The curator's files each hold a day or an hour, and are replaced whole."""

import time

import polars as pl

from .durable import sync
from .layout import DAY_NS, new_file, table_files
from .schemas import SCHEMAS
from .spans import Span, read_files
from .swapping import draft_of, swap


def as_table(table: str, span: Span, rows: list[dict[str, object]]) -> pl.DataFrame:
    """Rows of this span's cell. A column that a row leaves out is null."""
    return pl.DataFrame([{"cell": span.cell, "origin": span.origin} | row for row in rows], SCHEMAS[table])


def add_row(table: str, span: Span, row: dict[str, object]) -> None:
    """Keep something that a person has just done."""
    now_ns = time.time_ns()
    place = span.archive / new_file(table, span.cell, now_ns, now_ns)
    place.parent.mkdir(parents=True, exist_ok=True)
    as_table(table, span, [row | {"time_ns": now_ns}]).write_parquet(staged := place.with_suffix(".staged"))
    sync(staged)
    sync(staged.rename(place).parent)


def replace_rows(table: str, span: Span, rows: pl.DataFrame) -> None:
    """Put these rows in place of the span's, and of any earlier ones with the same ids."""
    outdated = span.holds() & (pl.col("origin") == span.origin)
    if "id" in rows.columns:
        outdated |= pl.col("id").is_in(rows["id"].implode())
    # A day of breakdowns is too much to rewrite each round.
    file_ns = DAY_NS // 24 if table == "breakdowns" else DAY_NS
    for at in {*range(span.start_ns // file_ns, span.end_ns // file_ns + 1), *(rows["time_ns"] // file_ns)}:
        files = table_files(span.archive, table, span.cell, at * file_ns, (at + 1) * file_ns - 1)
        old = read_files(table, files, pl.lit(True))
        new = pl.concat([old.filter(~outdated), rows.filter(pl.col("time_ns") // file_ns == at)])
        new = new.sort("time_ns", maintain_order=True)
        if new.equals(old):
            continue
        place = None
        if len(new):
            place = span.archive / new_file(table, span.cell, new["time_ns"][0], new["time_ns"][-1])
            new.write_parquet(draft_of(place))
        swap(files, place)
