import json

import numpy as np
import pytest

from squall.trainers.core.errors import InputError
from squall.trainers.data.dataset import open_data
from squall.tuning.config import load_config
from squall.tuning.report.comparison import Comparison
from squall.tuning.report.notes import collect_caveats
from squall.tuning.report.records import read_study
from squall.tuning.run.folds import FoldRun, list_fold_configs
from squall.tuning.verdict.held_out import apply_held_out_counts
from squall.tuning.verdict.record import read_verdict
from support import TINY, call_cli, make_tiny_config, write_config

NIGHT = TINY["targets"][0] | {"val": None, "labelled": {"scenes": 6, "offset": 30}}
CONFIG = TINY | {"targets": [NIGHT], "source": {"scenes": 4}, "steps": 2, "source_steps": 2}


def train(directory, **changes):
    config_file = write_config(directory / "my.yaml", CONFIG | changes)
    assert call_cli("train", config_file, "--out", directory / "run") == 0
    results = json.loads((directory / "run/results.json").read_text())
    return results, read_verdict(directory / "run").weathers[0]


@pytest.fixture(scope="module")
def run_directory(tmp_path_factory):
    train(directory := tmp_path_factory.mktemp("held-out"), labelled_holdout=0.5)
    return directory / "run"


def test_held_out_frames_decide_the_verdict(run_directory):
    results = json.loads((run_directory / "results.json").read_text())
    domain = read_verdict(run_directory).weathers[0]
    assert results["labelled_frames"] == {"night": {"trained": 3, "held_out": 3}}
    caveats = collect_caveats(Comparison(read_study(run_directory)))
    assert "Labelled target frames that were trained on: night 3 (and 3 held out)." in caveats
    assert domain.reason.startswith("mIoU on 3 held-out frames")
    assert domain.after.iou == pytest.approx(results["labelled_score"])


def test_frames_that_start_trained_on_are_not_held_out(run_directory):
    def list_held_out(scene_count, offset):
        night = NIGHT | {"labelled": {"scenes": scene_count, "offset": offset}}
        changes = {"start": str(run_directory), "targets": [night], "labelled_holdout": 0.4}
        scoring = open_data(load_config(CONFIG | changes))[1]
        return [entry.name for entry in scoring.held_out["night"].entries]

    assert list_held_out(5, 28) == ["scene-28", "scene-29"]
    with pytest.raises(InputError, match="no frame can be held out"):
        list_held_out(3, 30)


def test_cross_validation_scores_each_frame_with_the_model_that_lacks_it(tmp_path, monkeypatch):
    save_artifacts, scored_names = FoldRun._save_artifacts, []

    def record_frames(run, model):
        names = {entry.name for entry in run.scoring_data.held_out["night"].entries}
        assert names.isdisjoint(entry.name for entry in run.data.labelled["night"].frames.entries)
        scored_names.extend(names)
        save_artifacts(run, model)

    monkeypatch.setattr(FoldRun, "_save_artifacts", record_frames)
    results, domain = train(tmp_path, labelled_folds=2)
    assert sorted(scored_names) == [f"scene-{number}" for number in range(30, 36)]
    assert results["labelled_frames"] == {"night": {"trained": 6, "held_out": 0}}
    assert domain.reason.startswith("mIoU on 6 held-out frames")
    assert domain.after.iou == pytest.approx(results["labelled_score"])


def test_guide_never_trains_on_the_scored_frames():
    guide = {"labelled_holdout": None, "steps": 3}
    config = load_config(CONFIG | {"guide": guide, "labelled_holdout": 0.5, "labelled_folds": 3})
    assert (config.guide.labelled_holdout, config.guide.labelled_folds) == (0.5, None)
    guides = [fold.guide for fold in list_fold_configs(config)]
    assert [(g.labelled_folds, g.labelled_fold) for g in guides] == [(3, 0), (3, 1), (3, 2)]


def test_cross_validation_rejects_several_workers():
    with pytest.raises(InputError, match="labelled_folds: requires one worker"):
        make_tiny_config(targets=[NIGHT], labelled_folds=2, resources={"workers": 2})


@pytest.mark.parametrize(
    ("true_positives", "direction"),
    [([58, 60, 62], "better"), ([42, 40, 38], "worse"), ([90, 45, 45], "unclear")],
)
def test_margin_grows_with_the_spread_between_frames(run_directory, true_positives, direction):
    domain = read_verdict(run_directory).weathers[0]
    counts = np.zeros((3, 2, 3, len(domain.classes)), int)
    counts[:, :, 1, 0], counts[:, 0, 0, 0], counts[:, 1, 0, 0] = 100, 50, true_positives
    apply_held_out_counts(domain, counts)
    assert (domain.direction, domain.classes[0].direction) == (direction, direction)
    assert (domain.before.iou, domain.after.iou) == pytest.approx((50, np.mean(true_positives)))
