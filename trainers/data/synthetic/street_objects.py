"""The objects of a generated street. Each function draws one at the ground position (x, z)."""

import numpy as np

from ..classes import CLASS_SETS
from .canvas import Canvas, Surface

CLASS_IDS = {name: index for index, name in enumerate(CLASS_SETS["scenes"].names)}
LAMP_HEIGHT = 5.2

_TYRE, _GLASS, _STEEL = (28, 28, 30), (52, 68, 82), np.array((96, 100, 104))
# Cars and buses share a palette, as do people and riders, so only shape separates the classes.
_PAINTS = np.array(
    [(190, 38, 36), (38, 78, 160), (222, 222, 218), (48, 50, 56), (226, 178, 44), (150, 156, 162)]
)
_CLOTHES = np.array([(200, 52, 60), (44, 92, 170), (232, 150, 44), (60, 60, 74), (150, 62, 150)])
_SKINS = np.array([(232, 190, 160), (190, 140, 104), (116, 80, 58)])


def draw_tree(canvas: Canvas, rng: np.random.Generator, x: float, z: float) -> None:
    label, height = CLASS_IDS["vegetation"], rng.uniform(3.4, 5.2)
    green = rng.uniform((44, 96, 34), (92, 140, 64))
    canvas.draw_front((x - 0.17, x + 0.17), (0, height), z, (84, 62, 44), label)
    for shade in np.linspace(0.65, 1.2, 13):
        centre = x + rng.normal(0, 0.7), height + rng.normal(shade - 0.8, 0.55), z
        canvas.draw_disc(centre, rng.uniform(0.55, 1.15), green * shade, label, vertex_count=9)


def draw_lamp(canvas: Canvas, rng: np.random.Generator, x: float, z: float) -> None:
    steel, arm = _STEEL * rng.uniform(0.6, 1.2), x - np.sign(x)
    canvas.draw_front((x - 0.13, x + 0.13), (0, LAMP_HEIGHT + 0.2), z, steel, CLASS_IDS["pole"])
    canvas.draw_front((x, arm), (LAMP_HEIGHT, LAMP_HEIGHT + 0.2), z, steel, CLASS_IDS["pole"])
    canvas.draw_disc((arm, LAMP_HEIGHT, z), 0.2, (240, 236, 210), CLASS_IDS["pole"])


def draw_sign(canvas: Canvas, rng: np.random.Generator, x: float, z: float) -> None:
    centre = x, rng.uniform(2.4, 3.0), z
    vertex_count, rim, face = [
        (12, (206, 36, 40), (240, 240, 236)),
        (3, (206, 36, 40), (244, 226, 120)),
        (12, (236, 236, 236), (36, 88, 190)),
        (4, (236, 236, 236), (244, 196, 40)),
    ][rng.integers(4)]
    canvas.draw_front((x - 0.08, x + 0.08), (0, centre[1]), z, _STEEL, CLASS_IDS["pole"])
    canvas.draw_disc(centre, 0.66, rim, CLASS_IDS["traffic sign"], vertex_count)
    canvas.draw_disc(centre, 0.44, face, vertex_count=vertex_count)


def draw_car(canvas: Canvas, rng: np.random.Generator, x: float, z: float) -> None:
    label, paint = CLASS_IDS["car"], rng.choice(_PAINTS) + rng.normal(0, 8, 3)
    roof, flank = rng.uniform(1.45, 1.7), x - np.sign(x) * 0.9
    _draw_vehicle_body(canvas, x, z, (0.9, 0.95, 4.2), paint, label)
    if abs(x) > 0.9:
        cabin = [(flank, 0.95, z), (flank, roof, z + 0.5), (flank, roof, z + 2.6)]
        canvas.draw_polygon([*cabin, (flank, 0.95, z + 3.3)], _GLASS, Surface(label, "side", flank))
    layers = (0.88, roof, 0.2, paint), (0.74, roof - 0.1, 0.16, _GLASS)
    for half_width, top, inset, color in layers:
        left, right = x - half_width, x + half_width
        window = [(left, 0.95), (left + inset, top), (right - inset, top), (right, 0.95)]
        canvas.draw_outline(window, z, color, label)


