"""Timing of short calls."""

import timeit
from collections.abc import Callable
from statistics import median
from typing import Any


def measure_seconds(
    function: Callable[[], Any], repeat_count: int = 1, warm_up: bool = True
) -> float:
    """Return the median duration of `repeat_count` calls, after one more if `warm_up` is set."""
    durations = timeit.repeat(function, "gc.enable()", repeat=warm_up + repeat_count, number=1)
    return median(durations[warm_up:])
