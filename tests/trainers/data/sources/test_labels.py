import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays
from PIL import Image

from png_files import write_16_bit_rgb
from squall.trainers.core.errors import InputError
from squall.trainers.data.classes import CLASS_SETS, get_class_set
from squall.trainers.data.sources.decoding import read_image
from squall.trainers.data.sources.label_encoding import infer_label_encoding
from squall.trainers.data.sources.labels import (
    CITYSCAPES_IDS,
    SYNTHIA_IDS,
    parse_label_map,
    read_label,
)

CITYSCAPES, CUSTOM = CLASS_SETS["cityscapes"], get_class_set(tuple("abcdefghij"))
deterministic = settings(derandomize=True, deadline=None, database=None, max_examples=60)


def infer_and_read_label(path, classes, *declared):
    return read_label(path, classes, infer_label_encoding([path], classes, *declared)[0])


def add_random_palette(ids):
    image = Image.fromarray(ids)
    image.putpalette(np.random.default_rng(0).bytes(768))
    return image


WRITERS = {
    "grey": lambda ids, path: Image.fromarray(ids).save(path),
    "palette": lambda ids, path: add_random_palette(ids).save(path),
    "16-bit": lambda ids, path: Image.fromarray(ids.astype(np.uint16)).save(path),
    "grey as RGB": lambda ids, path: Image.fromarray(ids).convert("RGB").save(path),
    "grey and alpha": lambda ids, path: Image.fromarray(ids).convert("LA").save(path),
    "colours": lambda ids, path: Image.fromarray(CITYSCAPES.colourise_labels(ids)).save(path),
    "colours and alpha": lambda i, p: (
        Image.fromarray(CITYSCAPES.colourise_labels(i)).convert("RGBA").save(p)
    ),
    "16-bit RGB": lambda ids, path: write_16_bit_rgb(path, ids),
}


@pytest.mark.parametrize("mask_format", WRITERS)
@deterministic
@given(
    arrays(
        np.uint8, array_shapes(min_dims=2, max_dims=2), elements=st.sampled_from([*range(19), 255])
    ).filter(lambda ids: (ids != 255).any())
)
def test_all_mask_formats_decode_to_the_same_ids(tmp_path_factory, mask_format, ids):
    path = tmp_path_factory.getbasetemp() / "label.png"
    WRITERS[mask_format](ids, path)
    assert np.array_equal(infer_and_read_label(path, CITYSCAPES), ids)


@deterministic
@given(st.sampled_from(sorted(WRITERS)), st.integers(0, 99), st.binary(max_size=4), st.booleans())
def test_corrupt_mask_is_decoded_or_reported(
    tmp_path_factory, mask_format, percent, noise, truncated
):
    path = tmp_path_factory.getbasetemp() / "damaged.png"
    WRITERS[mask_format](np.arange(18, dtype=np.uint8).reshape(3, 6), path)
    content = path.read_bytes()
    offset = len(content) * percent // 100
    path.write_bytes(
        content[:offset] + noise + (b"" if truncated else content[offset + len(noise) :])
    )
    try:
        assert infer_and_read_label(path, CITYSCAPES).max() < 19
    except InputError as error:
        assert "damaged.png" in str(error)


def round_trip_values(tmp_path, values, classes, *encoding):
    Image.fromarray(np.array([values], np.uint8)).save(tmp_path / "x.png")
    return infer_and_read_label(tmp_path / "x.png", classes, *encoding)[0].tolist()


def test_public_label_ids_map_to_train_ids(tmp_path):
    assert round_trip_values(tmp_path, [0, 7, 26, 33, 34], CITYSCAPES, CITYSCAPES_IDS) == [
        255,
        0,
        13,
        18,
        255,
    ]
    assert round_trip_values(tmp_path, [0, 3, 1, 11, 22], CITYSCAPES, SYNTHIA_IDS) == [
        255,
        0,
        10,
        18,
        255,
    ]


def test_label_map_accepts_values_or_colours(tmp_path):
    by_value = parse_label_map({"40": "b", "7": "ignore", "0": "2"}, CUSTOM)
    assert round_trip_values(tmp_path, [40, 7, 0, 255], CUSTOM, by_value) == [1, 255, 2, 255]
    by_colour = parse_label_map({"#ff0000": "a", "0, 0, 0": "c", "1,2,3": None}, CUSTOM)
    assert round_trip_values(tmp_path, [[255, 0, 0], [0, 0, 0], [1, 2, 3]], CUSTOM, by_colour) == [
        0,
        2,
        255,
    ]


@pytest.mark.parametrize(
    ("values", "classes", "message"),
    [
        ([0, 10], CUSTOM, "x.png: label value 10 is out of range"),
        ([7, 26], CITYSCAPES, "label_map: cityscapes-ids"),
        ([[128, 64, 128], [1, 2, 3]], CITYSCAPES, r"x.png: colour \(1, 2, 3\)"),
    ],
)
def test_unknown_value_or_colour_is_reported(tmp_path, values, classes, message):
    with pytest.raises(InputError, match=message):
        round_trip_values(tmp_path, values, classes)


@pytest.mark.parametrize(
    ("label_map", "message"),
    [
        ({"1": "z"}, "unknown class 'z'"),
        ({"red": "a"}, "'red'"),
        ({"1": "a", "1,1,1": "b"}, "both"),
    ],
)
def test_invalid_label_map_is_rejected(label_map, message):
    with pytest.raises(InputError, match=message):
        parse_label_map(label_map, CUSTOM)


def test_oversized_image_is_rejected_before_decoding(tmp_path):
    Image.new("1", (9000, 9000)).save(tmp_path / "huge.png")
    with pytest.raises(InputError, match="limit of 64,000,000 pixels"):
        read_image(tmp_path / "huge.png")


@pytest.mark.parametrize(
    ("name", "expected"), [("reduce-labels", [255, 0, 8, 255]), ("class-ids", [0, 1, 9, 255])]
)
def test_named_label_maps_apply_to_custom_classes(tmp_path, name, expected):
    encoding = parse_label_map(name, CUSTOM)
    assert round_trip_values(tmp_path, [0, 1, 9, 255], CUSTOM, encoding) == expected


@pytest.mark.parametrize("file_name", ["mask.png", "mask.tif", "mask.bmp", "palette.png"])
@pytest.mark.parametrize(
    "label_map", [{"0": "c", "255": "f"}, {"0": "c", "1": "f"}, {"0": "c", "1": "f", "255": None}]
)
def test_1_bit_mask_follows_label_map(tmp_path, file_name, label_map):
    image = Image.fromarray(np.array([[False, True]]))
    if file_name == "palette.png":
        image = Image.fromarray(np.array([[0, 1]], np.uint8))
        image.putpalette([0, 0, 0, 255, 255, 255])
    image.save(path := tmp_path / file_name)
    label = infer_and_read_label(path, CUSTOM, parse_label_map(label_map, CUSTOM))
    assert label.tolist() == [[2, 5]]
