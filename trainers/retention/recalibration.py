"""Source-free adaptation by recalibration of the BatchNorm statistics, with fixed weights.

Without source labels nothing corrects self-training, which can lose whole classes.
"""

import logging
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from ..data.stage import DomainSample
from ..models import Segmenter
from ..models.norms import compute_running_stats, copy_running_stats
from .experts.domain_statistics import measure_feature_shift

_IMAGE_COUNT, _THUMBNAIL_SIZE = 16, (48, 64)
# With fewer scenes, the statistics describe their layout as much as the weather.
_MIN_SCENE_COUNT = 4
# Another street shifts the features by up to the first value, severe weather by the second.
_CONTENT_SHIFT, _SEVERE_SHIFT = 0.04, 0.2

logger = logging.getLogger(__name__)


@torch.no_grad()
def compute_recalibrated_stats(
    network: Segmenter, domains: Sequence[DomainSample]
) -> dict[str, Tensor]:
    """Move the running statistics of `network` towards those of `domains` by the weight r²·g(s).

    s and r are the results of `measure_feature_shift`; g rises linearly from 0 at s = 0.04 to 1 at
    0.2. With fewer than 4 distinct scenes, as from a static camera, the statistics are unchanged.
    """
    trained = copy_running_stats(network)
    images = [image for domain in domains for image in domain.iterate_images(_IMAGE_COUNT)]
    if not trained or count_distinct_scenes(images) < _MIN_SCENE_COUNT:
        logger.warning(
            "warning: the model is unchanged: source-free recalibration requires BatchNorm layers "
            "and images of at least %d distinct scenes; to train it, set `source` or `guide`",
            _MIN_SCENE_COUNT,
        )
        return trained
    shift, ratio = measure_feature_shift(network, images)
    weight = ratio**2 * float(np.interp(shift, (_CONTENT_SHIFT, _SEVERE_SHIFT), (0, 1)))
    batches = zip(*(domain.iterate_crops() for domain in domains), strict=False)
    measured = compute_running_stats(network, map(torch.cat, batches))
    return {name: trained[name].lerp(measured[name], weight) for name in trained}


def count_distinct_scenes(images: Sequence[Tensor]) -> float:
    """Estimate the number of scenes as N² / Σ c², over all pairs of the N `images` (1, 3, H, W).

    c is the correlation of two images' edges, which is insensitive to exposure and sensor noise.
    """
    edges = []
    for image in images:
        thumbnail = F.adaptive_avg_pool2d(image.mean(1), _THUMBNAIL_SIZE)
        gradients = torch.cat([thumbnail.diff(dim=axis).flatten() for axis in (1, 2)])
        edges.append(F.normalize(gradients - gradients.mean(), dim=0))
    correlations = (torch.stack(edges) @ torch.stack(edges).T).fill_diagonal_(1)
    return len(images) ** 2 / float(correlations.square().sum())
