"""Reaches in a continuous stream, several people, occlusion, and what the slot chooser makes of them."""

from types import SimpleNamespace

import numpy as np
import polars as pl
import pytest
from helpers import CELL, MS, T0, Bench, body, header, skeleton
from hypothesis import given
from hypothesis import strategies as st

from cobotstream.cell.cellfile import Cell, Pose
from cobotstream.cell.records import MotionPrediction, ReachPrediction, Skeleton
from cobotstream.devices.simulator.datasets import person_tables, reach_table
from cobotstream.models.reach.labels import find_reaches, reaching_wrist
from cobotstream.storage.tables import SKELETON_COLUMNS, stream_values
from cobotstream.streams.processor import who_is_who
from cobotstream.streams.slots import SlotChooser
from cobotstream.workflows.training import evaluate, train

FRAME_NS = 33_333_333
CAMERA_ONLY = Cell(id=CELL.id, skeleton=Pose(), slots=CELL.slots)


@pytest.fixture(scope="module")
def work():
    """Markers and skeletons."""
    return person_tables(12, seed=2)


def served(home, model, records):
    bench = Bench(CAMERA_ONLY, home, {model: "starter"})
    for record in records:
        bench.feed([record], int(record.time_ns[-1]))
    bench.out += bench.pipeline.flush(T0)
    return bench.on("predictions")


def test_reaches_are_found_between_idle_spells_and_a_change_of_mind_is_followed(starters, work):
    scores, predictions = evaluate(starters, "reach", work[0])
    done = find_reaches(work[0], stream_values(work[0], "markers")).share_done
    rows = work[0].with_columns(done=done).join(predictions, on=["episode", "time_s"])
    turned = rows.filter(pl.col("abandoned").is_not_null(), pl.col("done").is_between(0.85, 0.95))

    assert scores["detected"] == scores["reaches"] == 48
    assert scores["idle_error"] < 0.05
    assert len(turned) > 50
    assert (turned["slot"] == turned["slot_right"]).mean() > 0.9


def test_cut_reaches_alone_teach_an_idle_state(empty_home, work):
    train(empty_home, "reach", reach_table(60, seed=0), "cut reaches", effort=0.15)
    scores, _ = evaluate(empty_home, "reach", work[0])

    assert scores["detected"] == scores["reaches"]
    assert scores["idle_error"] < 0.25


def test_a_cell_without_markers_follows_the_wrist(starters, work):
    table = work[1].filter(episode="0")
    points_m = stream_values(table, "skeleton").reshape(-1, 1, 7, 3)
    predictions = served(
        starters, "reach", [Skeleton(**header(T0 + table["time_ns"].to_numpy()), points_m=points_m)]
    )
    slots = np.concatenate([np.array(p.slots)[p.probability.argmax(axis=1)] for p in predictions])

    rows = table.drop_nans("right_wrist_x").with_columns(predicted=slots).drop_nulls("slot")
    arrivals = rows.group_by(pl.col("slot").rle_id().alias("reach")).last()
    assert len(arrivals) >= 2
    assert (arrivals["slot"] == arrivals["predicted"]).all()


def test_a_left_handed_worker_is_learned_from_the_left_wrist(work):
    mirrored = {
        name: name.replace("right", "-").replace("left", "right").replace("-", "left")
        for name in SKELETON_COLUMNS
    }

    assert reaching_wrist(work[1]) == "right_wrist"
    assert reaching_wrist(work[1].rename(mirrored)) == "left_wrist"


@pytest.mark.parametrize("block", [1, 7])
def test_a_forecast_is_the_same_whoever_else_comes_goes_or_is_listed_first(starters, work, block):
    first_m, second_m = (
        stream_values(work[1].filter(episode=e).head(140), "skeleton").reshape(-1, 7, 3) for e in "01"
    )
    second_m = np.add(second_m, [0, 2, 0])
    lists = [
        [first] if not 42 <= at < 112 else [first, second] if at % 5 < 2 else [second, first]
        for at, (first, second) in enumerate(zip(first_m, second_m, strict=True))
    ]
    time_ns = T0 + FRAME_NS * np.arange(140)

    def forecasts(samples):
        records = [
            Skeleton(**header(time_ns[at : at + block]), points_m=samples[at : at + block])
            for at in range(0, 140, block)
        ]
        return {
            (t, p.person): row
            for p in served(starters, "motion", records)
            for t, row in zip(p.time_ns, p.points_m, strict=True)
        }

    alone, together = forecasts(first_m[:, None]), forecasts(lists)
    assert len(together) > len(alone) + 30 > 130
    for (at_ns, _), points_m in alone.items():
        at = (at_ns - T0) // FRAME_NS
        np.testing.assert_allclose(together[at_ns, int(42 <= at < 112 and at % 5 >= 2)], points_m, atol=1e-5)


