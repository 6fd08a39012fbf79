"""Peak memory of `train` and `predict` with 100 images, and with ten times as many."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image

CONFIG = """
classes: [dark, bright]
source: {images: images, labels: labels}
targets: [{name: same, images: images}]
model: tiny
source_steps: 20
steps: 20
"""


def measure_command(*arguments):
    """Return the CPU seconds and the peak memory in MB of a `squall` command."""
    command = [sys.executable, "-m", "squall.tuning", *map(str, arguments)]
    _, status, usage = os.wait4(subprocess.Popen(command, stdout=subprocess.DEVNULL).pid, 0)
    if status:
        sys.exit(f"squall {arguments[0]} failed")
    return usage.ru_utime + usage.ru_stime, round(usage.ru_maxrss / 1024)


def write_frames(directory, count):
    pixels = np.random.default_rng(0).integers(256, size=(9, 12), dtype=np.uint8)
    image = Image.fromarray(pixels).resize((480, 360))
    for subdirectory, content in (
        ("images", image),
        ("labels", image.point(lambda value: value // 128)),
    ):
        (directory / subdirectory).mkdir()
        content.save(directory / f"{subdirectory}.png")
        for index in range(count):
            (directory / subdirectory / f"{index}.png").hardlink_to(
                directory / f"{subdirectory}.png"
            )


def main():
    for count in (100, 1000):
        with tempfile.TemporaryDirectory() as name:
            directory = Path(name)
            write_frames(directory, count)
            (directory / "run.yaml").write_text(CONFIG)
            _, train = measure_command("train", directory / "run.yaml", "--out", directory / "run")
            _, predict = measure_command(
                "predict", directory / "run", directory / "images", "--out", directory / "out"
            )
            print(f"{count} images: train {train} MB, predict {predict} MB")


if __name__ == "__main__":
    main()
