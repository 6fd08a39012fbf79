"""Rank correlation between box IoU and mask IoU, for CamVid's class `car`.

Each connected region of a car, pedestrian or bicyclist in the masks becomes a box.
"""

import argparse
import json
import tempfile
from itertools import combinations
from pathlib import Path

import numpy as np
from PIL import Image
from scipy import ndimage, stats

from squall.trainers.data.cache import ArrayCache
from squall.trainers.data.classes import CLASS_SETS
from squall.trainers.data.sources.domains import Target
from squall.trainers.data.splits import open_split
from squall.trainers.inference.evaluation import evaluate_predictor
from squall.trainers.model import Model

CLASSES = CLASS_SETS["camvid"]
CAR, OBJECT_CLASS_IDS = 8, (8, 9, 10)
SPLITS = {"dusk": ("test", "0001TP*", None), "rendered fog": ("val", "*", "fog")}
MIN_IOU_DIFFERENCE = 2


def write_boxes(labels, path):
    document = {"images": [], "annotations": []}
    document["categories"] = [
        {"id": class_id, "name": CLASSES.names[class_id]} for class_id in OBJECT_CLASS_IDS
    ]
    for file in sorted(labels.glob("*.png")):
        document["images"].append({"id": file.stem, "file_name": file.name})
        label = np.asarray(Image.open(file))
        for class_id in OBJECT_CLASS_IDS:
            for y, x in ndimage.find_objects(ndimage.label(label == class_id)[0]):
                box = x.start, y.start, x.stop - x.start, y.stop - y.start
                document["annotations"].append(
                    {"image_id": file.stem, "category_id": class_id, "bbox": box}
                )
    path.write_text(json.dumps(document))
    return path


def compute_car_iou(model, target, cache):
    frames = open_split(target, target.val, "scored", CLASSES, model.image_width, cache=cache)
    return evaluate_predictor(model.predictor, frames)[CAR]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("camvid", type=Path)
    parser.add_argument("models", type=Path, nargs="+")
    parser.add_argument("--every", type=int, default=1, help="score every n-th frame")
    options = parser.parse_args()
    cache = ArrayCache.create_temporary()
    for title, (split, include, weather) in SPLITS.items():
        labels = options.camvid / f"{split}annot"
        val = {"images": options.camvid / split, "include": include, "every": options.every}
        scores = []
        with tempfile.TemporaryDirectory() as directory:
            boxes = write_boxes(labels, Path(directory, "all.json"))
            vals = val | {"labels": labels}, val | {"boxes": boxes}
            targets = [Target(name=title, weather=weather, val=val) for val in vals]
            for model in map(Model.load, options.models):
                scores.append([compute_car_iou(model, target, cache) for target in targets])
        differences = [np.subtract(*pair) for pair in combinations(scores, 2)]
        agreements = [mask * box > 0 for mask, box in differences if abs(mask) > MIN_IOU_DIFFERENCE]
        pairs = (f"{mask:.1f} {box:.1f};" for mask, box in sorted(scores))
        print(title, "(mask IoU, box IoU):", *pairs)
        print(
            f"  Spearman {stats.spearmanr(scores).statistic:.2f}; the same order in "
            f"{sum(agreements)} of {len(agreements)} pairs over {MIN_IOU_DIFFERENCE} points apart"
        )


if __name__ == "__main__":
    main()
