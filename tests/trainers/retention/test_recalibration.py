"""Source-free adaptation under the default method."""

import numpy as np
import pytest
import torch
from PIL import Image

from squall.trainers.core.seeding import make_rng
from squall.trainers.data.batches import to_image_tensor
from squall.trainers.data.dataset import open_data
from squall.trainers.data.synthetic.scenes import draw_scene
from squall.trainers.data.synthetic.weather import render_weather
from squall.trainers.model import Model
from squall.trainers.retention.recalibration import count_distinct_scenes
from squall.tuning.run.train import train_run
from support import CPU, advance_stage, make_tiny_config, make_trainer

VAL = {"scenes": 8, "offset": 200}
FOG = {"name": "fog", "weather": "fog", "scenes": 16, "offset": 100, "val": VAL}
CLEAR = {"name": "day", "scenes": 16, "offset": 300, "val": VAL}
SOURCE_FREE = {
    "source": {"scenes": 32},
    "source_free": True,
    "source_steps": 150,
    "source_optimizer": {"learning_rate": 0.01, "decoder_factor": 1},
    "optimizer": {"learning_rate": 0.01},
    "model": {"name": "tiny", "channels": 8},
    "method": "squall",
    "retention": "squall",
}


@pytest.fixture(scope="module")
def run_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("source-free") / "run"
    return directory, train_run(make_tiny_config(**SOURCE_FREE, targets=[FOG, CLEAR]), directory)


def make_static_frames(count):
    image, rng = render_weather("fog", draw_scene(make_rng(7), 64).image, make_rng(7)), make_rng(0)
    frames = (image * rng.uniform(0.8, 1.1) + rng.normal(0, 3, image.shape) for _ in range(count))
    return [frame.clip(0, 255).astype(np.uint8) for frame in frames]


def test_recalibration_improves_fog_and_preserves_clear_weather(run_directory):
    (fog_before, clear_before), _, (fog_after, clear_after) = run_directory[1]["miou"]
    assert fog_after > fog_before + 3
    assert clear_after > clear_before - 1


@pytest.mark.parametrize("retention", ["squall", "none"])
def test_static_camera_leaves_predictions_unchanged(run_directory, tmp_path, retention):
    frames, start = make_static_frames(8), run_directory[0] / "unadapted.safetensors"
    (tmp_path / "images").mkdir()
    for index, frame in enumerate(frames):
        Image.fromarray(frame).save(tmp_path / f"images/{index}.png")
    changes = {"source": None, "start": str(start), "retention": retention}
    changes["targets"] = [{"name": "camera", "images": str(tmp_path / "images")}]
    train_run(make_tiny_config(**SOURCE_FREE | changes), tmp_path / "run")
    before, after = (Model.load(path, "cpu").predictor for path in (start, tmp_path / "run"))
    torch.testing.assert_close(after.compute_logits(frames[0]), before.compute_logits(frames[0]))


def test_recalibration_without_experts_changes_statistics_but_no_weight(run_directory):
    start = str(run_directory[0] / "unadapted.safetensors")
    changes = SOURCE_FREE | {"retention": "none", "targets": [FOG], "start": start, "source": None}
    trainer = make_trainer(open_data(make_tiny_config(**changes))[0], **changes)
    initial = {name: tensor.clone() for name, tensor in trainer.student.state_dict().items()}
    trainer.train_step(None)
    trainer.end_stage()
    state = trainer.get_model().network.state_dict()
    changed = {name.rpartition(".")[2] for name in state if not state[name].equal(initial[name])}
    assert changed == {"running_mean", "running_var"}


@pytest.mark.parametrize(
    "changes",
    [
        {"method": "mic", "retention": "squall"},
        {"method": "squall", "retention": "paper"},
        {"method": {"name": "squall", "source_free_mode": "self-training"}, "retention": "none"},
    ],
)
def test_published_recipes_and_the_explicit_mode_self_train(tiny_data, changes):
    assert "mix" in make_trainer(tiny_data, source_free=True, **changes).train_step(None).losses


def test_scene_count_ignores_exposure_and_noise():
    def count_scenes(frames):
        return count_distinct_scenes([to_image_tensor(frame[None], CPU) for frame in frames])

    assert count_scenes(make_static_frames(8)) < 1.5
    assert count_scenes([draw_scene(make_rng(seed), 64).image for seed in range(8)]) > 6


def test_recalibration_keeps_an_existing_expert(tiny_data, tmp_path):
    trainer = make_trainer(tiny_data, retention="squall")
    for _ in range(2):
        trainer.train_step(None)
        advance_stage(trainer)
    trainer.get_model().save(tmp_path / "model.safetensors")
    changes = {"start": str(tmp_path), "source_free": True, "stages": ["night"]}
    continued = make_trainer(tiny_data, **changes, method="squall", retention="squall")
    continued.train_step(None)
    continued.end_stage()
    image = tiny_data.targets["night"][0].image
    before, after = (
        predictor.compute_logits(image, predictor.get_expert_weights("night"))
        for predictor in (trainer.get_model().predictor, continued.get_model().predictor)
    )
    assert after.equal(before)
