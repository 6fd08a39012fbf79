import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from squall.trainers.core.errors import InputError
from squall.trainers.data.classes import IGNORE
from squall.trainers.data.dataset import compute_data_fingerprints, open_data
from squall.tuning.config.schema import validate_config
from support import write_frames, write_tiny_dataset


@pytest.fixture
def raw_config(tmp_path):
    raw_config = write_tiny_dataset(tmp_path)
    raw_config["targets"][0]["labelled"] = write_frames(tmp_path / "labelled", 30, 6, "night")
    return raw_config


def open_config(raw_config, **changes):
    return open_data(validate_config(raw_config | changes))


def get_names(frames):
    return [Path(entry.name).stem for entry in frames.entries]


def copy_frame(origin, stem, destination, new_stem, suffix=".png"):
    image = Image.open(origin / "images" / f"{stem}.png")
    image.save(destination / "images" / f"{new_stem}{suffix}", quality=95)
    shutil.copy(origin / "labels" / f"{stem}.png", destination / "labels" / f"{new_stem}.png")


def test_only_labelled_frames_expose_target_labels(raw_config):
    training, scoring = open_config(raw_config)
    assert list(training.labelled) == ["night"]
    frames = training.labelled["night"].frames
    assert len(frames) == 6 and frames[0].label.shape == frames[0].image.shape[:2]
    assert training.targets["night"][0].label is None
    assert not training.held_out and not scoring.held_out


@pytest.mark.parametrize("suffix", [".png", ".jpg"])
@pytest.mark.parametrize("val", ["night-val/15", "fog-val/25"])
def test_renamed_copy_of_a_scored_frame_is_excluded(raw_config, tmp_path, val, suffix):
    directory, stem = val.split("/")
    copy_frame(tmp_path / directory, stem, tmp_path / "labelled", "frame_000001", suffix)
    training, scoring = open_config(raw_config)
    assert get_names(training.labelled["night"].frames) == [str(index) for index in range(30, 36)]
    assert "also in target night (labelled); they are excluded" in scoring.overlaps[0]


def test_val_as_labelled_is_rejected(raw_config):
    raw_config["targets"][0]["labelled"] = raw_config["targets"][0]["val"]
    with pytest.raises(InputError, match=r"night \(labelled\): every frame is also in a `val`"):
        open_config(raw_config)


def test_held_out_frames_leave_every_training_split(raw_config, tmp_path):
    for directory in ("clear", "night", "labelled"):
        copy_frame(tmp_path / "labelled", 35, tmp_path / directory, "0_copy")
    training, scoring = open_config(raw_config, labelled_holdout=0.3)
    assert get_names(scoring.held_out["night"]) == get_names(training.held_out["night"].frames)
    assert get_names(scoring.held_out["night"]) == ["34", "35"]
    assert get_names(training.labelled["night"].frames) == ["30", "31", "32", "33"]
    assert (len(training.source), len(training.class_pixels)) == (4, 4)
    assert len(training.targets["night"]) == 3


def test_folds_cover_each_trained_frame_once(raw_config):
    scored_names = []
    for fold in range(2):
        changes = {"labelled_holdout": 0.1, "labelled_folds": 2, "labelled_fold": fold}
        training, scoring = open_config(raw_config, **changes)
        scored_names += (names := get_names(scoring.held_out["night"]))
        trained_names = get_names(training.labelled["night"].frames)
        assert sorted(trained_names + names) == ["30", "31", "32", "33", "34"]
        assert get_names(training.held_out["night"].frames) == ["35"]
    assert scored_names == ["30", "31", "32", "33", "34"]


def test_partial_polygons_are_read_and_empty_frames_are_reported(raw_config, tmp_path):
    images = [{"id": index, "file_name": f"{index}.png"} for index in range(30, 36)]
    annotation = {"image_id": 31, "category_id": 1, "segmentation": [[2, 2, 12, 2, 12, 9, 2, 9]]}
    coco = {"images": images, "annotations": [annotation], "categories": [{"id": 1, "name": "car"}]}
    (tmp_path / "coco.json").write_text(json.dumps(coco))
    raw_config["targets"][0]["labelled"]["labels"] = str(tmp_path / "coco.json")
    training, scoring = open_config(raw_config)
    frames = training.labelled["night"].frames
    assert get_names(frames) == ["31"]
    assert np.unique(frames[0].label).tolist() == [raw_config["classes"].index("car"), IGNORE]
    assert any("skipped 5 (no pixel is labelled)" in text for text in scoring.skipped_file_warnings)


def test_edited_label_changes_only_its_fingerprint(raw_config, tmp_path):
    config = validate_config(raw_config)
    before = compute_data_fingerprints(config)
    shutil.copy(tmp_path / "labelled/labels/31.png", tmp_path / "labelled/labels/30.png")
    after = compute_data_fingerprints(config)
    changed = [str(key) for key in before if before[key] != after[key]]
    assert changed == ["labels of target night (labelled)"]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"labelled_folds": 7}, "7 folds require at least 7 frames, but .* has 6"),
        ({"labelled_fold": 0}, "must be less than `labelled_folds`"),
        ({"labelled_holdout": 0.5, "stages": ["fog"]}, "no trained target has `labelled`"),
        ({"method": "advent"}, "cannot train on a target's `labelled` frames"),
    ],
)
def test_invalid_settings_are_rejected(raw_config, changes, message):
    with pytest.raises(InputError, match=message):
        open_config(raw_config, **changes)


def test_copies_among_the_target_images_are_located(raw_config, tmp_path):
    copy_frame(tmp_path / "night", 11, tmp_path / "labelled", "renamed", ".jpg")
    assert open_config(raw_config)[0].labelled["night"].target_indices == {1}


def test_boxes_label_their_centres(raw_config, tmp_path):
    (boxes := tmp_path / "boxes").mkdir()
    (boxes / "classes.txt").write_text("car\n")
    (boxes / "32.txt").write_text("0 0.5 0.5 0.4 0.4\n")
    night = raw_config["targets"][0]
    night["labelled"] = {"images": night["labelled"]["images"], "boxes": str(boxes)}
    frames = open_config(raw_config)[0].labelled["night"].frames
    assert get_names(frames) == ["32"]
    assert np.unique(frames[0].label).tolist() == [raw_config["classes"].index("car"), IGNORE]
