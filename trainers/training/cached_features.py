"""The connection between `cache_features`, a frozen encoder and the training data."""

from dataclasses import replace

from ..data.dataset import TrainingData
from ..data.feature_cache import FeatureCache
from ..data.frames import Frames
from ..data.token_frames import TokenFrames
from ..models import Segmenter
from ..models.architectures.frozen import FrozenEncoder
from .config import TrainerConfig


def attach_feature_cache(
    config: TrainerConfig, data: TrainingData, network: Segmenter
) -> TrainingData:
    """With `cache_features`, cache the tokens of `network`, and return data that yields them."""
    encoder = network.encoder
    if not (config.cache_features and isinstance(encoder, FrozenEncoder)):
        return data
    frame_directory = next(iter(data.targets.values())).cache.directory
    assert frame_directory
    max_bytes = int(config.feature_cache_gib * 2**30)
    encoder.cache = FeatureCache(frame_directory / "features", max_bytes)

    def to_token_frames(frames: Frames) -> Frames:
        return TokenFrames.from_frames(
            frames, encoder=encoder, mirrored_count=config.mirrored_frames
        )

    targets = {name: to_token_frames(frames) for name, frames in data.targets.items()}
    labelled, held_out = (
        {name: split._replace(frames=to_token_frames(split.frames)) for name, split in part.items()}
        for part in (data.labelled, data.held_out)
    )
    source = data.source and to_token_frames(data.source)
    return replace(data, source=source, targets=targets, labelled=labelled, held_out=held_out)
