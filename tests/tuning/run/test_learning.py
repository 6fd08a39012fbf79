"""End-to-end tests of mIoU gains, and of which network is scored."""

import numpy as np
import pytest

from squall.tuning.run.train import train_run
from support import TINY, VAL, advance_stage, assert_identical, make_tiny_config, make_trainer

SNOW = {"name": "snow", "weather": "snow", "scenes": 4, "offset": 30, "val": VAL}
TRAINED = {"source_steps": 150, "source_optimizer": {"learning_rate": 0.01, "decoder_factor": 1}}


def measure_gains_over_source_only(tmp_path, seed):
    fog = {"name": "fog", "weather": "fog", "scenes": 16, "offset": 100}
    changes = TRAINED | {
        "source": {"scenes": 32},
        "targets": [fog | {"val": {"scenes": 8, "offset": 200}}],
        "model": {"name": "tiny", "channels": 8},
        "steps": 60,
        "steps_per_decision": 20,
        "optimizer": {"learning_rate": 0.003, "decoder_factor": 1},
        "cache": tmp_path / "cache",
        "seed": seed,
    }
    source_only = make_tiny_config(**changes, method="source-only", retention="none")
    (before,), (after,) = train_run(source_only, tmp_path / "idle")["miou"]
    for name, retention in ("mic", "none"), ("squall", "squall"):
        method = {"name": name, "confidence_threshold": 0.5}
        adapted = train_run(
            make_tiny_config(**changes, method=method, retention=retention), tmp_path / name
        )
        yield adapted["mean_miou"] - max(before, after)


def test_adaptation_outperforms_additional_source_steps(tmp_path):
    # A single run's gain varies by several points with the seed and the CPU's rounding.
    gains = [list(measure_gains_over_source_only(tmp_path / str(seed), seed)) for seed in range(4)]
    mic, squall = np.mean(gains, 0)
    assert mic > 1 and squall > 4


def test_muhdi_scores_the_generalist_head_after_every_stage(tmp_path):
    changes = TRAINED | {"method": "muhdi", "retention": "none", "source_steps": 40}
    changes |= {"targets": [*TINY["targets"], SNOW], "optimizer": {"learning_rate": 0.01}}
    changes["cache"] = tmp_path / "cache"
    full_run = train_run(make_tiny_config(**changes), tmp_path / "whole")
    # No begin_stage follows the last stage, so that row is certainly the generalist head's.
    truncated_run = train_run(
        make_tiny_config(**changes, stages=["night", "fog"]), tmp_path / "short"
    )
    assert full_run["iou"][2] == truncated_run["iou"][2]
    drops = [full_run["miou"][stage + 1][stage] - full_run["miou"][3][stage] for stage in range(3)]
    assert full_run["forgetting"] == pytest.approx(sum(drops))


def test_start_restores_the_previous_teacher_of_paper_retention(tiny_data, tmp_path):
    uninterrupted = make_trainer(tiny_data)
    while not uninterrupted.stage_finished:
        uninterrupted.train_step(None)
    advance_stage(uninterrupted)
    uninterrupted.get_model().save(tmp_path / "model.safetensors")
    continued = make_trainer(tiny_data, start=str(tmp_path), stages=["fog"])
    assert_identical(continued.retention.state_dict(), uninterrupted.retention.state_dict())
    teacher, student = continued.retention.previous_teacher, continued.student
    assert not teacher.classifier.weight.equal(student.classifier.weight)
