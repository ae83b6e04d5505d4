"""The co-carried table, drawn in perspective as the camera on the robot's wrist sees it."""

import io
import math

import numpy as np
from PIL import Image, ImageDraw

SIZE = (320, 240)
FOCAL_PX = 300
BEHIND_M, ABOVE_M = 0.25, 0.35
PITCH_RAD = math.radians(24)
FINER = 4
"""The table's outline is drawn this much finer, since a real pixel blends whatever lies across it."""
Image.preinit()  # or the first frame would stall the cell while the encoders load

Colour = tuple[int, ...]


class TableView:
    """One table in one room, with its own width, colours, clutter, lighting and person."""

    def __init__(self, length_m: float, rng: np.random.Generator) -> None:
        self.length_m, self._rng = length_m, rng
        self._half_width_m = rng.uniform(0.22, 0.33)
        self._grip_m, self._chest_m = self._half_width_m * rng.uniform(0.6, 1), rng.uniform(0.17, 0.25)
        is_light = rng.random() < 0.5
        self._top = self._colour(*((170, 240) if is_light else (20, 80)))
        behind = (20, 120) if is_light else (130, 240)
        self._shirt, self._skin = self._colour(*behind), self._colour(90, 220)
        room = Image.new("RGB", SIZE, self._colour(*behind))
        draw = ImageDraw.Draw(room)
        for x, y, width, height in rng.uniform([-40, -40, 10, 10], [*SIZE, 120, 90], (8, 4)).tolist():
            draw.rectangle([x, y, x + width, y + height], self._colour(*behind))
        light = np.linspace(rng.uniform(0.8, 1.05), rng.uniform(0.8, 1.05), SIZE[0], dtype=np.float32)
        grain = rng.integers(-4, 5, (SIZE[1], SIZE[0], 1), np.int8)
        self._room = Image.fromarray(
            (np.asarray(room) * light[:, None] + grain).clip(0, 255).astype(np.uint8)
        )

    def photograph(self, tilt_rad: float) -> bytes:
        """A JPEG of the table, tilted up towards the person by this much."""
        image = self._room.copy()
        draw = ImageDraw.Draw(image)
        yaw_rad, roll_rad = self._rng.normal(0, [0.03, 0.008])
        far_x, far_z = self.length_m * math.cos(tilt_rad), self.length_m * math.sin(tilt_rad)

        def pixel(x: float, y: float, z: float, scale: int = 1) -> tuple[float, float]:
            """From the gripper's frame: x along the table, y to the left, z up."""
            x, y, z = x + BEHIND_M, y + x * yaw_rad, z + y * roll_rad - ABOVE_M
            depth = x * math.cos(PITCH_RAD) - z * math.sin(PITCH_RAD)
            up = x * math.sin(PITCH_RAD) + z * math.cos(PITCH_RAD)
            return scale * (SIZE[0] / 2 - FOCAL_PX * y / depth), scale * (SIZE[1] / 2 - FOCAL_PX * up / depth)

        def panel(corners: list[tuple[float, float, float]], scale: int = 1) -> list[tuple[float, float]]:
            outline = corners + [(x, -y, z) for x, y, z in reversed(corners)]
            return [pixel(*corner, scale) for corner in outline]

        draw.polygon(panel([(far_x + 0.25, self._chest_m, 0.4), (far_x + 0.25, 0.16, -1.1)]), self._shirt)
        top = Image.new("L", (FINER * SIZE[0], FINER * SIZE[1]))
        corners = [(0, self._half_width_m, 0), (far_x, self._half_width_m, far_z)]
        ImageDraw.Draw(top).polygon(panel(corners, FINER), 255)
        image.paste(self._top, mask=top.reduce(FINER))
        for side_m in (-self._grip_m, self._grip_m):
            draw.circle(pixel(far_x, side_m, far_z), 7, self._skin)
        jpeg = io.BytesIO()
        image.save(jpeg, "JPEG", quality=70)
        return jpeg.getvalue()

    def _colour(self, darkest: int, lightest: int) -> Colour:
        return tuple(
            (self._rng.uniform(darkest, lightest) + self._rng.uniform(-15, 15, 3)).astype(int).tolist()
        )
