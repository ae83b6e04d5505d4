"""Listings of the model store: its versions, and what has been promoted where."""

from typing import Any

from msgspec.structs import asdict

from ..cell.errors import CellError
from ..cell.times import local_time
from .home import Home
from .modelstore import MODELS, is_turned_down, load_model, trials, versions
from .promotions import Promotions, all_promotions

Rows = list[dict[str, Any]]


def stored_versions(home: Home) -> Rows:
    serving = {promotions.cell: promotions.serving() for promotions in _every_cell(home)}
    rows = []
    for model in MODELS:
        for version in versions(home, model):
            cells = [cell for cell, running in serving.items() if running[model] == version]
            row = {"model": model, "version": version, "serving": cells}
            try:
                manifest = load_model(home, model, version).manifest
                has_passed = any(trial.passed for trial in trials(home, model, version))
                status = (
                    "turned down"
                    if is_turned_down(home, model, version)
                    else "passed"
                    if has_passed
                    else "not tried"
                )
                rows.append(
                    row | {"gate": status, "trained": local_time(manifest.trained_ns), "data": manifest.data}
                )
            except CellError as error:
                rows.append(row | {"gate": "damaged", "trained": None, "data": str(error)})
    return rows


def promotion_history(home: Home, cell: str | None) -> Rows:
    rows = [
        {"time": local_time(promotion.time_ns), "cell": promotions.cell, **asdict(promotion)}
        for promotions in _every_cell(home)
        if cell in (None, promotions.cell)
        for promotion in promotions.history()
    ]
    return sorted(rows, key=lambda row: row["time_ns"])


def _every_cell(home: Home) -> list[Promotions]:
    return [*all_promotions(home, "simulated"), *all_promotions(home, "live")]
