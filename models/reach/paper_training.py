"""Mavsar, "Hand Trajectory Classification from Position Measurements for Human-Robot Collaboration", ERK 2021."""

from functools import partial

import numpy as np
import polars as pl
import torch
from torch import Tensor, nn
from torch.nn import functional

from ..fitting import Run, Trained, fit_as_published, split
from .labels import Reaches, find_reaches, hand_positions, held_out_reaches, reaching_wrist

DESIGNS = {"s4": 4, "s3": 3, "s2": 2, "s1": 1}
"""How many positions go in."""
FEWEST, MOST = 10, 20
MAX_EPOCHS, MAX_EXAMPLES = 120, 1_300_000
"""The paper sets no limit. We stop once training has been through both."""


class Network(nn.Module):
    def __init__(self, positions: int, slots: int) -> None:
        super().__init__()
        self.logits = nn.Sequential(
            nn.Flatten(),
            *(nn.Linear(3 * positions, 2500), nn.BatchNorm1d(2500), nn.ReLU(), nn.Dropout(0.3)),
            *(nn.Linear(2500, 400), nn.BatchNorm1d(400), nn.ReLU()),
            nn.Linear(400, slots),
        )

    def forward(self, hand_m: Tensor) -> Tensor:
        return self.logits(hand_m).softmax(1)


def thinned(reaches: Reaches, positions: int, seed: int) -> np.ndarray:
    """`(sequences, positions)` rows, newest first: every run of that many, in reaches cut to 10 to 20 positions."""
    rng, sequences = np.random.default_rng(seed), []
    for rows in reaches.runs:
        kept = rows[np.linspace(0, len(rows) - 1, rng.integers(FEWEST, MOST + 1)).round().astype(int)]
        sequences.append(np.lib.stride_tricks.sliding_window_view(kept, positions)[:, ::-1])
    return np.concatenate(sequences)


def train(table: pl.DataFrame, run: Run, design: str) -> Trained:
    positions, wrist, time_ns = DESIGNS[design], reaching_wrist(table), table["time_ns"].to_numpy()
    hand_m = hand_positions(table, wrist)
    reaches = find_reaches(table, hand_m)
    rows = thinned(reaches, positions, run.seed)
    training, validation = split(
        [hand_m[rows], reaches.slot[rows[:, 0]]], held_out_reaches(reaches, run.seed)[rows[:, 0]]
    )
    network = Network(positions, len(reaches.slots))

    def loss(hand_m: Tensor, slot: Tensor) -> Tensor:
        return functional.cross_entropy(network.logits(hand_m), slot)

    rmsprop, epochs = partial(torch.optim.RMSprop, lr=5e-5), max(MAX_EPOCHS, MAX_EXAMPLES // len(training[0]))
    curve = fit_as_published(
        network, loss, training, validation, run, optimizer=rmsprop, batch=128, epochs=epochs, patience=60
    )
    # A live reach's length is unknown, so it is thinned by the usual spacing of those in training.
    lags_ms = np.median(time_ns[rows[:, :1]] - time_ns[rows], axis=0) / 1e6
    return Trained(
        network, training[:1], curve, {"slots": reaches.slots, "wrist": wrist, "lags_ms": lags_ms.tolist()}
    )
