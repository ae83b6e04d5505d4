"""Shin, Kang and Baek: a network for each joint learns the arm from circles, then stands in for it."""

import itertools
from functools import partial

import numpy as np
import polars as pl
import torch
from torch import Tensor

from ...cell.cellfile import Arm
from ...cell.geometry import ArmGeometry
from ...devices.simulator import tracing
from ...devices.simulator.arm import BLOCK, BLOCK_S
from ...devices.simulator.cell import example_cell
from ...devices.simulator.datasets import episode_table
from ...models.dynamics.paper_training import (
    DESIGNS,
    MEMORY,
    STEP_MS,
    JointNetwork,
    Network,
    samples_before,
    train_joint,
)
from ...models.dynamics.training import free_states
from ...models.fitting import in_parts
from ...storage.tables import joint_columns
from .report import Report

TITLE = "Shin, Kang and Baek (2024): a recurrent network as a robot's dynamic model"
DEPTHS_M, SPEEDS_MPS, TEST_SPEED_MPS = (0, 0.05, 0.1, 0.15, 0.2), (0.2, 0.3, 0.4), 0.25
"""The paper names 2, 3 and 4 m/s, which is past what a Panda's joints can do. These are a tenth of that."""
RADII_M = 0.03, 0.18
COMPARED_JOINTS = 0, 1, 3
PUBLISHED_MAE_DEG = {
    "rnn": (0.1636, 0.2453, 0.2126, 0.2617, 0.1799, 0.2290, 0.1963),
    "mlp": (0.3271, 0.4906, 0.3598, 0.5397, 0.3435, 0.3762, 0.4089),
}
PUBLISHED_DESIGNS = {"rnn": (0.15, 0.3), "sigmoid": (0.25, 0.5), "relu": (0.28, 0.6)} | {
    "256-128-64-32-16": (None, 0.7),
    "128-64": (None, 0.4),
    "64-32-16": (None, 0.6),
    "64-32": (None, 1.0),
}
"""The mean and the largest error."""
PUBLISHED_TRACKING_DEG = {
    ("circle", "arm"): 0.0205,
    ("circle", "rnn"): 0.0202,
    ("circle", "mlp"): 0.0412,
    ("square", "rnn"): 0.0203,
    ("eight", "rnn"): 0.0396,
}
"""The means over the joints of the paper's tables 9 to 11, 14 and 15."""


def reproduce(report: Report) -> None:
    arm = example_cell().arm
    assert arm
    drawings = list(itertools.product(DEPTHS_M, SPEEDS_MPS))[
        : report.amount(len(DEPTHS_M) * len(SPEEDS_MPS), 1)
    ]
    report.progress("Drawing circles", 0)
    (training,), (validation,) = free_states(_circles(arm, drawings), report.seed)
    test = torch.cat(
        [states for (states,) in free_states(_circles(arm, [(0.025, TEST_SPEED_MPS)]), report.seed)]
    )
    report.progress("Drawing circles", 1)

    networks: dict[str, dict[int, JointNetwork]] = {}
    for design in DESIGNS:
        joints = range(7) if design in PUBLISHED_MAE_DEG else COMPARED_JOINTS
        run = report.run(f"Training the design {design}")
        networks[design] = {
            joint: train_joint(
                training, validation, joint, design, run.part(at / len(joints), (at + 1) / len(joints))
            )[0]
            for at, joint in enumerate(joints)
        }
    _report_one_step(report, networks, test)
    _report_closed_loop(
        report, arm, {design: Network([*networks[design].values()]) for design in PUBLISHED_MAE_DEG}
    )


def _circles(arm: Arm, drawings: list[tuple[float, float]]) -> pl.DataFrame:
    paths = (tracing.joint_path(arm, tracing.growing_circles(x_m, RADII_M), speed) for x_m, speed in drawings)
    return pl.concat(
        episode_table(episode, BLOCK_S, tracing.trace(arm, path_rad)[::BLOCK], joint_columns(7))
        for episode, path_rad in enumerate(paths)
    )


