"""Merging the archiver's small files: a minute's once it is over, then an hour's, then a day's."""

import itertools
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from ..cell.errors import CellError
from .layout import DAY_NS, day_files, new_file, span_of
from .swapping import draft_of, swap, tidy

PERIODS_NS = (DAY_NS, DAY_NS // 24, 60 * 10**9)
SETTLED_NS = 5 * 10**9
SMALL_BYTES, MOST_BYTES = 32_000_000, 320_000_000
"""Only small files are merged, so a late row never has a large one rewritten."""
GROUP_BYTES = 4_000_000
"""Of a row group in memory. Loading an episode decodes one or two."""


def compact_day(day: Path, now_ns: int) -> int:
    """Merge what is due in one day's folder, and say by how many files that shrank it."""
    tidy(day)
    groups: dict[tuple[int, int], list[list[Path]]] = defaultdict(lambda: [[]])
    room: dict[tuple[int, int], int] = defaultdict(int)
    for name in day_files(day):
        first_ns, size = span_of(name)[0], (day / name).stat().st_size
        periods = ((period_ns, first_ns // period_ns) for period_ns in PERIODS_NS)
        over = next(((ns, at) for ns, at in periods if (at + 1) * ns + SETTLED_NS <= now_ns), None)
        if over and size < SMALL_BYTES:
            if room[over] + size > MOST_BYTES:
                groups[over].append([])
                room[over] = 0
            groups[over][-1].append(day / name)
            room[over] += size
    merged = [files for files in itertools.chain(*groups.values()) if len(files) > 1]
    for files in merged:
        rewrite(files)
    return sum(len(files) - 1 for files in merged)


def rewrite(files: list[Path], keep: pc.Expression | None = None) -> None:
    """Replace files of one day with one that has all of their rows, or those to `keep`, in bounded memory."""
    day, spans = files[0].parent, [span_of(path.name) for path in files]
    table, cell = day.parents[1].name, day.parent.name.removeprefix("cell=")
    place = day.parents[2] / new_file(table, cell, min(spans)[0], max(last_ns for _, last_ns in spans))
    schema = pa.unify_schemas(list({_open(path).schema_arrow.remove_metadata(): None for path in files}))
    floats = [field.name for field in schema if pa.types.is_floating(field.type)]
    wholes = [field.name for field in schema if pa.types.is_int64(field.type)]
    options: dict[str, Any] = {
        "use_dictionary": [name for name in schema.names if name not in (*floats, *wholes, "jpeg")],
        "column_encoding": dict.fromkeys(floats, "BYTE_STREAM_SPLIT")
        | dict.fromkeys(wholes, "DELTA_BINARY_PACKED"),
        "write_statistics": ["time_ns", "origin"],
    }
    with pq.ParquetWriter(draft_of(place), schema, compression="zstd", **options) as writer:
        for rows in _row_groups(files, schema):
            writer.write_table(rows if keep is None else rows.filter(keep))
    swap(files, place)


def _row_groups(files: list[Path], schema: pa.Schema) -> Iterator[pa.Table]:
    parts, size = [schema.empty_table()], 0
    for path in files:
        try:
            for batch in _open(path).iter_batches(256 if "jpeg" in schema.names else 8192, use_threads=False):
                parts.append(pa.Table.from_batches([batch]))
                size += batch.nbytes
                if size >= GROUP_BYTES:
                    yield pa.concat_tables(parts, promote_options="default")
                    parts, size = parts[:1], 0
        except (pa.ArrowException, OSError) as error:
            raise _damaged(path, error) from error
    if size:
        yield pa.concat_tables(parts, promote_options="default")


def _open(path: Path) -> pq.ParquetFile:
    try:
        return pq.ParquetFile(path, pre_buffer=False)
    except (pa.ArrowException, OSError) as error:
        raise _damaged(path, error) from error


def _damaged(path: Path, error: Exception) -> CellError:
    return CellError(f"Cannot read {path}, so it and its neighbours are left as they are: {error}")
