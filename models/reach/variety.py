"""Made-up variety, so that a few people's cut reaches prepare the model for anyone's continuous work."""

import numpy as np
import polars as pl
import torch
from torch import Tensor, nn

from ...storage.tables import HAND_COLUMNS
from ..windows import MAX_GAP_NS
from .labels import Reaches

ENOUGH_IDLE = 0.2
START, BEND, END, NEIGHBOUR = 0.05, 0.03, 0.02, 0.35
"""Shares of a typical reach's length."""
MARKER_NOISE_M, SKELETON_NOISE_M = 0.0002, 0.003


def as_continuous(table: pl.DataFrame, hand_m: np.ndarray, reaches: Reaches, seed: int) -> pl.DataFrame:
    """Each reach twice, once from rest and once after another's return. Then the hand stays, and returns."""
    rng, time_ns, episodes = np.random.default_rng(seed), table["time_ns"].to_numpy(), []
    for episode, run in enumerate(reaches.runs):
        other = reaches.runs[rng.integers(len(reaches.runs))][::-1]
        path_m, steps_ns = hand_m[run], np.diff(time_ns[run], prepend=time_ns[run[0]])
        steps_ns[0] = period_ns = max(np.median(steps_ns[1:]), 1e6)
        slot = table["slot"][int(run[0])]
        # A gap before the return starts the windows afresh.
        back_ns = -np.diff(time_ns[other], prepend=time_ns[other[0]] + 2 * MAX_GAP_NS)
        before, stay, after = np.ceil(rng.uniform(0.2e9, [2.5e9, 2.5e9, 1e9]) / period_ns).astype(int)
        parts = [
            (path_m, steps_ns, slot),
            (hand_m[other] - hand_m[other[-1]] + path_m[0], back_ns, None),
            (path_m[[0] * before], np.full(before, period_ns), None),
            (path_m, steps_ns, slot),
            (path_m[[-1] * stay], np.full(stay, period_ns), None),
            (path_m[::-1], steps_ns[::-1], None),
            (path_m[[0] * after], np.full(after, period_ns), None),
        ]
        episodes.append(
            pl.DataFrame(
                np.concatenate([part[0] for part in parts]), HAND_COLUMNS, orient="row"
            ).with_columns(
                episode=pl.lit(episode),
                time_ns=np.concatenate([part[1] for part in parts]).astype(np.int64).cumsum(),
                slot=pl.Series([name for points_m, _, name in parts for _ in points_m], dtype=pl.String),
            )
        )
    return pl.concat(episodes)


class OtherPeople(nn.Module):
    """Bends reaches as someone else might make them: from elsewhere, on another curve, to a slot nearby."""

    slots_m: Tensor
    neighbours: Tensor
    scatter_m: Tensor

    def __init__(self, slots_m: Tensor, misses_m: Tensor, length_m: float) -> None:
        super().__init__()
        apart_m = torch.cdist(slots_m, slots_m)
        spacing_m = (apart_m + length_m * torch.eye(len(slots_m))).amin(1, keepdim=True)
        self.length_m, self.end_m = length_m, min(END * length_m, 0.1 * spacing_m.median().item())
        self.register_buffer("slots_m", slots_m)
        self.register_buffer(
            "neighbours", (apart_m <= (1.25 * spacing_m).clamp(max=NEIGHBOUR * length_m)).float()
        )
        # People stand apart in the directions in which their reaches to one slot end apart.
        self.register_buffer("scatter_m", 1.5 * torch.linalg.qr(misses_m).R / len(misses_m) ** 0.5)

    def forward(
        self, hand_m: Tensor, start_m: Tensor, end_m: Tensor, slot: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """A new `(batch, lags, 3)` window, end point and slot."""
        way_m = (end_m - start_m)[:, None]
        along = ((hand_m - start_m[:, None]) * way_m).sum(2, keepdim=True)
        done = (along / way_m.square().sum(2, keepdim=True).clamp(min=1e-4)).clamp(0, 1.2)
        new_slot = self.neighbours[slot].multinomial(1)[:, 0]
        start, bend, end = torch.randn(3, len(slot), 1, 3)
        aim_m = (self.slots_m[new_slot] - self.slots_m[slot])[:, None] + self.end_m * end
        place_m = torch.randn(len(slot), 1, len(self.scatter_m)) @ self.scatter_m
        style_m = self.length_m * (1 - done) * (START * start + 4 * BEND * done * bend)
        return noisy(hand_m + place_m + done * aim_m + style_m), end_m + (place_m + aim_m)[:, 0], new_slot


def noisy(hand_m: Tensor, as_skeleton: float = 0.06) -> Tensor:
    """As a marker is seen or, for a share of the windows, as a skeleton's wrist is."""
    level_m = MARKER_NOISE_M + SKELETON_NOISE_M * (torch.rand(len(hand_m), 1, 1) < as_skeleton)
    return hand_m + level_m * torch.randn_like(hand_m)
