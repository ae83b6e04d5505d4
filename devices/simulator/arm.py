"""A torque-driven Franka Panda in MuJoCo, under PD control at 1 kHz, with a speed-limited path planner."""

from typing import Any

import mujoco
import numpy as np

from ...cell.cellfile import Arm
from ...cell.geometry import ArmGeometry

mj: Any = mujoco  # its extension modules have no type stubs

STEP_NS, BLOCK = 1_000_000, 10
BLOCK_S = BLOCK * STEP_NS / 1e9
STIFFNESS = np.array([3000, 3000, 3000, 2500, 800, 800, 400])  # Nm/rad
DAMPING = np.array([120, 120, 100, 80, 20, 20, 10])  # Nm·s/rad
NOISE = np.array([1e-5, 2e-4, 0.04])[:, None]  # rad, rad/s, Nm

_EVENLY = np.linspace(0, 1, BLOCK)[:, None]

SPEED_UP_MPS2 = 2.5
MAX_JOINT_RADPS, MAX_JOINT_RADPS2 = 2.0, 25.0
HEADROOM = 0.9
"""The planner aims this far under a speed limit, so that the arm's tracking error stays under it too."""


class SimulatedArm:
    def __init__(self, arm: Arm, tool_m: np.ndarray, rng: np.random.Generator) -> None:
        self._arm, self._rng, self._geometry = arm, rng, ArmGeometry(arm)
        self._model = compile_arm(arm.urdf)
        self._data = mj.MjData(self._model)
        self._planned_rad = self.pose_for(tool_m)
        self._planned_radps, self._planned_radps2 = np.zeros(7), np.zeros(7)
        self._data.qpos[:] = self._planned_rad
        mj.mj_forward(self._model, self._data)

    def pose_for(self, tool_m: np.ndarray) -> np.ndarray:
        """Joint angles that put the tool there, pointing down, by Newton's method on shoulder and elbow."""
        x, y = (tool_m - self._arm.position_m)[:2]

        def pose(bends: np.ndarray) -> np.ndarray:
            return np.array([np.arctan2(y, x), bends[0], 0, bends[1], 0, bends[0] - bends[1], np.pi / 4])

        bends = np.array([0.2, -1.8])
        for _ in range(8):
            tips_m = np.array([self._geometry.points_m(pose(bends + d))[-1] for d in [0, *1e-5 * np.eye(2)]])
            bends += np.linalg.lstsq((tips_m[1:] - tips_m[0]).T / 1e-5, tool_m - tips_m[0])[0].clip(-0.5, 0.5)
        return pose(bends)

    def add_payload(self, mass_kg: float) -> None:
        self._model.body_mass[-1] += mass_kg
        self._model.body_subtreemass[:] += mass_kg

    def points_m(self) -> np.ndarray:
        return self._geometry.points_m(self._data.qpos)

    def capsules(self) -> np.ndarray:
        return self._geometry.capsules(self._data.qpos)

    def speed_mps(self) -> float:
        """Of the arm's fastest point."""
        return self._point_speed(self._data.qpos, self._data.qvel)

    def is_at(self, goal_rad: np.ndarray, within_rad: float = 0.002) -> bool:
        return bool(np.abs(goal_rad - self._planned_rad).max() < within_rad)

    def step(self, goal_rad: np.ndarray, speed_scale: float, force_n: np.ndarray) -> np.ndarray:
        """Run 10 ms, with a force on the last link. Returns `(10, 3, 7)` positions, velocities and efforts."""
        model, data, dt = self._model, self._data, STEP_NS / 1e9
        wanted = self._plan(goal_rad, speed_scale * self._arm.top_speed_mps)
        ramp = np.arange(1, BLOCK + 1)[:, None] / BLOCK
        radps2 = self._planned_radps2 + 0.5 * ramp * (wanted - self._planned_radps2)  # limits the jerk
        radps = self._planned_radps + dt * radps2.cumsum(axis=0)
        rad = self._planned_rad + dt * radps.cumsum(axis=0)
        self._planned_rad, self._planned_radps, self._planned_radps2 = rad[-1], radps[-1], radps2[-1]

        # Each motor applies its control value, less stiffness × angle and damping × velocity.
        first_nm, last_nm = np.zeros((2, 7))
        mj.mj_mulM(model, data, first_nm, radps2[0])
        mj.mj_mulM(model, data, last_nm, radps2[-1])
        inertial_nm = first_nm + _EVENLY * (last_nm - first_nm)
        controls = (
            STIFFNESS * (rad - dt * radps) + DAMPING * (radps - dt * radps2) + inertial_nm + data.qfrc_bias
        )
        data.xfrc_applied[-1, :3] = force_n
        samples, control, sensors = np.empty((BLOCK, 21)), data.ctrl, data.sensordata
        for step in range(BLOCK):
            control[:] = controls[step]
            mj.mj_step(model, data)
            samples[step] = sensors
        return samples.reshape(BLOCK, 3, 7) + NOISE * self._rng.standard_normal((BLOCK, 3, 7))

    def _plan(self, goal_rad: np.ndarray, limit_mps: float) -> np.ndarray:
        """The joint accelerations that head straight for the goal, within the limit."""
        way_rad, wanted_radps = goal_rad - self._planned_rad, np.zeros(7)
        if limit_mps and (left_rad := float(np.linalg.norm(way_rad))) > 1e-6:
            direction = way_rad / left_rad
            allowed_radps = HEADROOM * limit_mps / max(self._point_speed(self._planned_rad, direction), 0.05)
            wanted_radps = direction * min(
                allowed_radps, MAX_JOINT_RADPS, 5 * left_rad, (6 * left_rad) ** 0.5
            )
        change = (wanted_radps - self._planned_radps) / 0.05
        size = float(np.linalg.norm(change))
        if size < 1:
            return change
        is_braking = change @ self._planned_radps < 0
        most_mps2 = 1.5 * self._arm.braking_mps2 if is_braking else SPEED_UP_MPS2
        return change * min(
            1, MAX_JOINT_RADPS2 / size, most_mps2 / max(self._point_speed(self._planned_rad, change), 1e-9)
        )

    def _point_speed(self, position_rad: np.ndarray, velocity_radps: np.ndarray) -> float:
        moved_m = self._geometry.points_m(position_rad + 1e-6 * velocity_radps) - self._geometry.points_m(
            position_rad
        )
        return float(np.vecdot(moved_m, moved_m).max()) ** 0.5 / 1e-6


def compile_arm(urdf: str) -> Any:
    spec = mj.MjSpec.from_string(urdf)
    spec.option.timestep = STEP_NS / 1e9
    spec.option.disableflags |= mj.mjtDisableBit.mjDSBL_CONTACT
    for joint, stiffness, damping in zip(spec.joints, STIFFNESS, DAMPING, strict=True):
        joint.armature = 0.1
        motor = spec.add_actuator(name=joint.name, target=joint.name, trntype=mj.mjtTrn.mjTRN_JOINT)
        motor.biastype = mj.mjtBias.mjBIAS_AFFINE
        motor.biasprm[1:3] = -stiffness, -damping
    for kind in (mj.mjtSensor.mjSENS_JOINTPOS, mj.mjtSensor.mjSENS_JOINTVEL, mj.mjtSensor.mjSENS_JOINTACTFRC):
        for joint in spec.joints:
            spec.add_sensor(type=kind, objtype=mj.mjtObj.mjOBJ_JOINT, objname=joint.name)
    model = spec.compile()
    model.dof_damping[:] = 0.5
    return model
