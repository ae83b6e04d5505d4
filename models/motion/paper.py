"""Chen, Li and Li's network as it serves: 30 frames in, with the coupling layer in numpy between two passes."""

from dataclasses import replace

import numpy as np

from .coupling import KEY_FRAMES, key_frames
from .features import FRAME_MS, WINDOW, MotionPredictor

FRAMES = 30
PAPER_WINDOW = replace(WINDOW, lags_ms=tuple(frame * FRAME_MS for frame in range(FRAMES)))
_WINDOWS_AT_ONCE = 1024


def choose_frames(raw: np.ndarray, is_coupled: bool) -> np.ndarray:
    """`(batch, KEY_FRAMES, FRAMES)` rows that each pick one frame: the key frames, or else the last few."""
    last = np.broadcast_to(np.arange(FRAMES - KEY_FRAMES, FRAMES), (len(raw), KEY_FRAMES))
    return np.eye(FRAMES, dtype=np.float32)[key_frames(raw) if is_coupled else last]


class PaperMotionPredictor(MotionPredictor):
    window = PAPER_WINDOW

    def forecast(self, poses_m: np.ndarray, hidden: np.ndarray) -> list[np.ndarray]:
        forecasts = []
        for part_m in np.array_split(poses_m, 1 + len(poses_m) // _WINDOWS_AT_ONCE):
            raw, _ = self.run(part_m, choose_frames(part_m, is_coupled=False))
            forecasts.append(self.run(part_m, choose_frames(raw, self.settings["is_coupled"]))[1])
        points_m = np.concatenate(forecasts)[:, 2::3]  # every 100 ms
        return [points_m, np.tile(np.float32(self.settings["radius_m"]), (len(points_m), 1))]
