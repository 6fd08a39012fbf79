"""The Python API of the commands."""

import subprocess
import sys

import numpy as np
import pytest

from squall.agents import Agent
from squall.trainers.core.errors import InputError
from squall.tuning import load_results, train
from support import TINY

SHORT_RUN = TINY | {"source_steps": 1, "steps": 2, "retention": "none", "method": "dacs"}


def define_agent(shift):
    """Define a class at run time, as a notebook cell does."""

    class ShiftedAgent(Agent):
        def act(self, observation):
            return np.roll(np.arange(self.classes), shift)

    return ShiftedAgent


def test_class_in_dict_config_trains_and_edit_is_rejected(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rows = train(SHORT_RUN | {"agent": define_agent(1), "seed": np.int64(3)}, "run")
    assert rows[["status", "seed"]].values.tolist() == [["finished", 3]]
    assert rows["mean_miou"][0] == load_results(tmp_path / "run")["mean_miou"][0] > 0
    assert train(SHORT_RUN | {"agent": define_agent(1)}, "run", ["seed=3"]).equals(rows)
    with pytest.raises(InputError, match=r"code of .*ShiftedAgent: changed"):
        train(SHORT_RUN | {"agent": define_agent(2), "seed": 3}, "run")


def test_invalid_input_raises_input_error(tmp_path):
    with pytest.raises(InputError, match="URL that is not supported"):
        train(SHORT_RUN, "memory://bucket/run")
    with pytest.raises(InputError, match="not a subclass of Agent"):
        train(SHORT_RUN | {"agent": dict}, tmp_path)
    with pytest.raises(InputError, match="torchrun --nproc-per-node 2"):
        train(SHORT_RUN | {"resources": {"workers": 2}}, tmp_path)


def test_building_parser_does_not_import_torch():
    code = "import sys, squall.tuning.cli as c; c.build_parser(); exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
