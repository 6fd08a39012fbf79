"""Lazy loading of the guide model for a method or a reward."""

from contextlib import suppress

from ..core.errors import ClassNotAllowedError, InputError
from ..core.seeding import seed_torch_rng
from ..distributed.shards import use_shards
from ..methods.parts.guide import Guide, GuideModel
from ..model import Model
from .config import TrainerConfig
from .networks import compute_weights_digest


def open_configured_guide(config: TrainerConfig) -> Guide | None:
    if not config.guide:
        return None
    if not isinstance(config.guide, str):
        raise InputError("guide: only `train` and `sweep` train one; name a trained model")
    return open_guide(config.guide, config)


def open_guide(location: str, config: TrainerConfig) -> Guide:
    """Return a lazily loaded guide. Only `guide_model` or `model` can allow a custom class."""

    def load_model() -> GuideModel:
        # Initialising a network would otherwise advance the RNG of the step's dropout.
        # Only the ranks that miss the label cache load the guide, so no collective may run.
        with seed_torch_rng("guide"), use_shards(False):
            model = _load_guide_model(location, config)
        model.validate_classes(config.class_set)
        return GuideModel(model.predictor, model.image_width, model.white_levels)

    return Guide(compute_weights_digest(location), load_model)


def _load_guide_model(location: str, config: TrainerConfig) -> Model:
    # `guide` and `reward.guide` may use different custom classes.
    if config.guide_model:
        with suppress(ClassNotAllowedError):
            return Model.load(location, config.device, config.precision, config.guide_model)
    return Model.load(location, config.device, config.precision, config.model)
