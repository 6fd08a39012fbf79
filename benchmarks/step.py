"""Time a training step through the environment: MIC on DAFormer, with a batch size of 2.

    python benchmarks/step.py --size b0 --crop 256 --yardstick    # also runs plain_step.py
    python benchmarks/step.py --size b5 --crop 512 --compile false
    python benchmarks/step.py --size b5 --crop 512 --compile true --yardstick plain tuned

Timing covers whole decisions, including observation, reward and agent. Every 16 steps include one
teacher pass of the probe and one agent update, which is four times the default update frequency.
The last output line is JSON: mean seconds per step, peak memory and the parameter count.
"""

import argparse
import json
import resource
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import torch

from squall.agents import AGENTS, run_decision
from squall.envs import CurriculumEnv
from squall.trainers.data.cache import ArrayCache
from squall.trainers.data.dataset import TrainingData
from squall.trainers.data.frames import Frame, Frames
from squall.trainers.training import executor
from squall.tuning.config.schema import validate_config

CLASS_COUNT, FRAME_COUNT, BLOCK_SIZE = 19, 4, 64
DECISIONS = 4
YARDSTICKS = {"plain": ["plain_step.py"], "tuned": ["tuned_step.py", "--compile"]}


class InMemoryFrames(list):
    cache = ArrayCache()
    sample_crop = Frames.sample_crop

    def get_fingerprint(self):
        return "in memory"


def make_random_data(crop, rng):
    """Return noise images with block-wise labels, like those of plain_step.py."""
    blocks = rng.integers(
        CLASS_COUNT, size=(2 * FRAME_COUNT, *[-(-crop // BLOCK_SIZE)] * 2), dtype=np.uint8
    )
    labels = blocks.repeat(BLOCK_SIZE, 1).repeat(BLOCK_SIZE, 2)[:, :crop, :crop]
    images = rng.integers(256, size=(2 * FRAME_COUNT, crop, crop, 3), dtype=np.uint8)
    source = [Frame(*pair) for pair in zip(images[:FRAME_COUNT], labels, strict=False)]
    target = InMemoryFrames(Frame(image) for image in images[FRAME_COUNT:])
    pixels = np.stack([np.bincount(frame.label.ravel(), minlength=CLASS_COUNT) for frame in source])
    return TrainingData(InMemoryFrames(source), {"first": target, "second": target}, pixels)


def build_env_and_agent(options):
    model = {"name": "daformer", "size": options.size, "pretrained": False}
    if options.hrda:
        model = {"name": "hrda", "network": model, "detail": options.crop // 2}
    config = validate_config(
        {
            "classes": "cityscapes",
            "source": {"images": "in memory", "labels": "in memory"},
            "targets": [{"name": name, "images": "in memory"} for name in ("first", "second")],
            "model": model,
            "method": "mic",
            "agent": {"name": "heuscm", "decisions_per_update": DECISIONS},
            "retention": options.retention,
            "crop": options.crop,
            "source_steps": 0,
            "steps": 40_000,
            "compile": options.compile,
            "cuda_graphs": options.graphs,
            "batch_views": options.batch_views,
            "recompute_activations": options.recompute,
            "device": options.device.partition(":")[0],
            "precision": options.precision,
        }
    )
    env = CurriculumEnv(config, make_random_data(options.crop, np.random.default_rng(0)))
    return env, AGENTS.get_class("heuscm")(config.agent, env.observation_space, config.seed)


def measure_step(options):
    if not options.mallopt:
        executor.configure_training_process = lambda hardware: None
    env, agent = build_env_and_agent(options)
    observation, _ = env.reset()
    if options.retention != "none":
        # Retention is inactive in the first stage.
        env.trainer.end_stage()
        env.trainer.begin_stage()
    # The first step warms up, and `compile: auto` is resolved after a few more.
    env.trainer.train_step(None)
    while not env.trainer.compile_policy.reason:
        env.trainer.train_step(None)
    if on_gpu := env.trainer.student.mean.is_cuda:
        # Exclude cuDNN's autotuning and the capture of the probe's graphs.
        for _ in range(DECISIONS + 1):
            observation = run_decision(env, agent, observation).next_observation
        torch.cuda.empty_cache(), torch.cuda.reset_peak_memory_stats()
    first, start = env.trainer.step, time.perf_counter()
    while env.trainer.step - first < options.steps:
        observation = run_decision(env, agent, observation).next_observation  # Synchronises.
    seconds = (time.perf_counter() - start) / (env.trainer.step - first)
    student = env.trainer.student
    peak = resource.getrusage(0).ru_maxrss * 1024
    if on_gpu:
        # The memory pools of CUDA graphs count as reserved, not as allocated.
        peak = torch.cuda.max_memory_reserved()
    return {
        "seconds_per_step": seconds,
        "compile": str(env.trainer.compile_policy),
        "cuda_graphs": env.trainer.executor.plan.cuda_graphs,
        "peak_gib": peak / 2**30,
        "parameters": sum(parameter.numel() for parameter in student.parameters()),
    }


def run_yardstick(options, script, *arguments):
    flags = [f"--{name}={getattr(options, name)}" for name in ("size", "crop", "device")]
    flags.append(f"--steps={options.yardstick_steps}")
    command = [sys.executable, Path(__file__).with_name(script), *arguments, *flags]
    return json.loads(subprocess.check_output(command).splitlines()[-1])


def parse_options(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--size", choices=[f"b{n}" for n in range(6)], default="b0")
    parser.add_argument("--crop", type=int, default=256)
    parser.add_argument("--steps", type=int, default=16)
    parser.add_argument("--yardstick-steps", type=int, default=2)
    parser.add_argument("--compile", choices=("auto", "true", "false"), default="auto")
    parser.add_argument("--batch-views", choices=("auto", "true", "false"), default="auto")
    parser.add_argument("--no-graphs", dest="graphs", action="store_false")
    parser.add_argument("--no-mallopt", dest="mallopt", action="store_false")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument(
        "--precision", choices=("auto", "float32", "bfloat16", "float16"), default="auto"
    )
    parser.add_argument("--retention", nargs="?", const="paper", default="none")
    parser.add_argument("--hrda", action="store_true")
    parser.add_argument("--recompute", action="store_true", help="activation checkpointing")
    parser.add_argument(
        "--yardstick", nargs="*", choices=YARDSTICKS, help="also run these; by default, plain"
    )
    return parser.parse_args(arguments)


def main():
    options = parse_options()
    names = [] if options.yardstick is None else options.yardstick or ["plain"]
    yardsticks = {name: run_yardstick(options, *YARDSTICKS[name]) for name in names}
    result = measure_step(options)
    for name, yardstick in yardsticks.items():
        speed = yardstick["seconds_per_step"] / result["seconds_per_step"]
        print(f"{name} {json.dumps(yardstick)}\n{speed:.2f}× speed")
        # On a GPU the yardstick's peak is that of cuDNN's tuning.
        if options.device == "cpu":
            print(f"{result['peak_gib'] / yardstick['peak_gib']:.2f}× memory")
    print(json.dumps(result))


if __name__ == "__main__":
    main()
