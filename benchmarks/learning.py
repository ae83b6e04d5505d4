"""The simulated cell changes, alerts and retrains, in one process. Errors are the curator's, on later live work.

    python benchmarks/learning.py [--seeds 0 1 2]

Each phase is 10 minutes: as it was; with slots moved, a payload added and a longer table; and after `retrain`.
"""

import argparse
import shutil
import tempfile
from pathlib import Path
from typing import Any

from common import show

from cobotstream.devices.simulator.cell import SimulatedCell
from cobotstream.storage.episodes import Archive
from cobotstream.storage.home import Home
from cobotstream.storage.layout import DAY_NS
from cobotstream.workflows.curation.curator import catch_up
from cobotstream.workflows.retraining.retrain import Request, retrain
from cobotstream.workflows.simulation import changing, own_versions, simulate_in_process
from cobotstream.workflows.starters import STARTERS, ensure_starters
from cobotstream.workflows.tally import Tally

PHASE_S, START_NS, LONGER = 600, 20_000 * DAY_NS, 1.6
PHASES = "before", "changed", "retrained"
MEASURES = {"slot": "reach", "effort": "dynamics", "tilt_left": "levelling"}


def run_phase(home: Home, phase: int, seed: int) -> dict[str, float]:
    def watch(cells: list[SimulatedCell], elapsed_s: float) -> bool:
        if phase and cells[0].cell.carry:
            cells[0].table_length_m = LONGER * cells[0].cell.carry.table_length_m
        return elapsed_s < PHASE_S - 1

    start_ns, own = START_NS + phase * PHASE_S * 10**9, own_versions(home, 1, {})
    simulate_in_process(
        home, 1, STARTERS, 10 * seed + phase, Tally(), changing(watch, 0 if phase else None), start_ns, own
    )
    catch_up(home.archive)
    queries = (
        "SELECT measure, weighted_avg(error, samples) FROM scores WHERE time_ns >= $start GROUP BY 1",
        "SELECT 'tilt_left', median(-reward) FROM moves WHERE time_ns >= $start AND abs(tilt_deg) > 1.2",
        "SELECT 'moves', count(*) FROM moves WHERE time_ns >= $start",
        "SELECT 'contacts', count(*) FROM incidents WHERE time_ns >= $start AND label = 'contact'",
        "SELECT 'pushes', count(*) FROM events WHERE time_ns >= $start AND contact",
        "SELECT measure || '_alert_s', min(time_ns - $start) / 1e9 + 10 FROM alerts WHERE time_ns >= $start GROUP BY 1",
    )
    return {
        name: value
        for query in queries
        for name, value in Archive(home.path).sql(query, start=start_ns).rows()
    }


def story(seed: int) -> dict[str, Any]:
    figures: dict[str, Any] = {}
    with tempfile.TemporaryDirectory() as folder:
        home = Home(Path(folder))
        shutil.copytree(Home.at().models, home.models)
        for phase, name in enumerate(PHASES):
            for target in MEASURES.values() if name == "retrained" else ():
                since = (
                    "2024-10-04T00:10Z" if target == "levelling" else None
                )  # the change, which raises no alert
                result = retrain(home, Request(target, "sim-1", since, seed=seed))
                figures[f"{target} promoted"] = int(result["outcome"] == "promoted")
            figures |= {
                f"{name}: {key}": value for key, value in sorted(run_phase(home, phase, seed).items())
            }
    return figures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    seeds = parser.parse_args().seeds
    ensure_starters(Home.at())
    stories = [story(seed) for seed in seeds]
    names = dict.fromkeys(name for figures in stories for name in figures)
    show("simulated", [{name: figures.get(name, float("inf")) for name in names} for figures in stories])


if __name__ == "__main__":
    main()
