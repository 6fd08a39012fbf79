"""The ranges of a sweep, as Tune's search-space domains."""

import math
from collections.abc import Mapping
from typing import Annotated, Any

import numpy as np
from pydantic import AfterValidator, PositiveFloat
from ray import tune
from ray.tune.search.sample import Categorical, Domain, Integer, Quantized

from ...trainers.core.errors import InputError
from ...trainers.core.seeding import make_rng
from ...trainers.core.settings import Settings, validate_ascending_bounds
from ...trainers.training.resolution import validate_settings

Sample = dict[str, Any]

_ASCENDING = AfterValidator(validate_ascending_bounds)


class _Range(Settings):
    uniform: Annotated[tuple[float, float], _ASCENDING] | None = None
    log: Annotated[tuple[PositiveFloat, PositiveFloat], _ASCENDING] | None = None
    integer: Annotated[tuple[int, int], _ASCENDING] | None = None


class _IntegerRange(Integer):
    def sample(self, config: Any = None, size: int = 1, random_state: Any = None) -> int:
        # `Integer` consumes the generator differently, which would change stored sweeps' samples.
        return math.floor(random_state.uniform(self.lower, self.upper))


def parse_domain(key: str, axis: Any) -> Domain:
    if isinstance(axis, Domain):
        return axis
    if not isinstance(axis, dict):
        raise InputError(f"sweep.{key}: expected a list of values or a range, not {axis!r}")
    match validate_settings(_Range, axis, "sweep", key):
        case _Range(uniform=(low, high), log=None, integer=None):
            return tune.uniform(low, high)
        case _Range(uniform=None, log=(low, high), integer=None):
            return tune.loguniform(low, high)
        case _Range(uniform=None, log=None, integer=(first, last)):
            return _IntegerRange(first, last + 1)
    raise InputError(f"sweep.{key}: a range is one of uniform, log or integer, with [low, high]")


def list_boundary_values(domain: Domain) -> list[Any]:
    """List the categories or the inclusive bounds of `domain`, or nothing if it has neither."""
    if isinstance(domain, Categorical):
        return domain.categories
    bounds = [getattr(domain, name, math.inf) for name in ("lower", "upper")]
    if isinstance(domain, Integer) and getattr(domain.sampler, "q", 1) == 1:
        bounds[1] -= 1
    return bounds if np.isfinite(bounds).all() else []


def round_value(domain: Domain, value: Any) -> Any:
    """Clip a number to the bounds. For short run names, keep four digits of a continuous one."""
    if not hasattr(domain, "lower"):
        return value
    is_discrete = isinstance(domain, Integer) or isinstance(domain.sampler, Quantized)
    low, high = list_boundary_values(domain) or (-math.inf, math.inf)
    return domain.cast(min(max(float(f"{value:.{12 if is_discrete else 4}g}"), low), high))


def contains_sample(ranges: Mapping[str, Domain], sample: Sample) -> bool:
    return sample.keys() == ranges.keys() and all(
        domain.is_valid(sample[key]) and round_value(domain, sample[key]) == sample[key]
        for key, domain in ranges.items()
    )


def draw_random_sample(ranges: Mapping[str, Domain], seed: int, sample_index: int) -> Sample:
    """Draw a sample that is independent of the sample count, so that a sweep can be extended."""
    sample: Sample = {}
    for key, domain in ranges.items():
        rng = make_rng(seed, "search", sample_index, key)
        sample[key] = round_value(domain, domain.sample(sample, random_state=rng))
    return sample
