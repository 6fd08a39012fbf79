"""Selection of the inference width for a model whose domains were trained at different widths."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..data.batches import to_image_tensor
from .router import MAX_DISTANCE, DomainSignature, Router, decode_name, encode_name


class DomainWidth(NamedTuple):
    width: int | None
    signature: DomainSignature
    """Fitted at `width`. Empty if no image of the domain was available."""


DomainWidths = Mapping[str | None, DomainWidth]
"""By target name. The key of the source is `None`."""


class WidthSelector:
    """A classifier that assigns an image the width of its most likely domain.

    An image that is far from all signatures belongs to a domain without one, if there is any.
    """

    def __init__(self, domains: DomainWidths, device: torch.device) -> None:
        self.device = device
        self.widths = tuple(dict.fromkeys(domain.width for domain in domains.values()))
        fitted = [domain for domain in domains.values() if domain.signature]
        self._router = Router(
            [{key: signature[key].to(device) for key in signature} for _, signature in fitted]
        )
        self._width_indices = torch.tensor([self.widths.index(w) for w, _ in fitted], device=device)
        unfitted_widths = [width for width, signature in domains.values() if not signature]
        self._fallback_index = self.widths.index(unfitted_widths[-1]) if unfitted_widths else None

    def compute_index(self, images: Sequence[Tensor]) -> Tensor:
        """Return an index (1,) into `widths`, given one image (1, 3, H, W) at each of `widths`."""
        costs, distances = (
            torch.stack(scores).gather(0, self._width_indices[None])[0]
            for scores in zip(*map(self._router, images), strict=True)
        )
        best = costs.argmin()[None]
        index = self._width_indices.index_select(0, best)
        if self._fallback_index is None:
            return index
        is_unseen = distances.index_select(0, best) > MAX_DISTANCE
        return index.masked_fill(is_unseen, self._fallback_index)

    def select_index(self, images: Sequence[np.ndarray]) -> int:
        """Apply `compute_index` to uint8 `images` (H, W, 3)."""
        tensors = [to_image_tensor(image[None], self.device) for image in images]
        return int(self.compute_index(tensors))


def has_mixed_widths(domains: DomainWidths) -> bool:
    return len({domain.width for domain in domains.values()}) > 1


def encode_domain_widths(domains: DomainWidths) -> dict[str, Any]:
    """Convert `domains` to a nested dict of tensors, in which width 0 stands for `None`."""
    return {
        str(index): {"width": torch.tensor(width or 0), "signature": signature}
        | ({} if name is None else {"name": encode_name(name)})
        for index, (name, (width, signature)) in enumerate(domains.items())
    }


def decode_domain_widths(state: dict[str, Any]) -> DomainWidths:
    domains = {}
    for entry in (state[str(index)] for index in range(len(state))):
        name = decode_name(entry["name"]) if "name" in entry else None
        domains[name] = DomainWidth(int(entry["width"]) or None, entry.get("signature", {}))
    return domains
