"""The published methods: their arithmetic, their serving, and `reproduce`."""

import numpy as np
import polars as pl
import pytest
import torch
from helpers import CELL, MS, T0, Bench, run, run_json

from cobotstream.cell.records import Block
from cobotstream.devices.simulator import tracing
from cobotstream.devices.simulator.cell import SimulatedCell
from cobotstream.devices.simulator.datasets import reach_table
from cobotstream.models.balance.paper_training import AlexNet
from cobotstream.models.balance.qlearning import five_moves, learn_five_moves, updated
from cobotstream.models.catalog import load_predictor
from cobotstream.models.fitting import Run, fit_as_published
from cobotstream.models.motion.coupling import NEIGHBOURS, isodata, key_frames, laplacian_scores
from cobotstream.models.reach.labels import find_reaches
from cobotstream.models.reach.paper_training import thinned
from cobotstream.storage.modelstore import MODELS
from cobotstream.storage.tables import stream_values
from cobotstream.workflows.starters import simulated_examples
from cobotstream.workflows.training import evaluate, train

DOWN, LEVEL = 1, 2


def test_the_papers_worked_example():
    after, reward = five_moves()
    q = np.zeros((5, 5))

    assert (after[DOWN, DOWN], reward[DOWN, DOWN]) == (LEVEL, pytest.approx(0.1))
    assert updated(q[DOWN, DOWN], reward[DOWN, DOWN], q[LEVEL].max()) == pytest.approx(0.01)


def test_greedy_learning_ends_with_a_move_towards_level_from_every_tilt():
    q, sums = learn_five_moves(runs=50, seed=0)
    rewards = five_moves()[1][np.arange(5), q.argmax(axis=2)]

    assert (np.delete(rewards, LEVEL, axis=1) > 0).all()
    assert (q[:, LEVEL].argmax(axis=1) == LEVEL).all()
    np.testing.assert_allclose(sums[:, -1], sums[:, -200], atol=1e-3)


def test_alexnet_has_its_published_size():
    """60,965,224 parameters for 1,000 classes."""
    with torch.device("meta"):
        assert sum(weights.numel() for weights in AlexNet(227).parameters()) == 60_965_224 - 995 * 4097


def test_reaches_are_thinned_to_between_10_and_20_positions():
    table = reach_table(60, seed=0)
    reaches = find_reaches(table, stream_values(table, "markers"))
    singles, fours = (table["episode"].to_numpy()[thinned(reaches, count, seed=0)] for count in (1, 4))

    assert set(np.unique(singles, return_counts=True)[1]) == set(range(10, 21))
    assert len(fours) == len(singles) - 3 * 60
    assert (fours == fours[:, :1]).all()


def test_laplacian_scores_equal_the_textbook_sums():
    frames = np.random.default_rng(0).normal(size=(30, 4)).cumsum(axis=0)
    frames[:, 3] = np.random.default_rng(1).normal(0, 0.1, 30)
    apart = ((frames[:, None] - frames) ** 2).sum(axis=2)
    similarity = np.zeros((30, 30))
    for i, row in enumerate(apart):
        for j in row.argsort()[1 : NEIGHBOURS + 1]:
            similarity[i, j] = similarity[j, i] = np.exp(-apart[i, j] / apart.mean())
    degree = similarity.sum(axis=1)
    expected = [
        (similarity * (f[:, None] - f) ** 2).sum() / 2 / (degree @ (f - np.average(f, weights=degree)) ** 2)
        for f in frames.T
    ]

    np.testing.assert_allclose(laplacian_scores(frames[None])[0], expected, rtol=1e-6)
    assert np.argmax(expected) == 3


