import json

from squall.trainers.data.dataset import open_data
from squall.tuning.check import estimate, evaluation
from support import TINY, call_cli, make_tiny_config, write_config
from videos import make_driving_frames, write_video


def test_check_reports_input_formats_and_removes_frame_cache(tree, tmp_path, capsys):
    (tmp_path / "data/night/images/phone.heic").write_text("x")
    val = tree["targets"][1]["val"]
    val["boxes"], val["label_map"] = val.pop("labels"), {0: "car"}
    (tmp_path / "data/fog-val/labels/25.txt").write_text("0 0.5 0.5 0.4 0.4")
    config, directory = write_config(tmp_path / "my.yaml", tree), tmp_path / "out"
    assert call_cli("check", config, "--out", directory) == 0
    printed = capsys.readouterr().out
    assert "source: labels: grey values, with 0 to 10" in printed
    assert "target fog (val): YOLO boxes: 1 '0' as car" in printed
    assert "target night: phone.heic (HEIC" in (directory / "left-out.txt").read_text()
    file_names = {path.name for path in directory.rglob("*")}
    assert file_names == {".squall-files", "contact-sheet.png", "left-out.txt"}


def test_run_trains_on_video_scores_boxes_and_logs_skipped_files(tree, tmp_path, caplog):
    write_video(tmp_path / "fog/drive.ts", make_driving_frames(range(4)), rate=2)
    (tmp_path / "fog/phone.heic").write_text("x")
    (tmp_path / "data/fog-val/labels/25.txt").write_text("0 0.5 0.5 0.4 0.4")
    val = tree["targets"][1]["val"]
    val = {"images": val["images"], "boxes": val["labels"], "label_map": {0: "car"}}
    tree |= {"targets": [{"name": "fog", "images": str(tmp_path / "fog"), "val": val}], "steps": 2}
    assert (
        call_cli("train", write_config(tmp_path / "my.yaml", tree), "--out", tmp_path / "run") == 0
    )
    (iou,) = json.loads((tmp_path / "run/results.json").read_text())["iou"][-1]
    scored = [name for name, score in zip(tree["classes"], iou, strict=True) if score is not None]
    assert scored == ["car"] and "phone.heic" in caplog.text


def test_check_does_not_overwrite_user_file(tree, tmp_path):
    (tmp_path / "contact-sheet.png").write_text("user data")
    assert call_cli("check", write_config(tmp_path / "my.yaml", tree), "--out", tmp_path) == 2
    assert (tmp_path / "contact-sheet.png").read_text() == "user data"


def make_targets(count):
    return [TINY["targets"][1] | {"name": f"fog{index}"} for index in range(count)]


def test_estimate_counts_each_stage_score_and_verdict(tmp_path, monkeypatch):
    for module in estimate, evaluation:
        monkeypatch.setattr(module, "measure_seconds", lambda *_, **__: 1.0)
    config = make_tiny_config(targets=make_targets(24), retention="none", eval_every=4)
    cost = estimate.estimate_cost(config, *open_data(config, tmp_path))
    assert cost.adaptation_seconds == 24 * (6 + 1)
    # 49 rows of 25 splits, each with two scored frames and a preview; 24 rows are within a stage.
    assert cost.scoring_seconds == 49 * 25 * 3 + 24
    assert cost.verdict_seconds > 24 * 2 * 4


def test_disk_estimate_is_within_a_factor_of_one_and_a_half(tmp_path):
    changes = {"targets": make_targets(3), "retention": "squall", "steps": 4}
    config_file = write_config(tmp_path / "my.yaml", TINY | changes)
    assert call_cli("train", config_file, "--out", tmp_path / "run") == 0
    actual = sum(path.stat().st_size for path in (tmp_path / "run").rglob("*"))
    config = make_tiny_config(**changes)
    cost = estimate.estimate_cost(config, *open_data(config))
    assert 1 / 1.5 < cost.run_disk_bytes / actual < 1.5
