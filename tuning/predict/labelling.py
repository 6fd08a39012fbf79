"""Labelling of frames with equal routing weights: batched on a GPU, one per thread on a CPU."""

from collections.abc import Iterator
from concurrent.futures import Executor
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image

from ...trainers.core.errors import InputError, format_failure_reason
from ...trainers.inference.batching import compute_batched_logits
from ...trainers.inference.openvino_runtime import ConversionCache, InferenceFunction
from ...trainers.inference.predictor import Predictor, RoutingWeights, compute_argmax_labels
from .inputs import InputFrame


class DecodedFrame(NamedTuple):
    frame: InputFrame
    image: Image.Image
    pixels: np.ndarray
    """`image`, scaled to the network's input width."""


class LabelledFrame(NamedTuple):
    frame: InputFrame
    image: Image.Image
    labels: np.ndarray
    routing_weights: RoutingWeights


class Labeller:
    def __init__(
        self,
        predictor: Predictor,
        executor: Executor,
        thread_count: int,
        conversions: ConversionCache | None,
    ) -> None:
        self.predictor, self.conversions = predictor, conversions
        self.executor, self.thread_count = executor, thread_count
        self.core_count = torch.get_num_threads()

    def __call__(
        self, weights: RoutingWeights, group: list[DecodedFrame]
    ) -> list[LabelledFrame | InputError]:
        if self.predictor.device.type != "cpu":
            return self._label_with_retry(weights, group)
        functions: list[InferenceFunction | None] = [None] * len(group)
        if self.conversions:
            images = [decoded.pixels for decoded in group]
            functions = self.conversions.get_inference_functions(weights, images)

        def label_frame(
            decoded: DecodedFrame, function: InferenceFunction | None
        ) -> LabelledFrame | InputError:
            torch.set_num_threads(max(1, self.core_count // min(self.thread_count, len(group))))
            return self._label_with_retry(weights, [decoded], function)[0]

        try:
            return list(self.executor.map(label_frame, group, functions))
        finally:
            torch.set_num_threads(self.core_count)

    def _label_with_retry(
        self,
        weights: RoutingWeights,
        group: list[DecodedFrame],
        function: InferenceFunction | None = None,
    ) -> list[LabelledFrame | InputError]:
        """Label `group` as a batch. After a failure, such as out of memory, retry each frame."""
        try:
            return list(self._label_batch(weights, group, function))
        except (RuntimeError, MemoryError) as error:
            reason = format_failure_reason(error)
        if len(group) > 1:
            return [self._label_with_retry(weights, [decoded])[0] for decoded in group]
        return [InputError(f"{group[0].frame.source.path}: inference failed ({reason})")]

    def _label_batch(
        self, weights: RoutingWeights, group: list[DecodedFrame], function: InferenceFunction | None
    ) -> Iterator[LabelledFrame]:
        images = [decoded.pixels for decoded in group]
        if function:
            outputs = list(map(function, images))
        else:
            outputs = compute_batched_logits(self.predictor.get_inference_network(weights), images)
        for (frame, image, _), logits in zip(group, outputs, strict=True):
            labels = compute_argmax_labels(logits, image.size[::-1]).byte().cpu().numpy()
            yield LabelledFrame(frame, image, labels, weights)
