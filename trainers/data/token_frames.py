"""Frames whose training crops are windows of a frozen encoder's cached token grid."""

from dataclasses import dataclass, field, fields
from typing import Any, Self

import numpy as np
from PIL import Image

from ..core.settings import compute_digest
from .classes import IGNORE
from .cropping import CropWindow, crop_array
from .frames import Frames, select_evenly_spaced
from .progress import track_progress

CELLS_PER_TOKEN = 2
"""The number of label cells along each edge of a token."""
_MAX_OPEN_VIEWS = 640
_MEAN_TOKEN_FRAME_COUNT = 64


@dataclass(frozen=True, kw_only=True)
class TokenFrames(Frames):
    """Indexing still returns pixels. Labels and `Crops.windows` are in cells."""

    encoder: Any = field(repr=False)
    """A `FrozenEncoder` with a cache."""
    mirrored_count: int = 0
    """The number of evenly spaced frames that also have a mirrored view."""
    _open_views: dict[tuple[int, int, str], Any] = field(default_factory=dict, init=False)
    _mean_tokens: dict[str, np.ndarray] = field(default_factory=dict, init=False)

    @classmethod
    def from_frames(cls, frames: Frames, **options: Any) -> Self:
        return cls(**{item.name: getattr(frames, item.name) for item in fields(Frames)}, **options)

    def sample_crop(
        self, index: int, size: tuple[int, int], class_id: int | None, rng: np.random.Generator
    ) -> tuple[list[np.ndarray], CropWindow]:
        """Return the labels and tokens of a window of `size` pixels, and its corner and direction.

        A window for `class_id` contains a random cell of that class.
        """
        has_mirror = index * self.mirrored_count % len(self) < self.mirrored_count
        direction = -1 if has_mirror and rng.random() < 0.5 else 1
        tokens, label = self._load_view(index, direction)
        shape = np.maximum(2, np.round(np.divide(size, self.encoder.pixels_per_token))).astype(int)
        max_corner = (tokens.shape[:2] - shape).clip(0)
        corner = rng.integers(max_corner + 1)
        if class_id is not None and len(cells := np.argwhere(label == class_id)):
            anchor = cells[rng.integers(len(cells))] // CELLS_PER_TOKEN
            corner = (anchor - rng.integers(shape)).clip(0, max_corner)
        top, left = CELLS_PER_TOKEN * corner
        label_crop = crop_array(label, (top, left), CELLS_PER_TOKEN * shape, IGNORE)
        if direction < 0:
            left = CELLS_PER_TOKEN * max_corner[1] - left
        return [label_crop, crop_array(tokens, corner, shape, 0)], (top, left, direction)

    def load_tokens(self, index: int) -> np.ndarray:
        """Return the tokens (h, w, D) of the whole frame `index`."""
        return self._load_view(index, 1)[0]

    def get_mean_tokens(self) -> np.ndarray:
        """Return the mean token (N, D) of each of N evenly spaced frames."""
        if (key := self.encoder.digest) not in self._mean_tokens:
            grids = map(self.load_tokens, select_evenly_spaced(self, _MEAN_TOKEN_FRAME_COUNT))
            self._mean_tokens[key] = np.stack([grid.mean((0, 1), np.float32) for grid in grids])
        return self._mean_tokens[key]

    def compute_mean_shift(self, source: TokenFrames) -> np.ndarray:
        """Return the mean token (D,) of these frames minus that of `source`."""
        return self.get_mean_tokens().mean(0) - source.get_mean_tokens().mean(0)

    def fill_cache(self, title: str) -> None:
        """Encode every frame now, with progress output, instead of when a crop first needs it."""
        with track_progress(title, len(self)) as update_progress:
            for index in range(len(self)):
                self.load_tokens(index)
                update_progress(index + 1)

    def get_fingerprint(self) -> str:
        """Include the token size, which determines the size of a guide's cached labels."""
        return compute_digest(super().get_fingerprint(), self.encoder.pixels_per_token)

    def get_label_size(self, index: int) -> tuple[int, ...]:
        return self._load_view(index, 1)[1].shape

    def _load_view(self, index: int, direction: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the tokens and label cells of frame `index`, mirrored if `direction` is -1."""
        if (key := (index, direction, self.encoder.digest)) not in self._open_views:
            image, label, _ = self[index]
            tokens = self.encoder.fetch_tokens(np.ascontiguousarray(image[:, ::direction]))
            size = CELLS_PER_TOKEN * tokens.shape[1], CELLS_PER_TOKEN * tokens.shape[0]
            cells = Image.new("L", size) if label is None else Image.fromarray(label)
            if len(self._open_views) == _MAX_OPEN_VIEWS:
                del self._open_views[next(iter(self._open_views))]
            cells = cells.resize(size, Image.Resampling.NEAREST)
            self._open_views[key] = tokens, np.asarray(cells)[:, ::direction]
        return self._open_views[key]
