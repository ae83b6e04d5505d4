"""Chen, Li and Li, East China Jiaotong University: LSTM motion prediction under skeletal coupling."""

from functools import partial

import numpy as np
import polars as pl
import torch
from torch import Tensor, nn
from torch.nn import functional

from ...cell.records import POINTS
from ...storage.tables import stream_values
from ..examples import held_out, sparse
from ..fitting import Run, Standardize, Trained, fit_as_published, in_parts, split
from .coupling import KEY_FRAMES
from .features import FRAME_MS, features
from .paper import PAPER_WINDOW, choose_frames
from .training import COVERAGE, conformal
from .variety import examples

DESIGNS = {"coupled-lstm": (nn.LSTM, True), "lstm": (nn.LSTM, False), "coupled-rnn": (nn.RNN, True)}
"""The recurrent layer, and whether the coupling layer follows it."""
AHEAD_NS = (np.arange(1, 16) * FRAME_MS * 1e6).round().astype(int)
POSE, HIDDEN = len(POINTS) * 3, 64
BINS_M = 0.7 * torch.linspace(-1, 1, 25) * torch.linspace(-1, 1, 25).abs()
"""A coordinate's possible positions, as offsets from its last: 5 mm apart near 0, and 11 cm at the ends."""


class Network(nn.Module):
    bins_m: Tensor

    def __init__(self, poses_m: Tensor, design: str) -> None:
        super().__init__()
        layer, self.is_coupled = DESIGNS[design]
        self.standardize = Standardize(poses_m[:, 0].flatten(1), floor=0.01)
        self.recurrent = layer(POSE, HIDDEN, batch_first=True)
        self.raw_output = nn.Linear(HIDDEN, POSE)
        self.dense = nn.Linear(KEY_FRAMES * POSE, len(BINS_M) * len(AHEAD_NS) * POSE)
        for weight in self.parameters():
            if weight.ndim == 2:
                nn.init.orthogonal_(weight)
        self.register_buffer("bins_m", BINS_M)

    def raw(self, poses_m: Tensor) -> Tensor:
        """The raw output for each frame, oldest first."""
        return self.raw_output(self.recurrent(self.standardize(poses_m.flip(1).flatten(2)))[0])

    def chosen(self, raw: Tensor) -> Tensor:
        return torch.tensor(choose_frames(raw.numpy(force=True), self.is_coupled))

    def logits(self, raw: Tensor, chosen: Tensor) -> Tensor:
        return self.dense((chosen @ raw).flatten(1)).reshape(-1, len(BINS_M), len(AHEAD_NS), len(POINTS), 3)

    def forward(self, poses_m: Tensor, chosen: Tensor) -> tuple[Tensor, Tensor]:
        """The raw outputs, and the likeliest points `(batch, 15, 7, 3)` given the frames chosen from those."""
        raw = self.raw(poses_m)
        return raw, poses_m[:, :1] + self.bins_m[self.logits(raw, chosen).argmax(1)]

    def forecast(self, poses_m: Tensor) -> Tensor:
        return self(poses_m, self.chosen(self.raw(poses_m)))[1]


def paper_examples(table: pl.DataFrame) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Rows, their 30 frames and the next 15. The paper has no use for a future with a point hidden."""
    rows, windows, truth_m = examples(
        table, stream_values(table, "skeleton"), sparse(PAPER_WINDOW, table, 30, most=60_000), AHEAD_NS
    )
    whole = np.isfinite(truth_m).all(axis=(1, 2, 3))
    return rows[whole], features(windows[whole])[0], truth_m[whole]


def train(table: pl.DataFrame, run: Run, design: str) -> Trained:
    rows, *arrays = paper_examples(table)
    training, validation = split(arrays, held_out(table, run.seed)[rows])
    network = Network(training[0], design)

    def loss(poses_m: Tensor, truth_m: Tensor) -> Tensor:
        raw, edges_m = network.raw(poses_m), (network.bins_m[1:] + network.bins_m[:-1]) / 2
        bins = torch.bucketize(truth_m - poses_m[:, :1], edges_m)
        return functional.cross_entropy(network.logits(raw, network.chosen(raw)), bins)

    adam = partial(torch.optim.Adam, fused=True)
    curve = fit_as_published(
        network, loss, training, validation, run, optimizer=adam, batch=32, epochs=20, epoch_steps=500
    )
    radius_m = conformal((in_parts(network.forecast, validation[0]) - validation[1])[:, -1].norm(dim=2))
    settings = {"is_coupled": network.is_coupled, "coverage": COVERAGE, "radius_m": radius_m.tolist()}
    poses_m = training[0][:4]
    return Trained(network, [poses_m, network.chosen(network.raw(poses_m))], curve, settings)
