"""Scoring against boxes, and polygons as labels."""

import json
import math
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from pycocotools import mask as coco_masks

from annotation_files import open_val, write_coco, write_images, write_voc, write_yolo
from squall.trainers.core.errors import InputError
from squall.trainers.data.classes import CLASS_SETS, IGNORE, get_class_set
from squall.trainers.inference import evaluation

CAMVID, CAR, PEDESTRIAN = CLASS_SETS["camvid"], 8, 9
CUSTOM = get_class_set(("background", "person", "car", "truck"))
VEHICLES = {"car": "car", "truck": "car"}
BOXES = {
    "a": [("car", 0, 0, 20, 20), ("person", 10, 0, 30, 20)],
    "b": [("truck", 20, 20, 60, 40)],
    "c": [],
}


@pytest.fixture
def directory(tmp_path):
    return write_images(tmp_path, BOXES)


@pytest.fixture
def compute_iou(monkeypatch):
    """A function that scores a model that predicts `car` in the left 25 columns of each image."""
    logits = torch.zeros(1, len(CAMVID), 40, 60)
    logits[:, 0], logits[:, CAR, :, :25] = 1, 2
    prediction = SimpleNamespace(logits=logits)
    monkeypatch.setattr(
        evaluation, "predict_items", lambda _, items, __: ((item, prediction) for item in items)
    )
    return lambda frames: evaluation.evaluate_predictor(
        SimpleNamespace(device=logits.device, width_selector=None), frames
    )


def read_labels(directory, key):
    frames = open_val(directory, CUSTOM, **{key: directory})
    return np.array([frames[index].label for index in range(len(frames))])


def update_records(section, get_changes):
    """Return an `edit_document` that updates each record of the COCO `section`."""
    return lambda document: [record.update(get_changes(record)) for record in document[section]]


@pytest.mark.parametrize("write_files", [write_voc, write_yolo, write_coco])
def test_box_iou_counts_centres_and_pixels_outside_all_boxes(directory, compute_iou, write_files):
    write_files(directory, BOXES)
    true_positives, centre_pixels = 14 * 14, 14 * 14 + 28 * 14
    false_positives = 25 * 20 + (25 * 40 - 5 * 20) + 25 * 40
    iou = compute_iou(open_val(directory, boxes=directory, label_map=VEHICLES))
    assert iou.pop(CAR) == pytest.approx(100 * true_positives / (centre_pixels + false_positives))
    assert set(iou) == {None}


def test_box_iou_of_a_class_is_independent_of_other_classes(directory, compute_iou):
    write_voc(directory, BOXES)
    one_class, two_classes = (
        compute_iou(open_val(directory, boxes=directory, label_map=label_map))
        for label_map in ({"truck": "car"}, VEHICLES | {"person": "pedestrian"})
    )
    assert two_classes[CAR] == one_class[CAR] and two_classes[PEDESTRIAN] == 0


def test_score_on_applies_to_boxes_and_unmatched_files_are_reported(directory):
    write_voc(directory, BOXES | {"stray": []})
    frames = open_val(directory, CUSTOM, "test", boxes=directory)
    assert [entry.name for entry in frames.entries] == ["b.png", "c.png"]
    assert frames.skipped_file_warnings == ["skipped 1 (labels that match no image): stray.xml"]


def test_box_names_without_a_class_are_reported_unless_ignored(directory):
    write_voc(directory, BOXES)
    frames = open_val(directory, boxes=directory, label_map={"car": "car", "person": "ignore"})
    assert list(frames.skipped_files.values()) == [["'truck' (1)"]]


def test_box_names_match_classes_in_any_case_and_unicode_form(directory):
    write_voc(directory, BOXES | {"c": [(" VE&#769;LO ", 0, 0, 9, 9)]})
    frames = open_val(directory, get_class_set(("car", "v\u00e9lo")), boxes=directory)
    assert frames[2].label[4, 4] == 1


def test_image_list_ignores_trailing_whitespace(directory):
    write_voc(directory, BOXES)
    (image_list := directory.parent / "list.txt").write_bytes(b"a.png \r\nc.png\t\r\n")
    frames = open_val(directory, boxes=directory, image_list=image_list)
    assert [entry.name for entry in frames.entries] == ["a.png", "c.png"]


def test_invalid_box_files_are_reported(directory):
    write_yolo(directory, BOXES)
    (directory.parent / "data.yaml").unlink()
    with pytest.raises(InputError, match=r"no box belongs to a class.*label_map"):
        open_val(directory, boxes=directory)
    write_voc(directory, {"c": []})
    (directory / "a.xml").write_text("<annotation><obj")
    with pytest.raises(InputError, match=r"a.xml: cannot be read as Pascal.*\n.*b.png: no .xml"):
        open_val(directory, boxes=directory)


