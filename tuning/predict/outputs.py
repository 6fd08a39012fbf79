"""The output files of `predict`."""

import io
import json
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from fractions import Fraction
from itertools import chain
from pathlib import Path
from typing import Any

import av
import numpy as np
from PIL import Image

from ...trainers.core.outputs import OutputDirectory
from ...trainers.data.classes import ClassSet
from ...trainers.data.sources.decoding import encode_png
from ...trainers.data.sources.video import read_frame_rate
from ...trainers.inference.predictor import RoutingWeights
from .inputs import InputFile
from .output_paths import lock_prediction_directory

EXPERTS_FILE = "experts.jsonl"
_OVERLAY_QUALITY = 90
_TICKS_PER_SECOND = 90_000
# Determines only the duration of the last frame, because every frame has a timestamp.
_NOMINAL_PIPE_FRAME_RATE = 25


class PredictionDirectory:
    """An output directory in which all names get the `prefix` from `reserve_output_paths`."""

    def __init__(self, path: Path, prefix: str, classes: ClassSet) -> None:
        self.output, self.prefix = OutputDirectory(path), prefix
        self.palette = np.array(classes.colours, np.uint8).tobytes()

    def write_label(self, name: str, labels: np.ndarray) -> bytes:
        """Write `labels` as a PNG file, and return the encoded bytes."""
        encoded = encode_png(Image.fromarray(labels))
        self.output.write_file(f"labels/{self.prefix}{name}.png", encoded, durable=False)
        return encoded

    def render_overlay(self, image: Image.Image, labels: np.ndarray) -> Image.Image:
        colours = Image.fromarray(labels)
        colours.putpalette(self.palette)
        return Image.blend(image, colours.convert("RGB"), 0.5)

    def write_overlay(self, name: str, overlay: Image.Image) -> None:
        overlay.save(buffer := io.BytesIO(), "JPEG", quality=_OVERLAY_QUALITY)
        path = f"overlays/{self.prefix}{name}.jpg"
        self.output.write_file(path, buffer.getvalue(), durable=False)

    @contextmanager
    def open_overlay_video(self, source: InputFile) -> Iterator[OverlayVideo]:
        path = f"overlays/{self.prefix}{source.name}.mp4"
        frame_rate = _NOMINAL_PIPE_FRAME_RATE if source.is_pipe else read_frame_rate(source.path)
        with self.output.open_file(path, durable=False) as file, av.open(file, "w", "mp4") as mp4:
            yield (video := OverlayVideo(mp4, frame_rate))
            mp4.mux(video.stream.encode())

    @contextmanager
    def open_expert_log(
        self, experts: Sequence[str]
    ) -> Iterator[Callable[[str, RoutingWeights], None]]:
        """Yield a function that logs one frame's routing weights, for `EXPERTS_FILE`.

        Lines are appended to a separate file, which a consumer of a stream can follow. On exit they
        replace the lines of the same frames in `EXPERTS_FILE`.
        """
        path = self.output.path / EXPERTS_FILE
        if len(experts) == 1 and not (path.exists() and self.output.can_write(path)):
            yield lambda name, weights: None
            return
        self.output.validate_writable(path)
        log_path = path.with_name(f"experts-{uuid.uuid4().hex[:8]}.jsonl")

        def log_weights(name: str, weights: RoutingWeights) -> None:
            pairs = zip(experts, weights, strict=True)
            nonzero = {expert: weight for expert, weight in pairs if weight}
            row = {"frame": self.prefix + name, "expert": max(nonzero, key=nonzero.__getitem__)}
            log.write(f"{json.dumps(row | {'shares': nonzero})}\n".encode())

        try:
            with log_path.open("xb", buffering=0) as log:
                yield log_weights
        finally:
            self._merge_expert_log(log_path, path)

    def _merge_expert_log(self, log_path: Path, path: Path) -> None:
        with lock_prediction_directory(self.output.path), log_path.open("rb") as log:
            self.output.validate_writable(path)
            old_lines = path.read_bytes().splitlines(True) if path.exists() else []
            retained_lines = {json.loads(line)["frame"]: line for line in old_lines}
            for line in log if retained_lines else ():
                retained_lines.pop(json.loads(line)["frame"], None)
            log.seek(0)
            with self.output.open_file(path, durable=False) as file:
                file.writelines(chain(retained_lines.values(), log))
        log_path.unlink()


class OverlayVideo:
    """An H.264 4:2:0 stream in which each frame keeps its original timestamp."""

    def __init__(self, container: Any, frame_rate: float) -> None:
        self.container = container
        nominal_rate = Fraction(frame_rate).limit_denominator(1001)
        self.stream = container.add_stream("libx264", nominal_rate, {"preset": "veryfast"})
        self.codec = self.stream.codec_context
        self.codec.pix_fmt, self.codec.time_base = "yuv420p", Fraction(1, _TICKS_PER_SECOND)
        self._last_pts = -1

    def add_frame(self, overlay: Image.Image, seconds: float) -> None:
        if self._last_pts < 0:
            # 4:2:0 chroma requires even dimensions. The encoder scales frames to this size.
            self.codec.width, self.codec.height = (length + length % 2 for length in overlay.size)
        frame = av.VideoFrame.from_ndarray(np.asarray(overlay), "rgb24")
        frame.pts = self._last_pts = max(self._last_pts + 1, round(seconds * _TICKS_PER_SECOND))
        frame.time_base = Fraction(1, _TICKS_PER_SECOND)
        self.container.mux(self.stream.encode(frame))
