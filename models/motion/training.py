"""The motion network and its loss."""

import polars as pl
import torch
from torch import Tensor, nn
from torch.nn import functional

from ...cell.records import POINTS
from ...storage.tables import stream_values
from ..examples import held_out, sparse
from ..fitting import Run, Standardize, Trained, fit, mlp, positive, split, total
from .features import HORIZONS_NS, PARENTS, WINDOW, features
from .variety import MIRRORED, examples, mirror, varied_examples

COVERAGE = 0.99
STRETCH = 0.015
"""How much a forecast bone may differ from its last seen length. Markers on skin do stretch."""
OFFSETS = len(HORIZONS_NS) * len(POINTS) * 3
POSE, CONTEXT = len(POINTS) * 3, 16


def length(vectors: Tensor) -> Tensor:
    return total(vectors * vectors, -1)[..., None].clamp(min=1e-12).sqrt()


def facing(poses_m: Tensor) -> Tensor:
    """Rotations about z, `(batch, 3, 3)`, that lay the line of the shoulders along x."""
    across = functional.normalize(poses_m[:, 0, 1, :2] - poses_m[:, 0, 4, :2] + 1e-6, dim=1)
    cos, sin, zero = across[:, 0], across[:, 1], torch.zeros_like(across[:, 0])
    return torch.stack([cos, -sin, zero, sin, cos, zero, zero, zero, zero + 1], dim=1).reshape(-1, 3, 3)


def own_view(poses_m: Tensor, turn: Tensor) -> tuple[Tensor, Tensor]:
    """The pose about the neck and the motion that led to it, wherever the person stands; and the last velocities.

    Speeds go in as square roots, so that slight and brisk motions both show.
    """
    lags_s = torch.tensor(WINDOW.lags_ms)[:, None, None] / 1000
    velocity = ((poses_m[:, :-1] - poses_m[:, 1:]) / (lags_s[1:] - lags_s[:-1])).flatten(1, 2) @ turn
    recent = velocity[:, : 2 * len(POINTS)]
    motion = torch.cat([velocity, recent - velocity[:, len(POINTS) : 3 * len(POINTS)]], 1)
    pose_m = (poses_m[:, 0] - poses_m[:, 0, :1]) @ turn
    return torch.cat([pose_m, motion / (length(motion) + 0.1).sqrt()], 1).flatten(1), recent.flatten(1)


