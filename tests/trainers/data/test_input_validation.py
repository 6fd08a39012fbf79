"""Variants of real-world files decode like the canonical files, or are reported."""

import shutil

import numpy as np
import pytest
from PIL import Image

from png_files import write_16_bit_rgb
from squall.trainers.core.errors import InputError
from squall.trainers.data.classes import CLASS_SETS
from squall.trainers.data.dataset import open_data
from squall.tuning.config.schema import validate_config
from support import TINY, write_frames

SCENES = CLASS_SETS["scenes"]


class DatasetFiles:
    """Three labelled frames on disk, which a test can rewrite in another format."""

    def __init__(self, root):
        self.root, self.split = root, write_frames(root, 0, 3)
        self.images, self.labels = (
            [np.array(Image.open(root / subdirectory / f"{n}.png")) for n in range(3)]
            for subdirectory in ("images", "labels")
        )

    def save_images(self, subdirectory, images, name="{}.png", destination=None):
        shutil.rmtree(self.root / subdirectory, ignore_errors=True)
        for number, image in enumerate(images):
            path = self.root / (destination or subdirectory) / name.format(number)
            path.parent.mkdir(parents=True, exist_ok=True)
            (Image.fromarray(image) if isinstance(image, np.ndarray) else image).save(path)

    def open_data(self, classes="scenes", target=None, **source):
        targets = [{"name": "t"} | (target or {"scenes": 1, "offset": 50})]
        changes = {"classes": classes, "source": self.split | source, "targets": targets}
        return open_data(validate_config(TINY | changes))

    def read_labels(self, *classes, **source):
        frames = self.open_data(*classes, **source)[0].source
        return np.array([frames[index].label for index in range(len(frames))])


@pytest.fixture
def dataset(tmp_path):
    return DatasetFiles(tmp_path)


def to_palette_image(colours, seed=None):
    """Convert `colours` to a palette image with only the used colours, in random order."""
    palette, indices = np.unique(colours.reshape(-1, 3), axis=0, return_inverse=True)
    order = np.random.default_rng(seed).permutation(len(palette))
    image = Image.fromarray(order.argsort()[indices].reshape(colours.shape[:2]).astype(np.uint8))
    image.putpalette(palette[order].tobytes())
    return image


def apply_palette(ids, palette):
    image = Image.fromarray(ids)
    image.putpalette(np.asarray(palette, np.uint8).tobytes())
    return image


@pytest.mark.parametrize(
    "encode_label",
    [
        lambda label, n: to_palette_image(SCENES.colourise_labels(label), n),
        lambda label, n: to_palette_image(np.dstack([label] * 3), n),
        lambda label, n: apply_palette(10 - label, SCENES.colours[::-1]),
        lambda label, n: apply_palette(label, SCENES.colours),
        lambda label, n: apply_palette(label, [(25 * i,) * 3 for i in range(11)]),
        lambda label, n: (
            to_palette_image(SCENES.colourise_labels(label), n)
            if n
            else SCENES.colourise_labels(label)
        ),
    ],
    ids=["shuffled", "greyscale", "reversed", "class ids", "grey ramp", "mixed with RGB"],
)
def test_palette_masks_decode_to_class_ids(dataset, encode_label):
    dataset.save_images(
        "labels", [encode_label(label, n) for n, label in enumerate(dataset.labels)]
    )
    assert (dataset.read_labels() == dataset.labels).all()


def test_inconsistent_palettes_with_unknown_colours_require_label_map(dataset):
    dataset.save_images(
        "labels",
        [to_palette_image(SCENES.colourise_labels(x), n) for n, x in enumerate(dataset.labels)],
    )
    with pytest.raises(InputError, match=r"belongs to no class.*label_map"):
        dataset.read_labels(list(SCENES.names))


@pytest.mark.parametrize("mode", ["RGB", "L", "P"])
def test_black_mask_among_colour_masks_is_ignored(dataset, mode):
    black = Image.new(mode, dataset.labels[0].shape[::-1])
    dataset.save_images("labels", [black, *map(SCENES.colourise_labels, dataset.labels[1:])])
    labels = dataset.read_labels()
    assert (labels[0] == 255).all() and (labels[1:] == dataset.labels[1:]).all()


