"""A simulated person, who steps up to slots or holds a table, and the trackers that see them."""

from dataclasses import dataclass, replace

import numpy as np

RATE_HZ = 120
SKELETON_EVERY = 4
REST_NECK_M = np.array([1.8, 0.0, 1.45])
UPPER_ARM_M, FOREARM_M, PALM_M, HALF_SHOULDERS_M = 0.31, 0.28, 0.07, 0.18
CHANGES_MIND = 0.15
UP = np.array([0.0, 0.0, 1.0])


@dataclass(frozen=True)
class Stretch:
    """A whole number of skeleton frames of true motion, at 120 Hz."""

    hand_m: np.ndarray  # (samples, 3)
    body_m: np.ndarray  # (samples, 7, 3)
    slot: str | None = None
    """Where the hand ends up, if this is a reach."""
    abandoned: str | None = None
    """Where it was going at first, if the person changed their mind."""


class Person:
    """Their pose is three points: the neck, the right hand and the left. They always face the robot's base."""

    def __init__(self, slots: dict[str, tuple[float, float, float]], rng: np.random.Generator) -> None:
        self.slots, self._rng = slots, rng
        self._pose_m = self._resting()

    def wait(self, seconds: float) -> Stretch:
        """Stay, swaying a little."""
        share = _shares(seconds)
        sway_m = np.sin(np.pi * share) ** 2 * self._rng.normal(0, 0.006 * min(seconds, 1), (3, 3))
        return self._act(self._pose_m + sway_m)

    def reach(self) -> Stretch:
        """Minimum-jerk motion on a curved path. A change of mind adds a second one part of the way."""
        rng = self._rng
        first, second = (str(name) for name in rng.choice(list(self.slots), 2, replace=False))
        aim_m = self._at_slot(first)
        if rng.random() >= CHANGES_MIND:
            return self._act(self._path(aim_m, self._duration_s(aim_m - self._pose_m)), first)
        turn_m = self._at_slot(second) - aim_m
        first_s, turn_s = 1.2 * self._duration_s(aim_m - self._pose_m), 1.2 * self._duration_s(turn_m)
        path_m = self._path(aim_m, first_s)
        turn_m = _minimum_jerk(_shares(turn_s)) * turn_m
        start = SKELETON_EVERY * round(rng.uniform(0.3, 0.55) * len(path_m) / SKELETON_EVERY)
        sample = np.arange(max(len(path_m), start + len(turn_m)))
        path_m = path_m.take(sample, 0, mode="clip") + turn_m.take(sample - start, 0, mode="clip")
        return replace(self._act(path_m, second), abandoned=first)

    def visit_slot(self) -> list[Stretch]:
        """Wait, reach to a slot, work there, and step back."""
        rng = self._rng
        return [
            self.wait(rng.uniform(0.5, 1.5)),
            self.reach(),
            self.wait(rng.uniform(0.4, 1)),
            self.step_back(),
        ]

    def step_back(self) -> Stretch:
        rest_m = self._resting()
        return self._act(self._path(rest_m, self._duration_s(rest_m - self._pose_m)))

    def hold_table(self, end_m: np.ndarray) -> Stretch:
        """Bring both hands to a table's end."""
        grip_m = np.array([[end_m[0] + 0.3, end_m[1], REST_NECK_M[2]], end_m, end_m])
        grip_m[1:, 1] += [0.22, -0.22]
        return self._act(self._pose_m + _minimum_jerk(_shares(0.7)) * (grip_m - self._pose_m))

    def _resting(self) -> np.ndarray:
        neck_m = REST_NECK_M + self._rng.normal(0, [0.03, 0.08, 0.005])
        return _standing(neck_m, self._rng.normal(0, 0.02, 3))

    def _at_slot(self, slot: str) -> np.ndarray:
        hand_m = self.slots[slot] + self._rng.normal(0, 0.012, 3)
        forward, right = _facing(hand_m)
        neck_m = hand_m - self._rng.uniform(0.33, 0.42) * forward - 0.15 * right
        pose_m = _standing(np.append(neck_m[:2], 1.4), np.zeros(3))
        pose_m[1] = hand_m
        return pose_m

    def _duration_s(self, step_m: np.ndarray) -> float:
        """A minimum-jerk motion peaks at 1.875 times its mean speed."""
        return max(0.6, 1.875 * float(np.linalg.norm(step_m[1])) / self._rng.uniform(0.95, 1.45))

    def _path(self, goal_m: np.ndarray, seconds: float) -> np.ndarray:
        done = _minimum_jerk(_shares(seconds) ** self._rng.uniform(0.85, 1.1))
        bend_m = np.tile([0.0, self._rng.normal(0, 0.06), 0.0], (3, 1))
        bend_m[1] += [0, self._rng.normal(0, 0.03), self._rng.uniform(0.03, 0.14)]
        return self._pose_m + done * (goal_m - self._pose_m) + np.sin(np.pi * done) * bend_m

    def _act(self, path_m: np.ndarray, slot: str | None = None) -> Stretch:
        self._pose_m = path_m[-1]
        neck_m, right = path_m[:, 0], _facing(path_m[:, 0])[1]
        arms = _arm(neck_m, path_m[:, 1], right) + _arm(neck_m, path_m[:, 2], -right)
        return Stretch(path_m[:, 1], np.stack([neck_m, *arms], axis=1), slot)


