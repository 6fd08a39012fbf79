"""The translation of cached tokens from the source to a target: the main effect of weather."""

from typing import Any

import numpy as np

from ...data.stage import Stage
from ...data.token_frames import TokenFrames

_MAX_SHIFT_FACTOR = 2.0
_MIN_DELTA_SCALE = 0.25


def sample_token_shift(stage: Stage, domain_index: int, rng: np.random.Generator) -> np.ndarray:
    """Return a random multiple of a random target frame's mean token minus the source's.

    A multiple near 0 stands in for the original crop.
    """
    source: Any = stage.source and stage.source.frames
    target: Any = stage.targets[domain_index].frames
    shift = rng.choice(target.get_mean_tokens()) - source.get_mean_tokens().mean(0)
    return rng.uniform(0, _MAX_SHIFT_FACTOR) * shift


def compute_delta_scale(stage: Stage) -> float:
    """Return the fraction of the student's weight change that the experts of `stage` store.

    Under a small shift, self-training adds more label noise to a converged head than it removes
    errors. The fraction is the squared shift over the variance between source frames.
    """
    source: Any = stage.source and stage.source.frames
    if stage.labelled or stage.has_guide or not isinstance(source, TokenFrames):
        return 1.0
    targets: list[Any] = [target.frames for target in stage.targets]
    squared_shift = max(np.square(target.compute_mean_shift(source)).sum() for target in targets)
    variance = source.get_mean_tokens().var(0).sum().clip(1e-12)
    return float(np.clip(squared_shift / variance, _MIN_DELTA_SCALE, 1))