@pytest.mark.parametrize("mode", ["L", "RGB", "P", "1"])
def test_masks_of_0_and_255_decode_to_two_classes(dataset, mode):
    roads = np.array(dataset.labels) == 0
    roads[0] = False
    dataset.save_images(
        "labels", [Image.fromarray(road).convert("L").convert(mode) for road in roads]
    )
    assert (dataset.read_labels(["other", "road"]) == roads).all()


def test_255_is_ignored_if_masks_contain_0_and_1(dataset):
    labels = np.minimum(dataset.labels, 1)
    labels[0] *= 255
    dataset.save_images("labels", labels)
    assert (dataset.read_labels(["road", "other"]) == labels).all()
    val = write_frames(dataset.root / "val", 7, 1)
    Image.fromarray(labels[0]).save(dataset.root / "val/labels/7.png")
    with pytest.raises(InputError, match="label value 255 is ambiguous"):
        dataset.read_labels(["road", "other"], val=val)
    dataset.read_labels(["road", "other"], val=val | {"label_map": {0: "road", 255: "other"}})


@pytest.mark.parametrize("name", ["{}.jpg", "{}.webp"])
def test_lossy_masks_are_rejected(dataset, name):
    dataset.save_images("labels", dataset.labels, name)
    with pytest.raises(InputError, match=f"{name.format(2)}: is saved with lossy"):
        dataset.read_labels()


@pytest.mark.parametrize(
    ("image", "label"),
    [
        ("{}.png", "{}_mask.png"),
        ("{}.png", "{}.png.png"),
        ("f{}.png", "f{}m.png"),
        ("town/a_{}-rgb.png", "town/a_{}-seg_v2.png"),
        ("a_{}_leftImg8bit.png", "a_{}_gtFine_labelIds.png"),
        ("a_{0}_leftImg8bit_foggy_beta_0.0{0}.png", "a_{}_gtFine_labelTrainIds.png"),
    ],
)
def test_constant_suffix_pairs_masks_and_preserves_custom_ids(dataset, image, label):
    dataset.save_images("images", dataset.images, image)
    dataset.save_images("labels", dataset.labels, label)
    assert (dataset.read_labels(list(SCENES.names)) == dataset.labels).all()


@pytest.mark.parametrize("label", ["{}_mask.png", "{}_L.png", "{}.bmp", "truth/{}.png"])
def test_masks_in_the_image_directory_are_paired(dataset, label):
    dataset.save_images("labels", dataset.labels, label, destination="images")
    label_directory = dataset.root / "images" / label.rpartition("/")[0]
    assert (dataset.read_labels(labels=str(label_directory)) == dataset.labels).all()
    assert not dataset.open_data(labels=str(label_directory))[1].skipped_file_warnings


def test_image_is_not_paired_with_mask_of_another_frame_number(dataset):
    dataset.save_images("images", dataset.images[:1], "frame_1.png")
    dataset.save_images("labels", dataset.labels, "frame_1{}.png")
    dataset.save_images("more", dataset.labels, "frame_2.png", destination="labels")
    with pytest.raises(InputError, match="no label named frame_1"):
        dataset.read_labels()


def test_ambiguous_masks_require_label_suffix(dataset):
    dataset.save_images("labels", dataset.labels, "{}_ids.png")
    dataset.save_images(
        "more", [label * 0 for label in dataset.labels], "{}_things.png", destination="labels"
    )
    with pytest.raises(InputError, match=r"'_ids' or '_things'.*label_suffix"):
        dataset.read_labels()
    assert (dataset.read_labels(label_suffix="_ids") == dataset.labels).all()


@pytest.mark.parametrize(
    ("convert_depth", "name"),
    [
        (lambda grey: grey.astype(np.uint16) * 16 + 7, "{}.png"),
        (lambda grey: grey.astype(np.uint16) * 257, "{}.png"),
        (lambda grey: grey.astype(np.int32), "{}.tif"),
        (lambda grey: grey.astype(np.float32) / 255, "{}.tif"),
    ],
    ids=["12 bits", "16 bits", "int32", "float"],
)
def test_high_depth_images_share_one_white_level_per_split(dataset, convert_depth, name):
    greys = [
        image[..., 1] // divisor for image, divisor in zip(dataset.images, (1, 20, 3), strict=True)
    ]
    dataset.save_images("images", map(convert_depth, greys), name)
    source = dataset.open_data()[0].source
    assert all((source[n].image == greys[n][..., None]).all() for n in range(3))


