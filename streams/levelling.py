"""Levelling a co-carried table: one move at a time, each from a frame taken after the last one."""

import math
from dataclasses import dataclass

from ..cell.cellfile import Carry
from ..cell.records import BalancePrediction, MoveDone

MOVE_TIMEOUT_NS = 5_000_000_000
LEAST_MOVE_M = 0.003


@dataclass(frozen=True)
class Move:
    id: int
    """The time of the frame behind it, so that ids rise across workers and restarts."""
    height_m: float
    tilt_rad: float


class Levelling:
    def __init__(self, carry: Carry) -> None:
        self._carry = carry
        self._move: Move | None = None
        self._settled_ns = 0
        self._newest: BalancePrediction | None = None

    def see(self, prediction: BalancePrediction) -> None:
        self._newest = prediction

    def acknowledge(self, done: MoveDone) -> None:
        if self._move and self._move.id == done.move_id:
            self.stop(done.time_ns)

    def stop(self, time_ns: int) -> None:
        """Drop the move in hand. The next one must rest on a frame later than this."""
        self._move, self._settled_ns = None, max(self._settled_ns, time_ns)

    def move(self, tool_height_m: float, fresh_since_ns: int, now_ns: int) -> Move | None:
        """The move to command: the one in hand, or a new one if a fresh frame calls for it."""
        if self._move and now_ns - self._move.id > MOVE_TIMEOUT_NS:
            self.stop(now_ns)
        seen, carry = self._newest, self._carry
        if self._move or seen is None:
            return self._move
        frame_ns, tilt_rad, turn_rad = (
            int(seen.time_ns[-1]),
            float(seen.tilt_rad[-1]),
            float(seen.turn_rad[-1]),
        )
        if (
            frame_ns > self._settled_ns
            and frame_ns >= fresh_since_ns
            and turn_rad
            and math.isfinite(tilt_rad)
        ):
            wanted_m = tool_height_m + carry.table_length_m * math.sin(turn_rad)
            height_m = min(max(wanted_m, carry.min_height_m), carry.max_height_m)
            # From outside the allowed heights, clamping could send the tool the wrong way.
            if math.copysign(1, turn_rad) * (height_m - tool_height_m) >= LEAST_MOVE_M:
                self._move = Move(frame_ns, height_m, tilt_rad)
        return self._move
