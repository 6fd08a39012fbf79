"""Data-parallel trials on Ray Train. test_recovery.py covers killed workers."""

import pytest

from failing_rank import HELPERS_DIRECTORY, make_failing_config
from support import run_cli_process, write_config

pytestmark = pytest.mark.slow


def test_exception_on_one_rank_fails_the_run_without_a_retry(tmp_path):
    config, out = write_config(tmp_path / "c.yaml", make_failing_config(1)), tmp_path / "sweep#1"
    code, output = run_cli_process("sweep", config, "--out", out, cwd=HELPERS_DIRECTORY)
    assert code == 1, output
    assert "ValueError: injected on rank 1" in (out / "run/failure.txt").read_text()
    assert '"resumed_from": []' in (out / "run/progress.json").read_text()
