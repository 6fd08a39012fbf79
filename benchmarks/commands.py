"""`squall predict` on the CPU, compared with plain loops in transformers and in OpenVINO.

python benchmarks/commands.py PHOTOS      # a directory of street images, such as CamVid's val

All load the same SegFormer-B0, predict whole images, and write one label PNG per image. Rates are
per CPU second, and include loading and converting the model but not imports.
"""

import argparse
import contextlib
import io
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch.nn import functional as F
from transformers import SegformerConfig, SegformerForSemanticSegmentation

from squall.trainers.data.sources.directories import walk_images
from squall.trainers.inference.graphs import trace_graph
from squall.trainers.inference.openvino_runtime import import_openvino
from squall.trainers.models.segmenter import IMAGENET_MEAN, IMAGENET_STD
from squall.tuning.cli import main as squall

# Few frames suffice for transformers, which is slow and has no conversion time to amortise.
TRANSFORMERS_FRAME_COUNT = 12


def measure_cpu_seconds(function):
    start = time.process_time()
    with contextlib.redirect_stdout(io.StringIO()):
        function()
    return time.process_time() - start


def write_pngs(photos, directory, size, count):
    """Write upscaled `photos` with noise, without which they compress unrealistically well."""
    rng = np.random.default_rng(0)
    directory.mkdir()
    for index in range(count):
        photo = Image.open(photos[index % len(photos)]).convert("RGB").resize(size)
        noisy = np.asarray(photo) + rng.integers(-2, 3, (*size[::-1], 3))
        image = Image.fromarray(noisy.clip(0, 255).astype(np.uint8))
        image.save(directory / f"{index}.png", compress_level=1)
    return sorted(directory.iterdir())


class LabelGraph(torch.nn.Module):
    def __init__(self, directory):
        super().__init__()
        self.model = SegformerForSemanticSegmentation.from_pretrained(directory).eval()

    def forward(self, image):
        pixels = (image / 255 - torch.tensor(IMAGENET_MEAN)) / torch.tensor(IMAGENET_STD)
        logits = self.model(pixels.permute(2, 0, 1)[None]).logits
        return F.interpolate(logits, image.shape[:2], mode="bilinear").argmax(1)[0].byte()


def write_labels(predict, files, output_directory):
    for path in files:
        labels = predict(np.array(Image.open(path)))
        Image.fromarray(labels).save(output_directory / path.name, compress_level=1)


@torch.no_grad()
def run_transformers(directory, files, output_directory):
    model = LabelGraph(directory)
    write_labels(lambda image: model(torch.from_numpy(image)).numpy(), files, output_directory)


def export_onnx(directory, example, path):
    trace_graph(LabelGraph(directory), (torch.tensor(np.asarray(Image.open(example))),)).save(path)


def run_openvino(path, files, output_directory):
    """Run OpenVINO at its default precision, with the upsampling and argmax inside the graph."""
    threads = {"INFERENCE_NUM_THREADS": torch.get_num_threads()}
    compiled = import_openvino().compile_model(path, "CPU", threads)
    write_labels(lambda image: compiled(image)[0], files, output_directory)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("photos", type=Path)
    parser.add_argument("--size", type=int, nargs=2, default=(480, 360))
    parser.add_argument("--frames", type=int, default=400)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        work_directory, photos = Path(name), list(walk_images(options.photos).values())
        files = write_pngs(photos, work_directory / "images", tuple(options.size), options.frames)
        model, graph = work_directory / "b0", work_directory / "b0.onnx"
        SegformerForSemanticSegmentation(SegformerConfig(num_labels=19)).save_pretrained(model)
        # Warm up, so that no measurement includes importing the exporter.
        export_onnx(model, files[0], graph)
        conversion_seconds = measure_cpu_seconds(lambda: export_onnx(model, files[0], graph))
        openvino_seconds = measure_cpu_seconds(lambda: run_openvino(graph, files, work_directory))
        transformers_seconds = measure_cpu_seconds(
            lambda: run_transformers(model, files[:TRANSFORMERS_FRAME_COUNT], work_directory)
        )
        rates = {
            "transformers, float32": TRANSFORMERS_FRAME_COUNT / transformers_seconds,
            "OpenVINO": len(files) / (conversion_seconds + openvino_seconds),
            "OpenVINO, converted beforehand": len(files) / openvino_seconds,
        }
        command = [
            "predict",
            str(model),
            str(work_directory / "images"),
            "--out",
            str(work_directory / "out"),
        ]
        for extra in (["--no-overlays"], ["--no-overlays", "--runtime", "torch"], []):
            seconds = measure_cpu_seconds(
                lambda extra=extra: squall([*command, "--set", "device=cpu", *extra])
            )
            rates[" ".join(["squall predict", *extra])] = len(files) / seconds
    for name, rate in rates.items():
        print(f"{name}: {rate:.1f} images/s")


if __name__ == "__main__":
    main()
