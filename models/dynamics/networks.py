"""The parts of the dynamics network. Each reads `(batch, lags, 3, joints)` states, newest first."""

import torch
from torch import Tensor, nn

from ..fitting import Standardize, compress, mlp, positive, total
from .features import HORIZON_MS, SPAN_MS, SPANS, THEN, WINDOW, coasting_rad

BLIND_SPANS = 3
"""What is expected of the newest effort ignores the last 30 ms, or it would follow a contact's rise."""
LEAST_JOLT_NM, LEAST_LOAD_NM = 0.1, 2.0
MOVING_CAUTION = 2.5
"""Motion counts this many times over in a threshold, for the poses that training never saw."""
SHORTEST_MEAN = 4
TREMOR = 0.5
"""In rad/s², or rad/s over 50 ms. A touch shakes a still arm by less, and must not raise its own threshold."""


class Angles(nn.Module):
    """Corrects constant velocity, by a blend of two networks.

    One serves every joint alike, so it cannot memorise a path. The other sees the whole arm, and
    wins where efforts are measured well. Held-out episodes say how far to trust it.
    """

    input_scale: Tensor
    output_scale: Tensor
    trust: Tensor

    def __init__(self, state: Tensor) -> None:
        super().__init__()
        inputs = self.describe(state)
        _, joints, width = inputs.shape
        self.joint_body, self.joint_linear = (
            mlp(width + joints, 64, 1, layers=3),
            nn.Parameter(torch.zeros(joints, width)),
        )
        self.arm_body, self.arm_linear = (
            mlp(joints * (width + 2), 96, joints),
            nn.Linear(joints * width, joints),
        )
        nn.init.zeros_(self.arm_linear.weight)
        self.register_buffer("input_scale", 1 / inputs.std(0).clamp(min=1e-3))
        self.register_buffer(
            "output_scale",
            (state[:, 0, 0] - coasting_rad(state[:, THEN], state[:, -1, 0])).std(0).clamp(min=1e-6),
        )
        self.register_buffer("trust", torch.tensor(0.5))

    @staticmethod
    def describe(state: Tensor) -> Tensor:
        """`(batch, joints, inputs)`: angles and velocities up to 100 ms ago, and efforts up to now."""
        angle, velocity, effort = state[:, THEN:-1].unbind(2)
        seconds, then = torch.tensor(WINDOW.sealed_ms)[:, None] / 1000, velocity[:, :1]
        efforts = torch.cat([span_means(state[:, :THEN, 2]), effort[:, 3:]], 1)
        parts = [
            *(then, (then / 0.02).tanh(), (then / 0.1).tanh()),
            (velocity[:, :-1] - velocity[:, 1:]) / (seconds[1:] - seconds[:-1]),
            (angle[:, :1] - angle[:, 1:]) / (seconds[1:] - seconds[0]) - (then + velocity[:, 1:]) / 2,
            efforts - total(efforts[:, 9:12], 1)[:, None] / 3,  # from those of about 100 ms ago
            state[:, -1:, 0] - HORIZON_MS / 1000,
        ]
        return torch.cat(parts, 1).transpose(1, 2)

    def both(self, state: Tensor) -> tuple[Tensor, Tensor]:
        inputs = self.describe(state) * self.input_scale
        which = torch.eye(inputs.shape[1]).expand(inputs.shape[0], -1, -1)
        by_joint = self.joint_body(torch.cat([2 * compress(inputs, knee=0.25), which], 2))[..., 0]
        by_joint = by_joint + total(inputs * self.joint_linear, 2)
        by_arm = self.arm_body(torch.cat([inputs.flatten(1), on_circle(state[:, THEN, 0])], 1))
        by_arm = by_arm + self.arm_linear(inputs.flatten(1))
        coasted_rad = coasting_rad(state[:, THEN], state[:, -1, 0])
        scale_rad = self.output_scale * (state[:, -1, 0] * 1000 / HORIZON_MS).square()
        return coasted_rad + scale_rad * by_joint, coasted_rad + scale_rad * by_arm

    def forward(self, state: Tensor) -> Tensor:
        by_joint_rad, by_arm_rad = self.both(state)
        return by_joint_rad + self.trust * (by_arm_rad - by_joint_rad)


def on_circle(angle_rad: Tensor) -> Tensor:
    """Sines and cosines. In single precision, ONNX Runtime's would depend on the batch size."""
    return torch.cat([angle_rad, angle_rad + torch.pi / 2], -1).double().sin().float()


def span_means(lagged: Tensor) -> Tensor:
    """Over each 10 ms, by the trapezoid rule."""
    return (lagged[:, :-2:2] + 2 * lagged[:, 1:-1:2] + lagged[:, 2::2]) / 4


def accelerations(state: Tensor) -> Tensor:
    return (state[:, :-2:2, 1] - state[:, 2::2, 1]) / (SPAN_MS / 1000)


