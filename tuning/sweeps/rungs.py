"""The steps at which a scheduler compares the settings of a sweep."""

import math
from bisect import bisect_right
from collections.abc import Sequence
from typing import NamedTuple

from ..config import RunConfig
from .search import SearchSettings

_MAX_ASHA_INTERVALS = 8


class Rung(NamedTuple):
    step: int
    iteration: int
    """The number of completed intervals, which the scheduler receives as `training_iteration`."""
    name: str
    """The seeds, the targets so far and the step within the stage. Scores vary far more between
    these than between settings, so only scores with the same rung name are comparable."""


def compute_rungs(configs: Sequence[RunConfig], search: SearchSettings) -> list[Rung]:
    """Compute the rungs of one setting. `configs` differ only in their seeds."""
    config, seeds = configs[0], " + ".join(map(str, sorted(config.seed for config in configs)))
    iterations, interval_count = [*range(1, search.intervals)], search.intervals
    if search.asha:
        limit = max(_MAX_ASHA_INTERVALS, search.reduction)
        *iterations, interval_count = (t for k in range(4) if (t := search.reduction**k) <= limit)
    rungs = {}
    for iteration in iterations:
        step_count = math.ceil(iteration * sum(config.stage_steps) / interval_count)
        last_step = config.source_steps + step_count - 1
        stage_index = bisect_right(config.stage_starts, last_step) - 1
        start, length = config.stage_starts[stage_index], config.stage_steps[stage_index]
        decision_count = (last_step - start) // config.steps_per_decision + 1
        step = min(length, decision_count * config.steps_per_decision)
        domains = " > ".join(" + ".join(names) for names in config.schedule[: stage_index + 1])
        name = f"seed {seeds}, {domains}, step {step} of {length}"
        rungs[name] = Rung(start + step, iteration, name)
    return [rung for rung in rungs.values() if rung.step < config.total_steps]
