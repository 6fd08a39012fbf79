import shutil

import pytest
from PIL import Image

from public_trees import write_frame, write_public_datasets
from squall.trainers.core.errors import InputError
from squall.trainers.data.dataset import open_data
from squall.trainers.data.sources.public_datasets import list_public_entries
from squall.tuning.config import load_config
from support import write_config


@pytest.fixture
def data_root(tmp_path):
    return write_public_datasets(tmp_path / "my data [1]")


def open_run_data(data_root, **changes):
    raw_config = {
        "classes": "cityscapes",
        "source": {"dataset": "cityscapes"},
        "data_root": str(data_root),
    }
    return open_data(load_config(write_config(data_root / "run.yaml", raw_config | changes)))


def list_entry_names(dataset, root, split, condition=None, labels=True):
    return [
        entry.name for entry in list_public_entries(dataset, root, split, condition, labels, False)
    ]


def test_dataset_provides_default_splits_and_maps_label_ids(data_root):
    training, scoring = open_run_data(data_root, targets=[{"name": "all", "dataset": "acdc"}])
    assert [len(training.source), len(scoring.source)] == [3, 2]
    assert [len(training.targets["all"]), len(scoring.targets["all"])] == [8, 4]
    assert training.class_pixels[:, 0].all() and not training.class_pixels[:, 16].any()
    assert all(entry.label is None for entry in training.targets["all"].entries)
    assert not scoring.overlaps


def test_acdc_entries_are_equal_when_flattened_or_nested(data_root):
    root = data_root / "ACDC"
    expected = list_entry_names("acdc", root, "train", "snow")
    assert expected == [f"GP020607_frame_90000{n}_rgb_anon.png" for n in (1, 2)]
    for subdirectory in ("rgb_anon", "gt"):
        (root / subdirectory / "train").mkdir()
        for path in list(root.glob(f"{subdirectory}/*/train/*/*.png")):
            shutil.copy(path, root / subdirectory / "train")
    assert len(list_entry_names("acdc", root, "train")) == 8
    for directory in list(root.glob("*/snow")):
        shutil.rmtree(directory)
    assert list_entry_names("acdc", root, "train", "snow") == expected
    (root / "gt_trainval").mkdir()
    (root / "gt").rename(root / "gt_trainval" / "gt")
    assert list_entry_names("acdc", root, "train", "snow") == expected


@pytest.mark.parametrize(
    ("dataset", "reference_substring"), [("acdc", "_ref_"), ("dark-zurich", "GOPR0345")]
)
def test_references_are_paired_and_excluded_from_targets(data_root, dataset, reference_substring):
    training, _ = open_run_data(
        data_root, method="refign", targets=[{"name": "t", "dataset": dataset}]
    )
    for entry in training.targets["t"].entries:
        assert (
            reference_substring in entry.reference.name
            and reference_substring not in entry.image.name
        )
        assert entry.image.name[9:21] == entry.reference.name[9:21]


def test_overlap_of_dark_zurich_and_acdc_night_is_reported(data_root):
    night = {"name": "night", "val": {"dataset": "acdc", "condition": "night"}}
    _, scoring = open_run_data(
        data_root, targets=[{"name": "zurich", "dataset": "dark-zurich"}, night]
    )
    assert scoring.overlaps == [
        "1 of the 1 scored frames of target night (val) are in the training set of target zurich"
    ]


def test_foggy_zurich_splits_follow_list_files(tmp_path):
    for number in (1, 2, 3):
        frame = f"GOPR0229/1500000000.0_frame_00000{number}.png"
        write_frame(tmp_path, f"RGB/{frame}", f"gt_labelIds/{frame}" if number == 3 else None)
    (tmp_path / "lists_file_names").mkdir()
    for split, number in (("medium", 1), ("testv2", 3)):
        line = f"RGB/GOPR0229/1500000000.0_frame_00000{number}.png\r\n"
        (tmp_path / f"lists_file_names/RGB_{split}_filenames.txt").write_text(line)
    assert list_entry_names("foggy-zurich", tmp_path, "medium", labels=False)[0].endswith("01.png")
    assert list_entry_names("foggy-zurich", tmp_path, "testv2") == ["1500000000.0_frame_000003.png"]


@pytest.mark.parametrize(
    ("dataset", "split", "image", "label"),
    [
        ("bdd100k", "val", "images/10k/val/a-b.jpg", "labels/sem_seg/masks/val/a-b.png"),
        ("bdd100k", "val", "seg/images/val/a-b.jpg", "seg/labels/val/a-b_train_id.png"),
        ("synthia", "train", "RGB/0000001.png", "GT/LABELS/0000001.png"),
        (
            *("foggy-driving", "test", "leftImg8bit/test_extra/web/w_leftImg8bit.png"),
            "gtCoarse/test_extra/web/w_gtCoarse_labelIds.png",
        ),
    ],
)
def test_remaining_layouts_pair_images_with_labels(tmp_path, dataset, split, image, label):
    write_frame(tmp_path, image, label)
    (entry,) = list_public_entries(dataset, tmp_path, split, None, True, False)
    assert (entry.image, entry.label) == (tmp_path / image, tmp_path / label)


def test_only_gta5_labels_may_differ_in_size(data_root):
    write_frame(data_root / "gta", "images/00001.png", "labels/00001.png")
    label = data_root / "gta/labels/00001.png"
    Image.open(label).resize((70, 50), Image.Resampling.NEAREST).save(label)
    targets = [{"name": "t", "dataset": "acdc"}]
    image, resized, _ = open_run_data(data_root, source={"dataset": "gta5"}, targets=targets)[
        0
    ].source[0]
    assert resized.shape == image.shape[:2]
    source = {"images": "gta/images", "labels": "gta/labels", "label_map": "cityscapes-ids"}
    with pytest.raises(InputError, match=r"the label is 70×50, but .* is 64×"):
        open_run_data(data_root, source=source, targets=targets)


def test_public_dataset_directories_work_as_plain_directories(data_root):
    source = {"images": "Cityscapes/leftImg8bit/train", "labels": "Cityscapes/gtFine/train"}
    targets = [{"name": "t", "dataset": "acdc"}]
    plain, public = (
        open_run_data(data_root, source=source, targets=targets),
        open_run_data(data_root, targets=targets),
    )
    assert (plain[0].class_pixels == public[0].class_pixels).all()


def test_all_missing_files_are_reported(data_root):
    next(data_root.glob("Cityscapes/gtFine/train/*/*labelIds.png")).unlink()
    shutil.rmtree(data_root / "ACDC/rgb_anon/fog")
    with pytest.raises(InputError) as error:
        open_run_data(data_root, targets=[{"name": "t", "dataset": "acdc"}])
    assert "_000019: has no label" in str(error.value)
    assert "no rgb_anon/fog/train/**/*_rgb_anon.png" in str(error.value)
