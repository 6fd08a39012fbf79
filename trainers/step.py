"""The input and output types of one training step."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from types import MappingProxyType
from typing import NamedTuple

import numpy as np
from torch import Tensor
from torch.utils._pytree import register_pytree_node

from .core.seeding import make_rng
from .data.batches import Crops
from .models import Output


class ClassWeighting(NamedTuple):
    """Per-class parameters of an agent's action, applied on top of the method's settings."""

    loss_weights: np.ndarray | None = None
    """(C,): multipliers of the loss on the pixels of each class."""
    logit_offsets: np.ndarray | None = None
    """(C,): offsets added to the logits of the adapted model's predictions."""
    pasted_share: float = 0.5
    """The fraction of a source crop's classes that ClassMix pastes, in ranking order."""
    keep_rates: np.ndarray | None = None
    """(C,): multipliers of the weights of each class's pseudo-labels."""


DEFAULT_WEIGHTING = ClassWeighting()


@dataclass(frozen=True)
class Step:
    batch: dict[str, Crops]
    """The crops: `target` during adaptation, `source` unless source-free, and any `labelled`."""
    ranking: np.ndarray | None
    """Class ids in pasting order. `None` selects a random order per image."""
    index: int
    """The step index within the stage."""
    progress: float
    """The completed fraction of the stage, from 0 to 1."""
    seed_key: tuple[int, ...]
    """The run seed, stage index, step index and micro-batch index."""
    weighting: ClassWeighting = DEFAULT_WEIGHTING

    def draws(self, purpose: str) -> np.random.Generator:
        """Return a random generator that is determined by `seed_key` and `purpose`."""
        return make_rng(*self.seed_key, purpose)


# `select_shard` and `gather_batch` apply to the `batch` of a step, but not to its action.
register_pytree_node(
    Step,
    lambda step: ([step.batch], step),
    lambda items, step: replace(step, batch=next(iter(items))),
)


class PseudoLabels(NamedTuple):
    labels: Tensor
    """(B, H, W) class ids."""
    weights: Tensor
    """(B, H, W) loss weights."""
    probabilities: Tensor
    """(B, C, H, W) class probabilities of the teacher."""


class Mix(NamedTuple):
    images: Tensor
    labels: Tensor
    weights: Tensor
    pasted_pixels: Tensor
    """(B, C): the number of pixels of each class that were pasted onto each image."""


class StepResult(NamedTuple):
    """The detached tensors of a step, reused for the observation, the reward and the previews."""

    step: Step
    source: Output | None = None
    """The student's output on the source crops."""
    target: Output | None = None
    """The teacher's output on the target crops."""
    pseudo: PseudoLabels | None = None
    mix: Mix | None = None
    losses: Mapping[str, Tensor] = MappingProxyType({})
    """The named losses, set by the trainer."""
