"""Chen, Li and Li: the LSTM with its coupling layer, beside the plain LSTM and the coupled RNN."""

from typing import Any

import numpy as np
import torch

from ...cell.records import POINTS
from ...devices.simulator.datasets import person_tables
from ...models.fitting import in_parts
from ...models.motion.paper_training import AHEAD_NS, DESIGNS, paper_examples, train
from .report import Report

TITLE = "Chen, Li and Li: LSTM motion prediction under skeletal coupling"
PUBLISHED_LEFT_WRIST = {"coupled-lstm": 83.8, "lstm": 72.2, "coupled-rnn": 44.9}
RIGHT_M = 0.05
"""The paper's measure is not in its text. Ours is the share of forecast points this near to the truth."""
WRIST = POINTS.index("left_wrist")


def reproduce(report: Report) -> None:
    training = person_tables(report.amount(80, 10), report.seed)[1]
    _, poses_m, truth_m = paper_examples(person_tables(report.amount(15, 2), report.seed + 1)[1])
    frames = np.arange(1, len(AHEAD_NS) + 1)[:, None, None]
    forecasts, curves = {}, {}
    for design in DESIGNS:
        trained: Any = train(training, report.run(f"Training the {design}"), design)
        forecasts[design] = in_parts(trained.network.forecast, torch.tensor(poses_m)).numpy()
        curves[design] = trained.curve
    forecasts["constant velocity"] = poses_m[:, :1] + frames * (poses_m[:, :1] - poses_m[:, 1:2])
    misses_m = {name: np.linalg.norm(forecast_m - truth_m, axis=3) for name, forecast_m in forecasts.items()}
    accuracy = {name: 100 * (miss_m <= RIGHT_M).mean(axis=(0, 1)) for name, miss_m in misses_m.items()}

    report.table(
        "accuracy",
        "Percent of the 15 forecast frames within 50 mm",
        [
            {
                "network": name,
                **dict(zip(POINTS, accuracy[name], strict=True)),
                "published_left_wrist": PUBLISHED_LEFT_WRIST.get(name),
                "error_at_500_ms_mm": 1000 * misses_m[name][:, -1].mean(),
            }
            for name in forecasts
        ],
    )
    with report.plot("accuracy", "Accuracy by point", columns=2) as (bars, losses):
        for at, (name, percent) in enumerate(accuracy.items()):
            bars.bar(np.arange(len(POINTS)) + 0.2 * at - 0.3, percent, 0.2, label=name)
        bars.set_xticks(range(len(POINTS)), [point.replace("_", "\n") for point in POINTS], fontsize=8)
        bars.set(ylabel="Within 50 mm (%)", ylim=(0, 100))
        bars.legend(loc="upper center", ncols=4, fontsize=7)
        for name, curve in curves.items():
            losses.plot(
                *zip(*((point["step"], point["validation"]) for point in curve), strict=True), label=name
            )
        losses.set(xlabel="Step", ylabel="Cross-entropy on held-out episodes")
    with report.plot("left-wrist", "The left wrist, 500 ms ahead", rows=3, sharex=True) as panels:
        shown = slice(300)
        for axes, (axis, name) in zip(panels, enumerate("xyz"), strict=True):
            axes.plot(truth_m[shown, -1, WRIST, axis], "k", linewidth=3, label="truth")
            for design in DESIGNS:
                axes.plot(forecasts[design][shown, -1, WRIST, axis], linewidth=1, label=design)
            axes.set(ylabel=f"{name} (m)")
        panels[0].legend()
        panels[-1].set(xlabel="Forecast")
