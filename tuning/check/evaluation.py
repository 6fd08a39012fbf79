"""The estimated cost of a run's scoring and of its verdict."""

import tempfile
from dataclasses import replace
from functools import partial
from pathlib import Path

from ...trainers.core.outputs import OutputDirectory
from ...trainers.data.cache import ArrayCache
from ...trainers.data.dataset import ScoringData, TrainingData
from ...trainers.data.frames import Frames, select_evenly_spaced
from ...trainers.inference.label_free import predict_views
from ...trainers.inference.predictor import Predictor
from ...trainers.model import Model
from ..verdict.comparison import compare_models
from ..verdict.features import FeatureExtractor
from .timing import measure_seconds

_VERDICT_FRAMES, _WITNESS_FRAMES = 32, 64
# Per target, the verdict's previews and the label-free score cost about this many `predict_views`.
_EXTRA_VIEW_PAIRS = 16
# The previews have three rows. At this width, the network's passes take little time.
_SAMPLE_FRAMES, _SAMPLE_WIDTH = 3, 96


def estimate_scoring_seconds(predictor: Predictor, scoring: ScoringData) -> float:
    """Return the time of one row of the score matrix, with one preview frame for each split."""
    splits = [frames for frames in (scoring.source, *scoring.targets.values()) if frames]
    seconds = sum(
        (len(frames) + 1) * measure_seconds(partial(_predict_first_frame, predictor, frames))
        for frames in splits
    )
    if len(predictor.expert_names) == 1:
        return seconds
    # A network is built for each expert that a split's frames are routed to.
    build_count = sum(min(len(frames) + 1, len(splits)) for frames in splits)
    return seconds + build_count * measure_seconds(lambda: predictor.build_expert_network(0))


def estimate_verdict(model: Model, training: TrainingData) -> tuple[float, int]:
    """Return the seconds and the disk space of the verdict, extrapolated from the first target."""
    targets = list(training.targets.values())
    frames, extractor = replace(targets[0], cache=ArrayCache()), FeatureExtractor(model.network)
    image = frames[0].image
    view_seconds = measure_seconds(lambda: predict_views(model.predictor, image).labels.cpu())
    feature_seconds = measure_seconds(
        lambda: extractor.extract_features(extractor.best_type, frames, [0])[0].cpu()
    )
    fixed_seconds, byte_count = _measure_small_verdict(model, frames)
    frame_count = sum(min(len(target), _VERDICT_FRAMES) for target in targets)
    # Both models predict each frame. Without a source, they also label it for the witnesses.
    view_count = frame_count * (2 if training.source else 4) + _EXTRA_VIEW_PAIRS * len(targets)
    feature_count = frame_count + min(len(training.source or ()), _WITNESS_FRAMES)
    seconds = view_count * view_seconds + feature_count * feature_seconds
    return seconds + len(targets) * fixed_seconds, len(targets) * byte_count


def _measure_small_verdict(model: Model, frames: Frames) -> tuple[float, int]:
    """Measure the part of one target's verdict that is independent of the network and the data."""
    entries = [frames.entries[index] for index in select_evenly_spaced(frames, _SAMPLE_FRAMES)]
    sample = replace(frames, entries=entries, width=_SAMPLE_WIDTH)
    with tempfile.TemporaryDirectory() as name:
        output = OutputDirectory(Path(name))
        compare = partial(compare_models, model.predictor, model, {"sample": sample}, output)
        seconds = measure_seconds(compare, warm_up=False)
        return seconds, sum(path.stat().st_size for path in Path(name).rglob("*"))


def _predict_first_frame(predictor: Predictor, frames: Frames) -> None:
    image, label, _ = frames[0]
    predictor.predict_labels(image, (image if label is None else label).shape[:2]).cpu()
