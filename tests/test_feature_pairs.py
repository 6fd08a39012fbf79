"""All-pairs test of the features that interact in a run: every command must report one score."""

import json
from itertools import combinations, product

import numpy as np
import pytest
import torch
from PIL import Image

from squall.trainers.core.seeding import make_rng
from squall.trainers.data.synthetic.weather import render_weather
from squall.trainers.inference.evaluation import compute_confusion_matrix
from squall.trainers.inference.metrics import compute_class_iou, compute_optional_mean
from squall.trainers.model import Model
from squall.tuning.config import load_config
from squall.tuning.run.train import execute_run
from squall.tuning.storage.run_directory import CACHE_DIRECTORY, RunDirectory
from support import TINY, call_cli, write_config, write_frames
from videos import make_driving_frames, write_video

pytestmark = pytest.mark.slow

FACTORS = {
    "retention": ("none", "paper", "squall"),
    # The retention of the `start` run, which trained on fog.
    "start": (None, "none", "same"),
    # The target with a per-target `image_width`.
    "wide": (None, "fog", "night"),
    "guide": (False, True),
    "source_free": (False, True),
    "video": (False, True),
    "resume": (False, True),
}
TARGET_NAMES = "fog", "night"
FILE_WIDTH = 128
BASE_CONFIG = TINY | {
    "precision": "float32",
    "source_steps": 40,
    "source_optimizer": {"learning_rate": 0.01},
    "steps": 4,
}


def list_pairs(case):
    return set(combinations(case.items(), 2))


def build_covering_array():
    """Greedily select cases until every pair of factor values occurs in one of them."""
    candidates = [dict(zip(FACTORS, values, strict=True)) for values in product(*FACTORS.values())]
    uncovered, cases = set().union(*map(list_pairs, candidates)), []
    while uncovered:
        cases.append(max(candidates, key=lambda case: len(list_pairs(case) & uncovered)))
        uncovered -= list_pairs(cases[-1])
    return cases


def format_case(case):
    return ",".join(f"{factor}={value}" for factor, value in case.items() if value)


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    """A directory with the source, and each target as images, as a video and as a `val`."""
    root = tmp_path_factory.mktemp("pairs")
    write_frames(root / "clear", 0, 8, width=FILE_WIDTH)
    write_frames(root / "clear-val", 80, 2, width=FILE_WIDTH)
    for first_seed, name in enumerate(TARGET_NAMES, 1):
        write_frames(root / name, 10 * first_seed, 8, name, FILE_WIDTH)
        write_frames(root / f"{name}-val", 90, 3, name, FILE_WIDTH)
        frames = make_driving_frames(range(0, 96, 12), FILE_WIDTH)
        rendered = [render_weather(name, frame, make_rng(i)) for i, frame in enumerate(frames)]
        write_video(root / f"{name}.mp4", rendered, rate=1)
    return root


def make_config(root, video=False, wide=None):
    def make_split(name):
        return {key: str(root / name / key) for key in ("images", "labels")}

    targets = [
        {"name": name, "val": make_split(f"{name}-val")}
        | {"images": str(root / (f"{name}.mp4" if video else f"{name}/images"))}
        | ({"image_width": 96} if name == wide else {})
        for name in TARGET_NAMES
    ]
    source = make_split("clear") | {"val": make_split("clear-val")}
    return BASE_CONFIG | {"source": source, "targets": targets}


def get_start_run(root, retention):
    directory = root / f"start-{retention}"
    if not directory.exists():
        raw_config = make_config(root) | {"retention": retention, "stages": ["fog"]}
        path = write_config(directory.with_suffix(".yaml"), raw_config)
        assert call_cli("train", path, "--out", directory) == 0
    return str(directory)


def interrupt_second_stage(config, directory):
    def raise_interrupt(_, step):
        if step > config.stage_starts[1]:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        execute_run(config, RunDirectory(directory), directory / CACHE_DIRECTORY, raise_interrupt)


def run_eval(output_directory, *arguments):
    assert call_cli("eval", *arguments, "--out", output_directory) == 0
    domains = json.loads((output_directory / "eval.json").read_text())["domains"]
    return {name: domain["miou"] for name, domain in domains.items()}


def score_label_files(prediction_directory, label_directory):
    confusion = 0
    for path in label_directory.iterdir():
        files = path, prediction_directory / path.name
        labels, predictions = (torch.tensor(np.array(Image.open(file))) for file in files)
        confusion += compute_confusion_matrix(labels, predictions, 11).numpy()
    return compute_optional_mean(compute_class_iou(confusion))


@pytest.mark.parametrize("case", build_covering_array(), ids=format_case)
def test_results_eval_and_predict_agree(root, tmp_path, case):
    raw_config = make_config(root, case["video"], case["wide"])
    raw_config |= {"retention": case["retention"], "source_free": case["source_free"]}
    if case["start"]:
        start_retention = case["retention"] if case["start"] == "same" else case["start"]
        raw_config["start"] = get_start_run(root, start_retention)
    if case["guide"]:
        raw_config["guide"] = {"steps": 2}
    path, run = write_config(tmp_path / "config.yaml", raw_config), tmp_path / "run"
    if case["resume"]:
        interrupt_second_stage(load_config(path), run)
    assert call_cli("train", path, "--out", run) == 0

    results = json.loads((run / "results.json").read_text())
    assert bool(results["resumed_from"]) == case["resume"]
    expected = dict(zip(results["domains"], results["miou"][-1], strict=True))
    source_score = {"source (clear)": results["source_miou"][-1]}
    assert run_eval(tmp_path, run) == expected | source_score
    assert min(expected.values()) > 0

    model_file, precision = run / "model.safetensors", ("--set", "precision=float32")
    for name, score in (expected | {"clear": results["source_miou"][-1]}).items():
        images, labels = root / f"{name}-val/images", root / f"{name}-val/labels"
        options = "--images", images, "--labels", labels, *precision
        assert run_eval(tmp_path, model_file, *options) == {"images": score}, name
        assert call_cli("predict", model_file, images, "--out", tmp_path / name, *precision) == 0
        assert score_label_files(tmp_path / name / "labels", labels) == score, name

    model = Model.load(run, "cpu")
    assert model.weathers == TARGET_NAMES
    if case["retention"] == "squall":
        assert model.experts == ("general", "clear", *TARGET_NAMES)
        for name in TARGET_NAMES:
            image = root / f"{name}/images/{10 + 10 * TARGET_NAMES.index(name)}.png"
            weights = model.route(image)
            assert max(weights, key=weights.get) == name
    else:
        assert model.experts == ("general",)
