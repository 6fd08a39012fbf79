import copy
import json
import os

import numpy as np
import pytest
import torch
from PIL import Image

from squall.trainers.core.errors import InputError
from squall.trainers.data.feature_cache import FeatureCache
from squall.trainers.data.token_frames import TokenFrames
from squall.trainers.model import Model
from squall.trainers.models.architectures.frozen import FrozenEncoder
from support import (
    TINY,
    advance_stage,
    assert_identical,
    call_cli,
    make_tiny_config,
    make_trainer,
    write_config,
    write_tiny_dataset,
)

CACHED = {"cache_features": True, "retention": "squall", "precision": "float32"}
PAPER = {"name": "paper", "replay": False}
VIT = {"name": "vit_tiny_patch16_224", "pretrained": False}
RESNET = {"name": "frozen", "network": {"name": "resnet10t", "pretrained": False}, "levels": 2}


def run_steps(trainer, step_count):
    for _ in range(step_count):
        assert all(loss.isfinite() for loss in trainer.train_step(None).losses.values())
        if trainer.stage_finished:
            advance_stage(trainer)
    return trainer


@pytest.fixture
def encoded_batches(monkeypatch):
    batches, forward = [], FrozenEncoder.forward
    monkeypatch.setattr(
        FrozenEncoder,
        "forward",
        lambda self, images: batches.append(images) or forward(self, images),
    )
    return batches


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"method": {"name": "squall", "rounds": 1}, "mirrored_frames": 2},
        {"retention": PAPER},
        {"method": "source-only", "retention": "none", "crop": 128},
        {"model": RESNET, "batch_norm": "batch"},
    ],
)
def test_cached_training_resumes_exactly_and_keeps_the_encoder_frozen(tiny_data, changes):
    changes = CACHED | changes | {"steps": 2}
    uninterrupted = make_trainer(tiny_data, **changes)
    initial = copy.deepcopy(uninterrupted.student.state_dict())
    resumed = make_trainer(tiny_data, **changes, seed=7)
    resumed.load_state_dict(copy.deepcopy(run_steps(uninterrupted, 1).state_dict()))
    assert_identical(run_steps(resumed, 2).state_dict(), run_steps(uninterrupted, 2).state_dict())
    final = uninterrupted.student.state_dict()
    changed = {name.split(".")[0] for name in final if not final[name].equal(initial[name])}
    assert changed == {"decoder", "classifier"}


@pytest.mark.parametrize(("shift", "expected_scale"), [(0, 0.25), (0.5**0.5, 0.5), (3, 1)])
def test_expert_stores_less_of_the_update_under_a_smaller_shift(
    tiny_data, monkeypatch, shift, expected_scale
):
    trainer = make_trainer(tiny_data, **CACHED, steps=2)
    for _ in range(2):
        trainer.train_step(None)
    means = np.array([[-1.0], [1.0]])
    monkeypatch.setattr(
        TokenFrames, "get_mean_tokens", lambda frames: means + shift * bool(frames.weather)
    )
    model, trained = trainer.get_model(), trainer.student.classifier.bias
    base, expert = model.network.classifier.bias, model.predictor.build_expert_network(2)
    assert not base.equal(trained)
    torch.testing.assert_close(
        expert.classifier.bias - base, expected_scale * (trained - base), atol=1e-6, rtol=0.01
    )


def test_second_trainer_encodes_no_frame_unless_the_weights_differ(tiny_data, encoded_batches):
    counts = []
    for seed in (11, 11, 12):
        encoded_batches.clear()
        run_steps(make_trainer(tiny_data, **CACHED, seed=seed), 1)
        counts.append(sum(bool(batch.any()) for batch in encoded_batches))
    assert counts[0] > 0 and counts[1] == 0 and counts[2] > 0