def draw_bus(canvas: Canvas, rng: np.random.Generator, x: float, z: float) -> None:
    paint = rng.choice(_PAINTS) + rng.normal(0, 8, 3)
    _draw_vehicle_body(canvas, x, z, (1.25, 3.1, 10.0), paint, CLASS_IDS["bus"])
    canvas.draw_front((x - 1.05, x + 1.05), (1.6, 2.7), z, _GLASS)
    if abs(x) > 1.25:
        for near in np.arange(z + 0.4, z + 9, 1.55):
            canvas.draw_wall(x - np.sign(x) * 1.25, (1.6, 2.7), (near, near + 1.3), _GLASS)


def _draw_vehicle_body(
    canvas: Canvas, x: float, z: float, size: tuple[float, ...], paint: np.ndarray, label: int
) -> None:
    half_width, height, length = size
    shadow = (x - half_width - 0.1, x + half_width + 0.1), (z - 0.15, z + length)
    canvas.draw_ground(*shadow, (44, 44, 48))
    if abs(x) > half_width:
        flank = x - np.sign(x) * half_width
        canvas.draw_wall(flank, (0.25, height), (z, z + length), paint * 0.75, label)
        for axle in (z + 0.15 * length, z + 0.72 * length):
            canvas.draw_wall(flank, (0, 0.58), (axle, axle + 0.65), _TYRE, label)
    canvas.draw_front((x - half_width, x + half_width), (0.25, height), z, paint, label)
    canvas.draw_front((x - 0.25, x + 0.25), (0.42, 0.56), z, (230, 226, 200))
    for side in (-1, 1):
        edge = x + side * (half_width - 0.05)
        canvas.draw_front((edge, edge - side * 0.28), (0, 0.27), z, _TYRE, label)
        canvas.draw_front((edge, edge - side * 0.36), (0.66, 0.84), z, (232, 44, 32))


def draw_person(canvas: Canvas, rng: np.random.Generator, x: float, z: float) -> None:
    _draw_figure(canvas, rng, (x, 0.0, z), rng.uniform(0.05, 0.22), CLASS_IDS["person"])


def draw_rider(canvas: Canvas, rng: np.random.Generator, x: float, z: float) -> None:
    label = CLASS_IDS["rider"]
    for hub in (x - 0.55, x + 0.55):
        canvas.draw_disc((hub, 0.38, z), 0.38, _TYRE, label)
        canvas.draw_disc((hub, 0.38, z), 0.26, (124, 124, 128))
    frame = [(x - 0.55, 0.38), (x - 0.2, 0.95), (x + 0.45, 1.05), (x + 0.55, 0.38), (x, 0.55)]
    canvas.draw_outline(frame, z, rng.choice(_PAINTS), label)
    _draw_figure(canvas, rng, (x, 0.25, z), 0.08, label)


def _draw_figure(
    canvas: Canvas, rng: np.random.Generator, feet: tuple[float, ...], stride: float, label: int
) -> None:
    x, base, z = feet
    hip, shoulder = base + 0.9, base + rng.uniform(1.5, 1.65)
    trousers = rng.choice(_CLOTHES) * 0.45
    for side in (-1, 1):
        foot = x + side * stride
        leg = [(x, hip), (x + side * 0.26, hip), (foot + side * 0.2, base), (foot, base)]
        canvas.draw_outline(leg, z, trousers, label)
    torso = [(x - 0.34, hip), (x - 0.28, shoulder), (x + 0.28, shoulder), (x + 0.34, hip)]
    canvas.draw_outline(torso, z, rng.choice(_CLOTHES) + rng.normal(0, 10, 3), label)
    canvas.draw_disc((x, shoulder + 0.16, z), 0.18, rng.choice(_SKINS), label)
