"""Tiny configs, generated data sets, CLI wrappers and assertions shared by the tests."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import torch
import yaml
from PIL import Image

from squall.trainers.core.seeding import make_rng
from squall.trainers.data.classes import CLASS_SETS
from squall.trainers.data.synthetic.scenes import draw_scene
from squall.trainers.data.synthetic.weather import render_weather
from squall.trainers.training.networks import build_network
from squall.trainers.training.trainer import Trainer
from squall.tuning.cli import main
from squall.tuning.config.schema import validate_config

ROOT = Path(__file__).parents[2]
CPU = torch.device("cpu")
VAL = {"scenes": 2, "offset": 90}
TINY = {
    "classes": "scenes",
    "source": {"scenes": 6, "val": VAL},
    "targets": [
        {"name": "night", "weather": "night", "scenes": 4, "offset": 10, "val": VAL},
        {"name": "fog", "weather": "fog", "scenes": 4, "offset": 20, "val": VAL},
    ],
    "model": {"name": "tiny", "channels": 4},
    # With the default threshold, an untrained teacher would give every target pixel weight 0.
    "method": {"name": "mic", "confidence_threshold": 0.1},
    "retention": "paper",
    "agent": "none",
    "image_width": 64,
    "crop": 32,
    "source_steps": 6,
    "steps": 6,
    "steps_per_decision": 2,
    "optimizer": {"learning_rate": 0.001},
    "source_optimizer": {"learning_rate": 0.001},
    "device": "cpu",
    "resources": {"cpus": 1},
}


def make_tiny_config(**changes):
    return validate_config(TINY | changes)


def make_trainer(data, **changes):
    config = make_tiny_config(**{"compile": False} | changes)
    return Trainer(config, data, build_network(config, pretrained=False), config.seed)


def run_step_and_get_gradient(trainer):
    updater, gradients = trainer.updater, []
    hook = updater.optimizers[0].register_step_pre_hook(
        lambda *_: gradients.append(
            torch.cat([gradient.flatten() for gradient in updater.gradients])
        )
    )
    trainer.train_step(None) if isinstance(trainer, Trainer) else trainer.train_step()
    hook.remove()
    return gradients[0]


def advance_stage(trainer):
    trainer.end_stage()
    if not trainer.finished:
        trainer.begin_stage()


def write_config(path, raw_config):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(yaml.safe_dump(raw_config, sort_keys=False), "utf-8")
    return path


def write_frames(directory, first, count, weather=None, width=64):
    """Write `count` generated scenes to `directory`/images and `directory`/labels."""
    for subdirectory in ("images", "labels"):
        (directory / subdirectory).mkdir(parents=True)
    for index in range(first, first + count):
        image, label, *_ = draw_scene(make_rng(index), width)
        if weather:
            image = render_weather(weather, image, make_rng(index))
        Image.fromarray(image).save(directory / "images" / f"{index}.png")
        Image.fromarray(label).save(directory / "labels" / f"{index}.png")
    return {"images": str(directory / "images"), "labels": str(directory / "labels")}


def write_tiny_dataset(root):
    """Write a data set under `root`, and return the tiny config that reads it."""
    targets = [
        {
            "name": name,
            **write_frames(root / name, first, 3, name),
            "val": write_frames(root / f"{name}-val", first + 5, 2, name),
        }
        for name, first in (("night", 10), ("fog", 20))
    ]
    source = write_frames(root / "clear", 0, 4)
    return TINY | {
        "classes": list(CLASS_SETS["scenes"].names),
        "source": source,
        "targets": targets,
    }


def call_cli(*arguments):
    """Run a command in this process, and return its exit code."""
    return main([str(argument) for argument in arguments])


def start_cli_process(*arguments, cwd=None, env=None):
    """Start a command in a subprocess. Sweeps need one to bind Ray to loopback."""
    return subprocess.Popen(
        [sys.executable, "-m", "squall.tuning", *map(str, arguments)],
        cwd=cwd,
        env=os.environ | (env or {}),
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
        # A shell's background job ignores Ctrl-C, and its children would inherit that.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )


def run_cli_process(*arguments, **options):
    process = start_cli_process(*arguments, **options)
    output, _ = process.communicate(timeout=400)
    return process.returncode, output


def read_model_bytes(run_directory):
    return (run_directory / "model.safetensors").read_bytes()


def assert_identical(left, right, key_path="state"):
    """Assert bitwise equality, recursing into dicts and lists."""
    if isinstance(left, dict):
        assert left.keys() == right.keys(), key_path
        for key in left:
            assert_identical(left[key], right[key], f"{key_path}.{key}")
    elif isinstance(left, list | tuple):
        assert len(left) == len(right), key_path
        for index, pair in enumerate(zip(left, right, strict=True)):
            assert_identical(*pair, f"{key_path}.{index}")
    elif isinstance(left, torch.Tensor | np.ndarray):
        assert torch.equal(torch.as_tensor(left), torch.as_tensor(right)), key_path
    else:
        assert left == right, key_path
