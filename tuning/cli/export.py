"""The `squall export` command."""

import re
from argparse import Namespace
from itertools import islice
from pathlib import Path
from typing import get_args

import numpy as np
from PIL import Image

from ...trainers.core.errors import FailedError, InputError
from ...trainers.core.seeding import make_rng
from ...trainers.core.uris import get_remote_path
from ...trainers.data.sources.domains import WeatherName
from ...trainers.data.synthetic.scenes import draw_scene
from ...trainers.data.synthetic.weather import render_weather
from ...trainers.model import Model
from ...trainers.models.importers.files import locate_weights
from ..config.model_options import open_model
from ..config.resolver import parse_overrides
from ..predict.inputs import iterate_frames, list_inputs

_MAX_PARITY_IMAGES = 16


def main(options: Namespace) -> None:
    try:
        from ..predict.export import TOLERANCE, export_onnx
    except ImportError as error:
        packages = "onnx onnxruntime onnxscript"
        raise InputError(f"export requires the `export` extra: pip install {packages}") from error
    settings = parse_overrides(options.overrides) | {"device": "cpu", "precision": "float32"}
    model = open_model(options.model, settings)
    if model.network.is_inference_only:
        raise InputError(f"{options.model}: cannot be exported; train a model with it as `guide`")
    images = _read_images(options.images, model) if options.images else _generate_images()
    example = images[0] if options.images else None
    width, height = options.size or _get_default_size(model, options.expert, example)
    size, resampling = (width, height), Image.Resampling.BILINEAR
    arrays = [np.array(image.resize(size, resampling)) for image in images]
    path = _get_output_path(options.out, options.model, options.expert)
    parity = export_onnx(model, arrays, path, options.expert, options.routing)
    print(
        f"On {len(arrays)} images, the maximum relative logit error against PyTorch is "
        f"{parity.error:.1e}, and {parity.agreement:.3%} of the labels agree."
    )
    if not parity.is_within_tolerance:
        raise FailedError(f"the logit error exceeds {TOLERANCE}, so {path} was not written")
    name, batch = ("images", "N, ") if options.expert else ("image", "")
    print(f"Wrote {path}. Input `{name}`: uint8 RGB of shape ({batch}{height}, {width}, 3).")
    if options.routing:
        experts = ", ".join(f"{index} {name}" for index, name in enumerate(model.experts))
        print(f"Input `expert`: -1 to route, or an index. Output `shares`: {experts}.")
    elif len(model.experts) > 1 and not options.expert:
        print(f"The graph routes among {', '.join(model.experts)}. See --routing and --expert.")


def _read_images(path: Path, model: Model) -> list[Image.Image]:
    frames = iterate_frames(list_inputs(path)[0][:_MAX_PARITY_IMAGES], model.white_levels)
    return [frame.read() for frame in islice(frames, _MAX_PARITY_IMAGES)]


def _generate_images() -> list[Image.Image]:
    """Render one scene in each weather, so that the parity check covers several experts."""
    clear = draw_scene(make_rng("export"), 320).image
    rendered = [render_weather(name, clear, make_rng(name)) for name in get_args(WeatherName)]
    return [Image.fromarray(image) for image in (clear, *rendered)]


def _get_default_size(
    model: Model, expert: str | None, example: Image.Image | None
) -> tuple[int, int]:
    """Return the model's width, with the aspect ratio of `example` or else 16:9.

    A graph with a width selector resizes its input, so `example` keeps its original size.
    """
    width = model.get_expert_width(expert)
    if (selector := model.predictor.width_selector) and not expert:
        width = None if example or None in selector.widths else max(filter(None, selector.widths))
    if example:
        width = width or example.width
        return width, round(example.height * width / example.width)
    if width is None:
        raise InputError("the model has no `image_width`; pass --size WxH or --images")
    return width, round(width * 9 / 16)


def _get_output_path(output: Path | None, model_uri: str, expert: str | None) -> Path:
    if output and output.suffix == ".onnx":
        return output
    suffix = "-" + re.sub(r"[^\w-]", "_", expert) if expert else ""
    if output or get_remote_path(model_uri) or not Path(model_uri).expanduser().exists():
        return (output or Path.cwd()) / f"model{suffix}.onnx"
    weights = locate_weights(model_uri)
    stem = Path(weights.name.removesuffix(".index.json")).stem
    return weights.with_name(f"{stem}{suffix}.onnx")
