"""ONNX export of a model, verified against PyTorch."""

import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnxruntime
import torch
from PIL import Image

from ...trainers.core.outputs import OutputDirectory
from ...trainers.inference.graphs import ExpertGraph, RoutedGraph, trace_graph
from ...trainers.model import Model
from ...trainers.models import resize_maps

TOLERANCE = 1e-3
_NO_FORCED_EXPERT = -1


class Parity(NamedTuple):
    error: float
    """The maximum absolute logit difference, divided by the maximum absolute logit."""
    agreement: float
    """The fraction of pixels with the same class."""

    @property
    def is_within_tolerance(self) -> bool:
        return self.error <= TOLERANCE


def export_onnx(
    model: Model,
    images: Sequence[np.ndarray],
    path: Path,
    expert: str | None = None,
    routing: bool = False,
) -> Parity:
    """Export `model` for the size of `images` (H, W, 3). Write `path` only if parity holds on them.

    With `expert`, the graph contains only that expert and takes batches. With `routing`, the graph
    has the extra input `expert` and the extra output `shares`.
    """
    output = OutputDirectory(path.parent)
    output.validate_writable(path)
    program = _trace_model(model, torch.tensor(images[0]), expert, routing)
    metadata = {"classes": model.class_set.names, "experts": [expert] if expert else model.experts}
    program.model.metadata_props.update({key: json.dumps(metadata[key]) for key in metadata})
    for node in program.model.graph.all_nodes():
        # Node metadata contains stack traces with local file paths.
        node.metadata_props.clear()
    with output.stage_files() as staging_directory:
        program.save(staging_directory / path.name)
        parity = _measure_parity(model, staging_directory / path.name, images, expert)
        for staged_file in () if parity.is_within_tolerance else staging_directory.iterdir():
            staged_file.unlink()
    return parity


def _trace_model(model: Model, image: torch.Tensor, expert: str | None, routing: bool) -> Any:
    predictor, output_names = model.predictor, ["labels", "logits"] + ["shares"] * routing
    if expert:
        graph = ExpertGraph(predictor.build_blended_network(predictor.get_expert_weights(expert)))
        options = {"input_names": ["images"], "dynamic_shapes": ({0: "batch"},)}
        batch = torch.stack([image, image])
        return trace_graph(graph, (batch,), output_names=output_names, **options)
    inputs = {"image": image} | ({"expert": torch.tensor(_NO_FORCED_EXPERT)} if routing else {})
    routed_graph = RoutedGraph(predictor, list(map(model.get_expert_width, model.experts)))
    return trace_graph(
        routed_graph, tuple(inputs.values()), input_names=list(inputs), output_names=output_names
    )


def _measure_parity(
    model: Model, path: Path, images: Sequence[np.ndarray], expert: str | None
) -> Parity:
    errors, agreements, predictor = [], [], model.predictor
    for image, forced_expert, labels, logits in _run_onnx_model(model, path, images, expert):
        pixels = image
        if predictor.width_selector and not expert:
            pixels = model.scale_image(Image.fromarray(image), forced_expert)
        weights = predictor.get_expert_weights(forced_expert) if forced_expert else None
        expected = resize_maps(predictor.compute_logits(pixels, weights), labels.shape)[0].numpy()
        errors.append(np.abs(logits - expected).max() / np.abs(expected).max())
        agreements.append((labels == expected.argmax(0)).mean())
    return Parity(float(np.max(errors)), float(np.mean(agreements)))


def _run_onnx_model(
    model: Model, path: Path, images: Sequence[np.ndarray], expert: str | None
) -> Iterator[tuple[np.ndarray, str | None, np.ndarray, np.ndarray]]:
    """Yield each image and its forced expert, with onnxruntime's labels and logits."""
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    can_force = len(session.get_inputs()) > 1
    for image in images:
        if expert:
            labels, logits = session.run(None, {"images": image[None]})
            yield image, expert, labels[0], logits[0]
        else:
            feed = {"image": image} | ({"expert": np.array(_NO_FORCED_EXPERT)} if can_force else {})
            labels, logits = session.run(["labels", "logits"], feed)
            yield image, None, labels, logits
    for index, name in enumerate(model.experts if can_force else ()):
        labels, logits, _ = session.run(None, {"image": images[0], "expert": np.array(index)})
        yield images[0], name, labels, logits
