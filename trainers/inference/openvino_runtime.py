"""CPU inference with OpenVINO, which is faster than PyTorch after a one-off conversion."""

import io
import sys
from collections import Counter
from collections.abc import Callable
from importlib.util import find_spec
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..core.hardware import Hardware
from ..models.copies import copy_with_overrides
from .graphs import PixelGraph, trace_graph
from .predictor import Predictor, RoutingWeights

REQUIRED_PACKAGES = "openvino", "onnx", "onnxscript"
# Per core. The conversion time and the saving per pixel both grow with the network's depth.
_BREAK_EVEN_PIXELS = 40_000_000
_CACHE_SIZE = 3
# Relative to the largest logit. The two runtimes round to 16 bits at different operations.
_TOLERANCE = 0.1
_PRECISIONS = {torch.float32: "f32", torch.bfloat16: "bf16", torch.float16: "f16"}

InferenceFunction = Callable[[np.ndarray], Tensor]
"""A thread-safe function from an image (H, W, 3) to its logits (1, C, h, w)."""
ConversionKey = tuple[RoutingWeights, tuple[int, ...]]


def is_installed() -> bool:
    return all(find_spec(package) for package in REQUIRED_PACKAGES)


class ConversionCache:
    """An LRU cache of converted experts, by routing weights and image shape.

    An expert is converted once the remaining frames are expected to amortise the conversion. The
    decision depends only on frame counts, so that a repeated command gives the same labels.
    """

    def __init__(
        self, predictor: Predictor, frame_count: int, stream_count: int, always_convert: bool
    ) -> None:
        self.predictor, self.always_convert = predictor, always_convert
        self.frame_count, self.stream_count = frame_count, stream_count
        self.core_count = torch.get_num_threads()
        self.processed_frame_count = self.converted_frame_count = 0
        self.error_message: str | None = None
        self._key_counts: Counter[ConversionKey] = Counter()
        self._functions: dict[ConversionKey, InferenceFunction] = {}

    def get_inference_functions(
        self, weights: RoutingWeights, images: list[np.ndarray]
    ) -> list[InferenceFunction | None]:
        """Return the converted expert for each of `images`, or `None` where PyTorch should run."""
        # A stream of unknown length is expected to continue for as long as it has lasted.
        frame_count = self.frame_count or 2 * self.processed_frame_count
        remaining_count = max(frame_count - self.processed_frame_count, len(images))
        self.processed_frame_count += len(images)
        keys = [(weights, image.shape) for image in images]
        self._key_counts.update(keys)
        for key, image in dict(zip(keys, images, strict=True)).items():
            # A single occurrence of a key is no evidence that more will follow.
            frequency = (self._key_counts[key] - 1) / self.processed_frame_count
            expected_pixels = remaining_count * frequency * image[..., 0].size
            is_amortised = expected_pixels >= _BREAK_EVEN_PIXELS * self.core_count
            if key in self._functions:
                self._functions[key] = self._functions.pop(key)
            elif (self.always_convert or is_amortised) and not self.error_message:
                self._add_conversion(key, image)
        functions = [self._functions.get(key) for key in keys]
        self.converted_frame_count += sum(function is not None for function in functions)
        return functions

    def _add_conversion(self, key: ConversionKey, image: np.ndarray) -> None:
        if len(self._functions) == _CACHE_SIZE:
            oldest_key = next(iter(self._functions))
            del self._functions[oldest_key], self._key_counts[oldest_key]
        try:
            function = self._convert_expert(key[0], image)
            expected = self.predictor.compute_logits(image, key[0])
            if not (function(image) - expected).abs().max() <= _TOLERANCE * expected.abs().max():
                raise RuntimeError(f"the relative logit error against PyTorch exceeds {_TOLERANCE}")
            self._functions[key] = function
        except RuntimeError as error:
            self.error_message = str(error).strip().partition("\n")[0]

    def _convert_expert(self, weights: RoutingWeights, image: np.ndarray) -> InferenceFunction:
        """Compile the network for `weights` and the shape of `image`."""
        network = copy_with_overrides(self.predictor.build_blended_network(weights), {})
        network = network.to_hardware(Hardware(self.predictor.device, torch.float32))
        # OpenVINO folds constants faster than the exporter does.
        program = trace_graph(PixelGraph(network), (torch.tensor(image[None]),), optimize=False)
        core = import_openvino().Core()
        compiled = core.compile_model(
            core.read_model(io.BytesIO(program.model_proto.SerializeToString())),
            "CPU",
            {
                "INFERENCE_PRECISION_HINT": _PRECISIONS[self.predictor.network.compute_dtype],
                "INFERENCE_NUM_THREADS": self.core_count,
                "NUM_STREAMS": str(self.stream_count),
                "ENABLE_CPU_PINNING": False,
            },
        )
        return lambda rgb: torch.from_numpy(compiled.create_infer_request().infer(rgb[None])[0])


def import_openvino() -> Any:
    """Import `openvino` with its telemetry package blocked, so that nothing is sent to Intel."""
    sys.modules.setdefault("openvino_telemetry", None)  # type: ignore[arg-type]
    import openvino

    return openvino
