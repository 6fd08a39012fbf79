"""The semantic state: per-class moving averages of the training steps' outputs."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...trainers.data.classes import IGNORE
from ...trainers.models import Output, Segmenter, compute_class_probabilities, resize_maps
from ...trainers.models.prototypes import RunningMeans, downsample_labels
from ...trainers.step import StepResult
from .geometry import compute_alignment, compute_directions, compute_separation
from .layout import Column

_SUBSAMPLED_HEIGHT = 32


class SemanticState:
    """Statistics of source pixels by label, and of target pixels by the teacher's prediction."""

    def __init__(self, network: Segmenter, class_pixels: np.ndarray, decay: float) -> None:
        self.class_count, self.feature_dim = network.classes, network.feature_width
        self.decay = decay
        frequencies = class_pixels.sum(0) / max(1, class_pixels.sum())
        self.source_frequencies = torch.from_numpy(frequencies).float()
        channels, device = self.feature_dim + self.class_count + 1, network.mean.device
        self.source = RunningMeans(self.class_count, channels, decay, device)
        self.target = RunningMeans(self.class_count, channels, decay, device)
        self.target_pixels = torch.zeros(self.class_count, device=device)

    def record_step(self, result: StepResult) -> None:
        batch = result.step.batch
        if result.source:
            output = _subsample_output(result.source)
            self.source.update(self._compute_pixel_features(output), batch["source"].labels)
        if result.target:
            output = _subsample_output(result.target)
            predicted = output.logits.max(1).indices
            is_padding = downsample_labels(batch["target"].labels, predicted.shape[1:]) == IGNORE
            labels = predicted.masked_fill(is_padding, IGNORE)
            pixel_counts = self.target.update(self._compute_pixel_features(output), labels)
            self.target_pixels = self.decay * self.target_pixels + pixel_counts

    def _compute_pixel_features(self, output: Output) -> Tensor:
        """Concatenate the features, the probabilities and the normalised entropy as channels."""
        probabilities = compute_class_probabilities(output, output.features)
        entropy = torch.special.entr(probabilities).sum(1, True) / math.log(self.class_count)
        return torch.cat([output.features.float(), probabilities, entropy], 1)

    def build_observation(
        self, probe_scores: Tensor, other_columns: Mapping[Column, Tensor]
    ) -> np.ndarray:
        """Return the observation's rows without the custom columns."""
        sizes = [self.feature_dim, self.class_count, 1]
        source_features, source_probabilities, _ = self.source.means.cpu().split(sizes, 1)
        target_features, confusion, entropy = self.target.means.cpu().split(sizes, 1)
        in_source, target_pixels = self.source.observed_mask.cpu(), self.target_pixels.cpu()
        centre = source_features.sum(0) / in_source.sum().clamp_min(1)
        source = compute_directions(source_features, in_source, centre)
        target = compute_directions(target_features, self.target.observed_mask.cpu(), centre)
        transferability, discriminability = probe_scores
        columns = {
            Column.SOURCE_SHARE: self.source_frequencies,
            Column.SOURCE_CONFIDENCE: source_probabilities.diagonal(),
            Column.TARGET_SHARE: target_pixels / target_pixels.sum().clamp_min(1e-6),
            Column.CONFIDENCE: confusion.diagonal(),
            Column.ENTROPY: entropy[:, 0],
            Column.WORST_CONFUSION: (confusion - confusion.diagonal().diag()).amax(1),
            Column.ALIGNMENT: compute_alignment(source, target),
            Column.SEPARATION: compute_separation(target),
            Column.TRANSFERABILITY: transferability,
            Column.DISCRIMINABILITY: discriminability,
            Column.SCORE: (transferability + discriminability) / 2,
            **other_columns,
        }
        summary = torch.stack([columns[column] for column in Column], 1)
        return torch.cat([summary, source, target, confusion], 1).clamp(-1, 1).numpy()

    def state_dict(self) -> dict[str, Any]:
        return {
            "source": self.source.state_dict(),
            "target": self.target.state_dict(),
            "target_pixels": self.target_pixels,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.source.load_state_dict(state["source"])
        self.target.load_state_dict(state["target"])
        self.target_pixels = state["target_pixels"].to(self.target_pixels.device)


def _subsample_output(output: Output) -> Output:
    """Subsample `output` with a stride of at least 2, which suffices for per-class means."""
    stride = max(2, output.features.shape[2] // _SUBSAMPLED_HEIGHT)
    features = output.features[..., stride // 2 :: stride, stride // 2 :: stride]
    if not features.numel():
        return output
    return Output(resize_maps(output.logits, features.shape[2:]), features)
