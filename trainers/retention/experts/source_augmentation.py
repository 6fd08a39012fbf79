"""Augmented source images, from which the router learns the boundary of the clear domain."""

from collections.abc import Iterable, Iterator
from typing import get_args

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from ...core.seeding import make_rng
from ...data.batches import to_device, to_image_tensor
from ...data.sources.domains import WeatherName
from ...data.synthetic.weather import render_weather
from ...inference.router import compute_domain_descriptor

_CAMERAS_PER_IMAGE = 3
# Standard deviations of log-normal factors.
_EXPOSURE_STD, _WHITE_BALANCE_STD, _GAMMA_STD, _CONTRAST_STD = 0.12, 0.05, 0.2, 0.15
_MAX_BLUR, _MAX_CROPPED_FRACTION = 0.8, 0.2


def simulate_cameras(images: Iterable[Tensor]) -> Iterator[Tensor]:
    rng = make_rng("cameras")
    return (_apply_random_camera(image, rng) for image in images for _ in range(_CAMERAS_PER_IMAGE))


def compute_descriptor_shifts(images: Iterable[Tensor]) -> Tensor:
    """Return the mean descriptor shifts (6, D) of `images` under simulated conditions.

    Row 0 is a low-contrast camera, which resembles rain. The others are dusk and each weather.
    """
    rng, shifts = make_rng("descriptor shifts"), []
    for image in images:
        pixels = (255 * image[0]).round().byte().permute(1, 2, 0).cpu().numpy()
        rendered = (render_weather(name, pixels, rng) for name in get_args(WeatherName))
        variants = [0.68 * image + 0.085, image.square() / 2]
        variants += [to_image_tensor(array[None], image.device) for array in rendered]
        descriptors = torch.stack(list(map(compute_domain_descriptor, variants)))
        shifts.append(descriptors - compute_domain_descriptor(image))
    return torch.stack(shifts).mean(0)


def _apply_random_camera(image: Tensor, rng: np.random.Generator) -> Tensor:
    """Randomise the field of view, sharpness, contrast, gamma, exposure and white balance."""
    height = image.shape[2]
    top, bottom = (int(fraction * height) for fraction in rng.uniform(0, _MAX_CROPPED_FRACTION, 2))
    image = image[:, :, top : height - bottom]
    blurred = F.avg_pool2d(image, 3, 1, 1, count_include_pad=False)
    image = image.lerp(blurred, rng.uniform(-_MAX_BLUR, _MAX_BLUR))
    image = image.mean().lerp(image, rng.lognormal(0, _CONTRAST_STD)).clamp(0, 1)
    gain = rng.lognormal(0, _EXPOSURE_STD) * rng.lognormal(0, _WHITE_BALANCE_STD, (3, 1, 1))
    return (image ** rng.lognormal(0, _GAMMA_STD) * to_device(gain, image.device)).clamp(0, 1)
