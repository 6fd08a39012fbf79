"""Rare-class sampling of source frames (Hoyer et al., 2022)."""

import numpy as np

# The public recipe requires 3000 pixels of the sampled class in a 2048×1024 image.
_MIN_CLASS_FRACTION = 3000 / (2048 * 1024)
RECIPE_TEMPERATURE = 0.01


class ClassSampler:
    """A sampler of (frame, class) pairs. Classes that no source frame contains are not sampled."""

    def __init__(self, class_pixels: np.ndarray) -> None:
        self.frequencies = class_pixels.sum(0) / class_pixels.sum()
        fractions = class_pixels / class_pixels.sum(1, keepdims=True).clip(1)
        thresholds = np.where(fractions.max(0) > _MIN_CLASS_FRACTION, _MIN_CLASS_FRACTION, 0)
        self.frame_indices = [np.flatnonzero(column) for column in (fractions > thresholds).T]

    def compute_probabilities(
        self, temperature: float, ranking: np.ndarray | None = None
    ) -> np.ndarray:
        """Compute P(c) = softmax((1 − f_c) / T), reassigned in the order of `ranking` if given."""
        is_present = self.frequencies > 0
        logits = np.where(is_present, -self.frequencies / temperature, -np.inf)
        weights = np.exp(logits - logits.max())
        if ranking is not None:
            weights[ranking[is_present[ranking]]] = np.sort(weights[is_present])[::-1]
        return weights / weights.sum()

    def sample_frames(
        self, probabilities: np.ndarray, sample_count: int, rng: np.random.Generator
    ) -> list[tuple[int, int]]:
        """Sample `sample_count` pairs of a frame index and a class id that the frame contains."""
        class_ids = rng.choice(len(probabilities), sample_count, p=probabilities).tolist()
        return [(int(rng.choice(self.frame_indices[class_id])), class_id) for class_id in class_ids]
