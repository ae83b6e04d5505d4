"""Shin, Kang and Baek, "Recurrent Neural Network-based Learning Process of Dynamic Model in Robot Manipulators".

J. Korea Robotics Society 19(4), 2024. One network a joint gives that joint's angle 10 ms later.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import pairwise

import polars as pl
import torch
from torch import Tensor, nn

from ..fitting import Curve, Run, Standardize, Trained, fit_as_published, in_parts
from .features import HORIZON_MS, THEN, WINDOW
from .training import LOAD_MARGIN, RARE, free_states, window_settings

STEP_MS = 10
MEMORY = 3
"""How many samples the hidden state is carried over. The paper does not say."""


@dataclass(frozen=True)
class Design:
    widths: tuple[int, ...] = (128, 64, 32)
    activation: Callable[[], nn.Module] = nn.Tanh
    is_recurrent: bool = True


DESIGNS = {
    "rnn": Design(),
    "mlp": Design(is_recurrent=False),
    "sigmoid": Design(activation=nn.Sigmoid),
    "relu": Design(activation=nn.ReLU),
    "256-128-64-32-16": Design((256, 128, 64, 32, 16)),
    "128-64": Design((128, 64)),
    "64-32-16": Design((64, 32, 16)),
    "64-32": Design((64, 32)),
}


def lag(ms: int) -> int:
    return WINDOW.lags_ms.index(ms) if ms < HORIZON_MS else THEN + WINDOW.sealed_ms.index(ms)


def samples_before(state: Tensor, ms: int) -> Tensor:
    """`(batch, MEMORY, 3, joints)` samples, oldest first, the last of them this long ago."""
    return state[:, [lag(ms + STEP_MS * back) for back in reversed(range(MEMORY))]]


class JointNetwork(nn.Module):
    def __init__(self, state: Tensor, joint: int, design: Design) -> None:
        super().__init__()
        self.joint, first = joint, design.widths[0]
        self.standardize = Standardize(state[:, 0].flatten(1), floor=1e-3)
        self.enter, self.activation = nn.Linear(3 * state.shape[3], first), design.activation()
        self.recur = nn.Linear(first, first, bias=False) if design.is_recurrent else None
        self.rest = nn.Sequential()
        for inputs, outputs in pairwise(design.widths):
            self.rest.extend([nn.Linear(inputs, outputs), design.activation()])
        self.rest.append(nn.Linear(design.widths[-1], 1))

    def forward(self, samples: Tensor) -> Tensor:
        """The angle one step after the last of these samples."""
        first, *later = self.enter(self.standardize(samples.flatten(2))).unbind(1)
        hidden = self.activation(first if self.recur else later[-1])
        if self.recur:
            for entered in later:
                hidden = self.activation(entered + self.recur(hidden))
        return (
            self.rest(hidden)[:, 0] / self.standardize.scale[self.joint] + self.standardize.mean[self.joint]
        )


class Network(nn.Module):
    def __init__(self, joints: list[JointNetwork]) -> None:
        super().__init__()
        self.joints = nn.ModuleList(joints)

    def step(self, samples: Tensor) -> Tensor:
        """The next angles and velocities, `(batch, 2, joints)`. The velocity is the angle's change."""
        angle_rad = torch.stack([joint(samples) for joint in self.joints], 1)
        return torch.stack([angle_rad, (angle_rad - samples[:, -1, 0]) / (STEP_MS / 1000)], 1)

    def forward(self, state: Tensor) -> Tensor:
        """The present angles, stepped from 100 ms ago under the efforts since. Velocity is held."""
        samples = samples_before(state, HORIZON_MS)
        for ms in range(HORIZON_MS - STEP_MS, -1, -STEP_MS):
            newest = torch.stack([self.step(samples)[:, 0], samples[:, -1, 1], state[:, lag(ms), 2]], 1)
            samples = torch.cat([samples[:, 1:], newest[:, None]], 1)
        return samples[:, -1, 0]


def train_joint(
    training: Tensor, validation: Tensor, joint: int, design: str, run: Run
) -> tuple[JointNetwork, Curve]:
    network = JointNetwork(training, joint, DESIGNS[design])
    examples, unseen = [
        [samples_before(state, STEP_MS), state[:, 0, 0, joint]] for state in (training, validation)
    ]

    def loss(samples: Tensor, angle_rad: Tensor) -> Tensor:
        return (network(samples) - angle_rad).abs().mean() * network.standardize.scale[joint]

    adam = partial(torch.optim.Adam, fused=True)
    return network, fit_as_published(
        network, loss, examples, unseen, run, optimizer=adam, batch=32, epochs=100, patience=3
    )


def train(table: pl.DataFrame, run: Run, design: str) -> Trained:
    (training,), (validation,) = free_states(table, run.seed)
    count = training.shape[3]
    joints = [
        train_joint(training, validation, at, design, run.part(at / count, (at + 1) / count))
        for at in range(count)
    ]
    network = Network([joint for joint, _ in joints])
    miss_rad = (in_parts(network, validation) - validation[:, 0, 0]).abs()
    threshold_rad = (LOAD_MARGIN * miss_rad.quantile(RARE, dim=0)).clamp(min=1e-4)
    settings = {"joints": count, "window": window_settings(table), "threshold_rad": threshold_rad.tolist()}
    curve = [{"joint": at + 1, **point} for at, (_, points) in enumerate(joints) for point in points]
    return Trained(network, [training], curve, settings)
