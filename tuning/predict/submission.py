"""Submission archives for the ACDC and Dark Zurich test servers."""

import zipfile
from collections import Counter
from collections.abc import Iterable
from functools import cache
from posixpath import basename
from typing import BinaryIO

import numpy as np
from PIL import Image

from ...trainers.core.errors import InputError
from ...trainers.data.classes import ClassSet
from ...trainers.data.sources.decoding import encode_png
from .inputs import InputFile

TEST_SET_SIZES = {"acdc": 2000, "dark-zurich": 151}
SUBMISSION_SIZE = 1920, 1080


def select_submission_inputs(inputs: Iterable[InputFile], classes: ClassSet) -> list[InputFile]:
    """Select the adverse frames of `inputs`; only those of the `test` split, if there is one."""
    if not classes.is_cityscapes:
        raise InputError("--submission requires a model with the Cityscapes classes")
    files = [file for file in inputs if file.name.endswith("_rgb_anon")]
    files = [file for file in files if "_ref_" not in basename(file.name)]
    files = [file for file in files if "test" in file.name.split("/")] or files
    if not files:
        raise InputError("--submission: no image name matches *_rgb_anon.png")
    name, count = Counter(basename(file.name) for file in files).most_common(1)[0]
    if count > 1:
        raise InputError(f"{name} occurs {count} times; pass the directory of a single data set")
    return files


class SubmissionArchive(zipfile.ZipFile):
    def __init__(self, file: BinaryIO, server: str) -> None:
        super().__init__(file, "w")
        self.server = server

    def add_label(self, name: str, label_png: bytes) -> None:
        contents = {"labelTrainIds": label_png}
        if self.server == "dark-zurich":
            # The server requires these directories, although they do not affect mIoU.
            contents |= {"labelTrainIds_invalid": label_png, "confidence": _encode_max_confidence()}
        for directory, content in contents.items():
            self.writestr(f"{directory}/{basename(name)}.png", content)


@cache
def _encode_max_confidence() -> bytes:
    return encode_png(Image.fromarray(np.full(SUBMISSION_SIZE[::-1], 2**16 - 1, np.uint16)))
