"""DuckDB over the archive's closed Parquet files. It works while a cell runs."""

import glob
import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import duckdb

from ..cell.errors import CellError
from ..cell.records import MAX_TIME_NS
from .layout import TABLES, read_identity, table_files
from .swapping import reading
from .views import DEFINITIONS

VIEWS = (*TABLES, *DEFINITIONS)


@contextmanager
def _run(archive: Path, query: str, parameters: dict[str, Any] | None, **only: Any) -> Iterator[Any]:
    read_identity(archive)
    # Only the views that the query names are opened; one that names none, such as SHOW TABLES, gets all.
    views = _needed_views(query) or set(VIEWS)
    try:
        with ExitStack() as stack:
            connection = stack.enter_context(duckdb.connect(config={"autoinstall_known_extensions": False}))
            for table in views.intersection(TABLES):
                stack.enter_context(reading(archive, table))
                # A correction is dated when it was made, and bears on any earlier time.
                paths = table_files(
                    archive, table, **({"cell": only["cell"]} if table == "corrections" else only)
                )
                if files := [glob.escape(str(path)) for path in paths]:
                    rows = connection.read_parquet(files, union_by_name=True, hive_partitioning=False)
                    rows.create_view(table)
                else:
                    connection.register(table, _no_rows(table))
            for view, definition in DEFINITIONS.items():
                if view in views:
                    connection.execute(f"CREATE VIEW {view} AS {definition}")
            yield connection.sql(query, params=parameters)
    except duckdb.CatalogException as error:
        raise CellError(f"{str(error).splitlines()[0]} The views are: {', '.join(VIEWS)}.") from error
    except duckdb.Error as error:
        raise CellError(str(error).strip()) from error


def query_rows(
    archive: Path,
    query: str,
    parameters: dict[str, Any] | None = None,
    cell: str | None = None,
    since_ns: int = 0,
    until_ns: int = MAX_TIME_NS,
) -> list[dict[str, Any]]:
    """Run a query. `cell` and the times skip whole files to save time; the query must still filter rows."""
    with _run(archive, query, parameters, cell=cell, since_ns=since_ns, until_ns=until_ns) as result:
        if result is None:  # a statement, such as SET, that returns nothing
            return []
        names = result.columns
        unique = [name if name not in names[:at] else f"{name}_{at}" for at, name in enumerate(names)]
        return [dict(zip(unique, row, strict=True)) for row in result.fetchall()]


def query_frame(
    archive: Path,
    query: str,
    parameters: dict[str, Any] | None = None,
    cell: str | None = None,
    since_ns: int = 0,
    until_ns: int = MAX_TIME_NS,
) -> Any:
    """As `query_rows`, but as a polars frame."""
    import polars as pl

    with _run(archive, query, parameters, cell=cell, since_ns=since_ns, until_ns=until_ns) as result:
        return pl.DataFrame(result.to_arrow_table())


def _needed_views(text: str) -> set[str]:
    """The views that this SQL names, and those that they rest on."""
    named = set(re.findall(r"\w+", text.lower())).intersection(VIEWS)
    return named.union(*(_needed_views(DEFINITIONS[view]) for view in named if view in DEFINITIONS))


def _no_rows(table: str) -> Any:
    """A table with nothing archived still has its columns."""
    from .rows import empty_frame  # needs polars, which most queries can do without

    return empty_frame(table).to_arrow()
