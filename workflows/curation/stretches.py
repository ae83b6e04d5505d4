"""An index of each stream, ten seconds at a time, from which training picks its data without reading it all."""

import polars as pl

STRETCH_NS = 10 * 10**9
STRETCH = pl.col("time_ns") // STRETCH_NS * STRETCH_NS
MOVED = 0.1
"""In metres or radians: the least that some point or joint ranges over, in a stretch that counts as moving."""
_PLACES = r"^(.*_[xyz]|position_\d+)$"


def index_stretches(stream: str, samples: pl.DataFrame, letters: pl.DataFrame) -> list[dict[str, object]]:
    """Rows of `stretches`. One in which the worker refused a record of this stream is marked, and never trained on."""
    if samples.is_empty():
        return []
    refused = letters.filter(source=stream).select(STRETCH)["time_ns"].implode()
    moving = pl.max_horizontal(0.0, pl.col(_PLACES).max() - pl.col(_PLACES).min()) > MOVED
    rows = samples.group_by(STRETCH, maintain_order=True).agg(
        samples=pl.len(), moving=moving.fill_null(False)
    )
    return rows.with_columns(stream=pl.lit(stream), refused=pl.col("time_ns").is_in(refused)).to_dicts()
