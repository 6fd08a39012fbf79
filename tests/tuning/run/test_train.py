import json
import re
import shutil
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from PIL import Image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from squall.tuning.config import load_config
from squall.tuning.config.schema import validate_config
from squall.tuning.run.train import execute_run, train_run
from squall.tuning.storage.guards import lock_directory
from squall.tuning.storage.run_directory import CACHE_DIRECTORY, RunDirectory
from support import (
    TINY,
    assert_identical,
    call_cli,
    make_tiny_config,
    read_model_bytes,
    write_config,
)

LEARNING_AGENT = {"name": "heuscm", "decisions_per_update": 2}


@pytest.fixture(scope="module")
def finished_run(tmp_path_factory):
    out = tmp_path_factory.mktemp("whole")
    train_run(make_tiny_config(agent=LEARNING_AGENT), out)
    return out


def interrupt_run(config, out, stop_step):
    def raise_interrupt(run, step):
        if step >= stop_step:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        execute_run(config, RunDirectory(out), out / CACHE_DIRECTORY, raise_interrupt)


def load_last_state(out):
    state = torch.load(max((out / "checkpoints").glob("step-*")), weights_only=True)
    return {"env": state["env"], "agent": state["agent"], "scores": state["recorder"]["scores"]}


def load_events(out):
    return EventAccumulator(str(out / "tensorboard")).Reload()


def test_run_directory_contains_the_documented_files(finished_run):
    visible = {path.name for path in finished_run.iterdir() if not path.name.startswith(".")}
    assert visible >= {
        "config.yaml",
        "results.json",
        "model.safetensors",
        "checkpoints",
        "tensorboard",
        "trajectory.npz",
    }
    assert not (finished_run / CACHE_DIRECTORY).exists()
    assert (
        load_config(finished_run / "config.yaml").to_identity_dict()
        == make_tiny_config(agent=LEARNING_AGENT).to_identity_dict()
    )
    results = json.loads((finished_run / "results.json").read_text())
    assert (results["format"], results["resumed_from"]) == (1, [])
    assert (results["domains"], results["stages"]) == (["night", "fog"], [["night"], ["fog"]])
    miou = np.array(results["miou"])
    assert (miou.shape, len(results["source_miou"])) == ((3, 2), 3)
    assert np.nanmean(np.array(results["iou"], float), 2) == pytest.approx(miou)
    assert results["mean_miou"] == pytest.approx(miou[-1].mean())
    assert results["forgetting"] == pytest.approx(miou[1, 0] - miou[2, 0])


def test_tensorboard_series_share_one_step_axis(finished_run):
    accumulator = load_events(finished_run)
    for group in ("reward", "value", "fairness_weight", "rank", "paste_share"):
        assert [e.step for e in accumulator.Scalars(f"{group}/traffic sign")] == [
            8,
            10,
            12,
            14,
            16,
            18,
        ]
    for tag in ("miou/night", "iou/road", "iou_fog/road"):
        assert [event.step for event in accumulator.Scalars(tag)] == [6, 12, 18]
    assert [event.step for event in accumulator.Scalars("forgetting/road")] == [12, 18]
    assert {"loss/source", "loss/mix", "loss/masked"} <= set(accumulator.Tags()["scalars"])
    image_tags = {f"pictures/{name}" for name in ("image", "mix", "pseudo_label", "prediction")}
    assert set(accumulator.Tags()["images"]) == image_tags
    assert "custom_scalars__config__" in accumulator.Tags()["tensors"]


@pytest.mark.parametrize(
    ("stop_steps", "resumed_from"),
    [([4], [3]), ([10], [10]), ([12], [12]), ([18], [18]), ([3, 8, 14], [2, 8, 14])],
    ids=["in the source", "in a stage", "between stages", "at the very end", "three times"],
)
def test_resumed_run_equals_uninterrupted_run(finished_run, tmp_path, stop_steps, resumed_from):
    config, out = make_tiny_config(agent=LEARNING_AGENT), tmp_path / "first"
    for stop_step in stop_steps:
        interrupt_run(config, out, stop_step)
    moved = out.rename(tmp_path / "moved")
    assert train_run(config, moved)["resumed_from"] == resumed_from
    assert read_model_bytes(moved) == read_model_bytes(finished_run)
    assert_identical(load_last_state(moved), load_last_state(finished_run))


