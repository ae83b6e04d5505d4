"""What no recording can show: continuous reaches, pushes in motion, payloads, tilt and levelling.

python benchmarks/simulated.py [people contact payload tilt] [--seeds 0 1 2] [--keep FOLDER]

Models train on the simulator's seed 1000, and are scored on its seeds from 2000.
"""

import argparse
import itertools
import tempfile
import timeit
from collections import Counter
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import polars as pl
import torch
from common import show, trained
from torch.utils.flop_counter import FlopCounterMode

from cobotstream.cell.records import Command
from cobotstream.devices.simulator import datasets
from cobotstream.devices.simulator.camera import TableView
from cobotstream.devices.simulator.cell import SimulatedCell, example_cell
from cobotstream.models.balance import training as balance
from cobotstream.models.balance.features import HEIGHT, WIDTH, BalancePredictor, pixels
from cobotstream.models.balance.paper import CLASS_TILTS_DEG
from cobotstream.models.balance.paper_training import AlexNet
from cobotstream.models.balance.qlearning import Policy
from cobotstream.models.balance.scoring import tilt_classes
from cobotstream.models.catalog import load_predictor
from cobotstream.models.reach.labels import find_reaches, hand_positions
from cobotstream.storage.home import Home
from cobotstream.streams.pipeline import Pipeline
from cobotstream.workflows.simulation import closed_loop
from cobotstream.workflows.tally import Tally
from cobotstream.workflows.training import evaluate

TRAINING_SEED, TEST_SEED = 1000, 2000


def people(folder: Path, seeds: list[int]) -> None:
    (markers, skeletons), (hands, bodies) = (
        datasets.person_tables(60, TRAINING_SEED),
        datasets.person_tables(100, TEST_SEED),
    )
    homes = [trained(folder, "reach", markers, seed)[0] for seed in seeds]
    show("reach, in a continuous stream of markers", [continuous_reaches(home, hands) for home in homes])
    show(
        "reach, trained on markers and given the wrist", [continuous_reaches(home, bodies) for home in homes]
    )
    by_wrist = [trained(folder / "wrist", "reach", skeletons, seed)[0] for seed in seeds]
    show("reach, trained on the wrist", [continuous_reaches(home, bodies) for home in by_wrist])


def continuous_reaches(home: Home, table: pl.DataFrame) -> dict[str, float]:
    scores, predictions = evaluate(home, "reach", table)
    done = find_reaches(table, hand_positions(table, "right_wrist")).share_done
    rows = table.with_columns(done=done).join(predictions, on=["episode", "time_s"], suffix="_predicted")
    turned = rows.filter(pl.col("abandoned").is_not_null(), pl.col("done").is_between(0.75, 0.95))
    return scores | {"right_late_in_changed_reaches": (turned["slot"] == turned["slot_predicted"]).mean()}


def dynamics_homes(folder: Path, seeds: list[int]) -> list[Home]:
    table = datasets.joints_table(75, TRAINING_SEED)
    return [trained(folder, "dynamics", table, seed)[0] for seed in seeds]


def contact(folder: Path, seeds: list[int]) -> None:
    homes, totals = dynamics_homes(folder, seeds), [Counter() for _ in seeds]
    pushed = datasets.joints_table(200, TEST_SEED, push_n=10)
    show("10 N pushes on the moving arm", [evaluate(home, "dynamics", pushed)[0] for home in homes])
    for part in range(1, 19):
        table = datasets.joints_table(75, TEST_SEED + part)
        for home, total in zip(homes, totals, strict=True):
            scores = evaluate(home, "dynamics", table)[0]
            total.update(
                hours=len(table) / 3.6e6, false_alarms=scores["false_alarms"], error=scores["error"] / 18
            )
    show("no pushes", [dict(total) for total in totals])


def payload(folder: Path, seeds: list[int]) -> None:
    homes = dynamics_homes(folder, seeds)
    for mass_kg in (0, -0.2, 0.1, 0.2, 0.5, 1):
        show(f"{mass_kg} kg added after 10 s of 40", [changed_payload(home, mass_kg) for home in homes])


