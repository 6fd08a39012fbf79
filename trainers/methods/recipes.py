"""The settings of self-training. A recipe is a set of defaults, and `a+b` merges two recipes."""

from collections.abc import Callable
from typing import Annotated, Any, Literal

from pydantic import Field, model_serializer, model_validator

from ..core.errors import InputError, make_unknown_name_error
from ..core.paths import Location
from ..core.settings import Fraction
from ..data.class_sampling import RECIPE_TEMPERATURE
from .parts.cross_entropy import LossWeight
from .parts.ema_teacher import TeacherSettings


class SelfTrainingSettings(TeacherSettings):
    """One field for each component, followed by its parameters. The defaults are DACS."""

    jitter: Fraction = 0.2
    """The strength of the colour jitter on the student's views."""
    logit_adjustment: Annotated[float, Field(ge=0, le=100)] = 0.0
    """τ in the prediction offsets −τ·log(source class frequency). Training is unaffected."""
    rare_class_temperature: Annotated[float, Field(ge=1e-9)] | None = None
    """The temperature of rare-class sampling. `null` samples source images uniformly."""

    feature_distance: LossWeight = 0.0
    """The weight of the distance to the pretrained encoder's features."""
    thing_classes: tuple[str, ...] | None = None
    """The classes that the feature distance covers. Default: signs, lights, people, vehicles."""

    masking: bool = False
    """Whether to add MIC's masked view."""
    mask_ratio: Fraction = 0.7
    mask_grid: Annotated[int, Field(ge=1, le=1024)] = 16
    """The number of patches along each axis of the crop."""
    masked: Literal["target", "source-and-target"] = "target"
    """`source-and-target` masks half a batch of each domain, without colour jitter."""

    reference_refinement: bool = False
    """Whether to refine pseudo-labels with clear-weather reference images, as Refign does."""
    aligner: Literal["none", "raft"] = "none"
    aligner_weights: Location | None = None
    """A weights file for torchvision's `raft_large`. By default torchvision downloads one."""
    reference_share: Fraction = 0.5
    """The fraction of steps that train on the reference crops instead of the target crops."""
    static_classes: tuple[str, ...] | None = None
    """Large immobile classes. Default: ground, buildings, vegetation and sky."""

    visibility_boost: bool = False
    """Whether to use VBLC's visibility boost and unit-length logits."""
    dice: LossWeight = 0.0
    """The weight of the Dice loss, which is added to the cross-entropy of every view."""
    target_view: bool = False
    """Whether to add the unmixed target crops as a view."""
    rounds: Annotated[int, Field(ge=0, le=10_000)] = 0
    """The number of teacher snapshots per stage. With 0, the EMA teacher labels each crop."""
    source_free_mode: Literal["self-training", "recalibration"] = "self-training"
    """With `recalibration`, a source-free stage without a guide changes only BatchNorm."""

    @model_validator(mode="before")
    @classmethod
    def _apply_recipe(cls, values: Any) -> Any:
        """Fill in the recipe's defaults, and reject the keys of components that it lacks."""
        if not isinstance(values, dict) or not (recipe := merge_recipes(str(values.get("name")))):
            return values
        for key in values:
            if key not in recipe:
                raise make_unknown_name_error("key", key, recipe)
        return recipe | values

    @model_serializer(mode="wrap")
    def _serialize_recipe_keys(self, serialize: Callable[[Any], dict[str, Any]]) -> Any:
        """Dump only the keys that `_apply_recipe` accepts."""
        values = serialize(self)
        keys = merge_recipes(self.name) or values
        return {key: value for key, value in values.items() if key in keys}


def _get_field_defaults(*keys: str) -> dict[str, Any]:
    return {key: SelfTrainingSettings.model_fields[key].default for key in keys}


_DACS = _get_field_defaults(
    "teacher_decay", "confidence_threshold", "ignored_rows", "jitter", "logit_adjustment"
)
_DAFORMER = _DACS | {
    "teacher_decay": 0.999,
    "rare_class_temperature": RECIPE_TEMPERATURE,
    "feature_distance": 0.005,
    "thing_classes": None,
}
RECIPES: dict[str, dict[str, Any]] = {
    "squall": {
        **_DAFORMER,
        "teacher_decay": 0.99,
        "logit_adjustment": 0.4,
        "feature_distance": 0.0,
        "dice": 1.0,
        "target_view": True,
        "rounds": 0,
        "source_free_mode": "recalibration",
    },
    "dacs": _DACS,  # Tranheden et al., 2021
    "daformer": _DAFORMER,  # Hoyer et al., 2022
    "mic": {  # Hoyer et al., 2023
        **_DAFORMER,
        "masking": True,
        **_get_field_defaults("mask_ratio", "mask_grid", "masked"),
    },
    "refign": {  # Brüggemann et al., 2023
        **_DAFORMER,
        "reference_refinement": True,
        **_get_field_defaults("aligner", "aligner_weights", "reference_share", "static_classes"),
    },
    "vblc": {**_DAFORMER, "visibility_boost": True},  # Li et al., 2023
}
"""The keys that each recipe accepts, with their defaults."""


def merge_recipes(name: str) -> dict[str, Any] | None:
    """Return the defaults of the recipe `name`, or `None` if `name` is another method.

    `a+b` has the keys of both recipes. For a key that both have, the default of `a` applies.
    """
    if name not in RECIPES and "+" not in name:
        return None
    defaults: dict[str, Any] = {"name": name}
    for recipe_name in map(str.strip, name.split("+")):
        if recipe_name not in RECIPES:
            raise InputError(
                f"method '{name}': '{recipe_name}' is not a self-training recipe; "
                f"only {', '.join(RECIPES)} can be combined"
            )
        defaults = RECIPES[recipe_name] | defaults
    return defaults
