"""Labelled plain tables from one part of the simulator at a time, which is far quicker than the whole."""

import math

import numpy as np
import polars as pl

from ...cell.gate import Order
from ...storage.tables import HAND_COLUMNS, SKELETON_COLUMNS, joint_columns
from .arm import BLOCK, BLOCK_S, STEP_NS
from .camera import TableView
from .cell import PUSH_S, example_cell
from .person import RATE_HZ, SKELETON_EVERY, Person, observe
from .robot import CARRY_M, SimulatedRobot

MAX_TILT_RAD = math.radians(16)
ANY_LENGTH_M = 0.8, 1.4
MOVING_MPS = 0.1


def person_tables(episodes: int, seed: int) -> tuple[pl.DataFrame, pl.DataFrame]:
    """Markers and skeletons. An episode has four reaches and a carry."""
    cell, rng = example_cell(), np.random.default_rng(seed)
    assert cell.carry
    person, markers, skeletons = Person(cell.slots, rng), [], []
    for episode in range(episodes):
        acts = [act for _ in range(4) for act in person.visit_slot()]
        for height_m in rng.uniform(cell.carry.min_height_m, cell.carry.max_height_m, 2):
            acts += [
                person.hold_table(np.array([CARRY_M[0] + cell.carry.table_length_m, 0, height_m])),
                person.wait(1.5),
            ]
        acts.append(person.step_back())
        hand_m, body_m = (
            np.concatenate(seen) for seen in zip(*(observe(act, rng) for act in acts), strict=True)
        )
        labels = pl.DataFrame(
            [(act.slot, act.abandoned) for act in acts for _ in act.hand_m],
            {"slot": pl.String, "abandoned": pl.String},
            orient="row",
        )
        markers.append(episode_table(episode, 1 / RATE_HZ, hand_m, HAND_COLUMNS).hstack(labels))
        skeleton = episode_table(episode, SKELETON_EVERY / RATE_HZ, body_m, SKELETON_COLUMNS)
        skeletons.append(skeleton.hstack(labels.gather_every(SKELETON_EVERY)))
    return pl.concat(markers), pl.concat(skeletons)


def reach_table(reaches: int, seed: int) -> pl.DataFrame:
    """Markers, with an episode for each reach and nothing between them."""
    rng = np.random.default_rng(seed)
    person, tables = Person(example_cell().slots, rng), []
    for episode in range(reaches):
        reach = person.reach()
        person.step_back()
        tables.append(
            episode_table(episode, 1 / RATE_HZ, observe(reach, rng)[0], HAND_COLUMNS).with_columns(
                slot=pl.lit(reach.slot)
            )
        )
    return pl.concat(tables)


def joints_table(episodes: int, seed: int, push_n: float = 0) -> pl.DataFrame:
    """The arm under changing speeds, slots, holds and levelling moves. An episode is 8 s.

    With `push_n`, it is pushed that hard once an episode, from any direction, at a moment when it is moving.
    """
    cell, rng = example_cell(), np.random.default_rng(seed)
    assert cell.arm and cell.carry
    robot, tables, order = SimulatedRobot(cell, cell.arm, rng), [], Order("")
    slot, height_m, move_id = str(rng.choice(list(cell.slots))), CARRY_M[2], 0
    for episode in range(episodes):
        robot.leave_table()
        blocks, forces_n = [], np.zeros((round(8 / BLOCK_S), 3))
        push_from = rng.integers(100, 400) if push_n else len(forces_n)
        for block, force_n in enumerate(forces_n):
            if episode % 4 == 0 and block == 200:
                robot.go_to_table()
            if rng.random() < 0.012:
                slot, move_id = str(rng.choice(list(cell.slots))), move_id + 1
                height_m = rng.uniform(cell.carry.min_height_m, cell.carry.max_height_m)
            if rng.random() < (0.08 if order.hold else 0.04):
                scale = float(rng.choice([0, rng.random(), 1], p=[0.2, 0.35, 0.45]))
                order = Order("", not scale, scale, slot, move_id, height_m)
            if push_from <= block < 700 and robot.arm.speed_mps() > MOVING_MPS:
                direction, push_from = rng.standard_normal(3), len(forces_n)
                forces_n[block : block + round(PUSH_S / BLOCK_S)] = (
                    push_n * direction / np.linalg.norm(direction)
                )
            blocks.append(robot.step(order, force_n)[0])
        table = episode_table(episode, STEP_NS / 1e9, np.concatenate(blocks), joint_columns(7))
        tables.append(table.with_columns(contact=np.any(forces_n, axis=1).repeat(BLOCK).astype(np.int8)))
    return pl.concat(tables)


def image_table(views: int, seed: int, lengths_m: tuple[float, float] = ANY_LENGTH_M) -> pl.DataFrame:
    """Photographs at random tilts. An episode is one table in one room, photographed four times."""
    rng = np.random.default_rng(seed)
    return pl.concat(
        photographs(
            episode,
            TableView(rng.uniform(*lengths_m), rng),
            rng.triangular(-MAX_TILT_RAD, 0, MAX_TILT_RAD, 4),
        )
        for episode in range(views)
    )


def photographs(episode: int, view: TableView, tilts_rad: np.ndarray) -> pl.DataFrame:
    table = episode_table(episode, 1, tilts_rad, ["tilt_rad"])
    return table.with_columns(jpeg=pl.Series([view.photograph(tilt_rad) for tilt_rad in tilts_rad.tolist()]))


def episode_table(episode: int, period_s: float, values: np.ndarray, names: list[str]) -> pl.DataFrame:
    time_s = np.arange(len(values)) * period_s
    times = pl.DataFrame(
        {"episode": str(episode), "time_s": time_s, "time_ns": (time_s * 1e9).round().astype(np.int64)}
    )
    return times.hstack(pl.DataFrame(values.reshape(len(values), -1).astype(np.float32), names, orient="row"))
