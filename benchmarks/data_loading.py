"""CPU seconds of data loading: many images, crops from large frames, and a long video."""

import argparse
import resource
import tempfile
import time
from functools import partial
from pathlib import Path

import av
import numpy as np
from PIL import Image

from squall.trainers.core import fingerprints
from squall.trainers.core.seeding import make_rng
from squall.trainers.data.batches import sample_host_crops
from squall.trainers.data.config import DataConfig
from squall.trainers.data.dataset import compute_data_fingerprints, open_data
from squall.trainers.data.synthetic.scenes import draw_scene

CLIP_SECONDS, FRAME_RATE = 10, 10


def measure_cpu_time(title, function):
    start = time.process_time()
    result = function()
    print(f"{title}: {time.process_time() - start:.2f} s", flush=True)
    return result


def write_labelled_source(directory, frame_count, size):
    rng = np.random.default_rng(0)
    source = {name: directory / name for name in ("images", "labels")}
    for subdirectory in source.values():
        subdirectory.mkdir()
    for index in range(frame_count):
        for name, shape, value_count in ("images", (8, 16, 3), 256), ("labels", (8, 16), 19):
            image = Image.fromarray(rng.integers(value_count, size=shape, dtype=np.uint8))
            image.resize(size, Image.Resampling.NEAREST).save(source[name] / f"{index}.png")
    return DataConfig(classes="cityscapes", source=source, targets=[{"name": "t", "scenes": 1}])


def benchmark_images(directory):
    config, cache = write_labelled_source(directory, 25_000, (16, 8)), directory / "cache"
    measure_cpu_time("25,000 tiny pairs, first opening", lambda: open_data(config, cache))
    open_data(config, cache)
    # Clear the in-memory digests to simulate a new process.
    fingerprints._digest_cache.clear()
    measure_cpu_time(
        "fingerprints",
        lambda: (fingerprints.load_digests(cache), compute_data_fingerprints(config)),
    )
    fingerprints._digest_cache.clear()
    measure_cpu_time("opening again, as a trial does", lambda: open_data(config, cache))


def benchmark_crops(directory):
    config = write_labelled_source(directory, 8, (2048, 1024))
    source = open_data(config, directory / "cache")[0].source
    rng = np.random.default_rng(0)
    measure_cpu_time(
        "1,000 crops of 512×512 from 2048×1024",
        lambda: [sample_host_crops([source], 2, (512, 512), rng) and None for _ in range(500)],
    )


def write_long_video(path, minutes):
    """Write `minutes` of video by remuxing one H.264 clip of a panning street repeatedly."""
    street = np.asarray(Image.fromarray(draw_scene(make_rng(0), 480)[0]).resize((1920, 1080)))
    with av.open(clip := path.with_name("clip.mp4"), "w") as file:
        video = file.add_stream(
            "libx264", FRAME_RATE, {"preset": "ultrafast"}, width=1920, height=1080
        )
        for index in range(CLIP_SECONDS * FRAME_RATE):
            file.mux(video.encode(av.VideoFrame.from_ndarray(np.roll(street, 16 * index, 1))))
        file.mux(video.encode())
    with av.open(path, "w") as file, av.open(clip) as template:
        video = file.add_stream_from_template(template.streams.video[0])
        for start in range(0, 60 * minutes, CLIP_SECONDS):
            with av.open(clip) as segment:
                for packet in filter(lambda packet: packet.size, segment.demux()):
                    packet.pts = packet.dts = packet.pts + int(start / packet.time_base)
                    packet.stream = video
                    file.mux(packet)


def benchmark_video(directory):
    for minutes in (3, 60):
        write_long_video(path := directory / f"{minutes}.mp4", minutes)
        target = {"name": "t", "images": path, "frames_per_second": 0.5}
        config = DataConfig(classes="cityscapes", targets=[target], image_width=480)
        training, _ = measure_cpu_time(f"{minutes} minutes of 1080p", partial(open_data, config))
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
        print(f"  {len(training.targets['t'])} frames; peak memory so far {peak:.0f} MB")


def main():
    benchmarks = {"images": benchmark_images, "crops": benchmark_crops, "video": benchmark_video}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("benchmark", choices=benchmarks)
    with tempfile.TemporaryDirectory() as directory:
        benchmarks[parser.parse_args().benchmark](Path(directory))


if __name__ == "__main__":
    main()
