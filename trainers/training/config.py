"""The settings that determine what a trainer learns."""

import json
from functools import partial
from itertools import accumulate
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BeforeValidator,
    Field,
    NonNegativeInt,
    PositiveInt,
    SerializeAsAny,
    TypeAdapter,
    ValidationError,
    model_validator,
)

from ..core.errors import InputError
from ..core.hardware import DeviceName, Precision
from ..core.paths import Location
from ..core.registry import Choice
from ..core.settings import Fraction
from ..data.config import DataConfig
from ..methods import METHODS, SelfTraining
from ..model import Model
from ..models import MODELS
from ..retention import RETENTIONS
from .optimizer import OptimizerSettings

CropSize = Annotated[int, Field(ge=32, le=4096)]
ModelChoice = Annotated[SerializeAsAny[Choice], BeforeValidator(MODELS.parse_settings)]
MethodChoice = Annotated[SerializeAsAny[Choice], BeforeValidator(METHODS.parse_settings)]
RetentionChoice = Annotated[SerializeAsAny[Choice], BeforeValidator(RETENTIONS.parse_settings)]

# The section, key and disabled value of each setting that cannot run on cached tokens.
_PIXEL_SETTINGS = [
    ("method", "visibility_boost", False),
    ("method", "reference_refinement", False),
    ("method", "ignored_rows", (0, 0)),
    ("retention", "replay", False),
]


def _parse_crop(value: Any) -> Any:
    """Select the type from `value`; a union would report an invalid value once for each member."""
    crop_type = tuple[CropSize, CropSize] if isinstance(value, list | tuple) else CropSize
    return TypeAdapter(crop_type).validate_python(value)


def _parse_auto(value_type: Any, description: str, value: Any) -> Any:
    """Validate `value` as `auto` or `value_type`, with one error instead of one per alternative."""
    try:
        return value if value == "auto" else TypeAdapter(value_type).validate_python(value)
    except ValidationError as error:
        raise InputError(f"expected {description}, not {value!r}") from error


_parse_switch = partial(_parse_auto, bool, "auto, true or false")
_parse_weight = partial(_parse_auto, Fraction, "auto or a number from 0 to 1")
Switch = Annotated[bool | Literal["auto"], BeforeValidator(_parse_switch)]


