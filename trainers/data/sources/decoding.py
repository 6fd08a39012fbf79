"""Decoding of image files to 8-bit RGB.

A white level is the value that maps to 255 in an image with more than 8 bits per channel. Cameras
store 10 to 14 bits in 16-bit files without metadata, so the level is inferred from pixel values.
A dark image underestimates the level, so a model stores the levels that it was trained with.
"""

import io
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import av
import numpy as np
from PIL import ExifTags, Image, ImageOps

from ...core.errors import InputError

MAX_PIXELS = 64_000_000
_SENSOR_BITS = 8, 10, 12, 14, 16, 20, 24, 31
# Float images up to this peak are normalised to [0, 1] with overshoot; brighter ones hold counts.
_MAX_NORMALISED_PEAK = 4

# `open_image_header` enforces the lower limit `MAX_PIXELS` before decoding.
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)


def read_image(path: Path, white_levels: Iterable[int] = ()) -> Image.Image:
    """Read `path` as 8-bit RGB with its EXIF orientation applied. See `to_rgb`."""
    if (pixels := read_high_depth_pixels(path)) is None:
        return to_rgb(open_image(path))
    return _to_8_bits(pixels, white_levels, path)


def to_rgb(image: Image.Image, white_levels: Iterable[int] = ()) -> Image.Image:
    """Convert `image` to 8-bit RGB.

    An image with more than 8 bits is scaled by the lowest of `white_levels` that covers its
    values, or by its inferred level if none does.
    """
    if image.mode.startswith(("I", "F")):
        # `Image.convert` clips instead of scaling.
        return _to_8_bits(np.asarray(image), white_levels, "image")
    return image if image.mode == "RGB" else image.convert("RGB")


def detect_white_level(paths: Iterable[Path]) -> int | None:
    """Return the highest inferred white level of `paths`, or `None` if all have 8 bits."""
    levels = []
    for path in paths:
        # `read_image` reports an invalid file later.
        with suppress(InputError):
            if (pixels := read_high_depth_pixels(path)) is not None:
                levels.append(_infer_white_level(pixels))
    return max(levels, default=None)


def extend_white_levels(white_levels: tuple[int, ...], detected: int | None) -> tuple[int, ...]:
    """Return the sorted `white_levels`, with `detected` added unless one of them covers it."""
    added = [_find_covering_level(white_levels, detected) or detected] if detected else []
    return tuple(sorted({*white_levels, *added}))


def select_training_level(
    detected: int, initial_levels: Iterable[int], run_levels: Iterable[int]
) -> int:
    """Select the white level of a training split whose inferred level is `detected`.

    `initial_levels`, of the `start` model, take precedence. One of `run_levels`, of the preceding
    splits, applies if it is at most 2 bits higher or at most 12 bits: such a difference is
    attributed to exposure, and a larger one to a different camera.
    """
    close_levels = [level for level in run_levels if level < max(4 * (detected + 1), 2**12)]
    initial_level = _find_covering_level(initial_levels, detected)
    return initial_level or _find_covering_level(close_levels, detected) or detected


def _find_covering_level(white_levels: Iterable[int], detected: int) -> int | None:
    # Level 1 means normalised floats, which a sensor's level would scale to black.
    max_level = 255 if detected == 1 else 2**32
    return min((level for level in white_levels if detected <= level <= max_level), default=None)


def _infer_white_level(pixels: np.ndarray) -> int:
    peak = pixels.max()
    if pixels.dtype.kind == "f" and peak <= _MAX_NORMALISED_PEAK:
        return 1
    if pixels.dtype.kind != "f" and 255 < peak < 2**16:
        # Values that were widened to 16 bits, by a shift or by repeating the byte, can be dark.
        is_widened = not (pixels & 15).any() or not (pixels % 257).any()
        if is_widened and len(np.unique(pixels[::4, ::4])) > 2:
            return 2**16 - 1
    return next((2**bits - 1 for bits in _SENSOR_BITS if peak < 2**bits), 2**32 - 1)