@given(st.permutations(range(5)), st.integers(0, 5), st.integers(0, 5))
def test_people_are_matched_whatever_their_order(order, before, now):
    people = [body(x_m).ravel() for x_m in range(5)]
    moved = [people[who] + 0.03 for who in order[:now]]

    assert who_is_who(people[:before], moved) == [who if who < before else None for who in order[:now]]


def test_a_hidden_wrist_is_still_forecast_within_a_wider_radius(starters, work):
    table = work[1].filter(episode="0").drop_nans()
    seen_m = stream_values(table, "skeleton").reshape(-1, 7, 3)
    gappy_m, hidden = seen_m.copy(), np.arange(len(seen_m)) % 30 >= 20
    gappy_m[hidden, 3] = np.nan
    forecasts_m, radii_m = [], []
    for points_m in (seen_m, gappy_m):
        records = [skeleton(T0 + at * FRAME_NS, [pose_m]) for at, pose_m in enumerate(points_m)]
        predictions = served(starters, "motion", records)
        during = hidden[-sum(len(p.time_ns) for p in predictions) :]
        forecasts_m.append(np.concatenate([p.points_m[:, -1, 3] for p in predictions])[during])
        radii_m.append(np.concatenate([p.radius_m[:, 3] for p in predictions])[during])

    assert np.linalg.norm(forecasts_m[0] - forecasts_m[1], axis=1).mean() < 0.06
    assert radii_m[1].mean() > radii_m[0].mean()


def choose(predictions, tool_m=(0.2, -0.02, 1.2), people_m=(), at_ns=T0):
    chooser = SlotChooser(CELL)
    people = np.array([[*point_m, *point_m, 0.1] for point_m in people_m]).reshape(-1, 7)
    for prediction in predictions:
        chooser.see(prediction)
    chooser.choose(
        SimpleNamespace(people=lambda: people, arm=lambda: np.array([[0, 0, 0, *tool_m, 0.1]])), at_ns
    )
    return chooser.slot


def heading_for(slot, hand=0, reaching=1.0):
    probability = [[float(name == slot) for name in CELL.slots]]
    return ReachPrediction(
        **header([T0]),
        version="1",
        hand=hand,
        slots=list(CELL.slots),
        probability=probability,
        reaching=[reaching],
        end_m=[[0, 0, 0]],
    )


def test_the_robot_avoids_a_hands_goal_unless_that_is_idle_stale_or_the_robot_is_there():
    assert choose([]) == "B"
    assert choose([heading_for("B")]) == "D"
    assert choose([heading_for("B", reaching=0)]) == choose([heading_for("B")], at_ns=T0 + 400 * MS) == "B"
    assert choose([heading_for("B")], tool_m=CELL.slots["B"]) == "B"
    assert choose([heading_for("B"), heading_for("D", hand=1)]) in "AC"


def test_a_wider_radius_moves_the_robot_further_off():
    def forecast(radius_m):
        points_m = np.broadcast_to([1.9, -0.9, 1.0], (1, 5, 7, 3))
        return MotionPrediction(
            **header([T0]), version="1", person=0, points_m=points_m, radius_m=np.full((1, 7), radius_m)
        )

    assert choose([forecast(0.01)]) == "B"
    assert choose([forecast(0.4)]) in "CD"


def test_a_slot_with_someone_at_it_is_never_given():
    assert choose([], tool_m=CELL.slots["B"], people_m=[CELL.slots["B"]]) != "B"
    assert choose([], people_m=CELL.slots.values()) is None