class Efforts(nn.Module):
    """Rigid-body dynamics, with a network for all that depends on the pose: gravity, inertia and Coriolis terms."""

    mean_nm: Tensor
    scale_nm: Tensor
    pairs: Tensor

    def __init__(self, state: Tensor) -> None:
        super().__init__()
        self.joints = joints = state.shape[3]
        self.register_buffer("pairs", torch.triu_indices(joints, joints))
        self.standardize = Standardize(on_circle(state[:, 0, 0]), floor=0.3)
        self.body = mlp(2 * joints, 64, joints * (1 + joints + self.pairs.shape[1]))
        nn.init.zeros_(self.body[-1].weight)  # pyright: ignore[reportArgumentType]
        self.friction = nn.Parameter(torch.zeros(3, joints))
        self.register_buffer("mean_nm", state[:, 0, 2].mean(0))
        self.register_buffer("scale_nm", state[:, 0, 2].std(0).clamp(min=0.1))

    def forward(self, state: Tensor) -> Tensor:
        """The effort that the motion does not explain, in each 10 ms of these states: `(batch, spans, joints)`."""
        angle, velocity, effort_nm = span_means(state).unbind(2)
        products = velocity[..., self.pairs[0]] * velocity[..., self.pairs[1]]
        motion = torch.cat([torch.ones_like(angle[..., :1]), 0.1 * accelerations(state), 0.1 * products], 2)
        terms = self.body(self.standardize(on_circle(angle))).unflatten(2, (self.joints, -1))
        sliding = torch.stack([(velocity / 0.01).tanh(), (velocity / 0.1).tanh(), velocity], 2)
        expected = (terms @ motion[..., None])[..., 0] + total(self.friction * sliding, 2)
        return effort_nm - self.mean_nm - self.scale_nm * expected


def with_instants(residual_nm: Tensor, state: Tensor) -> Tensor:
    """Each joint twice: its residuals, and its plain efforts, which show a touch sooner while the arm is still."""
    return torch.cat([residual_nm, state[:, : 2 * SPANS : 2, 2]], 2)


class Jolts(nn.Module):
    """Expects the newest residual from the earlier ones, which hold the model's bias and the arm's ringing."""

    unit_nm: Tensor
    unrest_scale: Tensor

    def __init__(self, residual_nm: Tensor, unrest: Tensor) -> None:
        super().__init__()
        joints = residual_nm.shape[2]
        self.echo = nn.Parameter(torch.zeros(SPANS - BLIND_SPANS, joints))
        self.calm = nn.Parameter(torch.zeros(joints))
        self.moving = nn.Parameter(torch.full((unrest.shape[1], joints), -5.0))
        self.register_buffer(
            "unit_nm", (residual_nm[:, 0] - residual_nm[:, BLIND_SPANS]).abs().mean(0).clamp(min=1e-3)
        )
        self.register_buffer("unrest_scale", 1 / unrest.mean(0).clamp(min=1e-2))

    @staticmethod
    def unrest(state: Tensor) -> Tensor:
        """Squares of each joint's speed, acceleration, jerk and recent acceleration. All blur the residual."""
        acceleration = accelerations(state[:, :THEN])
        now, lately = acceleration[:, 0], acceleration[:, BLIND_SPANS:].abs().amax(1)
        sizes = torch.cat([20 * state[:, 0, 1], now, now - acceleration[:, 1], lately], 1)
        return (sizes.abs() - TREMOR).clamp(min=0).square()

    def forward(self, residual_nm: Tensor, unrest: Tensor, caution: float = 1) -> tuple[Tensor, Tensor]:
        """The jolt, and the size of it that is usual just now."""
        earlier_nm = residual_nm[:, BLIND_SPANS:]
        bias_nm = total(earlier_nm, 1) / (SPANS - BLIND_SPANS)
        swing_nm = earlier_nm - bias_nm[:, None]
        variance = (
            positive(self.calm) ** 2 + (caution**2 * unrest * self.unrest_scale) @ positive(self.moving) ** 2
        )
        return residual_nm[:, 0] - bias_nm - total(swing_nm * self.echo, 1), self.unit_nm * variance.sqrt()


class Network(nn.Module):
    load_nm: Tensor
    jolt_factor: Tensor
    first_jolt_factor: Tensor
    """That of the version trained from scratch. Those that go on from it never get tighter."""

    def __init__(self, angles: Angles, efforts: Efforts, jolts: Jolts) -> None:
        super().__init__()
        self.angles, self.efforts, self.jolts = angles, efforts, jolts
        self.register_buffer("load_nm", torch.full((efforts.joints,), LEAST_LOAD_NM))
        self.register_buffer("jolt_factor", torch.ones(2 * efforts.joints))
        self.register_buffer("first_jolt_factor", torch.ones(2 * efforts.joints))

    def forward(self, state: Tensor, spans: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The expected angles, the mean unexplained effort, and the contact score.

        `spans` counts the 10 ms since the track began. A contact is a sudden jolt, or a lasting load.
        """
        residual_nm = self.efforts(state[:, :THEN])
        seen = (torch.arange(SPANS) < spans[:, None]).float()
        load_nm = total(residual_nm * seen[..., None], 1) / spans.clamp(SHORTEST_MEAN, SPANS)[:, None]
        jolt_nm, usual_nm = self.jolts(
            with_instants(residual_nm, state), self.jolts.unrest(state), MOVING_CAUTION
        )
        jolt = seen[:, -1:] * jolt_nm / (self.jolt_factor * usual_nm).clamp(min=LEAST_JOLT_NM)
        return self.angles(state), load_nm, torch.cat([jolt, load_nm / self.load_nm], 1).abs().amax(1)
