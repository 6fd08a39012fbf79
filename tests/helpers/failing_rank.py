"""A method that raises on one rank of a data-parallel run, while the others wait for that rank."""

from pathlib import Path

from squall.agents import Choice
from squall.trainers.distributed.process_group import get_rank
from squall.trainers.methods import SourceOnly
from support import TINY


class FailingSettings(Choice):
    rank: int


class Failing(SourceOnly):
    settings: FailingSettings

    def train_step(self, step, backward):
        if step.index == 1 and get_rank() == self.settings.rank:
            raise ValueError(f"injected on rank {get_rank()}")
        return super().train_step(step, backward)


def make_failing_config(rank):
    method = {"name": f"{__name__}:Failing", "rank": rank}
    resources = {"cpus": 1, "workers": 2}
    return TINY | {"method": method, "retention": "none", "source_steps": 0, "resources": resources}


HELPERS_DIRECTORY = Path(__file__).parent
"""The working directory from which a command can import `Failing`."""
