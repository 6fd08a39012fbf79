"""Label Studio's JSON export, and the encoding of its brush masks."""

import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays
from PIL import Image

from annotation_files import open_val
from squall.trainers.core.errors import InputError
from squall.trainers.data.classes import IGNORE, get_class_set
from squall.trainers.data.sources.annotations.label_studio import (
    decode_brush_mask,
    encode_brush_mask,
)

CLASSES = get_class_set(("road", "car"))
HEIGHT, WIDTH = 20, 40
deterministic = settings(derandomize=True, deadline=None, database=None, max_examples=50)


def make_region(region_type, name, **value):
    size = {"original_width": WIDTH, "original_height": HEIGHT}
    return {"type": region_type, **size, "value": {region_type: [name], **value}}


def make_brush(name, top=0):
    mask = np.zeros((HEIGHT, WIDTH), bool)
    mask[top:] = True
    return make_region("brushlabels", name, rle=encode_brush_mask(mask))


def read_export(directory, task, image="/data/upload/3/1a2b3c4d-a.png", encoding="utf-8"):
    Image.new("RGB", (WIDTH, HEIGHT)).save(directory / "a.png")
    path = directory / "export.json"
    path.write_text(json.dumps([{"id": 7, "data": {"image": image}} | task]), encoding)
    return open_val(directory, CLASSES, images=directory, labels=path)[0].label


@deterministic
@given(arrays(bool, array_shapes(min_dims=2, max_dims=2, max_side=200)))
def test_brush_mask_survives_encoding(mask):
    assert (decode_brush_mask(encode_brush_mask(mask), *mask.shape) == mask).all()


@deterministic
@given(st.lists(st.integers(0, 255), max_size=30))
def test_arbitrary_blocks_give_a_mask_or_a_value_error(blocks):
    header = encode_brush_mask(np.zeros((2, 3), bool))[:6]
    try:
        assert decode_brush_mask(header + blocks, 2, 3).shape == (2, 3)
    except ValueError as error:
        assert "truncated" in str(error)


def test_block_of_distinct_words_is_decoded():
    header = f"{8:032b}{7:05b}{2:04b}{3:04b}{7:04b}{15:04b}"
    words = "".join(f"{value:08b}" for value in (9, 8, 7, 20, 9, 8, 7, 250))
    encoded = np.packbits([int(bit) for bit in f"{header}000111{words}"]).tolist()
    assert decode_brush_mask(encoded, 1, 2).tolist() == [[False, True]]


@pytest.mark.parametrize(
    ("image", "encoding"),
    [("/data/local-files/?d=fog%20drive/a.png", "utf-8-sig"), ("file:///a.png?v=2", "utf-16")],
)
def test_latest_submitted_annotation_is_used(tmp_path, image, encoding):
    car = make_region("polygonlabels", "car", points=[[0, 50], [50, 50], [50, 100], [0, 100]])
    note = {"type": "choices", "value": {"choices": ["checked"]}}
    annotations = [
        {"updated_at": "2026-01-02", "result": [car, note, make_brush("road", 5)]},
        {"updated_at": "2026-01-01", "result": [make_brush("car")]},
        {"updated_at": "2026-01-03", "result": [], "was_cancelled": True},
    ]
    expected = np.zeros((HEIGHT, WIDTH))
    expected[:5], expected[10:, :20] = IGNORE, 1
    assert (read_export(tmp_path, {"annotations": annotations}, image, encoding) == expected).all()


@pytest.mark.parametrize(
    ("task", "message"),
    [
        ({"predictions": [{"result": [make_brush("car")]}]}, "no task has a submitted annotation"),
        ({"annotations": [{"result": [make_brush("tram")]}]}, "'tram' is not a class"),
        ({"annotations": [{"result": [make_region("ellipselabels", "car")]}]}, "task 7: type"),
        ({"annotations": [{"result": [make_brush("car") | {"original_width": 9}]}]}, "size 9×20"),
    ],
)
def test_unusable_export_names_the_cause(tmp_path, task, message):
    with pytest.raises(InputError, match=message):
        read_export(tmp_path, task)