def test_12_bit_colour_is_scaled_to_8_bits(dataset):
    for number, image in enumerate(dataset.images):
        write_16_bit_rgb(dataset.root / f"images/{number}.png", image[..., 0] * np.uint16(16) + 3)
    assert (dataset.open_data()[0].source[1].image[..., 0] == dataset.images[1][..., 0]).all()


@pytest.mark.parametrize("name", ["labels/{}.png", "{}_mask.png", "drawn/{}.png", "{}-x.png"])
def test_masks_in_target_directory_are_skipped_and_reported(dataset, name):
    night = write_frames(dataset.root / "night", 7, 1)["images"]
    dataset.save_images("none", dataset.images, "{}.jpg", destination=night)
    dataset.save_images(
        "none", map(SCENES.colourise_labels, dataset.labels), name, destination=night
    )
    training, scoring = dataset.open_data(target={"images": night})
    assert [e.name for e in training.targets["t"].entries] == ["0.jpg", "1.jpg", "2.jpg", "7.png"]
    (warning,) = scoring.skipped_file_warnings
    assert warning.startswith("target t: skipped 3") and name.format(2) in warning


def test_unsupported_files_are_reported(dataset):
    night = dataset.root / "night"
    dataset.save_images("none", dataset.images[:2], "{}.avif", destination=night)
    for name in ("phone.HEIC", "notes.txt", ".DS_Store", "._0.avif"):
        (night / name).write_text("x")
    (night / "linked").symlink_to(dataset.root / "images")
    (night / "loop").symlink_to(night)
    (night / "gone").symlink_to(dataset.root / "nowhere")
    training, scoring = dataset.open_data(target={"images": str(night)})
    assert len(training.targets["t"]) == 5
    skipped_names = sorted(warning.rpartition(": ")[2] for warning in scoring.skipped_file_warnings)
    assert skipped_names == ["gone", "loop/", "notes.txt", "phone.HEIC"]


@pytest.mark.parametrize("copy_name", ["renamed.png", "1.jpg"])
def test_val_frame_is_excluded_from_source(dataset, copy_name):
    val = write_frames(dataset.root / "val", 7, 1)
    Image.fromarray(dataset.images[1]).save(f"{val['images']}/{copy_name}", quality=90)
    Image.fromarray(dataset.labels[1]).save(f"{val['labels']}/{copy_name[:-3]}png")
    target = {"scenes": 1, "offset": 50, "weather": "fog", "image_width": 48, "val": val}
    training, scoring = dataset.open_data(target=target)
    assert [entry.name for entry in training.source.entries] == ["0.png", "2.png"]
    assert len(training.class_pixels) == 2
    assert (
        "1 of the 2 scored frames of target t (val) are also in the source" in scoring.overlaps[0]
    )


def test_file_modified_during_run_is_detected(dataset):
    source = dataset.open_data()[0].source
    dataset.save_images("labels", [label * 0 for label in dataset.labels])
    assert (source[0].label == dataset.labels[0]).all()
    shutil.rmtree(source.cache.directory)
    with pytest.raises(InputError, match=r"0.png: the file was modified during the run"):
        source[0]


def test_two_links_to_one_label_directory_are_both_followed(dataset):
    (dataset.root / "labels").rename(dataset.root / "shared")
    (dataset.root / "labels").mkdir()
    for name in ("dry", "wet"):
        dataset.save_images("none", dataset.images, destination=f"frames/{name}")
        (dataset.root / "labels" / name).symlink_to(dataset.root / "shared")
    (dataset.root / "shared/cycle").symlink_to(dataset.root / "labels")
    labels = dataset.read_labels(images=str(dataset.root / "frames"))
    assert (labels == dataset.labels * 2).all()
