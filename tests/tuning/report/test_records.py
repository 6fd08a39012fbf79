import json
import shutil

import numpy as np
import pytest
from PIL import Image

from reports import (
    UNSAFE_NAME,
    add_run,
    filter_rows,
    read_csv,
)
from squall.tuning.report.dataframe import load_results
from squall.tuning.storage.run_directory import RunDirectory
from support import ROOT, call_cli, write_config, write_tiny_dataset


@pytest.mark.parametrize(
    ("content", "message"), [("{", "damaged"), (json.dumps({"format": 9}), "newer")]
)
def test_unreadable_results_error_names_file(sweep, capsys, content, message):
    (sweep / "rare-1/results.json").write_text(content)
    assert call_cli("report", sweep) == 2
    error = capsys.readouterr().err
    assert "rare-1/results.json" in error
    assert message in error


def test_runs_with_different_labels_are_rejected(tmp_path, capsys):
    raw_config = write_tiny_dataset(tmp_path / "data")
    add_run(tmp_path / "sweep", raw_config, agent="none")
    label = next((tmp_path / "data/fog-val/labels").iterdir())
    Image.fromarray(np.asarray(Image.open(label)) // 2).save(label)
    add_run(tmp_path / "sweep", raw_config, agent="random")
    assert call_cli("report", tmp_path / "sweep") == 2
    assert "labels of target fog (val): changed between none and random" in capsys.readouterr().err
    assert not (tmp_path / "sweep/report").exists()


def test_format_1_run_ignores_user_config(tmp_path):
    output_directory = shutil.copytree(ROOT / "tests/fixtures/format-1/finished", tmp_path / "run")
    assert call_cli("report", output_directory) == 0
    curves = read_csv(output_directory / "report/curves.csv")
    write_config(output_directory / "config.yaml", {"base": "demo", "steps": 5})
    assert call_cli("report", output_directory) == 0
    assert read_csv(output_directory / "report/curves.csv") == curves != []
    (output_directory / "results.json").unlink()
    assert call_cli("report", output_directory) == 2


def test_stored_mixed_mean_is_split_into_masks_and_boxes(sweep, capsys):
    for path in sweep.glob("*/results.json"):
        directory = RunDirectory(path.parent)
        record, results = directory.read_record(), directory.read_results()
        record["config"]["targets"][1]["val"]["boxes"] = "boxes"
        for row in results["iou"]:
            row[1] = [40.0 if name == "car" else None for name in results["classes"]]
        directory.write_record(record)
        directory.write_results(results, is_finished=True)
    assert call_cli("report", sweep) == 0
    assert "against boxes, not masks: fog. Only car can have an IoU" in capsys.readouterr().out
    in_fog = filter_rows(sweep / "report/classes.csv", weather="fog")
    assert {row["class"] for row in in_fog} == {"car", "all classes"}
    finished = load_results(sweep).query("status == 'finished'")
    assert finished["box_miou"].eq(40).all()
    assert finished["mean_miou"].tolist() == finished[f"miou/{UNSAFE_NAME}"].tolist()
