"""The config fields that select the frames of a run."""

from collections import Counter
from typing import Annotated, Literal, NamedTuple, Self

from pydantic import Field, NonNegativeInt, field_validator, model_validator

from ..core.errors import InputError, make_unknown_name_error
from ..core.settings import Settings
from .classes import CLASS_SETS, ClassSet, get_class_set
from .sources.domains import Domain, ImageWidth, Role, Source, Split, Strings, Target
from .split_id import SplitId

DEFAULT_HOLDOUT = 0.3
"""The `labelled_holdout` of a run whose reward or search objective requires held-out frames."""


class SplitSpec(NamedTuple):
    domain: Domain
    split: Split
    role: Role
    key_path: str
    """The dotted config key of `split`, such as `targets.0.val`."""


class DataConfig(Settings):
    classes: str | tuple[str, ...]
    source: Source | None = None
    targets: Annotated[tuple[Target, ...], Field(min_length=1)]
    stages: tuple[Annotated[Strings, Field(min_length=1)], ...] | None = None
    """The target names of each stage. The default is one stage per target."""
    control: Literal["none", "no-target", "all-labels"] = "none"
    """Train on the source's images instead of each target's, or on each target's own `labels`."""
    score_on: Literal["all", "dev", "test"] = "all"
    """`dev` and `test` are the first and second half of each `val`, in name order."""
    image_width: ImageWidth | None = None
    labelled_holdout: Annotated[float, Field(gt=0, le=1)] | None = None
    """The fraction of each target's `labelled` frames that is scored instead of trained on."""
    labelled_folds: Annotated[int, Field(ge=2, le=100)] | None = None
    """The number of folds for cross-validation on the `labelled` frames."""
    labelled_fold: NonNegativeInt | None = None
    """The index of the fold that this run scores instead of training on it."""

    @property
    def class_set(self) -> ClassSet:
        return get_class_set(self.classes)

    @property
    def schedule(self) -> tuple[tuple[str, ...], ...]:
        """The value of `stages`, or its default."""
        if self.stages is not None:
            return self.stages
        return tuple((target.name,) for target in self.targets if target.has_frames)

    @property
    def trained_targets(self) -> list[str]:
        return [name for stage in self.schedule for name in stage]

    @property
    def labelled_targets(self) -> list[str]:
        """The trained targets that have `labelled` frames."""
        names = {target.name for target in self.targets if self._get_labelled_split(target)}
        return [name for name in self.trained_targets if name in names]

    @property
    def holdout_fraction(self) -> float | None:
        return self.labelled_holdout

    @property
    def needs_references(self) -> bool:
        """Whether each target frame requires a clear-weather image of the same location."""
        return False

    def read_initial_white_levels(self) -> tuple[int, ...]:
        """Return the white levels of the model that training starts from."""
        return ()

    def read_learned_checksums(self) -> tuple[int, ...]:
        """Return the checksums of the `labelled` frames that this run's input models trained on."""
        return ()

    def list_splits(self) -> dict[SplitId, SplitSpec]:
        """List the splits that a run reads: source, its `val`, targets, their `val`s."""
        splits = {}
        if source := self.source:
            splits[SplitId()] = SplitSpec(source, source, "labelled", "source")
            if source.val:
                splits[SplitId(is_val=True)] = SplitSpec(source, source.val, "scored", "source.val")
        role: Role = "paired" if self.needs_references else "unlabelled"
        targets = {f"targets.{index}": target for index, target in enumerate(self.targets)}
        for key_path, target in targets.items():
            if target.name in self.trained_targets:
                spec = SplitSpec(target, target, role, key_path)
                if self.control == "no-target":
                    spec = splits[SplitId()]._replace(role=role)
                splits[SplitId(target.name)] = spec
                if labelled := self._get_labelled_split(target):
                    suffix = "" if labelled is target else ".labelled"
                    spec = SplitSpec(target, labelled, "labelled", key_path + suffix)
                    splits[SplitId(target.name, is_labelled=True)] = spec
        return splits | {
            SplitId(target.name, True): SplitSpec(target, target.val, "scored", f"{key_path}.val")
            for key_path, target in targets.items()
            if target.val
        }

    def _get_labelled_split(self, target: Target) -> Split | None:
        return {"none": target.labelled, "no-target": None, "all-labels": target}[self.control]

    @field_validator("classes")
    @classmethod
    def _validate_classes(cls, classes: str | tuple[str, ...]) -> str | tuple[str, ...]:
        get_class_set(classes)
        return classes

    @model_validator(mode="after")
    def _validate_schedule(self) -> Self:
        targets = {target.name: target for target in self.targets}
        for key, names in (
            ("targets", [target.name for target in self.targets]),
            ("stages", self.trained_targets),
        ):
            for name, count in Counter(names).items():
                if count > 1:
                    raise InputError(f"{key}: '{name}' appears {count} times")
        for name in self.trained_targets:
            if name not in targets:
                raise InputError(f"stages: {make_unknown_name_error('target', name, targets)}")
            if not targets[name].has_frames:
                raise InputError(f"stages: target '{name}' has no `images` to train on")
        if not self.schedule:
            raise InputError("no target has `images` to train on")
        return self

    @model_validator(mode="after")
    def _validate_control(self) -> Self:
        if self.control == "no-target" and not self.source:
            raise InputError("control: `no-target` needs a `source`")
        for target in self.targets if self.control == "all-labels" else ():
            if target.name in self.trained_targets and not target.has_labels:
                raise InputError(
                    f"control: `all-labels` needs `labels` for the images of target '{target.name}'"
                )
        return self

    @model_validator(mode="after")
    def _validate_partition(self) -> Self:
        for key in ("labelled_holdout", "labelled_folds"):
            if getattr(self, key) and not self.labelled_targets and self.control == "none":
                raise InputError(f"{key}: no trained target has `labelled` frames")
        if self.labelled_fold is not None and self.labelled_fold >= (self.labelled_folds or 0):
            raise InputError("labelled_fold: must be less than `labelled_folds`")
        return self

    @model_validator(mode="after")
    def _validate_scene_classes(self) -> Self:
        domains = [domain for domain in (self.source, *self.targets) if domain]
        labelled_splits = [self.source, *(domain.val for domain in domains)]
        labelled_splits += [target.labelled for target in self.targets]
        names = {*CLASS_SETS["scenes"].names}
        is_subset = self.class_set.names[0] == "background" and names >= {*self.class_set.names[1:]}
        has_scenes = any(split and split.scenes for split in labelled_splits)
        if has_scenes and not (self.classes == "scenes" or is_subset):
            raise InputError(
                "labelled generated scenes require `classes: scenes`, or a list of `background` "
                f"followed by any of {', '.join(sorted(names))}"
            )
        return self
