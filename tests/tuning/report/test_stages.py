from reports import filter_rows, read_csv, write_synthetic_sweep
from squall.tuning.storage.run_directory import RunDirectory
from support import call_cli


def test_worst_class_has_one_value_in_all_tables(run, tmp_path):
    iou_by_seed = [[10, 50], [40, 30]]
    arguments = {"seed": [0, 1]}, lambda settings: iou_by_seed[settings["seed"]], ["road", "car"]
    assert call_cli("report", write_synthetic_sweep(tmp_path, run, *arguments)) == 0
    assert read_csv(tmp_path / "report/summary.csv")[0]["worst class"] == "20.0"
    assert read_csv(tmp_path / "report/stages.csv")[-1]["worst class"] == "road/car 20.0"


def test_start_model_is_not_called_unadapted(sweep, capsys):
    for path in sweep.glob("*/run.json"):
        record = RunDirectory(path.parent).read_record()
        record["config"]["start"] = "runs/first"
        RunDirectory(path.parent).write_record(record)
    assert call_cli("report", sweep) == 0
    assert len(filter_rows(sweep / "report/stages.csv", stage="initial model")) == 3
    assert "unadapted" not in capsys.readouterr().out
    for path in [sweep / "report/tables.tex", *sweep.glob("report/*.csv")]:
        assert "unadapted" not in path.read_text("utf-8"), path
