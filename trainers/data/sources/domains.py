"""The config sections that describe a split and a domain."""

import unicodedata
from collections.abc import Callable
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BeforeValidator,
    Field,
    PositiveFloat,
    PositiveInt,
    TypeAdapter,
    model_validator,
)

from ...core.errors import InputError, make_unknown_name_error
from ...core.settings import Settings
from .layouts import LAYOUTS

WeatherName = Literal["night", "rain", "fog", "snow"]
ImageWidth = Annotated[int, Field(ge=16, le=8000)]
Strings = Annotated[
    tuple[str, ...],
    BeforeValidator(lambda value: value if isinstance(value, list | tuple) else [value]),
]
"""A tuple of strings, for which a config may give a single string."""


def _parse_paths(value: Any) -> Any:
    """Select the type from `value`; a union would report an invalid value once for each member."""
    if isinstance(value, list | tuple) and not value:
        raise InputError("the list is empty")
    path_type = tuple[Path, ...] if isinstance(value, list | tuple) else Path
    return TypeAdapter(path_type).validate_python(value)


Paths = Annotated[Path | tuple[Path, ...], BeforeValidator(_parse_paths)]
Role = Literal["labelled", "scored", "unlabelled", "paired"]
"""The use of a split. `labelled` scales labels with the image, `scored` keeps their size, and
`unlabelled` never opens them. `paired` is `unlabelled` with a clear-weather reference image."""


class Split(Settings):
    """Directories of images or videos, a public data set, or a number of generated scenes."""

    images: Paths | None = None
    labels: Paths | None = None
    """With a list of `images`, a list of the same length."""
    boxes: Path | None = None
    """Ground truth instead of `labels`: Pascal VOC, YOLO, COCO or LabelMe boxes."""
    label_map: str | dict[str, str | None] | None = None
    label_suffix: str | None = None
    """The stem suffix of an image's label, if several files are named after the image."""
    references: Path | None = None
    """Clear-weather images of the same locations, for `refign`."""
    dataset: str | None = None
    root: Path | None = None
    split: str | None = None
    condition: str | None = None
    scenes: Annotated[int, Field(ge=1, le=1_000_000)] | None = None
    include: Strings = ()
    """Glob patterns. If given, only images whose relative path matches one are used."""
    image_list: Path | None = None
    """A text file with one relative path per line. If given, only these images are used."""
    frames_per_second: PositiveFloat = 2
    """The rate at which videos are sampled."""
    offset: Annotated[int, Field(ge=0)] = 0
    """The number of leading frames to skip, in name order."""
    every: PositiveInt = 1
    """The stride between the frames that are used, after `offset`."""

    @property
    def has_frames(self) -> bool:
        return bool(self.images or self.scenes or self.split)

    @property
    def has_labels(self) -> bool:
        return bool(self.labels or self.scenes or self.split)

    def list_parts(self) -> list[Self]:
        """Return one split for each item of a list of `images`, or else this split."""
        if not isinstance(self.images, tuple):
            return [self]
        labels = self.labels if isinstance(self.labels, tuple) else [None] * len(self.images)
        pairs = zip(self.images, labels, strict=True)
        return [self.model_copy(update={"images": path, "labels": label}) for path, label in pairs]

    def make_name_filter(self) -> Callable[[str], bool]:
        """Return a predicate that tests an image name against `include` and `image_list`."""
        names = self.read_image_list() if self.image_list else None
        patterns = self.include or ["*"]
        return lambda name: (
            (names is None or name in names) and any(fnmatchcase(name, glob) for glob in patterns)
        )

    def read_image_list(self) -> set[str]:
        assert self.image_list
        try:
            text = self.image_list.read_text("utf-8-sig", "surrogateescape")
        except OSError as error:
            raise InputError(f"{self.image_list}: {error.strerror}") from error
        lines = unicodedata.normalize("NFC", text).split("\n")
        return {line.rstrip() for line in lines} - {""}

    def subsample_frames[T](self, frames: list[T]) -> list[T]:
        if not (selected := frames[self.offset :: self.every]):
            directory = self.images or self.root
            raise InputError(f"{directory}: `include` and offset {self.offset} leave no image")
        return selected

    @model_validator(mode="after")
    def _validate_data_source(self) -> Self:
        data_sources = self.scenes, self.dataset, self.images or self.labels or self.references
        if sum(map(bool, data_sources)) > 1:
            raise InputError("give one of `images`, `dataset` and `scenes`, not several")
        if (self.labels or self.boxes or self.references) and not self.images:
            raise InputError("`labels`, `boxes` and `references` need `images`")
        if self.boxes and self.labels:
            raise InputError("give `labels` or `boxes`, not both")
        if isinstance(self.images, tuple) or isinstance(self.labels, tuple):
            self._validate_lists()
        if self.dataset:
            self._validate_dataset(self.dataset)
        elif self.root or self.split or self.condition:
            raise InputError("`root`, `split` and `condition` need `dataset`")
        return self

    def _validate_lists(self) -> None:
        lengths = [len(x) if isinstance(x, tuple) else 0 for x in (self.images, self.labels)]
        if self.labels and lengths[0] != lengths[1]:
            raise InputError(
                "`images` and `labels` must be lists of the same length, or both paths"
            )
        if isinstance(self.images, tuple) and len(set(self.images)) < len(self.images):
            raise InputError("`images` lists a path twice")
        for key in ("boxes", "references", "image_list"):
            if getattr(self, key):
                raise InputError(f"`{key}` requires one path as `images`, not a list")

    def _validate_dataset(self, dataset: str) -> None:
        if dataset not in LAYOUTS:
            raise make_unknown_name_error("data set", dataset, LAYOUTS)
        layout = LAYOUTS[dataset]
        if self.label_map:
            raise InputError(f"{dataset} has a fixed label encoding; `label_map` is for `labels`")
        if not self.root:
            advice = f"give `root`, or --set roots.{dataset}=DIR"
            raise InputError(f"{dataset} needs a directory: {advice}")
        if self.split and self.split not in layout.splits:
            raise make_unknown_name_error("split", self.split, layout.splits)
        if self.condition and not layout.conditions:
            raise InputError(f"{dataset} has no conditions")
        if self.condition and self.condition not in layout.conditions:
            raise make_unknown_name_error("condition", self.condition, layout.conditions)


