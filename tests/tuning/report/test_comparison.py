import re

from reports import (
    PageParser,
    add_run,
    read_csv,
)
from squall.tuning.report.comparison import Comparison
from squall.tuning.report.records import read_study
from squall.tuning.storage.run_directory import RunDirectory
from squall.tuning.storage.sweep_directory import SweepDirectory
from support import TINY, call_cli


def test_baseline_option_selects_arm(sweep, capsys):
    assert Comparison(read_study(sweep), "agent=rare").baseline.name == "agent=rare"
    assert call_cli("report", sweep, "--baseline", "agent=rear") == 2
    assert "did you mean 'agent=rare'" in capsys.readouterr().err


def test_selection_lists_common_seeds(sweep, capsys):
    assert call_cli("report", sweep) == 0
    assert "agent=rare, with 44.8 against 42.8 for agent=random.\n" in capsys.readouterr().out
    # Without its best seed, `rare` is behind `random` in the table.
    (sweep / "rare-2/results.json").unlink()
    (sweep / "random-0/results.json").unlink()
    assert call_cli("report", sweep) == 0
    assert re.search(r"agent=rare, with 45.0 .*\n.* only the seeds \[1\]", capsys.readouterr().out)


def test_unlabelled_sweep_compares_label_free_score(tmp_path, capsys, figures):
    raw_config = TINY | {"targets": [target | {"val": None} for target in TINY["targets"]]}
    for agent in ("none", "rare"):
        add_run(tmp_path, raw_config, agent=agent)
    assert call_cli("report", tmp_path) == 0
    for text in (capsys.readouterr().out, PageParser(tmp_path / "report/index.html").text):
        assert "n/a" not in text
        assert "No target that was trained on has labels" in text
        assert re.search(r"agent=rare\s*1 (better|unclear|worse)", text)
        assert re.search(r"pairs\s*label-free score\s*verdict", text)
    verdicts = read_csv(tmp_path / "report/verdicts.csv")
    assert [(row["run"], row["weather"]) for row in verdicts][1:3] == [
        ("none", "fog"),
        ("rare", "night"),
    ]
    assert {"score after", "confidence after"} <= set(verdicts[0])
    assert (tmp_path / "report/figures/class-reward.pdf").exists()


def test_labelled_objective_selects_by_the_labelled_score(sweep):
    directory = SweepDirectory(sweep)
    directory.manifest.objective = "labelled"
    directory.save_manifest()
    for run in (RunDirectory(path.parent) for path in sweep.glob("*/results.json")):
        score = {"rare": 10.0, "none": 20.0, "random": 30.0}[run.path.name[:-2]]
        run.write_results(run.read_results() | {"labelled_score": score}, is_finished=True)
    assert Comparison(read_study(sweep)).selection.text == (
        "Selected by mIoU on the held-out labelled frames: agent=random, "
        "with 30.0 against 20.0 for agent=none."
    )


def test_only_setting_that_was_not_stopped_is_selected(sweep):
    for path in [*sweep.glob("none-*"), *sweep.glob("random-*")]:
        (path / "results.json").rename(path / "progress.json")
    assert Comparison(read_study(sweep)).selection.arm is None
    (sweep / "none-0/stopped.txt").write_text("below the cutoff")
    assert Comparison(read_study(sweep)).selection.text == (
        "Selected by the label-free score: agent=rare, the only setting that finished."
    )
