"""Table balancing: AlexNet on one table under ten-fold validation, and Q-learning's sweep of α and γ."""

import itertools

import numpy as np

from ...devices.simulator.camera import TableView
from ...devices.simulator.datasets import image_table, photographs
from ...models.balance.paper import CLASS_TILTS_DEG
from ...models.balance.paper_training import classify, fit_alexnet
from ...models.balance.qlearning import ALPHA, GAMMA, learn_five_moves, sweep_row
from ...models.balance.scoring import CLASS_EDGES_DEG, CLASSES, tilt_classes
from .report import Report, confusion, draw_confusion

TITLE = "Q-learning based collaborative robot for table balancing"
FOLDS, STEEPEST_DEG = 10, 10
PUBLISHED_ACCURACY, PUBLISHED_SUM, PUBLISHED_EPISODES = 93.9, 0.5, 500
PUBLISHED_LEVELLING_DEG = {-1.2: 0.3, 8.2: 0.2}


def reproduce(report: Report) -> None:
    _sweep(report)
    rng, edges_deg = np.random.default_rng(report.seed), [-STEEPEST_DEG, *CLASS_EDGES_DEG, STEEPEST_DEG]
    tilts_deg = rng.permutation(
        rng.uniform(edges_deg[:-1], edges_deg[1:], (report.amount(500, 40), 5)).ravel()
    )
    view = TableView(1.1, rng)
    table, truth = photographs(0, view, np.radians(tilts_deg)), tilt_classes(tilts_deg)
    others, fold_of = image_table(report.amount(100, 5), report.seed + 1), np.arange(len(table)) % FOLDS
    predicted, rows, network = np.zeros_like(truth), [], None
    for fold in range(FOLDS):
        held = fold_of == fold
        network = fit_alexnet(table, held, report.run(f"Training fold {fold + 1} of {FOLDS}"))[0]
        predicted[held] = classify(network, table.filter(held))
        elsewhere = classify(network, others) == tilt_classes(others["tilt_rad"].degrees().to_numpy())
        rows.append(
            {
                "fold": str(fold + 1),
                "accuracy": 100 * (predicted == truth)[held].mean(),
                "on_unseen_tables": 100 * elsewhere.mean(),
            }
        )
    means = {name: np.mean([row[name] for row in rows]) for name in ("accuracy", "on_unseen_tables")}
    report.table(
        "folds",
        "AlexNet's accuracy, in percent",
        [*rows, {"fold": "mean", **means, "published": PUBLISHED_ACCURACY}],
    )
    with report.plot("confusion", "Percent of each class's pictures") as (axes,):
        draw_confusion(axes, confusion(truth, predicted, len(CLASSES)), CLASSES)
        axes.tick_params(labelsize=8)

    assert network
    q, rows = learn_five_moves(1, report.seed)[0][0], []
    for start_deg, published_deg in PUBLISHED_LEVELLING_DEG.items():
        tilts = [start_deg]
        for _ in range(3):
            seen = classify(network, photographs(0, view, np.radians(tilts[-1:])))[0]
            tilts.append(tilts[-1] - CLASS_TILTS_DEG[q[seen].argmax()])
        rows.append(
            {
                "start": start_deg,
                "after_one_move": tilts[1],
                "published": published_deg,
                "after_three": tilts[3],
            }
        )
    report.table("levelling", "Degrees of tilt, with the last fold's network and one run's policy", rows)


def _sweep(report: Report) -> None:
    rates, rows, curves = (np.arange(1, 10) / 10).tolist(), [], {}
    for at, (alpha, gamma) in enumerate(itertools.product(rates, rates), 1):
        q, sums = learn_five_moves(report.amount(100, 2), report.seed, alpha, gamma, report.amount(2000, 50))
        curves[alpha, gamma] = sums.mean(axis=0)
        rows.append(sweep_row(alpha, gamma, q, sums))
        report.progress("Sweeping α and γ", at / len(rates) ** 2)
    chosen = next(row for row in rows if (row["alpha"], row["gamma"]) == (ALPHA, GAMMA))
    published = {"published_sum_of_q": PUBLISHED_SUM, "published_episodes": PUBLISHED_EPISODES}
    report.table("chosen", "Q-learning with the paper's choice", [chosen | published])
    with report.plot(
        "sum-of-q", "The sum of Q, averaged over the runs", rows=3, columns=3, sharex=True
    ) as panels:
        for axes, (alpha, gamma) in zip(panels, itertools.product(rates[::4], repeat=2), strict=True):
            axes.plot(curves[alpha, gamma])
            axes.set(title=f"α = {alpha}, γ = {gamma}", xlabel="Episode")
    report.table("sweep", "The whole sweep", rows)