def test_resume_is_recorded_without_a_new_checkpoint(tmp_path):
    config = make_tiny_config(agent=LEARNING_AGENT)
    interrupt_run(config, tmp_path, 10)
    newest = tmp_path / "checkpoints/step-000000010.pt"
    mtime = newest.stat().st_mtime_ns
    interrupting = mock.patch("squall.tuning.run.loop.run_decision", side_effect=KeyboardInterrupt)
    with interrupting, pytest.raises(KeyboardInterrupt):
        train_run(config, tmp_path)
    assert newest.stat().st_mtime_ns == mtime
    assert train_run(config, tmp_path)["resumed_from"] == [10, 10]


@pytest.mark.parametrize("damage", ["truncated", "one byte changed"])
def test_damaged_checkpoint_falls_back_to_the_previous_one(finished_run, tmp_path, damage):
    config = make_tiny_config(agent=LEARNING_AGENT)
    interrupt_run(config, tmp_path, 16)
    newest = tmp_path / "checkpoints/step-000000016.pt"
    content = bytearray(newest.read_bytes())
    content[1000] ^= 1
    newest.write_bytes(content[:5000] if damage == "truncated" else content)
    assert train_run(config, tmp_path)["resumed_from"] == [14]
    assert read_model_bytes(tmp_path) == read_model_bytes(finished_run)
    steps = [event.step for event in load_events(tmp_path).Scalars("reward/road")]
    assert steps == [8, 10, 12, 14, 16, 18]


@pytest.mark.parametrize("retention", ["paper", "squall"])
def test_target_labels_do_not_affect_the_weights(tree, tmp_path, retention):
    tree |= {"agent": LEARNING_AGENT, "retention": retention}
    original = train_run(validate_config(tree), tmp_path / "original")
    rng = np.random.default_rng(0)
    for target in tree["targets"]:
        shutil.rmtree(target["labels"])
        for path in Path(target["val"]["labels"]).iterdir():
            Image.fromarray(rng.integers(11, size=(32, 64), dtype=np.uint8)).save(path)
    assert train_run(validate_config(tree), tmp_path / "scrambled")["miou"] != original["miou"]
    tree["targets"] = [{"name": t["name"], "images": t["images"]} for t in tree["targets"]]
    assert train_run(validate_config(tree), tmp_path / "unlabelled")["mean_miou"] is None
    assert read_model_bytes(tmp_path / "original") == read_model_bytes(tmp_path / "scrambled")
    assert read_model_bytes(tmp_path / "original") == read_model_bytes(tmp_path / "unlabelled")


def test_finished_run_is_unmodified_and_changed_config_is_rejected(tmp_path, capsys):
    config, out = write_config(tmp_path / "tiny.yaml", TINY), tmp_path / "run"
    assert call_cli("train", config, "--out", out) == 0
    before = (out / "results.json").read_bytes()
    assert call_cli("train", config, "--out", out) == 0
    assert call_cli("train", config, "--out", out, "--set", "steps=7") == 2
    assert "steps: was 6, is now 7" in capsys.readouterr().err
    assert (out / "results.json").read_bytes() == before


def test_locked_directory_and_conflicting_file_are_rejected(tmp_path, capsys):
    config = write_config(tmp_path / "tiny.yaml", TINY)
    with lock_directory(tmp_path / "busy"):
        assert call_cli("train", config, "--out", tmp_path / "busy") == 2
    assert "in use by another" in capsys.readouterr().err
    (tmp_path / "model.safetensors").write_text("user data")
    assert call_cli("train", config, "--out", tmp_path) == 2
    assert (tmp_path / "model.safetensors").read_text() == "user data"


