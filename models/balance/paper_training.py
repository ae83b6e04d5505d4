"""Q-learning based collaborative robot for table balancing: AlexNet on five tilts, then a table of five moves."""

from dataclasses import asdict
from functools import partial

import numpy as np
import polars as pl
import torch
from torch import Tensor, nn
from torch.nn import functional

from ..examples import held_out
from ..fitting import Curve, Run, Trained, fit_as_published, in_parts, split
from .features import table_pixels
from .paper import CLASS_TILTS_DEG, SIDE, PaperBalancePredictor
from .qlearning import Policy, learn_five_moves
from .scoring import CLASS_EDGES_DEG, tilt_classes

DESIGNS = ("alexnet",)
EPOCHS, EPOCH_STEPS, BATCH = 5, 35, 64
"""The paper gives none of these. This is five passes over its 2,250 images."""


class AlexNet(nn.Module):
    """Krizhevsky, Sutskever and Hinton (2012), with the two towers as groups, for inputs of any side."""

    def __init__(self, side: int = SIDE) -> None:
        super().__init__()
        pool = nn.LocalResponseNorm(5, k=2), nn.MaxPool2d(3, 2)
        self.convolve = nn.Sequential(
            *(nn.Conv2d(3, 96, 11, 4), nn.ReLU(), *pool),
            *(nn.Conv2d(96, 256, 5, padding=2, groups=2), nn.ReLU(), *pool),
            *(nn.Conv2d(256, 384, 3, padding=1), nn.ReLU()),
            *(nn.Conv2d(384, 384, 3, padding=1, groups=2), nn.ReLU()),
            *(nn.Conv2d(384, 256, 3, padding=1, groups=2), nn.ReLU(), nn.MaxPool2d(3, 2), nn.Flatten()),
        )
        self.classify = nn.Sequential(
            *(nn.Linear(self.convolve(torch.zeros(1, 3, side, side)).numel(), 4096), nn.ReLU(), nn.Dropout()),
            *(nn.Linear(4096, 4096), nn.ReLU(), nn.Dropout()),
            nn.Linear(4096, len(CLASS_TILTS_DEG)),
        )
        for layer in self.modules():
            if isinstance(layer, nn.Conv2d):
                nn.init.kaiming_normal_(layer.weight)

    def forward(self, pixels: Tensor) -> Tensor:
        """Logits for `(batch, side, side, 3)` levels from 0 to 255."""
        return self.classify(self.convolve(pixels.permute(0, 3, 1, 2) / 64 - 2))


def fit_alexnet(table: pl.DataFrame, validates: np.ndarray, run: Run) -> tuple[AlexNet, Curve]:
    """It takes a fixed number of steps, so the rows that validate play no part in what it learns."""
    arrays = [
        table_pixels(table, *PaperBalancePredictor.picture),
        tilt_classes(table["tilt_rad"].degrees().to_numpy()),
    ]
    network = AlexNet()

    def loss(pixels: Tensor, tilt_class: Tensor) -> Tensor:
        return functional.cross_entropy(network(pixels), tilt_class)

    adam = partial(torch.optim.Adam, lr=1e-4, fused=True)
    curve = fit_as_published(
        network,
        loss,
        *split(arrays, validates),
        run,
        optimizer=adam,
        batch=BATCH,
        epochs=EPOCHS,
        epoch_steps=EPOCH_STEPS,
    )
    return network, curve


def classify(network: AlexNet, table: pl.DataFrame) -> np.ndarray:
    return (
        in_parts(network, torch.tensor(table_pixels(table, *PaperBalancePredictor.picture))).argmax(1).numpy()
    )


def train(table: pl.DataFrame, run: Run, design: str) -> Trained:
    network, curve = fit_alexnet(table, held_out(table, run.seed), run)
    q, _ = learn_five_moves(runs=1, seed=run.seed)
    policy = Policy(CLASS_EDGES_DEG, CLASS_TILTS_DEG, q[0].tolist())
    return Trained(network, [torch.zeros(4, SIDE, SIDE, 3)], curve, {"policy": asdict(policy)})