def _report_one_step(report: Report, networks: dict[str, dict[int, JointNetwork]], test: Tensor) -> None:
    samples, truth_rad = samples_before(test, STEP_MS), test[:, 0, 0]
    misses_deg = {
        design: {
            joint: (in_parts(network, samples) - truth_rad[:, joint]).rad2deg().numpy()
            for joint, network in joints.items()
        }
        for design, joints in networks.items()
    }
    coasting_deg = (
        (samples[:, -1, 0] + samples[:, -1, 1] * STEP_MS / 1000 - truth_rad).rad2deg().abs().mean(0)
    )
    rows = [{"joint": joint + 1, "constant_velocity_mae": coasting_deg[joint].item()} for joint in range(7)]
    for (joint, row), (design, published) in itertools.product(enumerate(rows), PUBLISHED_MAE_DEG.items()):
        miss_deg = misses_deg[design][joint]
        row[f"{design}_mae"], row[f"{design}_rmse"] = (
            float(np.abs(miss_deg).mean()),
            float(np.sqrt((miss_deg**2).mean())),
        )
        row[f"published_{design}_mae"] = published[joint]
    report.table("one-step", "Degrees of error 10 ms ahead, at an unseen depth and speed", rows)

    compared = {
        design: np.abs([misses_deg[design][joint] for joint in COMPARED_JOINTS])
        for design in PUBLISHED_DESIGNS
    }
    rows = [
        {
            "design": design,
            "mae": compared[design].mean(),
            "published_mae": mae,
            "largest": compared[design].max(),
            "published_largest": largest,
        }
        for design, (mae, largest) in PUBLISHED_DESIGNS.items()
    ]
    report.table("designs", "Activations and sizes: degrees of error on joints 1, 2 and 4", rows)
    with report.plot("one-step", "Error 10 ms ahead", rows=len(COMPARED_JOINTS), sharex=True) as panels:
        for axes, joint in zip(panels, COMPARED_JOINTS, strict=True):
            for design in PUBLISHED_MAE_DEG:
                axes.plot(
                    BLOCK_S * np.arange(len(test)), misses_deg[design][joint], linewidth=1, label=design
                )
            axes.set(ylabel=f"Joint {joint + 1} (°)")
        panels[0].legend()
        panels[-1].set(xlabel="Time (s)")


@torch.no_grad()
def _report_closed_loop(report: Report, arm: Arm, networks: dict[str, Network]) -> None:
    shapes = {
        "circle": tracing.growing_circles(0, (0.03, 0.12)),
        "square": tracing.square(0.2),
        "eight": tracing.figure_of_eight(0.13),
    }
    geometry, rows = ArmGeometry(arm), []
    with report.plot(
        "closed-loop", "The tool's path under PD control", rows=2, columns=len(shapes)
    ) as panels:
        for at, (shape, offsets_m) in enumerate(shapes.items()):
            path_rad = tracing.joint_path(arm, offsets_m, TEST_SPEED_MPS)
            true = tracing.trace(arm, path_rad)[::BLOCK]
            before = torch.tensor(
                true[(np.arange(len(true))[:, None] + np.arange(-MEMORY, 0)).clip(min=0)]
            ).float()
            looped, corrected = {"arm": true[:, 0]}, {"arm": true[:, 0]}
            for design, network in networks.items():
                looped[design] = tracing.trace_with_model(partial(_step, network), MEMORY, path_rad)
                corrected[design] = network.step(before)[:, 0].numpy()
            for plant in looped:
                mae, corrected_mae = (
                    np.degrees(np.abs(rad[plant] - path_rad[::BLOCK])).mean() for rad in (looped, corrected)
                )
                published = PUBLISHED_TRACKING_DEG.get((shape, plant))
                rows.append(
                    {
                        "shape": shape,
                        "plant": plant,
                        "mae": mae,
                        "published_mae": published,
                        "corrected_mae": corrected_mae,
                    }
                )
            for axes, title, traced in zip(
                panels[at :: len(shapes)], ("in the loop", "corrected"), (looped, corrected), strict=True
            ):
                for plant, angles_rad in reversed(traced.items()):
                    tool_m = np.array([geometry.points_m(angle_rad)[-1] for angle_rad in angles_rad])
                    axes.plot(
                        tool_m[:, 1], tool_m[:, 2], "k-" if plant == "arm" else ".", markersize=2, label=plant
                    )
                axes.set(title=f"{shape}, {title}", xlabel="y (m)", ylabel="z (m)")
                axes.axis("equal")
        panels[0].legend()
    caption = "Degrees of tracking error. A corrected network is given the arm's true state before every step"
    report.table("closed-loop", caption, rows)


def _step(network: Network, samples: np.ndarray) -> np.ndarray:
    return network.step(torch.tensor(samples[None]).float())[0].numpy()
