"""Property: every annotation is in the labels, or an error or a warning names it or its file."""

import re

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from annotation_files import (
    NAMES,
    open_val,
    write_coco,
    write_images,
    write_labelme,
    write_voc,
    write_yolo,
)
from squall.trainers.core.errors import InputError
from squall.trainers.data.classes import get_class_set

CLASSES = get_class_set(("background", *NAMES))
IMAGE_STEMS = "a", "b"
# File stems after an export, and the image that each belongs to. `None` matches no image.
FILE_STEMS = {"a": 0, "b": 1, "b_png.rf.0f3a": 1, "1a2b3c4d-b": 1, "b2": None, "stray": None}
deterministic = settings(derandomize=True, deadline=None, database=None, max_examples=50)


@st.composite
def draw_boxes_by_stem(draw):
    """Generate disjoint boxes. Some are empty or outside the image, or belong to no image."""
    second_stem = draw(st.sampled_from(["b", *list(FILE_STEMS)[1:-1]]))
    boxes = {stem: [] for stem in ["a", second_stem, *draw(st.sets(st.just("stray")))]}
    for column in draw(st.sets(st.integers(0, 6), min_size=1)):
        left, top = 10 * column + 1, draw(st.sampled_from([0, 10, 30, 45]))
        width, height = draw(st.sampled_from([(8, 8), (4, 6), (4, 6), (0, 0)]))
        box = draw(st.sampled_from(NAMES)), left, top, left + width, top + height
        boxes[draw(st.sampled_from(list(boxes)))].append(box)
    return boxes


def assert_all_boxes_are_labelled_or_reported(directory, key, boxes, is_coco):
    try:
        frames = open_val(directory, CLASSES, **{key: directory})
        labels = [frames[index].label for index in range(len(frames))]
    except InputError as error:
        # Only an annotation that matches no image may cause an error.
        assert any(FILE_STEMS[stem] is None for stem in boxes) and str(directory) in str(error)
        return
    reported = "\n".join(name for names in frames.skipped_files.values() for name in names) + "\n"
    records = [
        (stem, number, box) for stem in boxes for number, box in enumerate(boxes[stem], start=1)
    ]
    for index, (stem, number, (name, left, top, right, bottom)) in enumerate(records):
        if (image_index := FILE_STEMS[stem]) is None:
            assert f"{stem}." in reported
            continue
        pixels = labels[image_index][top : bottom + 1, left : right + 1]
        location = rf"annotations\[{index}\]" if is_coco else rf"\b{stem}\.\w+ \w+ {number}\n"
        assert np.any(pixels == CLASSES.names.index(name)) != bool(re.search(location, reported))


@pytest.mark.parametrize(
    ("write_files", "key"),
    [
        (write_coco, "labels"),
        (write_labelme, "labels"),
        (write_labelme, "boxes"),
        (write_voc, "boxes"),
    ],
)
@deterministic
@given(draw_boxes_by_stem())
def test_no_annotation_is_dropped_silently(tmp_path_factory, write_files, key, boxes):
    directory = write_images(tmp_path_factory.mktemp("split"), IMAGE_STEMS)
    write_files(directory, boxes)
    assert_all_boxes_are_labelled_or_reported(directory, key, boxes, write_files is write_coco)


@deterministic
@given(
    draw_boxes_by_stem(),
    st.sampled_from([("", ""), ("0.9", ""), ("0.9 3", ""), ("0.9 0.1 2", "kpt_shape: [1, 3]")]),
)
def test_no_yolo_row_is_dropped_silently(tmp_path_factory, boxes, columns):
    directory = write_images(tmp_path_factory.mktemp("split"), IMAGE_STEMS)
    write_yolo(directory, boxes, *columns)
    assert_all_boxes_are_labelled_or_reported(directory, "boxes", boxes, is_coco=False)


@deterministic
@given(
    draw_boxes_by_stem(), st.sampled_from(["labels", "boxes"]), st.randoms(use_true_random=False)
)
def test_no_coco_annotation_is_dropped_for_its_id_types(tmp_path_factory, boxes, key, rng):
    def vary_ids(document):
        for record in document["annotations"]:
            for id_key in ("image_id", "category_id"):
                record[id_key] = rng.choice([int, float, str])(record[id_key])
        # A merged file can list one image under two ids.
        first_image = document["images"][0]
        document["images"].append(first_image | {"id": 99})
        for record in document["annotations"]:
            if float(record["image_id"]) == 0 and rng.choice([False, True]):
                record["image_id"] = 99

    directory = write_images(tmp_path_factory.mktemp("split"), IMAGE_STEMS)
    write_coco(directory, boxes, vary_ids)
    assert_all_boxes_are_labelled_or_reported(directory, key, boxes, is_coco=True)


@pytest.mark.parametrize("write_files", [write_coco, write_labelme, write_voc, write_yolo])
@deterministic
@given(
    st.sampled_from(["labels", "boxes"]),
    st.integers(0, 999),
    st.sampled_from(["", "null", "[]", "{}", "-1", "1e999", "NaN", '"7"', "x", "9" * 30]),
)
def test_corrupt_number_raises_only_input_error(tmp_path_factory, write_files, key, index, token):
    directory = write_images(tmp_path_factory.mktemp("split"), "a")
    write_files(directory, {"a": [("car", 2, 4, 20, 30)]})
    (path,) = directory.iterdir()
    text = path.read_text("utf-8-sig")
    numbers = list(re.finditer(r"[\d.]*\d", text))
    number = numbers[index % len(numbers)]
    path.write_text(text[: number.start()] + token + text[number.end() :])
    try:
        frames = open_val(directory, CLASSES, **{key: directory})
        label = frames[0].label
    except InputError as error:
        assert str(directory) in str(error)
    else:
        annotation = frames.entries[0].boxes or frames.entries[0].polygons
        assert len(annotation.shapes) == 1 and label.shape == (40, 60)