def test_coco_polygons_and_run_lengths_are_rasterised(directory):
    expected = np.zeros((40, 60), np.uint8)
    expected[20:], expected[22:30, 10:30] = 1, 2
    encoding = coco_masks.encode(np.asfortranarray(expected == 2))

    def encode_first_shape(document):
        counts = encoding["counts"].decode()
        document["annotations"][0]["segmentation"] = encoding | {"counts": counts}

    boxes = [("truck", 10, 22, 30, 30), ("person", 0, 20, 60, 40)]
    write_coco(directory, {"a": boxes, "b": boxes, "c": []}, encode_first_shape)
    classes = get_class_set(("background", "person", "car"))
    frames = open_val(directory, classes, labels=directory / "all.json", label_map={"truck": "car"})
    assert (frames[0].label == expected).all() and (frames[1].label == expected).all()
    assert not frames[2].label.any()
    with pytest.raises(InputError, match=r"all.json: 'truck' is not a class"):
        open_val(directory, classes, labels=directory)


def get_points(record):
    return np.reshape(record["segmentation"], (-1, 2)).tolist()


COCO_VARIANTS = {
    "string image_id": ("annotations", lambda record: {"image_id": str(record["image_id"])}),
    "float category_id": ("annotations", lambda r: {"category_id": float(r["category_id"])}),
    "string id": ("images", lambda record: {"id": str(record["id"])}),
    "flat polygon": ("annotations", lambda record: {"segmentation": record["segmentation"][0]}),
    "points": ("annotations", lambda record: {"segmentation": get_points(record)}),
    "nested points": ("annotations", lambda record: {"segmentation": [get_points(record)]}),
    "no bbox": ("annotations", lambda _: {"bbox": []}),
    "string iscrowd": ("annotations", lambda _: {"iscrowd": "0"}),
    "Roboflow names": ("images", lambda r: {"file_name": f"{r['file_name'][2]}_png.rf.0f3a.jpg"}),
}


@pytest.mark.parametrize("key", ["labels", "boxes"])
@pytest.mark.parametrize("variant", COCO_VARIANTS)
def test_coco_variants_equal_the_canonical_file(directory, key, variant):
    write_coco(directory, BOXES)
    expected = read_labels(directory, key)
    write_coco(directory, BOXES, update_records(*COCO_VARIANTS[variant]))
    assert (read_labels(directory, key) == expected).all()


@pytest.mark.parametrize(
    ("section", "changes", "message"),
    [
        ("annotations", {"image_id": 9}, r"annotations\[0\]: image_id 9 matches no image"),
        ("annotations", {"category_id": 9}, "category_id 9 matches no category"),
        ("annotations", {"iscrowd": 1}, "every box has `iscrowd` set"),
        ("annotations", {"segmentation": [[0, 0, 9, 9, 1e12, 0]]}, "coordinate 1000000000000"),
        ("images", {"id": 7}, "id 7 is used for both 'x/a.png' and 'x/b.png'"),
        ("categories", {"id": 1}, "id 1 is used for both 'person' and 'car'"),
        ("images", {"width": math.inf}, "all.json.*width inf"),
    ],
)
def test_invalid_coco_file_is_rejected_with_the_cause(directory, section, changes, message):
    write_coco(directory, BOXES, update_records(section, lambda _: changes))
    with pytest.raises(InputError, match=message):
        open_val(directory, CUSTOM, boxes=directory)


@pytest.mark.parametrize(
    ("bbox", "ignored_count"), [([], 0), ([0, 0, 0, 0], 0), ([5, 5, 4, 3], 12)]
)
def test_coco_annotation_without_polygon_is_reported_and_its_box_ignored(
    directory, bbox, ignored_count
):
    record = {"image_id": 2, "category_id": 1, "segmentation": [], "bbox": bbox}
    write_coco(directory, BOXES, lambda document: document["annotations"].append(record))
    frames = open_val(directory, CUSTOM, labels=directory)
    assert (frames[2].label == IGNORE).sum() == np.count_nonzero(frames[2].label) == ignored_count
    assert list(frames.skipped_files.values()) == [["all.json annotations[3]"]]


