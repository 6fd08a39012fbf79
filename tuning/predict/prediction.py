"""The prediction pipeline, in which decoding and writing threads overlap with inference."""

from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import chain, groupby
from operator import attrgetter
from typing import Literal, NamedTuple

import torch
from PIL import Image

from ...trainers.core.errors import InputError
from ...trainers.core.prefetch import prefetch_map
from ...trainers.inference.batching import map_by_expert
from ...trainers.inference.openvino_runtime import REQUIRED_PACKAGES, ConversionCache, is_installed
from ...trainers.inference.predictor import RoutingWeights
from ...trainers.model import Model
from .inputs import InputFile, InputFrame, estimate_frame_count, iterate_frames
from .labelling import DecodedFrame, LabelledFrame, Labeller
from .outputs import PredictionDirectory
from .streaming import iterate_bursts

# Each concurrent frame needs memory for its activations.
_MAX_THREAD_COUNT = 8
# A taller image would exhaust the memory when scaled to the model's width.
_MIN_ASPECT_RATIO, _MAX_ASPECT_RATIO = 0.1, 50
_MAX_JPEG_LENGTH = 65_500


class PredictionOptions(NamedTuple):
    overlays: bool = True
    overlay_video: bool = False
    expert: str | None = None
    runtime: Literal["auto", "torch", "openvino"] = "auto"


class FrameResult(NamedTuple):
    frame: InputFrame
    size: tuple[int, int]
    label_png: bytes
    routing_weights: RoutingWeights
    video_overlay: Image.Image | None = None


class PredictionJob:
    """The predictions for `inputs`. An invalid file is added to `errors`, and the job continues."""

    def __init__(self, model: Model, inputs: list[InputFile], options: PredictionOptions) -> None:
        self.model, self.inputs, self.options = model, inputs, options
        self.forced = model.predictor.get_expert_weights(options.expert) if options.expert else None
        self.frame_count = estimate_frame_count(inputs)
        max_thread_count = min(torch.get_num_threads(), _MAX_THREAD_COUNT)
        self.thread_count = min(max_thread_count, self.frame_count or max_thread_count)
        self.conversions = self._create_conversion_cache()
        self.errors: list[InputError] = []

    def predict_frames(self, directory: PredictionDirectory) -> Iterator[FrameResult]:
        frames = iterate_frames(self.inputs, self.model.white_levels)
        # The pipeline buffers frames, so it is drained whenever a pipe has no frame ready.
        bursts = iterate_bursts(frames) if self.inputs[0].is_pipe else [frames]
        with ThreadPoolExecutor(self.thread_count) as executor:
            labeller = Labeller(self.model.predictor, executor, self.thread_count, self.conversions)
            results = chain.from_iterable(
                self._run_pipeline(burst, labeller, directory) for burst in bursts
            )
            for source, source_results in groupby(results, attrgetter("frame.source")):
                yield from self._write_video(directory, source, source_results)

    def _run_pipeline(
        self, frames: Iterable[InputFrame], labeller: Labeller, directory: PredictionDirectory
    ) -> Iterator[FrameResult]:
        predictor, get_pixels = self.model.predictor, attrgetter("pixels")
        decoded = self._collect_errors(prefetch_map(self._decode_frame, frames, self.thread_count))
        scaled = map(self._select_width, decoded)
        labelled = map_by_expert(
            predictor, scaled, get_pixels, labeller, self.forced, _estimate_bytes
        )
        write_frame = partial(self._write_frame, directory)
        return self._collect_errors(prefetch_map(write_frame, labelled, self.thread_count))

    def _create_conversion_cache(self) -> ConversionCache | None:
        runtime, predictor = self.options.runtime, self.model.predictor
        if predictor.network.is_inference_only:
            if runtime == "openvino":
                raise InputError("--runtime openvino cannot convert a mask-classification model")
            return None
        is_available = predictor.device.type == "cpu" and is_installed()
        if runtime == "openvino" and not is_available:
            command = f"pip install {' '.join(REQUIRED_PACKAGES)}"
            raise InputError(f"--runtime openvino requires --set device=cpu, and: {command}")
        if runtime == "torch" or not is_available:
            return None
        return ConversionCache(predictor, self.frame_count, self.thread_count, runtime != "auto")

    def _decode_frame(self, frame: InputFrame) -> DecodedFrame | InputError:
        try:
            image = frame.read()
        except InputError as error:
            return error
        try:
            _validate_image_size(*image.size)
            expert = self.options.expert or self.model.experts[0]
            return DecodedFrame(frame, image, self.model.scale_image(image, expert))
        except InputError as error:
            return InputError(f"{frame.source.path}: {error}")

    def _select_width(self, decoded: DecodedFrame) -> DecodedFrame:
        """Apply the model's width selector, which must run on the inference thread."""
        if self.forced or not self.model.predictor.width_selector:
            return decoded
        return decoded._replace(pixels=self.model.scale_image(decoded.image))

    def _write_frame(
        self, directory: PredictionDirectory, labelled: LabelledFrame | InputError
    ) -> FrameResult | InputError:
        if isinstance(labelled, InputError):
            return labelled
        frame, image, labels, weights = labelled
        try:
            label_png = directory.write_label(frame.name, labels)
            result = FrameResult(frame, image.size, label_png, weights)
            if self._has_overlay_video(frame.source):
                return result._replace(video_overlay=directory.render_overlay(image, labels))
            if self.options.overlays:
                directory.write_overlay(frame.name, directory.render_overlay(image, labels))
        except InputError as error:
            return error
        return result

    def _has_overlay_video(self, source: InputFile) -> bool:
        return source.is_video and self.options.overlay_video

    def _write_video(
        self, directory: PredictionDirectory, source: InputFile, results: Iterable[FrameResult]
    ) -> Iterator[FrameResult]:
        """Yield `results`, and encode their overlays if `source` gets an overlay video."""
        if not self._has_overlay_video(source):
            yield from results
            return
        try:
            with directory.open_overlay_video(source) as video:
                for result in results:
                    assert result.video_overlay
                    video.add_frame(result.video_overlay, result.frame.seconds)
                    yield result
        except InputError as error:
            self.errors.append(error)

    def _collect_errors[T](self, results: Iterable[T | InputError]) -> Iterator[T]:
        for result in results:
            if isinstance(result, InputError):
                self.errors.append(result)
            else:
                yield result


def _validate_image_size(width: int, height: int) -> None:
    if not _MIN_ASPECT_RATIO <= width / height <= _MAX_ASPECT_RATIO:
        raise InputError(
            f"image size {width}×{height} is outside the supported aspect ratios: width/height "
            f"must be between {_MIN_ASPECT_RATIO} and {_MAX_ASPECT_RATIO}"
        )
    if max(width, height) > _MAX_JPEG_LENGTH:
        raise InputError(f"image size {width}×{height} exceeds {_MAX_JPEG_LENGTH} pixels per side")


def _estimate_bytes(decoded: DecodedFrame) -> int:
    """Estimate a frame's memory. Full-size pixels count less, because they have no logits."""
    return max(decoded.pixels.nbytes, decoded.image.width * decoded.image.height)
