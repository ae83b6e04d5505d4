"""The tilt network and its loss."""

import math
from dataclasses import asdict

import numpy as np
import polars as pl
import torch
from torch import Tensor, nn
from torch.nn import functional

from ..examples import held_out
from ..fitting import Run, Trained, fit, mlp, split
from .features import HEIGHT, WIDTH, BalancePredictor, table_pixels
from .qlearning import learn_policy

UNIT_RAD = math.radians(5)


class Network(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.body = nn.Sequential(
            *self._halve(1, 16, kernel=5),
            *self._halve(16, 32, kernel=3),
            *self._halve(32, 32, kernel=3),
            *self._halve(32, 32, kernel=3),
            nn.Flatten(),
            mlp(32 * math.ceil(HEIGHT / 16) * math.ceil(WIDTH / 16), 64, 1),
        )

    @staticmethod
    def _halve(inputs: int, outputs: int, kernel: int) -> list[nn.Module]:
        return [
            nn.Conv2d(inputs, outputs, kernel, 2, kernel // 2, bias=False),
            nn.BatchNorm2d(outputs),
            nn.SiLU(),
        ]

    def forward(self, features: Tensor) -> Tensor:
        # Edges alone, of either sign and any contrast: the table's outline shows its tilt, its colour does not.
        across = features[:, :-1, 1:] - features[:, :-1, :-1]
        down = features[:, 1:, :-1] - features[:, :-1, :-1]
        edges = ((across.abs() + down.abs()) / 48).tanh()
        return UNIT_RAD * self.body(edges[:, None])[:, 0]


def train(table: pl.DataFrame, run: Run) -> Trained:
    arrays = [table_pixels(table, *BalancePredictor.picture), table["tilt_rad"].to_numpy().astype(np.float32)]
    training, validation = split(arrays, held_out(table, run.seed))
    network = Network().to(memory_format=torch.channels_last)  # pyright: ignore[reportCallIssue]
    run.resume(network)

    def loss(images: Tensor, tilt_rad: Tensor) -> Tensor:
        if network.training:  # seen in a mirror, the table tilts just the same
            images[::2] = torch.flip(images[::2], dims=[2])
        return functional.smooth_l1_loss(network(images.float()) / UNIT_RAD, tilt_rad / UNIT_RAD, beta=0.02)

    curve = fit(network, loss, training, validation, run, steps=12000, batch=32, learning_rate=4e-3)
    policy, exploration = learn_policy(run.seed)
    settings = {"policy": asdict(policy), "exploration": exploration}
    return Trained(network, [training[0][:256].float()], curve, settings)