@pytest.mark.parametrize(
    ("extra_columns", "dataset_keys"),
    [
        ("0.1 0.9 0.8 0.2", "kpt_shape: [2, 2]"),
        ("0.1 0.9 2 0 0 0", "kpt_shape: [2, 3]"),
        ("0.1 0.9 2 0 0 0 0.87 12", "kpt_shape: [2, 3]"),
        ("0.87", ""),
        ("12", ""),
        ("0.87 1", ""),
        ("0.87 0.5", "task: detect"),
    ],
)
def test_yolo_keypoint_confidence_and_track_columns_are_skipped(
    directory, extra_columns, dataset_keys
):
    write_yolo(directory, BOXES)
    expected = read_labels(directory, "boxes")
    write_yolo(directory, BOXES, extra_columns, dataset_keys)
    (directory / "classes.txt").write_text("person\ncar\ntruck")
    assert (read_labels(directory, "boxes") == expected).all()


@pytest.mark.parametrize("extra_columns", ["", "0.99", "0.99 7"])
def test_yolo_polygon_or_oriented_box_gives_its_bounding_box(directory, extra_columns):
    (directory / "a.txt").write_text(f"2 0.2 0.1 0.5 0.2 0.4 0.6 0.1 0.5 {extra_columns}")
    frames = open_val(directory, boxes=directory, label_map={"2": "car"})
    assert frames.entries[0].boxes.shapes[0].bounds == (0.1, 0.1, 0.5, 0.6)


@pytest.mark.parametrize(
    "keypoints", ["0.2 0.3", "0.1 0.9 0.8 0.2", "0.2 0.3 2", "0.2 0.3 1 0 0 0"]
)
def test_yolo_keypoints_without_kpt_shape_are_rejected(directory, keypoints):
    write_yolo(directory, BOXES, keypoints)
    with pytest.raises(InputError, match=r"could be boxes with keypoints.*kpt_shape"):
        open_val(directory, CUSTOM, boxes=directory)


@pytest.mark.parametrize(
    ("other_row", "dataset_keys"),
    [("", "task: segment"), ("2 .8 .8 .9 .8 .9 .9", ""), ("2 .2 .1 .5 .2 .4 .6 .3 .7", "")],
)
def test_unambiguous_yolo_polygons_are_read(directory, other_row, dataset_keys):
    write_yolo(directory, {}, "", dataset_keys)
    (directory / "a.txt").write_text(f"2 0.3 0.1 0.5 0.2 0.4 0.6\n{other_row}")
    frames = open_val(directory, CUSTOM, boxes=directory)
    assert frames.entries[0].boxes.shapes[0].bounds == (0.3, 0.1, 0.5, 0.6)


def test_yolo_row_that_contradicts_kpt_shape_is_rejected(directory):
    write_yolo(directory, BOXES, "0.1 0.9", "kpt_shape: [17, 3]")
    with pytest.raises(InputError, match=r"a.txt.*line 1: 7 columns.*implies 56"):
        open_val(directory, boxes=directory)


@pytest.mark.parametrize("stem", ["b_png.rf.0f3a9c", "1a2b3c4d-b", "1a2b3c4d__b", "b.png", "B"])
def test_yolo_file_renamed_by_an_export_tool_is_paired(directory, stem):
    write_yolo(directory, BOXES)
    expected = read_labels(directory, "boxes")
    (directory / "b.txt").rename(directory / f"{stem}.txt")
    assert (read_labels(directory, "boxes") == expected).all()


@pytest.mark.parametrize("stems", [["b (copy)"], ["b_png.rf.01", "b_png.rf.02"], ["other/b"]])
def test_image_without_yolo_file_is_rejected_while_label_files_are_unused(directory, stems):
    (directory / "other").mkdir()
    write_yolo(directory, {"a": BOXES["a"]} | dict.fromkeys(stems, BOXES["b"]))
    with pytest.raises(InputError, match=r"b.png: has no .txt file, while .*\.txt is unused"):
        open_val(directory, boxes=directory)


def test_yolo_files_of_unselected_images_and_readme_are_accepted(directory):
    write_yolo(directory, BOXES)
    (directory / "README.txt").write_text("This data set was exported from a labelling tool")
    frames = open_val(directory, CUSTOM, boxes=directory, include=["a*", "c*"])
    assert len(frames) == 2 and list(frames.skipped_files.values()) == [["README.txt"]]


def test_labelme_files_beside_their_images_are_rasterised(directory):
    shapes = [
        {"label": "road", "points": [[0, 20], [59, 20], [59, 39], [0, 39]]},
        {"label": "Car", "points": [[29, 29], [10, 22]], "shape_type": "rectangle"},
    ]
    for stem in BOXES:
        (directory.parent / f"images/{stem}.json").write_text(json.dumps({"shapes": shapes}))
    expected = np.full((40, 60), IGNORE)
    expected[20:], expected[22:30, 10:30] = 3, CAR
    frames = open_val(directory, labels=directory.parent / "images")
    assert (frames[0].label == expected).all() and not frames.skipped_file_warnings
