"""An arm that traces shapes under plain PD control, as in Shin, Kang and Baek.

Like a Franka, it carries its own weight, so the efforts leave gravity out.
"""

from collections.abc import Callable

import numpy as np

from ...cell.cellfile import Arm
from .arm import BLOCK, DAMPING, STEP_NS, STIFFNESS, compile_arm, mj

START_RAD = np.radians([0, -45, 0, -135, 0, 90, 0])
STEP_S = STEP_NS / 1e9


def growing_circles(x_m: float, radii_m: tuple[float, float]) -> np.ndarray:
    """Offsets from the start: out to this depth, then circles in the y-z plane, each 3 cm wider than the last."""
    turns = np.linspace(0, (radii_m[1] - radii_m[0]) / 0.03, 4000)
    radius_m, angle = radii_m[0] + 0.03 * turns, 2 * np.pi * turns
    circles_m = np.stack(
        [np.full_like(turns, x_m), radius_m * np.sin(angle), radius_m * np.cos(angle)], axis=1
    )
    return np.concatenate([np.zeros((1, 3)), circles_m])


def square(side_m: float) -> np.ndarray:
    return side_m / 2 * np.array([[0, 0, 0], [0, 1, 1], [0, -1, 1], [0, -1, -1], [0, 1, -1], [0, 1, 1]])


def figure_of_eight(size_m: float) -> np.ndarray:
    """It moves along all three axes."""
    angle = np.linspace(0, 2 * np.pi, 1000)
    return size_m * np.stack([0.3 * (1 - np.cos(angle)), 0.5 * np.sin(2 * angle), np.sin(angle)], axis=1)


def joint_path(arm: Arm, offsets_m: np.ndarray, speed_mps: float) -> np.ndarray:
    """`(milliseconds, 7)` angles that take the tool through these offsets without turning it, with corners rounded."""
    along_m = np.linalg.norm(np.diff(offsets_m, axis=0, prepend=0), axis=1).cumsum()
    wanted_m = np.arange(0, along_m[-1], speed_mps * BLOCK * STEP_S)
    model, angles_rad, jacobian = compile_arm(arm.urdf), [START_RAD], np.zeros((6, 7))
    data, start_m = mj.MjData(model), None
    for offset_m in np.stack([np.interp(wanted_m, along_m, axis) for axis in offsets_m.T], axis=1):
        data.qpos[:] = angles_rad[-1]
        mj.mj_forward(model, data)
        tool_m = data.xpos[-1] + data.xmat[-1].reshape(3, 3) @ arm.tool_m
        start_m = tool_m if start_m is None else start_m
        mj.mj_jac(model, data, jacobian[:3], jacobian[3:], tool_m, model.nbody - 1)
        angles_rad.append(
            angles_rad[-1] + np.linalg.lstsq(jacobian, [*(start_m + offset_m - tool_m), 0, 0, 0])[0]
        )
    kernel = np.hanning(round(0.15 / STEP_S))
    stepped_rad = np.pad(
        np.repeat(angles_rad, BLOCK, axis=0), [(len(kernel), 2 * len(kernel)), (0, 0)], "edge"
    )
    return np.stack([np.convolve(joint, kernel / kernel.sum(), "valid") for joint in stepped_rad.T], axis=1)


def pd_effort_nm(wanted: np.ndarray, angle_rad: np.ndarray, velocity_radps: np.ndarray) -> np.ndarray:
    return STIFFNESS * (wanted[0] - angle_rad) + DAMPING * (wanted[1] - velocity_radps)


def trace(arm: Arm, path_rad: np.ndarray) -> np.ndarray:
    """`(milliseconds, 3, 7)` angles, velocities and the controller's efforts, from MuJoCo."""
    model = compile_arm(arm.urdf)
    model.opt.gravity[:], model.actuator_biasprm[:] = 0, 0
    data, samples = mj.MjData(model), np.empty((len(path_rad), 3, 7))
    data.qpos[:] = path_rad[0]
    for sample, wanted in zip(samples, _with_velocity(path_rad), strict=True):
        data.ctrl[:] = pd_effort_nm(wanted, data.qpos, data.qvel)
        sample[:] = data.qpos, data.qvel, data.ctrl
        mj.mj_step(model, data)
    return samples


def trace_with_model(
    step: Callable[[np.ndarray], np.ndarray], memory: int, path_rad: np.ndarray
) -> np.ndarray:
    """The angles at every tenth millisecond, with a learned 10 ms step standing in for the arm.

    The model sees the controller's effort at the start of each step, as it did in training. Between
    steps the arm is taken to move evenly, so the nine efforts in between reach nothing.
    """
    state, angles_rad = np.stack([path_rad[0], np.zeros(7)]), []
    samples = np.tile(np.vstack([state, np.zeros(7)]), (memory, 1, 1))
    for wanted in _with_velocity(path_rad)[::BLOCK]:
        angles_rad.append(state[0])
        samples = np.concatenate([samples[1:], [np.vstack([state, pd_effort_nm(wanted, *state)])]])
        state = step(samples)
    return np.array(angles_rad)


def _with_velocity(path_rad: np.ndarray) -> np.ndarray:
    return np.stack([path_rad, np.gradient(path_rad, STEP_S, axis=0)], axis=1)