class Network(nn.Module):
    radius_factor: Tensor
    chains: Tensor

    def __init__(self, poses_m: Tensor) -> None:
        super().__init__()
        inputs, recent = own_view(poses_m, facing(poses_m))
        self.standardize = Standardize(inputs, floor=0.03)
        self.body = mlp(
            inputs.shape[1] + 2 * len(POINTS) + 2, 256, OFFSETS + CONTEXT * len(POINTS), dropout=0.15
        )
        self.point = mlp(
            2 * inputs.shape[1] // len(POINTS) + CONTEXT + len(POINTS) + 2, 80, 3 * len(HORIZONS_NS) + 1
        )
        self.coast = nn.Linear(recent.shape[1], OFFSETS, bias=False)
        nn.init.zeros_(self.coast.weight)
        self.register_buffer("radius_factor", torch.ones(len(POINTS)))
        chains = torch.eye(len(POINTS))  # row p marks the bones from the neck to point p
        for point, parent in enumerate(PARENTS[1:], 1):
            chains[point] += chains[parent]
        self.register_buffer("chains", chains)

    def free(self, poses_m: Tensor, hidden: Tensor, made_up: Tensor) -> tuple[Tensor, Tensor]:
        """Points `(batch, horizons, 7, 3)`, free of bones, and how far off the last of each is expected to be."""
        turn = facing(poses_m)
        inputs, recent = own_view(poses_m, turn)
        inputs = self.standardize(inputs).clamp(-8, 8)  # a tracker's jump is no motion
        if self.training:  # or a pose would give away which take it is from
            inputs[:, :POSE] += 0.5 * torch.randn_like(inputs[:, :POSE])
        outputs = self.body(torch.cat([inputs, 2 * hidden[:, 0], total(hidden, 1) / 3, made_up], 1))

        # One small network then refines each point, from its own past, its parent's, and what the body tells it.
        own = inputs.unflatten(1, (-1, len(POINTS), 3)).transpose(1, 2).flatten(2)
        which = torch.eye(len(POINTS)).expand(inputs.shape[0], -1, -1)
        flags = torch.stack([hidden[:, 0], made_up[:, :1].expand(-1, len(POINTS))], 2)
        context = outputs[:, OFFSETS:].unflatten(1, (len(POINTS), CONTEXT))
        refined = self.point(torch.cat([own, own[:, PARENTS], context, which, flags], 2))
        offsets = refined[..., 1:].unflatten(2, (-1, 3)).transpose(1, 2).flatten(1)
        offsets = offsets + outputs[:, :OFFSETS] + self.coast(3 * recent.clamp(-3, 3))
        offsets_m = 0.05 * offsets.reshape(-1, OFFSETS // 3, 3) @ turn.transpose(1, 2)
        points_m = poses_m[:, :1] + offsets_m.reshape(-1, len(HORIZONS_NS), len(POINTS), 3)
        return points_m, 0.01 + 0.05 * positive(refined[..., 0])

    def forward(self, poses_m: Tensor, hidden: Tensor) -> tuple[Tensor, Tensor]:
        """Points with every bone at its last seen length, and the radius around the last of each."""
        points_m, miss_m = self.free(poses_m, hidden, 0 * hidden[:, 0, :2])
        last_m, bones_m = length(poses_m[:, :1] - poses_m[:, :1, PARENTS]), points_m - points_m[:, :, PARENTS]
        kept_m = length(bones_m).clamp((1 - STRETCH) * last_m, (1 + STRETCH) * last_m)
        return points_m[:, :, :1] + self.chains @ (
            bones_m * kept_m / length(bones_m)
        ), miss_m * self.radius_factor


def conformal(misses: Tensor) -> Tensor:
    """Split conformal: for each point, the bound that this share of the held-out misses keep within."""
    return misses.nanquantile(COVERAGE, dim=0, interpolation="higher").nan_to_num(
        misses.nanquantile(COVERAGE).item()
    )


def train(table: pl.DataFrame, run: Run) -> Trained:
    values, validates = stream_values(table, "skeleton"), held_out(table, run.seed)
    rows, windows, truth_m = examples(table, values, sparse(WINDOW, table, 30, most=60_000), HORIZONS_NS)
    poses_m, hidden = features(windows)
    arrays = [poses_m, hidden.astype("float32"), truth_m, 0 * poses_m[:, 0, 0, 0]]
    plain, validation = split(arrays, validates[rows])
    training, network = varied_examples(table, values, ~validates, run.seed), Network(plain[0])
    run.resume(network)
    network.radius_factor = torch.ones(len(POINTS))  # it is calibrated anew

    def loss(poses_m: Tensor, hidden: Tensor, truth_m: Tensor, is_reversed: Tensor) -> Tensor:
        is_mirrored = torch.zeros_like(is_reversed)
        if network.training:
            poses_m[::2], truth_m[::2] = mirror(poses_m[::2]), mirror(truth_m[::2])
            hidden[::2], is_mirrored[::2] = hidden[::2, :, MIRRORED], 1
            now_m, vigour = poses_m[:, :1], 1 + 0.2 * torch.randn(len(poses_m), 1, 1, 1)
            poses_m, truth_m = now_m + vigour * (poses_m - now_m), now_m + vigour * (truth_m - now_m)
        points_m, expected_m = network.free(poses_m, hidden, torch.stack([is_reversed, is_mirrored], 1))
        known = truth_m[..., 0].isfinite() & (hidden.amin(1, keepdim=True) == 0)
        miss_m = (points_m - truth_m.nan_to_num()).norm(dim=3) * known
        doubt = (miss_m[:, -1].detach() / expected_m + expected_m.log()) * known[:, -1]
        return miss_m.mean() / 0.05 + 0.1 * doubt.mean()

    curve = fit(
        network, loss, training, validation, run, steps=12000, batch=192, learning_rate=2e-3, weight_decay=0.1
    )
    with torch.no_grad():
        points_m, expected_m = network(*validation[:2])
        misses = (points_m - validation[2])[:, -1].norm(dim=2) / expected_m
        network.radius_factor = conformal(misses.masked_fill(validation[1].amin(1) > 0, torch.nan))
    return Trained(network, plain[:2], curve, {"coverage": COVERAGE})
