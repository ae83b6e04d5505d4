"""Mavsar: 1,200 reaches to four slots, classified from the last one to four positions."""

import numpy as np
import torch

from ...devices.simulator.datasets import reach_table
from ...models.fitting import in_parts
from ...models.reach.labels import find_reaches
from ...models.reach.paper_training import DESIGNS, thinned, train
from ...storage.tables import stream_values
from .report import Report, confusion, draw_confusion

TITLE = "Mavsar (2021): hand trajectory classification"
PUBLISHED_RECALL = {1: 67.2, 2: 74.6, 3: 77.0, 4: 79.7}
"""The mean of the diagonal of each test matrix in the paper's figure 3."""


def reproduce(report: Report) -> None:
    training, test = reach_table(report.amount(1100, 40), report.seed), reach_table(100, report.seed + 1)
    hand_m = stream_values(test, "markers")
    reaches, results, matrices, by_share = find_reaches(test, hand_m), [], {}, {}
    for design, positions in reversed(DESIGNS.items()):
        trained = train(training, report.run(f"Training S = {positions}"), design)
        rows = thinned(reaches, positions, report.seed)
        predicted = in_parts(trained.network, torch.tensor(hand_m[rows])).argmax(1).numpy()
        truth, tenth = (
            reaches.slot[rows[:, 0]],
            np.minimum(10 * reaches.share_done[rows[:, 0]], 9).astype(int),
        )
        matrices[positions] = confusion(truth, predicted, len(reaches.slots))
        by_share[positions] = {
            10 * at + 5: 100 * (predicted == truth)[tenth == at].mean() for at in np.unique(tenth)
        }
        results.append(
            {
                "S": positions,
                "mean_recall_percent": matrices[positions].diagonal().mean(),
                "published_mean_recall_percent": PUBLISHED_RECALL[positions],
                "accuracy_percent": 100 * (predicted == truth).mean(),
                "epochs": len(trained.curve),
            }
        )

    report.table("recall", "Recall on 100 unseen reaches", results)
    with report.plot("confusion", "Percent of each slot's sequences", columns=len(matrices)) as panels:
        for axes, (positions, matrix) in zip(panels, matrices.items(), strict=True):
            draw_confusion(axes, matrix, list(reaches.slots))
            axes.set_title(f"S = {positions}")
    with report.plot("accuracy-by-share", "Accuracy as the reach goes on") as (axes,):
        for positions, accuracy in by_share.items():
            axes.plot(list(accuracy), list(accuracy.values()), "o-", label=f"S = {positions}")
        axes.set(xlabel="Share of the path done (%)", ylabel="Accuracy (%)")
        axes.legend()
