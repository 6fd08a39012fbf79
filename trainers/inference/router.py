"""Classification of an image's domain from low-level image statistics."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

from ..models import resize_maps

DomainSignature = dict[str, Tensor]
"""The `mean` and `covariance` of one domain's descriptors."""

MAX_DISTANCE = 4.0
"""The `Router` distance above which an image is outside a domain. Typical members are near 1."""

_SCALE_COUNT, _BAND_COUNT, _GRID_SIZE = 4, 4, 8
_MIN_EDGE_LENGTH = 32
_LOG_EPSILON = 1e-3
_SHRINKAGE, _MIN_VARIANCE = 0.1, 1e-4


def compute_domain_descriptor(image: Tensor) -> Tensor:
    """Compute 28 colour, brightness and texture features of `image` (1, 3, H, W)."""
    image = resize_maps(image, [max(length, _MIN_EDGE_LENGTH) for length in image.shape[2:]])
    channels = image[0].contiguous()
    colour = channels.mean((1, 2))
    grey = channels.mean(0)[None, None]
    height, width = (length // _GRID_SIZE for length in grey.shape[2:])
    grid = F.avg_pool2d(grey, (height, width))[0, 0, :_GRID_SIZE, :_GRID_SIZE]
    brightness = [grid.reshape(_BAND_COUNT, -1).mean(1), grid.max()[None], grid.min()[None]]
    absolute, squared = [], []
    for scale in range(_SCALE_COUNT):
        grey = F.avg_pool2d(grey, 2) if scale else grey
        for gradient in (grey[..., 1:] - grey[..., :-1], grey[..., 1:, :] - grey[..., :-1, :]):
            absolute.append(gradient.abs().mean())
            squared.append(gradient.square().mean())
    variance = (channels.square().mean((1, 2)) - colour.square()).clamp_min(0)
    magnitudes = [variance.sqrt(), *brightness, torch.stack(absolute), torch.stack(squared).sqrt()]
    return torch.cat([colour, (torch.cat(magnitudes) + _LOG_EPSILON).log()])


def fit_signature(images: Iterable[Tensor]) -> DomainSignature:
    descriptors = torch.stack([compute_domain_descriptor(image) for image in images])
    return {"mean": descriptors.mean(0), "covariance": descriptors.T.cov(correction=0)}


def encode_name(name: str) -> Tensor:
    """Encode a domain's `name` as a UTF-8 tensor, to be saved together with its signature."""
    return torch.tensor(list(name.encode()), dtype=torch.uint8)


def decode_name(encoded: Tensor) -> str:
    return bytes(encoded.tolist()).decode()


class Router:
    """One Gaussian for each of `signatures` and `auxiliary`, in that order.

    A few dozen frames of one drive underestimate a domain's variance, so each covariance is
    averaged with the pooled covariance of `signatures`.
    """

    def __init__(
        self, signatures: Sequence[DomainSignature], auxiliary: Sequence[DomainSignature] = ()
    ) -> None:
        gaussians = *signatures, *auxiliary
        self.means = torch.stack([gaussian["mean"] for gaussian in gaussians])
        covariances = torch.stack([gaussian["covariance"] for gaussian in gaussians]).double()
        covariances = (covariances + covariances[: len(signatures)].mean(0)) / 2
        ridge = (_SHRINKAGE * covariances.diagonal(dim1=1, dim2=2) + _MIN_VARIANCE).diag_embed()
        cholesky = torch.linalg.cholesky((1 - _SHRINKAGE) * covariances + ridge)
        self.whitening = cholesky.inverse().float()
        self.log_determinants = 2 * cholesky.diagonal(dim1=1, dim2=2).log().sum(1).float()

    def __call__(self, image: Tensor) -> tuple[Tensor, Tensor]:
        """Return each Gaussian's −2·log-likelihood and squared Mahalanobis distance per feature."""
        offsets = compute_domain_descriptor(image) - self.means
        distances = (self.whitening @ offsets[..., None])[..., 0].square()
        return distances.sum(1) + self.log_determinants, distances.mean(1)
