"""The samples of a stage's images that a method or a retention can read outside a step."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor

from ..core.seeding import make_rng
from .batches import Crops, sample_crops, to_image_tensor
from .frames import Frames, select_evenly_spaced
from .labelled import LabelledFrames

_MAX_CROP_COUNT, _DEFAULT_IMAGE_COUNT = 128, 64


@dataclass(frozen=True)
class DomainSample:
    """A deterministic sample of one domain's training images."""

    frames: Frames
    batch_size: int
    crop: tuple[int, int]
    device: torch.device
    seed: int

    def iterate_batches(self) -> Iterator[Crops]:
        """Yield batches of crops with the batch size and crop size of training."""
        rng = make_rng(self.seed, "survey")
        for _ in range(0, min(_MAX_CROP_COUNT, 4 * len(self.frames)), self.batch_size):
            yield sample_crops([self.frames], self.batch_size, self.crop, rng, self.device)

    def iterate_crops(self) -> Iterator[Tensor]:
        return (batch.images for batch in self.iterate_batches())

    def iterate_images(self, count: int = _DEFAULT_IMAGE_COUNT) -> Iterator[Tensor]:
        """Yield at most `count` evenly spaced whole images of shape (1, 3, H, W)."""
        for index in select_evenly_spaced(self.frames, count):
            yield to_image_tensor(self.frames[index].image[None], self.device)


@dataclass(frozen=True)
class Stage:
    index: int
    source: DomainSample | None
    """`None` in a source-free run."""
    targets: list[DomainSample]
    steps: int
    target_names: tuple[str, ...] = ()
    """The names of `targets`, in the same order."""
    recalibrates: bool = False
    """Whether the stage recalibrates the BatchNorm statistics instead of training the weights."""
    starts_untrained: bool = False
    """Whether the student has had neither source training nor an earlier stage."""
    labelled: Mapping[str, LabelledFrames] = field(default_factory=dict)
    """The `labelled` frames to train on, by target name."""
    has_guide: bool = False
    """Whether a guide, instead of the student's own teacher, labels the targets."""
