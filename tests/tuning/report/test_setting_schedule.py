import re

from reports import PageParser
from squall.tuning.storage.run_directory import RunDirectory
from squall.tuning.storage.sweep_directory import SweepDirectory
from support import call_cli

SCHEDULE = [
    {"step": 0, "values": {"optimizer.learning_rate": 0.001, "method.teacher_decay": 0.9}},
    {"step": 4, "values": {"optimizer.learning_rate": 0.00125}},
]


def test_selected_schedule_is_shown_with_its_replay_command(sweep, capsys):
    directory = SweepDirectory(sweep)
    directory.manifest.search = {"pbt": True}
    directory.save_manifest()
    assert call_cli("report", sweep) == 0
    assert "The selected setting kept its initial values." in capsys.readouterr().out
    for run in map(RunDirectory, sweep.glob("rare-*")):
        record = run.read_record()
        record["config"]["setting_schedule"] = SCHEDULE
        run.write_record(record)
    assert call_cli("report", sweep) == 0
    for text in (capsys.readouterr().out, PageParser(sweep / "report/index.html").text):
        assert re.search(r"(?s)Winning schedule.*0\s*0\.001\s*0\.9\s*4\s*0\.00125\s*0\.9", text)
        assert f"squall train {sweep}/rare-0/run.json --out replay" in text
        assert "kept its initial values" not in text