def changed_payload(home: Home, mass_kg: float) -> dict[str, float]:
    cell, flagged, held, left_kg = (
        SimulatedCell(example_cell(), TEST_SEED, 0, assembly_only=True),
        [],
        0,
        mass_kg,
    )
    for now_ns, messages in closed_loop(
        Pipeline(partial(load_predictor, home)), [cell], {"dynamics": "1"}, Tally(), 0
    ):
        if now_ns >= 40e9:
            break
        if now_ns >= 10e9:
            cell.robot.arm.add_payload(left_kg)
            left_kg = 0
        for command in (record for _, record in messages if isinstance(record, Command)):
            held += command.cause == "contact"
            flagged += [(now_ns / 1e9 - 10, command.payload_change_kg)] if command.payload_change_kg else []
    found = (
        {"flagged_after_s": flagged[0][0], "estimate_kg": np.median(flagged, axis=0)[1]} if flagged else {}
    )
    return {"flagged": bool(flagged), **found, "held_for_contact": bool(held)}


def tilt(folder: Path, seeds: list[int]) -> None:
    table, unseen = datasets.image_table(3000, TRAINING_SEED), datasets.image_table(1000, TEST_SEED)
    homes = [trained(folder, "balance", table, seed) for seed in seeds]
    show("tilt, on unseen tables", [evaluate(home, "balance", unseen)[0] | timing for home, timing in homes])
    predictors = [load_predictor(home, "balance") for home, _ in homes]
    for name, controller in (
        ("the Q-table", q_table),
        ("proportional control", proportional),
        ("five steps", five_steps),
    ):
        show(
            f"levelling by {name}",
            [level(predictor, partial(controller, predictor)) for predictor in predictors],
        )
    ours, alexnet = cost(balance.Network(), (HEIGHT, WIDTH)), cost(AlexNet(227), (227, 227, 3))
    show("one frame", [ours | {f"alexnet_{name}": value for name, value in alexnet.items()}])


def q_table(predictor: BalancePredictor, tilt_rad: np.ndarray) -> np.ndarray:
    return Policy(**predictor.settings["policy"]).turn_rad(tilt_rad)


def proportional(_: BalancePredictor, tilt_rad: np.ndarray) -> np.ndarray:
    """A gain of 1, and the same dead band as the Q-table's."""
    return tilt_rad * (np.abs(tilt_rad) > np.radians(0.25))


def five_steps(_: BalancePredictor, tilt_rad: np.ndarray) -> np.ndarray:
    """The paper's best policy, given our reading of the tilt."""
    return np.radians(CLASS_TILTS_DEG)[tilt_classes(np.degrees(tilt_rad))]


def level(predictor: BalancePredictor, turn_rad: Callable[[np.ndarray], np.ndarray]) -> dict[str, float]:
    """500 unseen tables start at up to 10°. Each move comes out up to a tenth too long or short."""
    rng, ends = np.random.default_rng(TEST_SEED), []
    for tilt_rad in np.radians(np.linspace(-10, 10, 500)):
        view = TableView(rng.uniform(*datasets.ANY_LENGTH_M), rng)
        for moves in itertools.count():
            turn = turn_rad(predictor.tilt_rad(pixels(view.photograph(tilt_rad), *predictor.picture)[None]))[
                0
            ]
            if not turn or moves == 10:
                break
            tilt_rad -= turn * rng.uniform(0.9, 1.1)
        ends.append((abs(np.degrees(tilt_rad)), moves))
    left_deg, moves = np.transpose(ends)
    return {
        "within_half_a_degree": (left_deg <= 0.5).mean(),
        "left_deg": left_deg.mean(),
        "worst_deg": left_deg.max(),
        "moves": moves.mean(),
    }


@torch.no_grad()
def cost(network: torch.nn.Module, shape: tuple[int, ...]) -> dict[str, float]:
    run = partial(network.eval(), torch.zeros(1, *shape))
    with FlopCounterMode(display=False) as counter:
        run()
    return {
        "million_operations": counter.get_total_flops() / 1e6,
        "torch_ms": 1000 * min(timeit.repeat(run, number=1, repeat=20)),
    }


def main() -> None:
    parts = {part.__name__: part for part in (people, contact, payload, tilt)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(parts), help=", ".join(parts))
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--keep", type=Path, help="Keep the trained models here, and use them again.")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        for name in options.parts:
            parts[name](options.keep or Path(scratch), options.seeds)


if __name__ == "__main__":
    main()