class TrainerConfig(DataConfig):
    start: Location | None = None
    """A trained model to adapt, which replaces `model` and source training."""
    new_classes: tuple[str, ...] = ()
    """The `classes` that `start` lacks. `resolve_settings` derives this field."""
    guide: Location | None = None
    """A trained model whose labels of the target images train the student."""
    guide_model: ModelChoice | None = None
    """The network in the `guide` file. Required for a `module:Class`, since importing runs code."""
    source_free: bool = False
    """Adapt without source images. Always true without a `source`."""

    model: ModelChoice = MODELS.parse_settings("resnet18")
    method: MethodChoice = METHODS.parse_settings("squall")
    retention: RetentionChoice = RETENTIONS.parse_settings("squall")

    cache_features: bool = False
    """Freeze the encoder of `model`, cache each frame's tokens, and train a head on them."""
    mirrored_frames: NonNegativeInt = 0
    """With `cache_features`, the number of frames per split that are also cached mirrored."""
    feature_cache_gib: Annotated[float, Field(gt=0, le=2**20)] = 32
    """The size limit of the cached tokens on disk."""

    balanced_source: bool = False
    """Use rare-class sampling and the Dice loss in source training."""
    source_steps: NonNegativeInt = 1200
    steps: PositiveInt = 200
    seed: NonNegativeInt = 0
    crop: Annotated[int | tuple[int, int], BeforeValidator(_parse_crop)] = 128
    """The size of a square crop, or the height and width."""
    batch_size: Annotated[int, Field(ge=1, le=1024)] = 2
    source_batch_size: Annotated[int, Field(ge=1, le=1024)] = 4
    optimizer: OptimizerSettings = OptimizerSettings()
    source_optimizer: OptimizerSettings = OptimizerSettings()
    accumulated_batches: Annotated[int, Field(ge=1, le=1024)] = 1
    """The number of batches per optimizer step during adaptation."""
    recompute_activations: bool = False
    batch_norm: Literal["auto", "frozen", "batch"] = "auto"
    """The student's statistics during adaptation. `auto` is `frozen` for a trained network."""
    steer_sampling: bool = False
    """Use the class ranking instead of class frequency in rare-class sampling."""
    min_loss_weight: Annotated[float | Literal["auto"], BeforeValidator(_parse_weight)] = "auto"
    """The weight of the last ranked class in the losses. `auto` is 1 if `balances_classes`."""
    device: DeviceName = "auto"
    precision: Precision = "auto"
    compile: Switch = "auto"
    """`auto` compiles if the result matches eager mode and the speed-up outweighs the cost."""
    cuda_graphs: bool = True
    """Use CUDA graphs if the result matches eager mode and the graphs fit in memory."""
    batch_views: Switch = "auto"
    """Run the student's views in one pass. `auto` does on a single GPU with enough memory."""

    @property
    def needs_references(self) -> bool:
        return "reference" in METHODS.get_class(self.method.name).get_inputs(self.method)

    def read_initial_white_levels(self) -> tuple[int, ...]:
        return Model.load_card(self.start, self.model).white_levels if self.start else ()

    def read_learned_checksums(self) -> tuple[int, ...]:
        models = (self.start, self.model), (self.guide, self.guide_model)
        cards = [Model.load_card(uri, model) for uri, model in models if isinstance(uri, str)]
        return tuple(checksum for card in cards for checksum in card.labelled_checksums)

    @property
    def crop_size(self) -> tuple[int, int]:
        """The height and width of a training crop."""
        return (self.crop, self.crop) if isinstance(self.crop, int) else self.crop

    @property
    def stage_steps(self) -> tuple[int, ...]:
        """The step count of each stage: the maximum over the stage's targets."""
        steps = {target.name: target.steps or self.steps for target in self.targets}
        return tuple(max(steps[name] for name in stage) for stage in self.schedule)

    @property
    def stage_starts(self) -> tuple[int, ...]:
        """The first step of each stage, followed by the total step count."""
        return tuple(accumulate(self.stage_steps, initial=self.source_steps))

    @property
    def total_steps(self) -> int:
        return self.stage_starts[-1]

    @property
    def starts_untrained(self) -> bool:
        """Whether the first stage starts from a pretrained backbone, to learn from `guide`."""
        return not (self.source or self.start)

    @property
    def freezes_norms(self) -> bool:
        is_trained = bool(self.source_steps or self.start)
        return is_trained if self.batch_norm == "auto" else self.batch_norm == "frozen"

    @property
    def balances_classes(self) -> bool:
        """Whether the losses or the logit offsets already correct for class imbalance."""
        corrections = (getattr(self.method, key, 0) for key in ("dice", "logit_adjustment"))
        return self.balanced_source or any(corrections)

    @property
    def uses_class_mix(self) -> bool:
        """Whether adaptation uses ClassMix, without which a class ranking has no effect."""
        return METHODS.get_class(self.method.name).mixes and not self.source_free

    @model_validator(mode="before")
    @classmethod
    def _derive_from_start(cls, values: Any) -> Any:
        """Skip source training without a source, and after a `start` that has every class."""
        if not isinstance(values, dict):
            return values
        new_classes = values.get("new_classes")
        if values.get("source"):
            needs_training = new_classes or not values.get("start")
            return values if needs_training else values | {"source_steps": 0}
        if new_classes and isinstance(new_classes, list | tuple):
            raise InputError(
                f"classes: the `start` model lacks {', '.join(map(str, new_classes))}; "
                "new classes require a labelled `source`"
            )
        return values | {"source_steps": 0, "source_free": True}

    @model_validator(mode="after")
    def _validate_source(self) -> Self:
        if self.starts_untrained and not self.guide:
            raise InputError("source: is required, unless `start` or `guide` gives a trained model")
        if self.start and MODELS.get_class(self.model.name).is_inference_only:
            raise InputError(f"start: a '{self.model.name}' cannot be trained; use it as `guide`")
        if self.source_free and "source" in METHODS.get_class(self.method.name).inputs:
            raise InputError(f"method '{self.method.name}' cannot adapt without source images")
        if self.guide and not issubclass(METHODS.get_class(self.method.name), SelfTraining):
            raise InputError(f"guide: method '{self.method.name}' uses no pseudo-labels")
        if self.labelled_targets and not METHODS.get_class(self.method.name).uses_labelled_frames:
            raise InputError(
                f"method '{self.method.name}' cannot train on a target's `labelled` frames; "
                "use a self-training method, such as `squall`"
            )
        return self

    @model_validator(mode="after")
    def _validate_cached_features(self) -> Self:
        if not self.cache_features:
            return self
        if self.start and self.model.name != "frozen":
            raise InputError("cache_features: the `start` model was not trained on cached features")
        if hasattr(self.method, "adversarial_weight"):
            raise InputError(
                f"cache_features: the discriminators of {self.method.name} need pixels"
            )
        for section, key, disabled in _PIXEL_SETTINGS:
            if getattr(getattr(self, section), key, disabled) != disabled:
                raise InputError(
                    f"cache_features: {section}.{key} needs pixels; "
                    f"set it to {json.dumps(disabled)}, or choose another {section}"
                )
        return self
