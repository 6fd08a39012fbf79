"""Generated street scenes with labels and depth, used by the demo and the tests."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from PIL import Image

from . import street_objects as objects
from .canvas import MAX_DEPTH, Canvas, sample_smooth_noise
from .street_objects import CLASS_IDS

_OVERSAMPLING = 2
_MIN_DEPTH = 1.0
_FACADES = np.array(
    [(172, 104, 84), (206, 190, 160), (150, 152, 158), (214, 206, 196), (134, 96, 80)]
)
Instance = tuple[Callable[[Canvas, np.random.Generator, float, float], None], float, float]


class Scene(NamedTuple):
    image: np.ndarray
    label: np.ndarray
    depth: np.ndarray
    """(H, W), in metres."""
    lamps: np.ndarray
    """(N, 3): the column, row and distance of each visible street lamp."""


def draw_scene(rng: np.random.Generator, width: int) -> Scene:
    """Render a random street scene of `width` × `width // 2` pixels."""
    size = width, width // 2
    shape = size[1] * _OVERSAMPLING, size[0] * _OVERSAMPLING
    centre = rng.uniform(0.4, 0.6), rng.uniform(0.5, 0.6)
    canvas = Canvas(_render_sky(rng, shape), CLASS_IDS["sky"], centre)
    kerbs = -rng.uniform(3.6, 6.0), rng.uniform(2.4, 4.4)
    _draw_ground(canvas, rng, kerbs)
    for kerb in kerbs:
        _draw_blocks(canvas, rng, kerb + np.sign(kerb) * rng.uniform(2.6, 4.0))
    instances = _sample_objects(rng, kerbs)
    for draw_object, x, z in sorted(instances, key=lambda item: -item[2]):
        draw_object(canvas, rng, x, z)

    stride = np.s_[::_OVERSAMPLING, ::_OVERSAMPLING]
    label, depth = (array[stride] for array in canvas.compute_labels_and_depth())
    image = np.asarray(canvas.image.resize(size, Image.Resampling.BOX), np.float32)
    grain = np.where(label == CLASS_IDS["vegetation"], 0.14, 0.025) * (label != CLASS_IDS["sky"])
    image *= 1 + grain[..., None] * sample_smooth_noise(rng, label.shape, (48, 96))
    image *= rng.uniform(0.9, 1.1) + 0.04 * sample_smooth_noise(rng, label.shape, (4, 8))
    lamps = _find_visible_lamps(canvas, instances, depth)
    return Scene(image.clip(0, 255).astype(np.uint8), label, depth, lamps)


def select_scene_classes(label: np.ndarray, names: Sequence[str]) -> np.ndarray:
    """Convert the `label` of a scene to indices into `names`. Other classes get the index 0."""
    indices = [names.index(name) if name in names else 0 for name in CLASS_IDS]
    return np.array(indices, np.uint8)[label]


def _render_sky(rng: np.random.Generator, shape: tuple[int, int]) -> np.ndarray:
    zenith = rng.uniform((80, 135, 205), (135, 175, 235))
    towards_horizon = np.linspace(0, 1.7, shape[0]).clip(0, 1)[:, None, None]
    clear = zenith + (np.array((206, 222, 238)) - zenith) * towards_horizon
    clouds = sample_smooth_noise(rng, shape, (9, 6))
    clouds = clouds + 0.35 * sample_smooth_noise(rng, shape, (28, 24))
    return clear + (244 - clear) * (0.6 * clouds + rng.uniform(-0.4, 0.2)).clip(0, 1)


def _draw_ground(canvas: Canvas, rng: np.random.Generator, kerbs: tuple[float, float]) -> None:
    length = _MIN_DEPTH, MAX_DEPTH
    asphalt = rng.uniform(78, 116) + rng.normal(0, 2, 3)
    paving = asphalt + rng.uniform(26, 60) + np.array((8, 3, -4))
    canvas.draw_front((-400, 400), (0, 9), MAX_DEPTH, (96, 128, 104), CLASS_IDS["vegetation"])
    canvas.draw_ground((-400, 400), length, (92, 132, 66), CLASS_IDS["vegetation"])
    canvas.draw_ground((kerbs[0] - 4, kerbs[1] + 4), length, paving, CLASS_IDS["sidewalk"])
    for z in np.arange(2, 24, 1.5):
        canvas.draw_ground((kerbs[0] - 4, kerbs[1] + 4), (z, z + 0.05), paving * 0.88)
    canvas.draw_ground((kerbs[0] - 0.2, kerbs[1] + 0.2), length, paving * 1.2)
    canvas.draw_ground(kerbs, length, asphalt, CLASS_IDS["road"])
    middle = sum(kerbs) / 2
    for z in np.arange(rng.uniform(2, 6), 70, 6):
        canvas.draw_ground((middle - 0.08, middle + 0.08), (z, z + 2.6), (226, 224, 214))
    if rng.random() < 0.25:
        z = rng.uniform(6, 14)
        for x in np.arange(kerbs[0] + 0.4, kerbs[1] - 0.6, 1.0):
            canvas.draw_ground((x, x + 0.5), (z, z + 2.5), (216, 216, 208))


def _draw_blocks(canvas: Canvas, rng: np.random.Generator, x: float) -> None:
    """Draw the buildings and parks of one side of the street, from far to near."""
    far, outward = rng.uniform(70, 110), np.sign(x)
    while far > _MIN_DEPTH:
        near = max(_MIN_DEPTH, far - rng.uniform(8, 16))
        if rng.random() < 0.22:
            for z in np.arange(far, max(near, 6), -4):
                objects.draw_tree(canvas, rng, x + outward * rng.uniform(1, 6), z)
        else:
            _draw_building(canvas, rng, x, (near, far))
        far = near


def _draw_building(
    canvas: Canvas, rng: np.random.Generator, x: float, z: tuple[float, float]
) -> None:
    floors, outward = rng.integers(2, 6), np.sign(x)
    height = 0, 3.0 * floors + 0.7
    facade = rng.choice(_FACADES) + rng.normal(0, 7, 3)
    glass = rng.uniform(0.7, 1.5) * np.array((56, 72, 90))
    canvas.draw_front((x, x + outward * 14), height, z[0], facade * 0.78, CLASS_IDS["building"])
    canvas.draw_wall(x, height, z, facade, CLASS_IDS["building"])
    canvas.draw_wall(x, (height[1] - 0.35, height[1]), z, facade * 0.7)
    for floor in range(floors):
        sill = 3.0 * floor + (1.1 if floor else 0.5), 3.0 * floor + 2.5
        for near in np.arange(z[0] + 0.8, z[1] - 1.4, 2.4):
            canvas.draw_wall(x, sill, (near, near + 1.3), glass * rng.uniform(0.8, 1.2))
        for across in x + outward * np.arange(1, 12, 2.6):
            canvas.draw_front((across, across + outward * 1.3), sill, z[0], glass * 0.8)


def _sample_objects(rng: np.random.Generator, kerbs: tuple[float, float]) -> list[Instance]:
    instances: list[Instance] = []
    for kerb in kerbs:
        outward = np.sign(kerb)
        for z in np.arange(rng.uniform(7, 16), 60, 17):
            instances.append((objects.draw_lamp, kerb + outward * 0.4, z))
        for draw_object, mean_count, max_depth in (
            (objects.draw_tree, 1.0, 40),
            (objects.draw_sign, 0.6, 18),
            (objects.draw_person, 1.0, 18),
        ):
            for _ in range(rng.poisson(mean_count)):
                x = kerb + outward * rng.uniform(0.4, 2.0)
                instances.append((draw_object, x, rng.uniform(6, max_depth)))
        z = rng.uniform(5, 20)
        while z < 45:
            is_bus = rng.random() < 0.07
            draw_vehicle = objects.draw_bus if is_bus else objects.draw_car
            instances.append((draw_vehicle, kerb - outward * 1.5, z))
            z += (11 if is_bus else 5) + rng.exponential(14)
    if rng.random() < 0.25:
        instances.append((objects.draw_rider, rng.uniform(*kerbs) * 0.7, rng.uniform(5, 11)))
    return instances


def _find_visible_lamps(canvas: Canvas, instances: list[Instance], depth: np.ndarray) -> np.ndarray:
    lamps = []
    for draw_object, x, z in instances:
        if draw_object is objects.draw_lamp:
            bulb = canvas.project_point((x - np.sign(x), objects.LAMP_HEIGHT, z))
            column, row = (int(value / _OVERSAMPLING) for value in bulb)
            in_view = 0 <= row < depth.shape[0] and 0 <= column < depth.shape[1]
            if in_view and depth[row, column] > z - 1:
                lamps.append((column, row, z))
    return np.array(lamps, np.float32).reshape(-1, 3)
