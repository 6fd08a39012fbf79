"""Writers of annotation files from boxes, which are (name, left, top, right, bottom) tuples."""

import json

from PIL import Image

from squall.trainers.data.classes import CLASS_SETS
from squall.trainers.data.sources.domains import Target
from squall.trainers.data.splits import open_split

WIDTH, HEIGHT = 60, 40
NAMES = ["person", "car", "truck"]


def write_images(root, stems):
    """Write blank images to `root`/images, and return the new directory `root`/annotations."""
    for name in ("images", "annotations"):
        (root / name).mkdir()
    for stem in stems:
        Image.new("RGB", (WIDTH, HEIGHT)).save(root / f"images/{stem}.png")
    return root / "annotations"


def open_val(directory, classes=CLASS_SETS["camvid"], score_on="all", **keys):
    target = Target(name="t", val={"images": directory.parent / "images", **keys})
    return open_split(target, target.val, "scored", classes, None, score_on)


def list_corners(left, top, right, bottom):
    return [[left, top], [right, top], [right, bottom], [left, bottom]]


def write_voc(directory, boxes_by_stem):
    for stem, boxes in boxes_by_stem.items():
        objects = "".join(
            "<object><name>{}</name><bndbox><xmin>{}</xmin><ymin>{}</ymin>"
            "<xmax>{}</xmax><ymax>{}</ymax></bndbox></object>".format(*box)
            for box in boxes
        )
        (directory / f"{stem}.xml").write_text(f"<annotation>{objects}</annotation>")


def write_yolo(directory, boxes_by_stem, extra_columns="", dataset_keys=""):
    (directory.parent / "data.yaml").write_text(f"names: {NAMES}\n{dataset_keys}")
    for stem, boxes in boxes_by_stem.items():
        lines = [
            f"{NAMES.index(name)} {(left + right) / 2 / WIDTH:.6f} {(top + bottom) / 2 / HEIGHT} "
            f"{(right - left) / WIDTH:.6f} {(bottom - top) / HEIGHT} {extra_columns}"
            for name, left, top, right, bottom in boxes
        ]
        if lines:
            (directory / f"{stem}.txt").write_text("\r\n".join(lines), "utf-8-sig")


def write_labelme(directory, boxes_by_stem):
    for stem, boxes in boxes_by_stem.items():
        shapes = [{"label": name, "points": list_corners(*bounds)} for name, *bounds in boxes]
        (directory / f"{stem}.json").write_text(json.dumps({"shapes": shapes}))


def write_coco(directory, boxes_by_stem, edit_document=lambda document: None):
    document = {
        "images": [
            {"id": index, "file_name": f"x\\{stem}.png", "width": WIDTH, "height": HEIGHT}
            for index, stem in enumerate(boxes_by_stem)
        ],
        "categories": [{"id": index, "name": name} for index, name in enumerate(NAMES)],
        "annotations": [
            {
                "image_id": index,
                "category_id": NAMES.index(name),
                "bbox": [left, top, right - left, bottom - top],
                "segmentation": [[left, top, right, top, right, bottom, left, bottom]],
            }
            for index, boxes in enumerate(boxes_by_stem.values())
            for name, left, top, right, bottom in boxes
        ],
    }
    edit_document(document)
    (directory / "all.json").write_text(json.dumps(document))