def observe(stretch: Stretch, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """What the trackers report: the hand's marker at 120 Hz and the skeleton at 30 Hz, noisy, with dropouts."""
    hand_m = stretch.hand_m + rng.normal(0, 0.0004, stretch.hand_m.shape)
    body_m = stretch.body_m[::SKELETON_EVERY]
    body_m = body_m + rng.normal(0, 0.003, body_m.shape)
    for start in (rng.random(len(hand_m)) < 0.001).nonzero()[0]:
        hand_m[start : start + rng.integers(1, 6)] = np.nan
    for start, point in np.argwhere(rng.random(body_m.shape[:2]) < 0.002):
        body_m[start : start + rng.integers(1, 4), point] = np.nan
    return hand_m, body_m


def _shares(seconds: float) -> np.ndarray:
    samples = SKELETON_EVERY * max(1, round(seconds * RATE_HZ / SKELETON_EVERY))
    return (np.arange(1, samples + 1) / samples)[:, None, None]


def _minimum_jerk(share: np.ndarray) -> np.ndarray:
    return share**3 * (10 - 15 * share + 6 * share**2)


def _unit(vectors: np.ndarray) -> np.ndarray:
    return vectors / np.linalg.norm(vectors, axis=-1, keepdims=True)


def _facing(position_m: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Forward and right, for someone there who faces the cell's origin."""
    forward = _unit(position_m * [-1, -1, 0])
    return forward, np.cross(forward, UP)


def _standing(neck_m: np.ndarray, slack_m: np.ndarray) -> np.ndarray:
    forward, right = _facing(neck_m)
    hands_m = [0.25 * forward + 0.18 * right - 0.38 * UP, 0.1 * forward - 0.22 * right - 0.55 * UP]
    return np.array([neck_m, *(neck_m + slack_m + hand_m for hand_m in hands_m)])


def _arm(neck_m: np.ndarray, hand_m: np.ndarray, outward: np.ndarray) -> list[np.ndarray]:
    """Shoulder, elbow and wrist, with the elbow hanging down and a little out."""
    shoulder_m = neck_m + HALF_SHOULDERS_M * outward - 0.04 * UP
    along = _unit(hand_m - shoulder_m)
    span_m = np.linalg.norm(hand_m - shoulder_m, axis=1, keepdims=True) - PALM_M
    span_m = np.clip(span_m, 0.1, 0.999 * (UPPER_ARM_M + FOREARM_M))
    to_elbow_m = (span_m**2 + UPPER_ARM_M**2 - FOREARM_M**2) / (2 * span_m)
    sag = 0.4 * outward - UP - 0.5 * _facing(neck_m)[0]
    sag = _unit(sag - along * np.vecdot(sag, along)[:, None])
    elbow_m = shoulder_m + to_elbow_m * along + np.sqrt(UPPER_ARM_M**2 - to_elbow_m**2) * sag
    return [shoulder_m, elbow_m, shoulder_m + span_m * along]