@pytest.mark.parametrize("mirrored_frames", [0, 6])
def test_crops_are_windows_of_the_whole_frame(tiny_data, mirrored_frames):
    trainer = make_trainer(tiny_data, **CACHED, model=VIT, mirrored_frames=mirrored_frames)
    directions = set()
    for step_index in range(4):
        crops = trainer.sample_step(None, step_index).batch["source"]
        for tokens, labels, (index, top, left, direction) in zip(
            crops.images, crops.labels, crops.windows, strict=True
        ):
            image, label, _ = tiny_data.source[index]
            pixels = torch.tensor(image[:, ::direction].copy()).permute(2, 0, 1)[None] / 255
            grid = trainer.student.encoder(pixels)[0]
            column = left // 2 if direction > 0 else grid.shape[2] - 2 - left // 2
            expected = grid[:, top // 2 : top // 2 + 2, column : column + 2]
            torch.testing.assert_close(tokens[: len(grid)], expected, atol=5e-3, rtol=0)
            cells = Image.fromarray(label).resize((8, 4), Image.Resampling.NEAREST)
            window = np.asarray(cells)[top : top + 4, left : left + 4]
            assert np.array_equal(labels, window[:, ::direction])
            directions.add(direction)
    assert directions == ({1, -1} if mirrored_frames else {1})


def test_class_mix_pastes_tokens_together_with_their_labels(tiny_data):
    result = make_trainer(tiny_data, **CACHED).train_step(None)
    source, mix = result.step.batch["source"], result.mix
    is_pasted = (mix.images == source.images).all(1).repeat_interleave(2, 1).repeat_interleave(2, 2)
    assert is_pasted.any()
    assert mix.labels.equal(torch.where(is_pasted, source.labels, result.pseudo.labels))


@pytest.mark.parametrize(
    ("changes", "subject"),
    [
        ({"retention": "paper"}, "retention.replay needs"),
        ({"method": "vblc"}, "method.visibility_boost needs"),
        ({"method": "refign"}, "method.reference_refinement needs"),
        ({"method": "muhdi"}, "discriminators of muhdi need"),
    ],
)
def test_components_that_need_pixels_are_rejected_by_name(changes, subject):
    with pytest.raises(InputError, match=f"{subject} pixels"):
        make_tiny_config(**CACHED | changes)


def test_cache_evicts_the_least_recently_used_entries(tmp_path):
    cache = FeatureCache(tmp_path, max_bytes=10_000)
    stale_file = tmp_path / ".killed.partial"
    stale_file.write_bytes(bytes(2000))
    os.utime(stale_file, (0, 0))
    for index in range(1, 20):
        cache.fetch_features(str(index), lambda: np.ones(1000, np.uint8))
        os.utime(tmp_path / f"{index}.safetensors", (index, index))
        assert cache.fetch_features("1", pytest.fail).sum() == 1000
    assert sum(path.stat().st_size for path in tmp_path.iterdir()) < 10_200
    assert not stale_file.exists() and not (tmp_path / "2.safetensors").exists()


def test_truncated_entry_is_recomputed(tmp_path):
    cache = FeatureCache(tmp_path, max_bytes=10_000)
    cache.fetch_features("key", lambda: np.zeros(100))
    os.truncate(tmp_path / "key.safetensors", 200)
    assert cache.fetch_features("key", lambda: np.ones(100)).sum() == 100


@pytest.fixture(scope="module")
def cached_run(tmp_path_factory):
    directory = tmp_path_factory.mktemp("cached")
    raw_config = write_tiny_dataset(directory / "data") | CACHED
    raw_config |= {"agent": "heuscm", "balanced_source": True, "source_steps": 20, "steps": 4}
    config = write_config(directory / "config.yaml", raw_config)
    assert call_cli("train", config, "--out", directory / "run") == 0
    return directory / "run", raw_config


def test_eval_on_images_equals_the_score_of_the_run(cached_run, tmp_path):
    run_directory, _ = cached_run
    assert call_cli("eval", run_directory, "--out", tmp_path) == 0
    scores = json.loads((tmp_path / "eval.json").read_text())["domains"]
    expected = json.loads((run_directory / "results.json").read_text())["miou"][-1]
    assert [scores[name]["miou"] for name in ("night", "fog")] == pytest.approx(expected, abs=1e-9)
    assert Model.load(run_directory).experts == ("general", "clear", "night", "fog")


@pytest.mark.parametrize("key", ["start", "guide"])
def test_cached_model_serves_as_start_and_as_guide(cached_run, tmp_path, key):
    run_directory, raw_config = cached_run
    changes = {key: str(run_directory), "agent": "none", "source_steps": TINY["source_steps"]}
    raw_config = {name: raw_config[name] for name in raw_config if name != "cache_features"}
    config = write_config(tmp_path / "config.yaml", raw_config | changes)
    assert call_cli("train", config, "--out", tmp_path / "run") == 0
    model_name = Model.load(tmp_path / "run").network.settings.name
    assert model_name == ("frozen" if key == "start" else "tiny")


def test_check_estimates_the_feature_cache(cached_run, tmp_path, capsys):
    assert call_cli("check", cached_run[0].with_name("config.yaml"), "--out", tmp_path) == 0
    assert "encoding" in capsys.readouterr().out


@pytest.mark.slow
def test_openvino_labels_of_a_cached_model_match_torch(cached_run, tmp_path, capsys):
    run_directory, raw_config = cached_run
    images, labels = raw_config["targets"][1]["images"], []
    for runtime in ("torch", "openvino"):
        options = "--set", "precision=float32", "--runtime", runtime, "--out", tmp_path / runtime
        assert call_cli("predict", run_directory, images, *options) == 0
        labels.append(np.asarray(Image.open(tmp_path / runtime / "labels/21.png")))
    assert "3 frames by OpenVINO" in capsys.readouterr().out
    assert np.equal(*labels).mean() > 0.995


@pytest.mark.slow
def test_cached_model_exports_to_onnx(cached_run, tmp_path):
    assert call_cli("export", cached_run[0], "--out", tmp_path / "model.onnx") == 0
    assert (tmp_path / "model.onnx").stat().st_size > 0
