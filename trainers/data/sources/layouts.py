"""The directory layouts of the public data sets, as downloaded."""

from dataclasses import dataclass, field, replace
from typing import NamedTuple

from .labels import CITYSCAPES_IDS, SYNTHIA_IDS, TRAIN_IDS, LabelEncoding


class FilePattern(NamedTuple):
    directory: str
    """A path template relative to the root, with the fields `{split}` and `{condition}`."""
    suffix: str = ""
    """The text between the frame name and the file extension."""
    encoding: LabelEncoding = TRAIN_IDS


@dataclass(frozen=True)
class Layout:
    """The files of one data set. The patterns in `images` and `labels` are tried in order."""

    directory_names: tuple[str, ...]
    images: tuple[FilePattern, ...]
    labels: tuple[FilePattern, ...]
    splits: tuple[str, ...] = ("train", "val", "test")
    labelled_splits: tuple[str, ...] = ("train", "val")
    training_split: str | None = "train"
    scored_split: str | None = "val"
    conditions: tuple[str, ...] = ()
    default_conditions: tuple[str, ...] = ("",)
    split_directories: dict[str, str] = field(default_factory=dict)
    """The directory names that differ from their split's name."""
    split_list: str | None = None
    """The path template of a text file that lists a split's images, if no directory does."""
    references: FilePattern | None = None
    reference_pairs: str | None = None
    """The directory template of CSV files that pair frames with references, if names do not."""
    recordings: dict[str, tuple[str, ...]] = field(default_factory=dict)
    """Each condition's recording numbers, for a directory that mixes the conditions."""


def _make_label_patterns(directory: str, suffix: str) -> tuple[FilePattern, ...]:
    label_ids = FilePattern(directory, f"{suffix}_labelIds", CITYSCAPES_IDS)
    return label_ids, FilePattern(directory, f"{suffix}_labelTrainIds")


_ACDC_RECORDINGS = {
    "night": ("0351", "0355", "0356", "0364", "0376", "0397", "0594"),
    "rain": ("0400", "0402", "0571", "0572", "0573"),
    "fog": ("0475", "0476", "0477", "0478", "0479", "0480"),
    "snow": ("0122", "0176", "0494", "0496", "0604", "0605", "0606", "0607"),
}

LAYOUTS = {
    "cityscapes": Layout(
        ("cityscapes",),
        (FilePattern("leftImg8bit/{split}", "_leftImg8bit"),),
        _make_label_patterns("gtFine/{split}", "_gtFine"),
    ),
    "acdc": Layout(
        ("acdc",),
        (
            FilePattern("rgb_anon/{condition}/{split}", "_rgb_anon"),
            FilePattern("rgb_anon/{split}", "_rgb_anon"),
        ),
        _make_label_patterns("gt/{condition}/{split}", "_gt")
        + _make_label_patterns("gt/{split}", "_gt"),
        conditions=tuple(_ACDC_RECORDINGS),
        default_conditions=tuple(_ACDC_RECORDINGS),
        references=FilePattern("rgb_anon/{condition}/{split}_ref", "_rgb_ref_anon"),
        recordings=_ACDC_RECORDINGS,
    ),
    "dark-zurich": Layout(
        ("dark_zurich",),
        (FilePattern("rgb_anon/{split}/{condition}", "_rgb_anon"),),
        _make_label_patterns("gt/{split}/{condition}", "_gt"),
        labelled_splits=("val",),
        conditions=("day", "twilight", "night"),
        default_conditions=("night",),
        references=FilePattern("rgb_anon/{split}/day", "_rgb_anon"),
        reference_pairs="corresp/{split}/{condition}",
    ),
    "nighttime-driving": Layout(
        ("NighttimeDrivingTest", "nighttime_driving"),
        (FilePattern("leftImg8bit/test/night", "_leftImg8bit"),),
        _make_label_patterns("gtCoarse_daytime_trainvaltest/test/night", "_gtCoarse"),
        splits=("test",),
        labelled_splits=("test",),
        training_split=None,
        scored_split="test",
    ),
    "foggy-zurich": Layout(
        ("Foggy_Zurich",),
        (FilePattern("RGB"),),
        (FilePattern("gt_labelIds", "", CITYSCAPES_IDS), FilePattern("gt_labelTrainIds")),
        splits=("light", "medium", "testv1", "testv2"),
        labelled_splits=("testv1", "testv2"),
        training_split="medium",
        scored_split="testv2",
        split_list="lists_file_names/RGB_{split}_filenames.txt",
    ),
    "foggy-driving": Layout(
        ("Foggy_Driving",),
        (FilePattern("leftImg8bit/{split}", "_leftImg8bit"),),
        _make_label_patterns("gtFine", "_gtFine") + _make_label_patterns("gtCoarse", "_gtCoarse"),
        splits=("test", "fine", "coarse"),
        labelled_splits=("test", "fine", "coarse"),
        training_split=None,
        scored_split="test",
        split_directories={"test": "", "fine": "test", "coarse": "test_extra"},
    ),
    "bdd100k": Layout(
        ("bdd100k",),
        (FilePattern("images/10k/{split}"), FilePattern("seg/images/{split}")),
        (
            FilePattern("labels/sem_seg/masks/{split}"),
            FilePattern("seg/labels/{split}", "_train_id"),
        ),
    ),
    "gta5": Layout(
        ("gta", "gta5"),
        (FilePattern("images"),),
        (FilePattern("labels", "", replace(CITYSCAPES_IDS, any_size=True)),),
        splits=("train",),
        scored_split=None,
    ),
    "synthia": Layout(
        ("synthia", "RAND_CITYSCAPES"),
        (FilePattern("RGB"),),
        (FilePattern("GT/LABELS", "", SYNTHIA_IDS),),
        splits=("train",),
        scored_split=None,
    ),
}
