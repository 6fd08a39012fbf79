"""The witness: a small classifier on frozen features whose predictions replace target labels."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import safetensors.torch
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn
from torch.nn import functional as F

from ...trainers.core.fetch import fetch_input
from ...trainers.core.seeding import seed_torch_rng
from ...trainers.core.settings import compute_digest
from ...trainers.data.batches import to_device
from ...trainers.data.classes import ClassSet
from ...trainers.data.frames import Frames, select_evenly_spaced
from ...trainers.inference.evaluation import compute_confusion_matrix
from ...trainers.inference.predictor import Predictor
from .features import FeatureExtractor, FeatureType
from .record import PREVIEW_DIRECTORY

WITNESS_FILE = f"{PREVIEW_DIRECTORY}/witness.safetensors"
_SOURCE_FRAMES, _VALIDATION_FRAMES = 64, 8
_MAJOR_CLASS_FRACTION, _MIN_MAJOR_CLASS_RECALL = 0.1, 0.1
_HIDDEN_DIM, _BATCH_SIZE, _MAX_STEPS, _MAX_EPOCHS = 128, 256, 300, 4
_LEARNING_RATES: dict[FeatureType, float] = {"DINOv2": 3e-3, "filter-bank": 2e-2}
_BALANCE_EXPONENT, _MIN_CLASS_TOKENS = 0.4, 20
_SAMPLES_PER_TOKEN_EDGE = 4


@dataclass(frozen=True)
class Witness:
    feature_type: FeatureType
    classifier: nn.Module

    @classmethod
    def from_labels(
        cls,
        feature_type: FeatureType,
        features: Sequence[Tensor],
        labels: Iterable[Tensor],
        class_count: int,
    ) -> Self:
        """Fit a witness to the (H, W) `labels` of frames with (h, w, D) `features`."""
        inputs = torch.cat([feature_map.flatten(0, 1) for feature_map in features])
        pairs = zip(labels, features, strict=True)
        targets = torch.cat([_pool_labels(y, x.shape[:2], class_count) for y, x in pairs])
        weights = targets @ targets.sum(0).clamp_min(_MIN_CLASS_TOKENS) ** -_BALANCE_EXPONENT
        step_count = min(_MAX_STEPS, 1 + _MAX_EPOCHS * len(inputs) // _BATCH_SIZE)
        with seed_torch_rng("witness"):
            classifier = _build_classifier(inputs.shape[1], class_count).to(inputs.device)
            samples = (weights.cpu() + 1e-12).multinomial(step_count * _BATCH_SIZE, True)
        optimizer = torch.optim.AdamW(classifier.parameters(), _LEARNING_RATES[feature_type])
        scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, step_count)
        for batch in samples.to(inputs.device).split(_BATCH_SIZE):
            optimizer.zero_grad()
            F.cross_entropy(classifier(inputs[batch]), targets[batch]).backward()
            optimizer.step()
            scheduler.step()
        return cls(feature_type, classifier)

    @torch.no_grad()
    def compute_logits(self, features: Tensor) -> Tensor:
        """Return (1, C, h, w) logits for (h, w, D) `features`."""
        return self.classifier(features).permute(2, 0, 1)[None]

    def to_bytes(self, classes: ClassSet) -> bytes:
        tensors = {name: tensor.cpu() for name, tensor in self.classifier.state_dict().items()}
        return safetensors.torch.save(tensors, {_get_class_key(classes): self.feature_type})


def fit_source_witness(
    extractor: FeatureExtractor, source: Frames, unadapted: Predictor
) -> Witness | None:
    """Fit a witness to the labels of `source`, unless they contradict the `unadapted` model.

    A witness fitted to permuted labels would favour the model that those labels have damaged.
    """
    class_count = len(source.classes)

    def load_labels(index: int) -> Tensor:
        labels = source[index].label
        assert labels is not None
        return to_device(labels, extractor.device)

    confusion = torch.zeros(class_count, class_count, device=extractor.device)
    for index in select_evenly_spaced(source, _VALIDATION_FRAMES):
        labels = load_labels(index)
        predictions = unadapted.predict_labels(source[index].image, labels.shape)
        confusion += compute_confusion_matrix(labels, predictions, class_count)
    is_major = confusion.sum(1) > _MAJOR_CLASS_FRACTION * confusion.sum()
    if (confusion.diagonal() < _MIN_MAJOR_CLASS_RECALL * confusion.sum(1))[is_major].any():
        return None
    indices = select_evenly_spaced(source, _SOURCE_FRAMES).tolist()
    features = extractor.extract_features(extractor.best_type, source, indices)
    return Witness.from_labels(
        extractor.best_type, features, map(load_labels, indices), class_count
    )


def load_witness(extractor: FeatureExtractor, model_uri: str, classes: ClassSet) -> Witness | None:
    """Load the witness of the run that contains `model_uri`, if it is usable for `classes`."""
    path = Path(model_uri).expanduser()
    path = (path if path.is_dir() else path.parent) / WITNESS_FILE
    fetch_input(path)
    with suppress(OSError, SafetensorError), safe_open(path, "pt") as file:
        feature_type = (file.metadata() or {}).get(_get_class_key(classes))
        if feature_type == "filter-bank" or feature_type == extractor.best_type:
            tensors = safetensors.torch.load_file(path, str(extractor.device))
            with torch.device("meta"):
                classifier = _build_classifier(tensors["0.weight"].shape[1], len(classes))
            classifier.load_state_dict(tensors, assign=True)
            return Witness(feature_type, classifier)
    return None


def _get_class_key(classes: ClassSet) -> str:
    return compute_digest(*classes.names)


def _build_classifier(feature_dim: int, class_count: int) -> nn.Module:
    return nn.Sequential(
        nn.Linear(feature_dim, _HIDDEN_DIM), nn.ReLU(), nn.Linear(_HIDDEN_DIM, class_count)
    )


def _pool_labels(labels: Tensor, grid_size: Sequence[int], class_count: int) -> Tensor:
    """Return the (h * w, C) class fractions of each token. Ignored pixels count for no class."""
    size = [_SAMPLES_PER_TOKEN_EDGE * length for length in grid_size]
    sampled = F.interpolate(labels[None, None].float(), size, mode="nearest-exact")[0]
    one_hot = sampled == torch.arange(class_count, device=labels.device)[:, None, None]
    return F.avg_pool2d(one_hot.float(), _SAMPLES_PER_TOKEN_EDGE).flatten(1).T
