"""CPU time, peak memory and cache size of a first `squall train` with `cache_features`.

    python benchmarks/cached_scaling.py 100 1000 10000

Each argument is a total number of generated 64×48 frames. The encoder is the `tiny` network's, so
that the cost of everything but the encoder is visible. The step counts are the same in every run.
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
from memory import measure_command
from PIL import Image

SPLIT_FRACTIONS = {"source": 0.8, "target": 0.1, "val": 0.1}
BATCH_SIZE = 64
CONFIG = """
classes: [dark, bright]
source: {{images: source/images, labels: source/labels}}
targets: [{{name: target, images: target/images, val: {{images: val/images, labels: val/labels}}}}]
model: {{name: tiny, channels: 8}}
cache_features: true
cache: cache
balanced_source: true
crop: 32
source_steps: {source_steps}
source_batch_size: {batch_size}
steps: 16
batch_size: {batch_size}
resources: {{cpus: 1}}
"""


def write_split(directory, frame_count, rng):
    """Write distinct frames, because the cache would store equal frames once."""
    for subdirectory in ("images", "labels"):
        (directory / subdirectory).mkdir(parents=True)
    for index in range(frame_count):
        image = Image.fromarray(rng.integers(256, size=(6, 8), dtype=np.uint8)).resize((64, 48))
        image.save(directory / f"images/{index}.png")
        Image.fromarray(np.asarray(image) // 128).save(directory / f"labels/{index}.png")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("frame_counts", nargs="*", type=int, default=[100, 1000, 10_000])
    frame_counts = parser.parse_args().frame_counts
    # With at least as many crops as frames, source training encodes every frame.
    source_steps = -(-max(frame_counts) // BATCH_SIZE)
    for frame_count in frame_counts:
        with tempfile.TemporaryDirectory() as name:
            directory, rng = Path(name), np.random.default_rng(0)
            for split, fraction in SPLIT_FRACTIONS.items():
                write_split(directory / split, round(fraction * frame_count), rng)
            config = directory / "run.yaml"
            config.write_text(CONFIG.format(source_steps=source_steps, batch_size=BATCH_SIZE))
            seconds, peak_mb = measure_command("train", config, "--out", directory / "run")
            cache_bytes = sum(path.stat().st_size for path in (directory / "cache").rglob("*"))
            entry_count = len(list((directory / "cache/frames/features").iterdir()))
            print(
                f"{frame_count} frames: {seconds:.1f} s, {peak_mb} MB of memory, "
                f"{cache_bytes / 1e6:.1f} MB of cache, {entry_count} encoded views",
                flush=True,
            )


if __name__ == "__main__":
    main()
