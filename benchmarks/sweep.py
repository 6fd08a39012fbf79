"""The overhead of Ray Tune in a sweep.

python benchmarks/sweep.py overhead    # eight one-minute runs, against separate processes
python benchmarks/sweep.py scale       # scheduling time and worker memory over 200 short runs
python benchmarks/sweep.py start       # the startup of a trial with many source images
"""

import argparse
import importlib
import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import psutil
from PIL import Image

SQUALL = [sys.executable, "-m", "squall.tuning"]
TINY = """
classes: scenes
source: {scenes: 2}
targets: [{name: fog, weather: fog, scenes: 2, offset: 5}]
model: {name: tiny, channels: 2}
retention: none
image_width: 32
crop: 32
source_steps: 0
steps: 1
resources: {cpus: 1}
"""
# A worker imports this plug-in, which logs the clocks around each run and the worker's memory.
PROBE = """
import time
from pathlib import Path

import psutil
from squall.agents import AGENTS
from squall.tuning.sweeps import trial

def execute_timed_run(*arguments, execute_run=trial.execute_run):
    start = time.monotonic(), time.process_time()
    execute_run(*arguments)
    end = time.monotonic(), time.process_time()
    with Path(__file__).with_suffix(".log").open("a") as log:
        print(*start, *end, psutil.Process().memory_info().rss / 1e6, file=log)

trial.execute_run = execute_timed_run

class Probe(AGENTS.get_class("none")):
    pass
"""


def measure_command(*arguments, **options):
    """Run a command, and return its duration in seconds and its peak RSS in MB."""
    start, peak = time.perf_counter(), 0
    process = psutil.Popen([*SQUALL, *map(str, arguments)], stdout=subprocess.DEVNULL, **options)
    while process.poll() is None:
        peak = max(peak, process.memory_info().rss)
        time.sleep(0.1)
    if process.returncode:
        sys.exit(f"squall {arguments[0]} failed")
    return time.perf_counter() - start, peak / 1e6


def measure_overhead(root, steps):
    arguments = "demo", "--set", "resources.cpus=1", "--set", f"steps={steps}"
    start = time.perf_counter()
    with ThreadPoolExecutor(2) as pool:
        futures = [
            pool.submit(
                measure_command, "train", *arguments, "--set", f"seed={n}", "--out", root / str(n)
            )
            for n in range(8)
        ]
    separate_seconds = time.perf_counter() - start
    tune_seconds, _ = measure_command(
        "sweep", *arguments, "--set", f"sweep={{seed: {[*range(8)]}}}", "--out", root / "t"
    )
    mean = sum(future.result()[0] for future in futures) / 8
    print(f"runs of {mean:.0f} s: separate {separate_seconds:.0f} s, Tune {tune_seconds:.0f} s")
    print(f"ratio: {tune_seconds / separate_seconds:.2f}×")


def measure_scaling(root, run_count, steps):
    """Run a sweep in one slot, and count all time between two runs as scheduling."""
    (root / "probe.py").write_text(PROBE)
    (root / "tiny.yaml").write_text(TINY)
    overrides = "agent=probe:Probe", f"steps={steps}", f"sweep.seed={[*range(run_count)]}"
    arguments = [word for override in overrides for word in ("--set", override)]
    environment = os.environ | {"RAY_OVERRIDE_RESOURCES": '{"CPU": 1}'}
    seconds, peak = measure_command("sweep", "tiny.yaml", *arguments, cwd=root, env=environment)
    print(f"{run_count} runs: {seconds:.0f} s with startup and report, driver {peak:.0f} MB")
    rows = np.loadtxt(root / "probe.log")
    for index, clock in enumerate(("wall time", "worker CPU time")):
        starts, ends = rows[:, index], rows[:, index + 2]
        run, gap = (ends - starts)[1:].mean(), (starts[1:] - ends[:-1]).mean()
        print(f"{clock}: run {run:.3f} s, scheduling {gap:.3f} s ({gap / (run + gap):.1%})")
    print("worker MB by tenth:", *(f"{part.mean():.0f}" for part in np.array_split(rows[:, 4], 10)))


def measure_startup(root, images):
    """Print the CPU seconds of a worker's imports, and of opening the data in each trial."""
    start = time.process_time()
    importlib.import_module("squall.tuning.sweeps.trainable").import_trial()
    print(f"a worker's imports: {time.process_time() - start:.1f} s")
    from squall.trainers.data.dataset import open_data
    from squall.tuning.config import load_config

    rng, source = np.random.default_rng(0), {k: root / k for k in ("images", "labels")}
    for directory, shape in zip(source.values(), [(32, 32, 3), (32, 32)], strict=True):
        directory.mkdir()
        for index in range(images):
            Image.fromarray(rng.integers(0, 3, shape, np.uint8)).save(directory / f"{index}.png")
    (root / "tiny.yaml").write_text(TINY)
    overrides = ["source.scenes=null", *(f"source.{key}={path}" for key, path in source.items())]
    config = load_config(root / "tiny.yaml", overrides)
    for label in ("the driver decodes and indexes them", "a trial opens them"):
        start = time.process_time()
        open_data(config, root / "frames")
        print(f"{images:,} images, {label}: {time.process_time() - start:.2f} s")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("benchmark", choices=("overhead", "scale", "start"))
    parser.add_argument("--images", type=int, default=10_000)
    parser.add_argument("--steps", type=int, help="per weather; 180 for overhead, 20 for scale")
    parser.add_argument("--runs", type=int, default=200)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        if options.benchmark == "overhead":
            measure_overhead(Path(name), options.steps or 180)
        elif options.benchmark == "start":
            measure_startup(Path(name), options.images)
        else:
            measure_scaling(Path(name), options.runs, options.steps or 20)


if __name__ == "__main__":
    main()
