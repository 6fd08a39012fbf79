"""Night, rain, fog and snow, rendered onto a clear image without using its labels.

Sizes are fractions of the image width, so the result is independent of resolution. The constants
define the CamVid-4 benchmark: changing one invalidates its published results.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike
from PIL import Image, ImageDraw
from scipy.ndimage import gaussian_filter

from ..sources.domains import WeatherName
from .canvas import Range, sample_smooth_noise

_GAMMA = 2.2
_LUMA = np.array((0.299, 0.587, 0.114), np.float32)


@dataclass(frozen=True)
class _RenderContext:
    depth: np.ndarray
    """(H, W, 1), in metres."""
    lamps: np.ndarray
    rng: np.random.Generator

    @property
    def width(self) -> int:
        return self.depth.shape[1]

    def sample_noise(self, rows: int, columns: int) -> np.ndarray:
        return sample_smooth_noise(self.rng, self.depth.shape, (rows, columns))

    def blur_image(self, image: np.ndarray, relative_sigma: float) -> np.ndarray:
        return gaussian_filter(image, relative_sigma * self.width, axes=(0, 1))


def render_weather(
    weather: WeatherName,
    image: np.ndarray,
    rng: np.random.Generator,
    depth: np.ndarray | None = None,
    lamps: np.ndarray | None = None,
) -> np.ndarray:
    """Render `weather` onto `image` (H, W, 3) uint8. Default `depth`, `lamps`: a generic street."""
    height, width = image.shape[:2]
    context = _RenderContext(
        depth=(_compute_street_depth(height, width) if depth is None else depth)[..., None],
        lamps=_sample_street_lamps(height, width, rng) if lamps is None else lamps,
        rng=rng,
    )
    render = {
        "night": _render_night,
        "rain": _render_rain,
        "fog": _render_fog,
        "snow": _render_snow,
    }[weather]
    rendered = render(image.astype(np.float32) / 255, context)
    return (rendered.clip(0, 1) * 255).round().astype(np.uint8)


def _compute_street_depth(height: int, width: int) -> np.ndarray:
    """Compute the depth of flat ground between two walls that converge at the image centre."""
    rows, columns = np.ogrid[:height, :width]
    ground = 1.7 * width / np.maximum(rows - height / 2, 1e-3)
    walls = 8.0 * width / np.maximum(abs(columns - width / 2), 1e-3)
    nearest = (ground**-3.0 + walls**-3.0 + 70.0**-3) ** (-1 / 3)
    return nearest.astype(np.float32)


def _sample_street_lamps(height: int, width: int, rng: np.random.Generator) -> np.ndarray:
    distance = rng.uniform(11, 45, 5)
    columns = width * (0.5 + rng.choice((-4.5, 4.5), 5) / distance)
    return np.stack([columns, height / 2 - 3.5 * width / distance, distance], axis=1)


def _render_night(image: np.ndarray, context: _RenderContext) -> np.ndarray:
    rows, columns = (axis[..., None] for axis in np.ogrid[: len(image), : context.width])
    sodium = np.array((1.0, 0.68, 0.32))
    moonlight = context.rng.uniform(0.035, 0.06) * np.array((0.7, 0.85, 1.3))
    headlights = 0.2 * np.exp(-context.depth / 7 - ((columns / context.width - 0.5) / 0.3) ** 2)
    light = moonlight * (0.15 + np.exp(-context.depth / 60)) + headlights
    glow = np.zeros_like(light)
    for column, row, distance in context.lamps:
        pixels_squared = (columns - column) ** 2 + (rows - row) ** 2
        metres_squared = pixels_squared * (distance / context.width) ** 2
        distance_squared = metres_squared + (context.depth - distance) ** 2
        light += 0.45 * sodium / (1 + distance_squared / 9) ** 1.5
        glow += 1.5 * sodium / (1 + metres_squared / 0.03) ** 1.3
    photons = image**_GAMMA * light + glow
    exposed = photons.clip(0, 1) ** (1 / _GAMMA)
    sensor_noise = (0.012 + 0.03 * np.sqrt(exposed)) * context.rng.standard_normal(image.shape)
    return exposed + sensor_noise


def _render_rain(image: np.ndarray, context: _RenderContext) -> np.ndarray:
    rng = context.rng
    image = _desaturate_image(image, 0.4) * rng.uniform(0.68, 0.82)
    puddles = _compute_ground_mask(context) * (0.3 + 0.15 * context.sample_noise(14, 6)).clip(0, 1)
    image = _blend_images(image, context.blur_image(image[::-1], 0.008), puddles)
    image = _apply_haze(image, context, rng.uniform(0.008, 0.014), (0.52, 0.55, 0.6))
    lens_drops = (2.5 * (context.sample_noise(7, 10) - 0.9)).clip(0, 1)
    image = _blend_images(image, context.blur_image(image, 0.012) + 0.04, lens_drops)
    slant = rng.uniform(-0.3, 0.3)
    streaks = _render_particles(context, 700, (0.025, 0.07), (0.001, 0.003), slant)
    return _blend_images(image, np.array((0.82, 0.85, 0.9)), 0.6 * streaks)


def _render_fog(image: np.ndarray, context: _RenderContext) -> np.ndarray:
    mean_density = context.rng.uniform(0.04, 0.06)
    density = mean_density * (1 + 0.18 * context.sample_noise(3, 5)).clip(0.5, 1.5)
    airlight = context.rng.uniform(0.72, 0.84) * np.array((0.98, 1.0, 1.02))
    foggy = _apply_haze(context.blur_image(image, 0.002), context, density, airlight)
    return foggy + 0.005 * context.rng.standard_normal(image.shape)


def _render_snow(image: np.ndarray, context: _RenderContext) -> np.ndarray:
    rng, white = context.rng, np.array((0.93, 0.95, 0.99))
    image = _desaturate_image(image, 0.45) ** 0.85 * np.array((0.96, 0.99, 1.05))
    drifts = 0.4 + 0.22 * context.sample_noise(12, 7) + 0.1 * context.sample_noise(50, 40)
    image = _blend_images(image, white, _compute_ground_mask(context) * drifts.clip(0, 0.85))
    image = _apply_haze(image, context, rng.uniform(0.008, 0.014), (0.82, 0.84, 0.88))
    slant = rng.uniform(-0.8, 0.8)
    far = _render_particles(context, 600, (0.003, 0.007), (0.002, 0.005), slant)
    near = _render_particles(context, 40, (0.008, 0.016), (0.008, 0.014), slant)
    return _blend_images(image, white, np.maximum(0.85 * far, context.blur_image(near, 0.003)))


def _blend_images(
    image: np.ndarray, overlay: np.ndarray, opacity: np.ndarray | float
) -> np.ndarray:
    return image + (overlay - image) * opacity


def _desaturate_image(image: np.ndarray, greyness: float) -> np.ndarray:
    return _blend_images(image, (image @ _LUMA)[..., None], greyness)


def _apply_haze(
    image: np.ndarray, context: _RenderContext, density: np.ndarray | float, airlight: ArrayLike
) -> np.ndarray:
    """Blend `image` with `airlight` at transmission exp(−density · depth) (Koschmieder's law)."""
    return _blend_images(image, np.asarray(airlight), 1 - np.exp(-density * context.depth))


def _compute_ground_mask(context: _RenderContext) -> np.ndarray:
    """Compute a soft mask of horizontal surfaces, where depth decreases from row to row."""
    rows = np.linspace(0, 1, len(context.depth))[:, None, None]
    is_horizontal = np.gradient(context.depth, axis=0) * len(context.depth) < -context.depth
    return context.blur_image((is_horizontal & (rows > 0.55)).astype(np.float32), 0.003)


def _render_particles(
    context: _RenderContext, particle_count: int, length: Range, thickness: Range, slant: float
) -> np.ndarray:
    """Render the opacity (H, W, 1) of drops or flakes; `particle_count` is per square image."""
    height, width = context.depth.shape[:2]
    # Supersample, because most particles are thinner than a pixel.
    layer_width = max(width, 1000)
    layer = Image.new("L", (layer_width, round(layer_width * height / width)))
    image_draw, rng = ImageDraw.Draw(layer), context.rng
    low, high = (0, -0.05 * layer_width, length[0]), (layer_width, layer.height, length[1])
    for _ in range(round(particle_count * height / width)):
        x, y, relative_length = rng.uniform(low, high)
        pixel_length = relative_length * layer_width
        path = x, y, x + pixel_length * (slant + rng.normal(0, 0.04)), y + pixel_length
        opacity = int(rng.integers(110, 256))
        image_draw.line(path, opacity, round(rng.uniform(thickness[0], thickness[1]) * layer_width))
    return np.asarray(layer.resize((width, height), Image.Resampling.BOX))[..., None] / 255
