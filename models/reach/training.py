"""The reach network and its losses: one part learns where a reach ends, the other whether this is one."""

from functools import partial

import numpy as np
import polars as pl
import torch
from torch import Tensor, nn
from torch.nn import functional

from ..examples import require_examples, slide, sparse
from ..fitting import Run, Standardize, Trained, fit, mlp, positive, split, total
from .features import WINDOW, likelihood
from .labels import find_reaches, hand_positions, held_out_reaches, reaching_wrist
from .variety import ENOUGH_IDLE, OtherPeople, as_continuous, noisy

MEMBERS, BLOBS = 4, 3
"""Several small networks, each with its own held-out reaches, are together less sure of what none has seen."""
SLOW_MPS = 0.2
STEPS_A_REACH = 9
SHARPNESSES = torch.linspace(0.5, 2, 31)
STRANGERS = 0.9
"""Held-out reaches set how sharp the probabilities are. Unseen people call for this much of that."""


def describe(hand_m: Tensor) -> Tensor:
    """Where the hand is, how far it has come, and its heading and speed between each pair of lags."""
    velocity = (hand_m[:, :-1] - hand_m[:, 1:]) / torch.tensor(
        np.diff(WINDOW.lags_ms)[:, None] / 1000
    ).float()
    speed = total(velocity * velocity, 2).sqrt()
    heading = (velocity / (speed[..., None] + SLOW_MPS)).flatten(1)
    return torch.cat(
        [hand_m[:, 0], hand_m[:, 0] - hand_m[:, -1], heading, speed, velocity[:, 1] - velocity[:, 3]], 1
    )