class Domain(Split):
    """Training frames, and optionally labelled frames to score on."""

    val: Split | None = None
    weather: WeatherName | None = None
    """The weather that is rendered onto every frame, including those of `val`."""
    image_width: ImageWidth | None = None
    """Overrides the config's `image_width`."""

    @model_validator(mode="before")
    @classmethod
    def _apply_split_defaults(cls, values: Any) -> Any:
        """Apply the data set's default splits, and complete `val` and `labelled`."""
        if not isinstance(values, dict):
            return values
        if layout := LAYOUTS.get(str(values.get("dataset"))):
            values = {"split": layout.training_split} | values
            if layout.scored_split and values.get("condition") not in ("day", "twilight"):
                values = {"val": {}} | values
        keys = [key for key in ("val", "labelled") if isinstance(values.get(key), dict)]
        return values | {key: _inherit_domain_keys(values, key) for key in keys}

    @model_validator(mode="after")
    def _validate_val(self) -> Self:
        _validate_ground_truth("val", self.val)
        return self


def _inherit_domain_keys(domain: dict[str, Any], key: str) -> dict[str, Any]:
    """Return the split `domain[key]` with the keys of `domain` that it omits."""
    split = domain[key]
    is_same_type = split.get("boxes" if domain.get("boxes") else "labels")
    inherited = ["label_map", "label_suffix"] if is_same_type else []
    if not split.keys() & {"images", "scenes", "dataset"}:
        inherited += ["dataset", "root", "condition"]
    split = {name: domain[name] for name in inherited if name in domain} | split
    if layout := LAYOUTS.get(str(split.get("dataset"))):
        scored_split = layout.scored_split if key == "val" else None
        split = {"split": scored_split or layout.training_split} | split
    return split


def _validate_ground_truth(key: str, split: Split | None) -> None:
    if split and not (split.has_labels or split.boxes):
        raise InputError(f"`{key}` needs `images` and `labels`, or `images` and `boxes`")


class Source(Domain):
    @model_validator(mode="after")
    def _validate_labelled(self) -> Self:
        if not self.has_labels:
            raise InputError("the source needs `images` and `labels`")
        return self


class Target(Domain):
    """A target domain. Its own `labels` are never opened; only those of `labelled` train."""

    name: Annotated[str, Field(min_length=1)]
    labelled: Split | None = None
    """Fully or partly labelled frames of this domain, to train on."""
    steps: PositiveInt | None = None
    """Overrides the config's `steps`."""

    @model_validator(mode="after")
    def _validate_splits(self) -> Self:
        _validate_ground_truth("labelled", self.labelled)
        if self.labelled and not self.has_frames:
            raise InputError(
                f"target '{self.name}' needs `images` beside `labelled`; they may be the same"
            )
        if not (self.has_frames or self.val):
            raise InputError(f"target '{self.name}' needs `images` to train on, or `val` to score")
        return self
