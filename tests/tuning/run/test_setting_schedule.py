import pytest

from squall.trainers.core.errors import InputError
from squall.tuning.config import load_config
from squall.tuning.run.train import execute_run
from squall.tuning.storage.run_directory import RunDirectory
from support import TINY, make_tiny_config, read_model_bytes

CHANGED_VALUES = {
    "optimizer.learning_rate": 0.004,
    "method.confidence_threshold": 0.2,
    "agent.learning_rate": 0.02,
}
SCHEDULE = [
    {"step": 0, "values": {"optimizer.learning_rate": 0.002}},
    {"step": 4, "values": CHANGED_VALUES},
]


def test_settings_change_at_their_step_and_survive_a_pause(tmp_path):
    def record_values(run, step):
        if step > config.source_steps:
            trainer = run.env.trainer
            groups = [
                o.param_groups[0] for o in (trainer.updater.optimizers[0], run.agent.optimizer)
            ]
            rate = groups[0].get("peak_lr", groups[0]["lr"])
            values[step] = rate, trainer.method.settings.confidence_threshold, groups[1]["lr"]

    def pause_at_next_decision(run, step):
        if step > max(config.source_steps, *run.recorder.resumed_from, 0):
            run.pause()

    values = {}
    agent = {"name": "heuscm", "decisions_per_update": 2}
    config = make_tiny_config(agent=agent, setting_schedule=SCHEDULE)
    execute_run(config, RunDirectory(tmp_path / "whole"), tmp_path, record_values)
    assert values[8] == values[10] == (0.002, 0.1, 0.003)
    assert values[12] == values[18] == (0.004, 0.2, 0.02)

    directory = RunDirectory(tmp_path / "paused")
    for _ in range(3):
        execute_run(config, directory, tmp_path, pause_at_next_decision)
    assert (directory.status, directory.read_results()["step"]) == ("unfinished", 12)
    execute_run(config, directory, tmp_path, lambda *_: None)
    assert read_model_bytes(directory.path) == read_model_bytes(tmp_path / "whole")


def test_empty_schedule_is_not_dumped():
    assert "setting_schedule" not in make_tiny_config().model_dump()


@pytest.mark.parametrize(
    ("schedule", "message"),
    [
        (SCHEDULE[::-1], "the steps must increase"),
        ([{"step": 2, "values": {"batch_size": 4}}], "batch_size cannot change"),
        ([{"step": 2, "values": {"method.rounds": 4}}], "method.rounds cannot change"),
        ([{"step": 2, "values": {"optimizer.learning_rate": -1}}], "greater than 0"),
        ([{"step": 2, "values": {"optimizer.decoder_factor": 1}}], "exactly 1"),
    ],
)
def test_invalid_schedule_is_rejected(schedule, message):
    with pytest.raises(InputError, match=message):
        load_config(TINY | {"agent": "heuscm", "setting_schedule": schedule})