@pytest.mark.parametrize("seeds", [[0], range(30)], ids=["by splitting", "by merging"])
def test_isodata_finds_three_poses(seeds):
    rng = np.random.default_rng(0)
    frames = (np.repeat(np.eye(3, 21), 10, axis=0) + rng.normal(0, 0.005, (30, 21)))[None]
    members = isodata(frames, np.isin(np.arange(30), seeds)[None])[0]

    assert (
        sorted(np.flatnonzero(row).tolist() for row in members if row.any())
        == np.arange(30).reshape(3, 10).tolist()
    )
    assert set(key_frames(frames)[0] // 10) == {0, 1, 2}


def test_training_stops_at_the_third_epoch_without_gain_and_keeps_the_best():
    network = torch.nn.Linear(1, 1, bias=False)
    torch.nn.init.zeros_(network.weight)
    training, validation = [torch.full((8,), 100.0)], [torch.full((8,), 4.0)]  # it passes 4 on its way to 100
    curve = fit_as_published(
        network,
        lambda wanted: (network.weight - wanted).abs().mean(),
        training,
        validation,
        Run(0, 1, lambda _: None),
        optimizer=lambda weights: torch.optim.SGD(weights, lr=1),
        batch=8,
        epochs=100,
        patience=3,
    )
    assert (len(curve), network.weight.item()) == (7, 4)


def test_a_true_model_in_the_pd_loop_tracks_the_path():
    """So that a learned one's failure there is its own. This plant is a set of plain flywheels."""
    path_rad, inertia = tracing.joint_path(CELL.arm, tracing.square(0.2), 0.25), 0.02 * tracing.DAMPING

    def step(samples):
        angle, velocity, effort = samples[-1]
        return np.stack(
            [angle + 0.01 * velocity + 5e-5 * effort / inertia, velocity + 0.01 * effort / inertia]
        )

    assert np.ptp(path_rad, axis=0).max() > 0.3
    for angles_rad in (
        tracing.trace_with_model(step, 3, path_rad),
        tracing.trace(CELL.arm, path_rad)[::10, 0],
    ):
        assert np.degrees(np.abs(angles_rad - path_rad[::10])).mean() < 0.05


def test_the_paper_variants_serve_a_cell_as_they_evaluate(empty_home):
    tables = {model: simulated_examples(model, seed=1, share=0.06) for model in MODELS}
    for model, table in tables.items():
        train(empty_home, model, table, "simulated", variant="paper", effort=0.02)
        scores, _ = evaluate(empty_home, model, table.head(3000))
        assert scores["variant"] == "paper"
        assert np.isfinite(scores["error"])

    bench = Bench(home=empty_home, versions=dict.fromkeys(MODELS, "1"), origin="simulated")
    for record in SimulatedCell(CELL, 0, T0).advance(T0 + 2500 * MS):
        if isinstance(record, Block):
            bench.feed([record], now_ns := int(record.time_ns[-1]))
            bench.tick(now_ns)

    assert bench.on("dead_letters") == []
    assert {prediction.kind for prediction in bench.on("predictions")} == set(MODELS)
    assert bench.on("commands")[-1].versions == dict.fromkeys(MODELS, "1")


def test_a_design_is_chosen_by_name(empty_home, tmp_path):
    reach_table(30, seed=0).write_parquet(table := tmp_path / "reaches.parquet")
    options = ["train", "reach", "--from", table, "--effort", 0.1]
    run(*options, "--variant", "paper", "--design", "s2")

    assert len(load_predictor(empty_home, "reach").window.lags_ms) == 2
    assert run_json("evaluate", "reach", "--on", table)["variant"] == "paper"
    assert "Choose from: s4, s3" in run(*options, "--variant", "paper", "--design", "s5", status=1).stderr
    assert "Add --variant paper" in run(*options, "--design", "s2", status=1).stderr


@pytest.mark.parametrize(
    ("paper", "table", "rows"),
    [
        ("reach", "recall", 4),
        ("motion", "accuracy", 4),
        ("dynamics", "closed-loop", 9),
        ("balance", "sweep", 81),
    ],
)
def test_reproduce_writes_its_tables_and_plots(tmp_path, paper, table, rows):
    result = run_json("reproduce", paper, "--effort", 0.01, "--out", tmp_path)
    report, plots = (tmp_path / "report.md").read_text(), list(tmp_path.glob("*.png"))

    assert len(result["tables"][table]) == len(pl.read_csv(tmp_path / f"{table}.csv")) == rows
    assert len(plots) >= 2
    assert all(f"]({plot.name})" in report for plot in plots)
    assert "Simulated" in report
    assert "nan" not in report
