"""What a table's `slot` column says of its reaches."""

from dataclasses import dataclass

import numpy as np
import polars as pl

from ...cell.errors import CellError
from ...cell.records import POINTS
from ...storage.tables import WRISTS, label_runs, stream_columns, stream_values
from ..examples import held_out


@dataclass(frozen=True)
class Reaches:
    runs: list[np.ndarray]
    """Each reach's rows, less those in which the hand is hidden."""
    slot: np.ndarray
    """For each row, an index into `slots`, or -1 outside a reach."""
    share_done: np.ndarray
    """For each row, how much of its reach's path lies behind it, or NaN."""
    slots: dict[str, list[float]]
    """The mean end point of each slot's reaches."""

    @property
    def scored(self) -> np.ndarray:
        return (self.share_done >= 0.1) & (self.share_done <= 0.95)


def hand_positions(table: pl.DataFrame, wrist: str) -> np.ndarray:
    """The hand's marker, or that wrist if the table has a skeleton and no markers."""
    if not _has_only_skeleton(table):
        return stream_values(table, "markers")
    return stream_values(table, "skeleton").reshape(-1, len(POINTS), 3)[:, POINTS.index(wrist)]


def reaching_wrist(table: pl.DataFrame) -> str:
    """The wrist that is held further out at the end of the reaches. A marker is taken to be on the right hand."""
    lasts = [run.stop - 1 for run in _slot_runs(table)] if _has_only_skeleton(table) else []

    def reach_m(wrist: str) -> float:
        out_m = hand_positions(table[lasts], wrist) - hand_positions(table[lasts], "neck")
        return np.nansum(np.linalg.norm(out_m[:, :2], axis=1))

    return max(WRISTS, key=reach_m)


def held_out_reaches(reaches: Reaches, seed: int, copies: int = 1) -> np.ndarray:
    """Which rows validate: whole reaches, with the idling before them. Successive copies of one go together."""
    lasts = [rows[-1] for rows in reaches.runs[:-1]]
    return held_out(
        pl.DataFrame({"episode": np.searchsorted(lasts, np.arange(len(reaches.slot))) // copies}), seed
    )


def find_reaches(table: pl.DataFrame, hand_m: np.ndarray) -> Reaches:
    runs, share_done, slot = [], np.full(len(hand_m), np.nan), np.full(len(hand_m), -1)
    by_slot: dict[str, list[np.ndarray]] = {}
    for run in _slot_runs(table):
        rows = run.start + np.flatnonzero(np.isfinite(hand_m[run]).all(axis=1))
        path_m = np.linalg.norm(np.diff(hand_m[rows], axis=0, prepend=hand_m[rows[:1]]), axis=1).cumsum()
        if path_m.any():
            runs.append(rows)
            share_done[rows] = path_m / path_m[-1]
            by_slot.setdefault(table["slot"][run.start], []).append(rows)
    if not runs:
        raise CellError("The reach model needs labelled reaches: a slot column, naming the slot during each.")
    slots = {}
    for index, name in enumerate(sorted(by_slot)):
        slot[np.concatenate(by_slot[name])] = index
        slots[name] = hand_m[[rows[-1] for rows in by_slot[name]]].mean(axis=0).tolist()
    return Reaches(runs, slot, share_done, slots)


def _slot_runs(table: pl.DataFrame) -> list[slice]:
    return label_runs(table, "slot") if "slot" in table.columns else []


def _has_only_skeleton(table: pl.DataFrame) -> bool:
    return stream_columns(table).keys() & {"markers", "skeleton"} == {"skeleton"}
