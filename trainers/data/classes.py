"""Class sets: names, colours, and the mask values of unlabelled pixels."""

import colorsys
from collections import Counter
from dataclasses import dataclass

import numpy as np

from ..core.errors import InputError, make_unknown_name_error

IGNORE = 255
Colour = tuple[int, int, int]
BLACK = 0, 0, 0


@dataclass(frozen=True)
class ClassSet:
    names: tuple[str, ...]
    colours: tuple[Colour, ...]
    unlabelled: tuple[int, ...] = (IGNORE,)
    """The mask values of pixels without a class."""
    unlabelled_colours: tuple[Colour, ...] = (BLACK,)

    def __len__(self) -> int:
        return len(self.names)

    @property
    def is_cityscapes(self) -> bool:
        return self.names == tuple(_CITYSCAPES)

    def colourise_labels(self, labels: np.ndarray) -> np.ndarray:
        """Convert class ids (...) to RGB (..., 3). Ignored pixels are black."""
        palette = np.zeros((IGNORE + 1, 3), np.uint8)
        palette[: len(self)] = self.colours
        return palette[labels]


_CITYSCAPES: dict[str, Colour] = {
    "road": (128, 64, 128),
    "sidewalk": (244, 35, 232),
    "building": (70, 70, 70),
    "wall": (102, 102, 156),
    "fence": (190, 153, 153),
    "pole": (153, 153, 153),
    "traffic light": (250, 170, 30),
    "traffic sign": (220, 220, 0),
    "vegetation": (107, 142, 35),
    "terrain": (152, 251, 152),
    "sky": (70, 130, 180),
    "person": (220, 20, 60),
    "rider": (255, 0, 0),
    "car": (0, 0, 142),
    "truck": (0, 0, 70),
    "bus": (0, 60, 100),
    "train": (0, 80, 100),
    "motorcycle": (0, 0, 230),
    "bicycle": (119, 11, 32),
}
# Dynamic, ground, parking, rail track, guard rail, bridge, tunnel, caravan and trailer.
_CITYSCAPES_UNSCORED = (
    *(BLACK, (111, 74, 0), (81, 0, 81), (250, 170, 160), (230, 150, 140), (180, 165, 180)),
    *((150, 100, 100), (150, 120, 90), (0, 0, 90), (0, 0, 110)),
)
_CAMVID: dict[str, Colour] = {
    "sky": (128, 128, 128),
    "building": (128, 0, 0),
    "pole": (192, 192, 128),
    "road": (128, 64, 128),
    "pavement": (60, 40, 222),
    "tree": (128, 128, 0),
    "sign": (192, 128, 128),
    "fence": (64, 64, 128),
    "car": (64, 0, 128),
    "pedestrian": (64, 64, 0),
    "bicyclist": (0, 128, 192),
}
_SCENES = (
    *("road", "sidewalk", "building", "vegetation", "sky"),
    *("pole", "traffic sign", "car", "bus", "person", "rider"),
)
CLASS_SETS = {
    "cityscapes": ClassSet(
        tuple(_CITYSCAPES), tuple(_CITYSCAPES.values()), unlabelled_colours=_CITYSCAPES_UNSCORED
    ),
    "camvid": ClassSet(tuple(_CAMVID), tuple(_CAMVID.values()), unlabelled=(11, IGNORE)),
    "scenes": ClassSet(_SCENES, tuple(_CITYSCAPES[name] for name in _SCENES)),
}


def get_class_set(classes: str | tuple[str, ...]) -> ClassSet:
    """Return the built-in set named `classes`, or a set of the names `classes` in id order."""
    if isinstance(classes, str):
        if classes not in CLASS_SETS:
            raise make_unknown_name_error("class set", classes, CLASS_SETS)
        return CLASS_SETS[classes]
    if not 2 <= len(classes) <= IGNORE:
        raise InputError(f"expected 2 to {IGNORE} class names, not {len(classes)}")
    name, count = Counter(classes).most_common(1)[0]
    if count > 1:
        raise InputError(f"class '{name}' is listed {count} times")
    return ClassSet(classes, tuple(_generate_colour(index) for index in range(len(classes))))


def _generate_colour(index: int) -> Colour:
    # A hue step of the golden ratio separates the colours of consecutive ids.
    red, green, blue = colorsys.hsv_to_rgb(index * 0.618034 % 1, 0.75, 240 - 60 * (index % 3))
    return int(red), int(green), int(blue)
