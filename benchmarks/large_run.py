"""CPU seconds of `check`, of resuming a run of DAFormer-B5, and of `eval` on 2048×1024 frames."""

import contextlib
import io
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np
from data_loading import measure_cpu_time, write_labelled_source

from squall.trainers.model import Model
from squall.trainers.models import MODELS
from squall.tuning.cli import main as squall
from squall.tuning.run import loop

FRAME_COUNT, SCORED_FRAME_COUNT, SIZE = 200, 20, (2048, 1024)
CONFIG = """
classes: cityscapes
source: {images: source/images, labels: source/labels}
targets: [{name: same, images: source/images}]
model: {name: daformer, size: b5, pretrained: false}
method: mic
image_width: 256
crop: 64
source_steps: 0
steps: 8
cache: cache
"""


def call_silently(*arguments):
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
        return squall([str(argument) for argument in arguments])


def train_until(directory, step):
    run_decision = loop.run_decision

    def interrupt_at_step(env, *arguments):
        if env.trainer.step >= step:
            raise KeyboardInterrupt
        return run_decision(env, *arguments)

    with mock.patch.object(loop, "run_decision", interrupt_at_step):
        assert call_silently("train", directory / "run.yaml", "--out", directory / "run") == 130


def main():
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        for split, count in (("source", FRAME_COUNT), ("val", SCORED_FRAME_COUNT)):
            (directory / split).mkdir()
            write_labelled_source(directory / split, count, SIZE)
        (directory / "run.yaml").write_text(CONFIG)
        measure_cpu_time(
            f"check, {FRAME_COUNT} pairs", lambda: call_silently("check", directory / "run.yaml")
        )

        train_until(directory, 4)
        size = max(file.stat().st_size for file in (directory / "run/checkpoints").iterdir())
        measure_cpu_time(f"resuming from {size / 1e9:.1f} GB", lambda: train_until(directory, 4))

        network = MODELS.build_network(MODELS.parse_settings("segformer"), 19, pretrained=False)
        Model(network, "cityscapes").save(path := directory / "b0.safetensors")
        model, image = Model.load(path), np.zeros((*SIZE[::-1], 3), np.uint8)
        measure_cpu_time(
            "SegFormer-B0 alone",
            lambda: [model.predictor.compute_logits(image) for _ in range(SCORED_FRAME_COUNT)],
        )
        data = "--images", directory / "val/images", "--labels", directory / "val/labels"
        assert (
            measure_cpu_time(
                f"eval, {SCORED_FRAME_COUNT} pairs",
                lambda: call_silently("eval", path, *data, "--out", directory),
            )
            == 0
        )


if __name__ == "__main__":
    main()
