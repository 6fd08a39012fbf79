"""The files from which CVAT and Label Studio import a model's labels, for a person to correct."""

import base64
import io
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import numpy as np
from PIL import Image

from ...trainers.data.classes import ClassSet
from ...trainers.data.sources.annotations.coco import encode_coco_mask
from ...trainers.data.sources.annotations.label_studio import encode_brush_mask

_ORIGIN = "model-labelled by Squall"
_EMBEDDED_QUALITY = 95
# The names of the two tags in Label Studio's interface, to which each region refers.
_IMAGE_TAG, _BRUSH_TAG = "image", "classes"


class ToolFiles:
    """The annotations of one round, with one mask for each frame and predicted class."""

    def __init__(self, classes: ClassSet) -> None:
        self.names = classes.names
        self.colours = [f"#{bytes(colour).hex()}" for colour in classes.colours]
        self._coco_images: list[dict[str, Any]] = []
        self._coco_annotations: list[dict[str, Any]] = []
        self._tasks: list[dict[str, Any]] = []

    def add_frame(self, file_name: str, image: Image.Image, labels: np.ndarray) -> None:
        self._add_coco_frame(file_name, labels)
        self._add_task(file_name, image, labels)

    def write_files(self, directory: Path) -> None:
        coco = {
            "info": {"description": _ORIGIN},
            "licenses": [],
            "categories": [
                {"id": category_id, "name": name, "supercategory": ""}
                for category_id, name in enumerate(self.names, 1)
            ],
            "images": self._coco_images,
            "annotations": self._coco_annotations,
        }
        cvat_labels = [
            {"name": name, "color": colour, "type": "any", "attributes": []}
            for name, colour in zip(self.names, self.colours, strict=True)
        ]
        contents = {
            "cvat-labels.json": json.dumps(cvat_labels, indent=2),
            "cvat-annotations.json": json.dumps(coco),
            "label-studio-interface.xml": self._build_interface(),
            "label-studio-tasks.json": json.dumps(self._tasks, separators=(",", ":")),
        }
        directory.mkdir(parents=True)
        for name, content in contents.items():
            (directory / name).write_text(content + "\n", "utf-8")

    def _add_coco_frame(self, file_name: str, labels: np.ndarray) -> None:
        image_id, (height, width) = len(self._coco_images) + 1, labels.shape
        self._coco_images.append(
            {"id": image_id, "file_name": file_name, "width": width, "height": height}
        )
        for class_id, mask in _iterate_class_masks(labels):
            self._coco_annotations.append(
                {
                    "id": len(self._coco_annotations) + 1,
                    "image_id": image_id,
                    "category_id": class_id + 1,
                    "segmentation": encode_coco_mask(mask),
                    "area": int(mask.sum()),
                    # CVAT's importer, Datumaro, can turn a box into a second shape.
                    "bbox": [],
                    # COCO's convention for a run-length encoding.
                    "iscrowd": 1,
                }
            )

    def _add_task(self, file_name: str, image: Image.Image, labels: np.ndarray) -> None:
        """Embed `image` in the task, because Label Studio serves no local file by default."""
        image.save(buffer := io.BytesIO(), "JPEG", quality=_EMBEDDED_QUALITY)
        image_uri = f"data:image/jpeg;base64,{base64.b64encode(buffer.getvalue()).decode()}"
        regions = [
            {
                "id": f"class-{class_id}",
                "type": "brushlabels",
                "from_name": _BRUSH_TAG,
                "to_name": _IMAGE_TAG,
                "original_width": image.width,
                "original_height": image.height,
                "image_rotation": 0,
                "value": {
                    "format": "rle",
                    "rle": encode_brush_mask(mask),
                    "brushlabels": [self.names[class_id]],
                },
            }
            for class_id, mask in _iterate_class_masks(labels)
        ]
        data = {"file_name": file_name, "image": image_uri}
        self._tasks.append(
            {"data": data, "predictions": [{"model_version": _ORIGIN, "result": regions}]}
        )

    def _build_interface(self) -> str:
        view = ElementTree.Element("View")
        ElementTree.SubElement(view, "Image", name=_IMAGE_TAG, value="$image", zoomControl="true")
        brush = ElementTree.SubElement(view, "BrushLabels", name=_BRUSH_TAG, toName=_IMAGE_TAG)
        for name, colour in zip(self.names, self.colours, strict=True):
            ElementTree.SubElement(brush, "Label", value=name, background=colour)
        ElementTree.indent(view)
        return ElementTree.tostring(view, "unicode")


def _iterate_class_masks(labels: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
    return ((class_id, labels == class_id) for class_id in np.unique(labels).tolist())
