"""Windows and their truths from a plain table, for training and scoring."""

from dataclasses import replace

import numpy as np
import polars as pl

from ..cell.errors import CellError
from ..storage.tables import episode_rows
from .predictor import Columns, Predictor
from .windows import MAX_GAP_NS, Track, Windows, WindowSpec, cut, interpolate

HELD_OUT = 0.15
MIN_EXAMPLES = 20
_ENOUGH_EPISODES = 10
_ROWS_AT_ONCE = 10_000


def slide(spec: WindowSpec, table: pl.DataFrame, values: np.ndarray) -> tuple[np.ndarray, Windows]:
    """The windows that a live cell would cut from these samples, and the table's row for each."""
    time_ns = table["time_ns"].to_numpy()
    episodes = [(rows, Track(spec)) for rows in episode_rows(table)]
    episodes = [(rows, track) for rows, track in episodes if track.push(time_ns[rows], values[rows])]
    if not episodes:
        raise CellError("Every row has missing values, so there is nothing to work on.")
    windows = cut(spec, [track for _, track in episodes])
    if not len(windows.time_ns):
        raise CellError(
            f"No episode runs for the {spec.warm_up_ms:g} ms, without a gap, that this model needs."
        )
    times = np.split(windows.time_ns, windows.track.searchsorted(np.arange(1, len(episodes))))
    rows = [
        rows.start + time_ns[rows].searchsorted(at) for (rows, _), at in zip(episodes, times, strict=True)
    ]
    return np.concatenate(rows), windows


def answers(predictor: Predictor, table: pl.DataFrame, values: np.ndarray) -> tuple[np.ndarray, Columns]:
    """The rows that a model answers, and its answers. Only a few windows exist at a time."""
    time_ns, rows, parts = table["time_ns"].to_numpy(), [np.zeros(0, int)], []
    for episode in episode_rows(table):
        track = Track(predictor.window)
        for start in range(episode.start, episode.stop, _ROWS_AT_ONCE):
            chunk = slice(start, min(start + _ROWS_AT_ONCE, episode.stop))
            if track.push(time_ns[chunk], values[chunk]) and len(
                (windows := cut(predictor.window, [track])).time_ns
            ):
                rows.append(start + time_ns[chunk].searchsorted(windows.time_ns))
                parts.append(predictor.predict(windows))
    return np.concatenate(rows), {
        name: np.concatenate([part[name] for part in parts]) for name in (parts or [{}])[0]
    }


def sparse(spec: WindowSpec, table: pl.DataFrame, rate_hz: float, most: int) -> WindowSpec:
    """The same windows at this rate, or at a lower one that keeps a long table's to about `most`."""
    seconds = np.diff(table["time_ns"].to_numpy()).clip(0, MAX_GAP_NS).sum() / 1e9
    return replace(spec, rate_hz=min(rate_hz, most / max(seconds, 1)))


def ahead(table: pl.DataFrame, values: np.ndarray, rows: np.ndarray, horizons_ns: np.ndarray) -> np.ndarray:
    """`(rows, horizons, width)` values at those times after each row; NaN outside its episode or in a gap."""
    time_ns = table["time_ns"].to_numpy()
    future = np.full((len(rows), len(horizons_ns), values.shape[1]), np.nan, np.float32)
    for episode in episode_rows(table):
        mine = slice(*rows.searchsorted([episode.start, episode.stop]))
        times = time_ns[episode]
        wanted_ns = time_ns[rows[mine], None] + horizons_ns
        within_ns = wanted_ns.clip(times[0], times[-1])
        after = times.searchsorted(within_ns)
        bridged = (times[after] == wanted_ns) | (times[after] - times[after - 1] <= MAX_GAP_NS)
        known = (wanted_ns == within_ns) & bridged
        future[mine] = np.where(known[..., None], interpolate(times, values[episode], within_ns), np.nan)
    return future


def require_examples(count: int, use: str) -> None:
    if count < MIN_EXAMPLES:
        raise CellError(
            f"There is too little data: {count} usable examples {use}, and {MIN_EXAMPLES} are needed."
        )


def held_out(table: pl.DataFrame, seed: int) -> np.ndarray:
    """Which rows validate: whole episodes if there are enough, and otherwise the end of each."""
    episodes = list(episode_rows(table))
    mask = np.zeros(len(table), bool)
    if len(episodes) >= _ENOUGH_EPISODES:
        for index in np.random.default_rng(seed).permutation(len(episodes))[
            : round(HELD_OUT * len(episodes))
        ]:
            mask[episodes[index]] = True
    else:
        for rows in episodes:
            mask[rows.stop - round(HELD_OUT * (rows.stop - rows.start)) : rows.stop] = True
    return mask
