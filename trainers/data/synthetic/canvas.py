"""Rendering primitives: a pinhole camera for colour, class labels and depth, and smooth noise."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np
from PIL import Image, ImageDraw

Point = tuple[float, float, float]
"""(x, y, z) in metres: right of the camera, above the ground, and ahead of the camera."""
Range = Sequence[float]
"""The two ends of an interval."""
Color = Sequence[float] | np.ndarray

MAX_DEPTH = 150.0
_CORNERS = (0, 0), (1, 0), (1, 1), (0, 1)


class Surface(NamedTuple):
    """A labelled plane: the ground, a wall at x = `position`, or a front at z = `position`."""

    label: int
    facing: Literal["up", "side", "front"]
    position: float = 0.0


class Canvas:
    """A painter's-algorithm renderer. A shape with a negative `label` changes only the colour."""

    def __init__(self, backdrop: np.ndarray, sky_label: int, centre: tuple[float, float]) -> None:
        self.image = Image.fromarray(backdrop.clip(0, 255).astype(np.uint8))
        self.width, self.height = self.image.size
        self.centre = centre[0] * self.width, centre[1] * self.height
        self.focal = 0.62 * self.width
        self.eye_height = 1.7
        self._surfaces = [Surface(sky_label, "front", MAX_DEPTH)]
        self._surface_ids = Image.new("I", self.image.size, 0)
        self._image_draw = ImageDraw.Draw(self.image)
        self._surface_draw = ImageDraw.Draw(self._surface_ids)

    def project_point(self, point: Point) -> tuple[float, float]:
        x, y, z = point
        scale = self.focal / z
        return self.centre[0] + x * scale, self.centre[1] + (self.eye_height - y) * scale

    def draw_polygon(self, points: Sequence[Point], color: Color, surface: Surface) -> None:
        corners = [self.project_point(point) for point in points]
        self._image_draw.polygon(corners, tuple(min(255, max(0, int(value))) for value in color))
        if surface.label >= 0:
            self._surface_draw.polygon(corners, len(self._surfaces))
            self._surfaces.append(surface)

    def draw_ground(self, x: Range, z: Range, color: Color, label: int = -1) -> None:
        self.draw_polygon([(x[i], 0.0, z[j]) for i, j in _CORNERS], color, Surface(label, "up"))

    def draw_wall(self, x: float, y: Range, z: Range, color: Color, label: int = -1) -> None:
        self.draw_polygon([(x, y[i], z[j]) for i, j in _CORNERS], color, Surface(label, "side", x))

    def draw_front(self, x: Range, y: Range, z: float, color: Color, label: int = -1) -> None:
        self.draw_outline([(x[i], y[j]) for i, j in _CORNERS], z, color, label)

    def draw_outline(self, points: Sequence[tuple], z: float, color: Color, label: int) -> None:
        self.draw_polygon([(x, y, z) for x, y in points], color, Surface(label, "front", z))

    def draw_disc(
        self, centre: Point, radius: float, color: Color, label: int = -1, vertex_count: int = 12
    ) -> None:
        x, y, z = centre
        angles = np.linspace(0, 2 * np.pi, vertex_count, endpoint=False)
        rim = zip(x + radius * np.sin(angles), y + radius * np.cos(angles), strict=True)
        self.draw_outline(list(rim), z, color, label)

    def compute_labels_and_depth(self) -> tuple[np.ndarray, np.ndarray]:
        ids = np.asarray(self._surface_ids)
        label, facing, position = (np.array(column) for column in zip(*self._surfaces, strict=True))
        rows, columns = np.ogrid[: self.height, : self.width]
        ground = self.eye_height * self.focal / np.maximum(rows - self.centre[1], 1e-3)
        wall = np.abs(position[ids]) * self.focal / np.maximum(abs(columns - self.centre[0]), 1e-3)
        planes = [(facing == "up")[ids], (facing == "side")[ids]]
        depth = np.select(planes, [ground, wall], position[ids])
        return label[ids].astype(np.uint8), np.minimum(depth, MAX_DEPTH).astype(np.float32)


def sample_smooth_noise(
    rng: np.random.Generator, shape: tuple[int, ...], grid_size: tuple[int, int]
) -> np.ndarray:
    """Sample Gaussian noise on a grid of `grid_size`, and upsample it to a field (H, W, 1)."""
    coarse = Image.fromarray(rng.standard_normal(grid_size, dtype=np.float32))
    return np.asarray(coarse.resize((shape[1], shape[0]), Image.Resampling.BICUBIC))[..., None]
