"""The ranking of frames by their coverage of the tokens that a model needs labels for.

Anchor tokens are drawn from the uncertain predictions of rare classes. The frames greedily maximise
Σ_anchor max_token cos(anchor, token), a facility-location objective: a frame that resembles a
selected one adds nothing.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from ...trainers.core.seeding import make_rng
from ...trainers.data.frames import select_evenly_spaced
from ...trainers.models import Segmenter

_TOKENS_PER_FRAME, _ANCHOR_COUNT = 300, 256
# A class that is hardly ever predicted must not attract all anchors.
_MIN_CLASS_FREQUENCY = 1e-3


class TokenSample(NamedTuple):
    """Evenly spaced positions of one frame's deepest feature map."""

    tokens: Tensor
    """(T, D) float16."""
    probabilities: Tensor
    """(T, C)."""


@torch.no_grad()
def sample_tokens(network: Segmenter, image: Tensor) -> TokenSample:
    """Run `network` on `image` (1, 3, H, W)."""
    if network.is_inference_only:
        logits, tokens, _ = network(image)
    else:
        encoding = network.encode(image)
        logits, tokens = network.decode(encoding).logits, encoding.feature_maps[-1]
    probabilities = F.adaptive_avg_pool2d(logits.softmax(1), tokens.shape[2:])
    indices = select_evenly_spaced(range(tokens.shape[2:].numel()), _TOKENS_PER_FRAME)
    tokens, probabilities = (maps[0].flatten(1).T[indices] for maps in (tokens, probabilities))
    return TokenSample(tokens.half().cpu(), probabilities.cpu())


def rank_frames(
    candidates: Sequence[TokenSample], earlier: Sequence[TokenSample], count: int
) -> list[int]:
    """Return the indices of up to `count` `candidates` that best complement `earlier`, in order."""
    centre = torch.stack([sample.tokens.float().mean(0) for sample in candidates]).mean(0)
    anchors = F.normalize(_draw_anchors(candidates) - centre)
    similarities = torch.stack(
        [
            (F.normalize(sample.tokens - centre) @ anchors.T).amax(0)
            for sample in (*candidates, *earlier)
        ]
    )
    similarities, earlier_similarities = similarities.tensor_split([len(candidates)])
    covered = torch.cat([similarities.amin(0, keepdim=True), earlier_similarities]).amax(0)
    indices: list[int] = []
    for _ in range(min(count, len(candidates))):
        totals = similarities.maximum(covered).sum(1)
        totals[indices] = -torch.inf
        indices.append(int(totals.argmax()))
        covered = covered.maximum(similarities[indices[-1]])
    return indices


def _draw_anchors(samples: Sequence[TokenSample]) -> Tensor:
    """Draw tokens in proportion to (1 − max_c p_c) · Σ_c p_c / frequency_c."""
    probabilities = torch.cat([sample.probabilities for sample in samples]).double()
    rarities = probabilities @ probabilities.mean(0).clamp_min(_MIN_CLASS_FREQUENCY).reciprocal()
    weights = (rarities * (1 - probabilities.amax(1)).clamp_min(1e-9)).numpy()
    indices = make_rng("anchors").choice(len(weights), _ANCHOR_COUNT, p=weights / weights.sum())
    return torch.cat([sample.tokens for sample in samples])[indices]
