"""The simulated robot's own program: shuttle parts to the slot that it is given, or carry the table."""

import numpy as np

from ...cell.cellfile import Arm, Cell
from ...cell.gate import Order
from .arm import BLOCK_S, SimulatedArm

FEEDER_M = np.array([0.36, 0.0, 1.25])
CARRY_M = np.array([0.5, 0.0, 1.17])
HOVER_M = np.array([0.0, 0.0, 0.08])
DWELL_S = 0.3


class SimulatedRobot:
    """It starts at the table. It moves only as fast as its order allows, and not at all on a hold."""

    def __init__(self, cell: Cell, arm: Arm, rng: np.random.Generator) -> None:
        self.arm = SimulatedArm(arm, CARRY_M, rng)
        self._slots_rad = {name: self.arm.pose_for(at_m + HOVER_M) for name, at_m in cell.slots.items()}
        self._feeder_rad = self.arm.pose_for(FEEDER_M)
        self._table_rad: np.ndarray | None = self.arm.pose_for(CARRY_M)
        self._move: tuple[int, np.ndarray] | None = None
        self._has_part, self._dwelt_s = False, 0.0
        self._heading: str | None = None
        self.delivered = 0

    def go_to_table(self) -> None:
        self._table_rad = self.arm.pose_for(CARRY_M)

    def leave_table(self) -> None:
        self._table_rad = self._move = None

    def is_at_table(self) -> bool:
        return self._table_rad is not None and self.arm.is_at(self._table_rad)

    def step(self, order: Order, force_n: np.ndarray) -> tuple[np.ndarray, int | None]:
        """Run 10 ms. Returns the joint samples, and the id of a levelling move that has just ended."""
        if self._table_rad is None:
            return self.arm.step(self._shuttle(order), order.speed_scale, force_n), None
        if order.move_id is None or order.move_height_m is None:
            if self._move:  # the move was withdrawn: stay wherever it got to
                self._table_rad, self._move = self.arm.pose_for(self.arm.points_m()[-1]), None
        elif self._move is None or self._move[0] != order.move_id:
            self._move = order.move_id, self.arm.pose_for(np.append(CARRY_M[:2], order.move_height_m))
        samples = self.arm.step(self._move[1] if self._move else self._table_rad, order.speed_scale, force_n)
        if self._move and self.arm.is_at(self._move[1]):
            (done, self._table_rad), self._move = self._move, None
            return samples, done
        return samples, None

    def _shuttle(self, order: Order) -> np.ndarray:
        slot = order.slot if self._has_part else None
        if slot != self._heading:  # draw in first: an outstretched arm would sweep over the other slots
            self._heading = slot = slot if self.arm.is_at(self._feeder_rad, within_rad=0.4) else None
        goal_rad = self._slots_rad[slot] if slot else self._feeder_rad
        self._dwelt_s = self._dwelt_s + BLOCK_S if self.arm.is_at(goal_rad) and not order.hold else 0.0
        if self._dwelt_s >= DWELL_S:
            self._has_part, self._dwelt_s = slot is None, 0.0
            self.delivered += slot is not None
        return goal_rad
