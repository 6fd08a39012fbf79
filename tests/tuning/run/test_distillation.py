"""Runs that have a `guide`, and neither a `source` nor a `start`."""

import json

import pytest

from squall.trainers.model import Model
from squall.tuning.config import load_config
from support import ROOT, TINY, assert_identical, call_cli, write_config

GUIDE = str(ROOT / "tests/fixtures/format-2/finished/model.safetensors")
UNLABELLED = {"guide": GUIDE, "targets": TINY["targets"][:1]}


def test_stages_default_to_the_schedule_of_source_training():
    preset = load_config(
        {"base": "small", "classes": "scenes", "source": {"scenes": 2}} | UNLABELLED
    )
    config = load_config({"base": "small"} | UNLABELLED)
    assert (config.classes, config.source_steps, config.source_free) == ("scenes", 0, True)
    assert (config.steps, config.batch_size) == (preset.source_steps, preset.source_batch_size)
    assert config.optimizer == preset.source_optimizer != preset.optimizer
    assert load_config(config) == config
    explicit = load_config(
        {"base": "small"} | UNLABELLED, ["steps=7", "optimizer.decoder_factor=2"]
    )
    assert (explicit.steps, explicit.optimizer.decoder_factor) == (7, 2)
    assert explicit.optimizer.learning_rate == preset.source_optimizer.learning_rate


@pytest.mark.parametrize("cache_features", [False, True], ids=["pixels", "cached features"])
def test_student_learns_from_the_guide_alone(tmp_path, cache_features):
    values = {key: TINY[key] for key in ("model", "image_width", "crop", "device", "resources")}
    values |= UNLABELLED | {"cache_features": cache_features, "source_steps": 30}
    values["source_optimizer"] = {"learning_rate": 0.01, "decoder_factor": 1}
    config, run = write_config(tmp_path / "my.yaml", values), tmp_path / "run"
    assert call_cli("train", config, "--out", run) == 0
    assert call_cli("eval", GUIDE, config, "--out", tmp_path) == 0
    guide_miou = json.loads((tmp_path / "eval.json").read_text())["domains"]["night"]["miou"]
    (before,), (after,) = json.loads((run / "results.json").read_text())["miou"]
    assert before < guide_miou / 2 < after
    # The first stage is stored whole, not as a truncated difference from a random head.
    model = Model.load(run)
    expert = model.predictor.build_expert_network(model.experts.index("night"))
    assert_identical(dict(expert.named_parameters()), dict(model.network.named_parameters()))