def test_diverged_run_exits_1_without_results(tmp_path, capsys):
    config = write_config(tmp_path / "tiny.yaml", TINY | {"optimizer": {"learning_rate": 1e30}})
    assert call_cli("train", config, "--out", tmp_path / "run") == 1
    assert "loss is nan" in capsys.readouterr().err
    assert not (tmp_path / "run/results.json").exists()


def remove_directory(target):
    shutil.rmtree(target["images"])
    return [target["images"], "no such directory"]


def truncate_image(target):
    path = Path(target["images"], "22.png")
    path.write_bytes(path.read_bytes()[:-200])
    return [str(path), "cannot be read"]


def write_invalid_label(target):
    path = Path(target["val"]["labels"], "26.png")
    Image.new("L", (64, 32), 11).save(path)
    return [str(path), "label value 11 is out of range"]


def shrink_label(target):
    Image.new("L", (60, 30)).save(Path(target["val"]["labels"], "26.png"))
    return ["26.png", "60×30", "64×32"]


def remove_label(target):
    Path(target["val"]["labels"], "25.png").unlink()
    return ["25.png", "no label"]


@pytest.mark.parametrize("command", ["train", "sweep"])
@pytest.mark.parametrize(
    "corrupt", [remove_directory, truncate_image, write_invalid_label, shrink_label, remove_label]
)
def test_invalid_data_in_the_last_target_is_reported_before_training(
    tree, tmp_path, capsys, command, corrupt
):
    expected = corrupt(tree["targets"][-1])
    config = write_config(tmp_path / "own.yaml", tree)
    assert call_cli(command, config, "--out", tmp_path / "out") == 2
    message = capsys.readouterr().err
    assert all(part in message for part in expected), message
    assert not list((tmp_path / "out").rglob("config.yaml"))


def test_file_formats_and_hidden_files_do_not_affect_the_weights(tree, tmp_path):
    gray = Image.open(tmp_path / "data/clear/images/3.png").convert("L")
    gray.convert("RGB").save(tmp_path / "data/clear/images/3.png")
    assert call_cli("train", write_config(tmp_path / "a.yaml", tree), "--out", tmp_path / "a") == 0
    images, labels = (tmp_path / "data/clear" / name for name in ("images", "labels"))
    originals = [Image.open(images / f"{index}.png").copy() for index in range(3)]
    shutil.rmtree(images)
    (images / "__MACOSX").mkdir(parents=True)
    exif = Image.Exif()
    exif[0x0112] = 6
    originals[0].rotate(90, expand=True).save(images / "0.PNG", exif=exif)
    originals[1].convert("RGBA").save(images / "1 cafe\u0301.png")
    (labels / "1.png").rename(labels / "1 caf\u00e9.png")
    originals[2].save(images / "2.bmp")
    gray.save(images / "3.png")
    for hidden_name in (".DS_Store", "._0.png", "Thumbs.db", "__MACOSX/0.png"):
        (images / hidden_name).write_bytes(b"hidden_name")
    assert call_cli("train", tmp_path / "a.yaml", "--out", tmp_path / "b") == 0
    assert read_model_bytes(tmp_path / "a") == read_model_bytes(tmp_path / "b")


def test_mixed_image_sizes_train_and_absent_classes_log_a_warning(tree, tmp_path, caplog):
    for index, size in ((10, (640, 427)), (11, (20, 9))):
        path = tmp_path / f"data/night/images/{index}.png"
        Image.open(path).resize(size).save(path)
    tree |= {"classes": [*tree["classes"], "tram"], "image_width": None, "retention": "squall"}
    assert call_cli("train", write_config(tmp_path / "a.yaml", tree), "--out", tmp_path / "a") == 0
    assert re.search("no source label has .*tram", caplog.text)
    results = json.loads((tmp_path / "a/results.json").read_text())
    assert results["iou"][-1][0][-1] is None and results["mean_miou"] > 0