class Network(nn.Module):
    def __init__(self, hand_m: Tensor, length_m: float) -> None:
        super().__init__()
        inputs, self.length_m = describe(hand_m), length_m
        self.standardize = Standardize(inputs, floor=0.02)
        self.members = nn.ModuleList(
            mlp(inputs.shape[1], 128, 10 * BLOBS, dropout=0.05) for _ in range(MEMBERS)
        )
        self.gate = mlp(inputs.shape[1], 64, 1)

    def inputs(self, hand_m: Tensor) -> Tensor:
        return self.standardize(describe(hand_m)).clamp(-10, 10)  # a tracker's jump is no motion

    def blobs(self, hand_m: Tensor, outputs: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Each blob's centre, its whitening matrix, its peak and its share, from some members' outputs."""
        outputs = outputs.unflatten(1, (-1, 10))
        centre_m = hand_m[:, :1] + 0.3 * self.length_m * outputs[..., :3]
        x, y, z = (1 / (self.length_m * (0.01 + 0.1 * positive(outputs[..., 3:6])))).unbind(2)
        xy, xz, yz, mass = outputs[..., 6:].unbind(2)
        whiten = torch.stack([x, xy * y, xz * z, 0 * x, y, yz * z, 0 * x, 0 * x, z], 2).unflatten(2, (3, 3))
        mass = positive(mass.unflatten(1, (-1, BLOBS))) ** 3
        share = (mass / total(mass, 2)[..., None]).flatten(1) / mass.shape[1]
        return centre_m, whiten, share * x * y * z, share

    def forward(self, hand_m: Tensor) -> tuple[Tensor, ...]:
        """The blobs, their mean, and the probability that this is a reach."""
        inputs = self.inputs(hand_m)
        centre_m, whiten, weight, share = self.blobs(
            hand_m, torch.cat([member(inputs) for member in self.members], 1)
        )
        return (
            centre_m,
            whiten,
            weight,
            total(share[..., None] * centre_m, 1),
            self.gate(inputs)[:, 0].sigmoid(),
        )


def train(table: pl.DataFrame, run: Run) -> Trained:
    wrist = reaching_wrist(table)
    hand_m = hand_positions(table, wrist)
    reaches = find_reaches(table, hand_m)
    require_examples((reaches.slot >= 0).sum(), "of reaching")
    settings, slots_m = {"slots": reaches.slots, "wrist": wrist}, torch.tensor([*reaches.slots.values()])
    count = len(reaches.runs)
    if table["slot"].null_count() < ENOUGH_IDLE * len(table):
        table = as_continuous(table, hand_m, reaches, run.seed)
        hand_m = hand_positions(table, wrist)
        reaches = find_reaches(table, hand_m)

    copies = len(reaches.runs) // count
    start_m, end_m = np.zeros_like(hand_m), np.zeros_like(hand_m)
    for rows in reaches.runs:
        start_m[rows], end_m[rows] = hand_m[rows[0]], hand_m[rows[-1]]
    lasts = [rows[-1] for rows in reaches.runs]
    length_m = max(float(np.median(np.linalg.norm(end_m - start_m, axis=1)[lasts])), 0.1)
    others = OtherPeople(slots_m, torch.tensor(end_m[lasts]) - slots_m[reaches.slot[lasts]], length_m)

    rows, windows = slide(sparse(WINDOW, table, 120, most=400_000), table, hand_m)
    is_reach = reaches.slot[rows] >= 0
    arrays = [array[is_reach] for array in (windows.values, start_m[rows], end_m[rows], reaches.slot[rows])]
    network = Network(torch.tensor(arrays[0]), length_m)

    def log_likelihoods(member: nn.Module, hand_m: Tensor, end_m: Tensor) -> tuple[Tensor, Tensor]:
        """Of each slot, and of the true end point."""
        points_m = torch.cat([others.slots_m.expand(len(end_m), -1, -1), end_m[:, None]], 1)
        logs = (
            likelihood(points_m, *network.blobs(hand_m, member(network.inputs(hand_m)))[:3]) + 1e-30
        ).log()
        return logs[:, :-1], logs[:, -1]

    def goal_loss(member: nn.Module, hand_m: Tensor, start_m: Tensor, end_m: Tensor, slot: Tensor) -> Tensor:
        if network.training:
            hand_m, end_m, slot = others(hand_m, start_m, end_m, slot)
        of_slots, of_end = log_likelihoods(member, hand_m, end_m)
        return functional.cross_entropy(of_slots, slot) - of_end.mean() / 3

    def gate_loss(hand_m: Tensor, is_reach: Tensor) -> Tensor:
        if network.training:
            hand_m = noisy(hand_m + 0.05 * length_m * torch.randn_like(hand_m[:, :1]), as_skeleton=0.5)
        return functional.binary_cross_entropy_with_logits(
            network.gate(network.inputs(hand_m))[:, 0], is_reach
        )

    # Any longer on a few reaches, and it learns their makers' habits.
    steps, both = min(max(STEPS_A_REACH * count, 1500), 5000), nn.ModuleList([network, others])
    curve, losses = [], torch.zeros(len(SHARPNESSES))
    for at, member in enumerate(network.members):
        training, validation = split(arrays, held_out_reaches(reaches, run.seed + at, copies)[rows[is_reach]])
        part, loss = run.part(0.9 * at / MEMBERS, 0.9 * (at + 1) / MEMBERS), partial(goal_loss, member)
        curve = fit(both, loss, training, validation, part, steps=steps, batch=256, learning_rate=4e-3)
        with torch.no_grad():
            unseen_m, _, ends_m, slots = (tensor[:: 1 + len(tensor) // 4096] for tensor in validation)
            logs = log_likelihoods(member, unseen_m, ends_m)[0]
            losses += torch.stack([functional.cross_entropy(power * logs, slots) for power in SHARPNESSES])
    moments = split(
        [windows.values, is_reach.astype(np.float32)], held_out_reaches(reaches, run.seed, copies)[rows]
    )
    fit(network, gate_loss, *moments, run.part(0.9, 1), steps=3000, batch=256, learning_rate=6e-3)
    settings["sharpness"] = STRANGERS * SHARPNESSES[losses.argmin()].item()
    return Trained(network, moments[0][:1], curve, settings)
