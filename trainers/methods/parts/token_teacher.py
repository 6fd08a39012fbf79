"""The snapshot teacher for cached features, which corrects its labels with the target's tokens."""

from functools import cache
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from ...data.batches import to_device, to_image_tensor
from ...data.frames import select_evenly_spaced
from ...data.stage import Stage
from ...data.token_frames import CELLS_PER_TOKEN
from ...models import Segmenter, resize_maps
from .snapshot_teacher import SnapshotTeacher

_MAX_FRAME_COUNT, _MAX_TOKEN_COUNT = 128, 2**16
# The difference between the mean tokens also reflects class frequencies, so only half is removed.
_SHIFT_FRACTION = 0.5
_ITERATION_COUNT, _RIDGE = 3, 0.05
# The log-likelihood of several hundred channels is overconfident, and would overrule the teacher.
_TEMPERATURE = 15.0


class Discriminant(NamedTuple):
    """Class scores that are linear in the token: `weight` (C, D) and `bias` (C,)."""

    weight: Tensor
    bias: Tensor


def fit_discriminant(tokens: Tensor, log_priors: Tensor) -> Discriminant:
    """Fit class Gaussians with a shared covariance to unlabelled `tokens` (N, D), by hard EM.

    Each token has its own `log_priors` (N, C). The result is the tempered log-likelihood, relative
    to a Gaussian at the mean token, so a class without tokens scores 0.
    """
    centre = tokens.mean(0)
    tokens = tokens - centre
    scatter, scores = tokens.T @ tokens, log_priors
    ridge = _RIDGE * torch.eye(len(scatter), device=tokens.device)
    for _ in range(_ITERATION_COUNT):
        members = F.one_hot(scores.argmax(1), scores.shape[1]).T.float()
        sums = members @ tokens
        means = sums / members.sum(1, keepdim=True).clamp_min(1)
        covariance = (scatter - sums.T @ means) / len(tokens)
        weight = torch.linalg.solve(covariance + ridge, means.T).T / _TEMPERATURE
        bias = -(weight * means).sum(1) / 2
        scores = log_priors + F.linear(tokens, weight, bias)
    return Discriminant(weight, bias - weight @ centre)


class TokenTeacher(SnapshotTeacher):
    """Labels from the sum of the snapshot's logits and a discriminant of the target's tokens.

    The snapshot sees tokens that are shifted towards the source. The discriminant moves the class
    boundaries to the gaps between the target's clusters. No frame is encoded again.
    """

    def __init__(self, teacher: Segmenter, student: Segmenter, stage: Stage) -> None:
        super().__init__(teacher, student, stage)
        self._source: Any = stage.source and stage.source.frames
        self._get_discriminant = cache(self._fit_discriminant)

    @torch.no_grad()
    def _predict_frame_labels(self, domain_index: int, index: int) -> np.ndarray:
        tokens, logits = self._compute_logits(self.targets[domain_index], index)
        weight, bias = self._get_discriminant(domain_index)
        scores = F.conv2d(tokens, weight[..., None, None], bias)
        labels = (logits + resize_maps(scores, logits.shape[2:])).max(1).indices
        return labels[0].byte().cpu().numpy()

    def _fit_discriminant(self, domain_index: int) -> Discriminant:
        frames, samples = self.targets[domain_index], []
        indices = select_evenly_spaced(frames, _MAX_FRAME_COUNT)
        for index in indices:
            tokens, logits = self._compute_logits(frames, index)
            priors = F.avg_pool2d(logits.softmax(1), CELLS_PER_TOKEN).clamp_min(1e-6)
            rows = torch.cat([tokens, priors.log()], 1)[0].flatten(1).T
            samples.append(rows[select_evenly_spaced(rows, _MAX_TOKEN_COUNT // len(indices))])
        return fit_discriminant(*torch.cat(samples).tensor_split([-self.network.classes], 1))

    def _compute_logits(self, frames: Any, index: int) -> tuple[Tensor, Tensor]:
        """Return the tokens (1, D, h, w) of a whole frame, and the snapshot's logits."""
        device = self.network.mean.device
        tokens = to_image_tensor(frames.load_tokens(index)[None], device)
        if self._source:
            shift = frames.compute_mean_shift(self._source)
            tokens = tokens - _SHIFT_FRACTION * to_device(shift, device)[:, None, None]
        return self.network.compute_feature_maps(tokens)[0], self.network(tokens).logits.float()