def _to_8_bits(pixels: np.ndarray, white_levels: Iterable[int], name: object) -> Image.Image:
    if not np.isfinite(pixels).all() or pixels.min() < 0:
        raise InputError(f"{name}: pixel values must be finite and non-negative")
    detected = _infer_white_level(pixels)
    level = _find_covering_level(white_levels, detected) or detected
    # A Python `int` divisor above 65535 would overflow for uint16 `pixels`.
    scaled = pixels // np.uint32((level + 1) // 256) if level > 1 else (pixels * 255).round()
    return Image.fromarray(scaled.clip(0, 255).astype(np.uint8)).convert("RGB")


def read_high_depth_pixels(path: Path) -> np.ndarray | None:
    """Read oriented pixels (H, W) or (H, W, 3), or return `None` for at most 8 bits per channel."""
    if path.suffix.lower() in (".jpg", ".jpeg"):
        return None
    with open_image_header(path) as image:
        if image.mode.startswith(("I", "F")):
            return np.asarray(_apply_orientation(image))
        if not has_16_bit_colour(image):
            return None
        # Pillow would keep only the high byte of each value.
        with path.open("rb") as file, av.open(file, "r", f"{image.format}_pipe".lower()) as reader:
            pixels = next(reader.decode(video=0)).to_ndarray(format="rgb48le")
        orientation = _read_orientation(image)
    channels = [Image.fromarray(channel) for channel in np.moveaxis(pixels, 2, 0)]
    for channel in channels:
        channel.getexif()[ExifTags.Base.Orientation] = orientation
    return np.dstack([np.asarray(_apply_orientation(channel)) for channel in channels])


def has_16_bit_colour(header: Image.Image) -> bool:
    """Test for 16-bit RGB. `header` must not be decoded yet."""
    tile = str(getattr(header, "tile", ""))
    return header.format in ("PNG", "TIFF") and header.mode.startswith("RGB") and ";16" in tile


def read_image_size(path: Path) -> tuple[int, int]:
    """Read the width and height after EXIF orientation, without decoding the pixels."""
    with open_image_header(path) as header:
        return header.size[::-1] if _read_orientation(header) in (5, 6, 7, 8) else header.size


def open_image(path: Path) -> Image.Image:
    """Decode `path` in the file's mode, with its EXIF orientation applied."""
    with open_image_header(path) as image:
        return _apply_orientation(image)


@contextmanager
def open_image_header(path: Path) -> Iterator[Image.Image]:
    """Open `path` without decoding it. Convert read and decode errors to `InputError`."""
    try:
        with Image.open(path) as image:
            if image.width * image.height > MAX_PIXELS:
                raise Image.DecompressionBombError(f"{image.width}×{image.height}")
            yield image
    except InputError:
        raise
    except Image.DecompressionBombError as error:
        raise InputError(f"{path}: exceeds the limit of {MAX_PIXELS:,} pixels") from error
    except (OSError, RuntimeError, StopIteration, SyntaxError, ValueError, av.FFmpegError) as error:
        raise InputError(f"{path}: cannot be read as an image ({error})") from error


def _read_orientation(header: Image.Image) -> int:
    # The PNG override of `getexif` would decode the pixels.
    return Image.Image.getexif(header).get(ExifTags.Base.Orientation, 1)


def _apply_orientation(image: Image.Image) -> Image.Image:
    image.load()
    ImageOps.exif_transpose(image, in_place=True)
    return image


def encode_png(image: Image.Image) -> bytes:
    buffer = io.BytesIO()
    image.save(buffer, "PNG", compress_level=1)
    return buffer.getvalue()


def scale_to_width(image: Image.Image, width: int | None) -> Image.Image:
    if width is None or width == image.width:
        return image
    height = max(1, round(image.height * width / image.width))
    if width * height > MAX_PIXELS:
        size = f"{image.width}×{image.height}"
        raise InputError(f"a {size} image exceeds {MAX_PIXELS:,} pixels at width {width}")
    return image.resize((width, height), Image.Resampling.BILINEAR)
