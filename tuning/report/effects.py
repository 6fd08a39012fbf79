"""The effect of each swept key, from the arms that differ in that key alone."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

from .arms import Arm, mark_oracle
from .filters import SettingNames
from .intervals import Difference, compute_paired_difference


@dataclass(frozen=True)
class Contrast:
    """The mean difference over `pairs`, each of an arm and its reference arm."""

    name: str
    pairs: Sequence[tuple[Arm, Arm]]

    def compute_difference(self, metric: str) -> Difference:
        """Average each seed over all pairs, so that the interval has one sample per seed."""
        sides = [[pair[side].get_values_by_seed(metric) for pair in self.pairs] for side in (0, 1)]
        seeds = sorted(set.intersection(*(set(values) for side in sides for values in side)))
        return compute_paired_difference(
            *({seed: fmean(values[seed] for values in side) for seed in seeds} for side in sides)
        )


@dataclass(frozen=True)
class Effect:
    """The effect of one value of a key, against the baseline's value of that key."""

    mean: Contrast
    conditional: Sequence[Contrast]
    """One contrast for each combination of the other keys; empty if there is only one."""


def list_effects(arms: Sequence[Arm], baseline: Arm, names: SettingNames) -> list[Effect]:
    """Return the effects of all swept values, or an empty list unless two keys vary."""
    keys = [key for key in baseline.settings if len({arm.settings.get(key) for arm in arms}) > 1]
    if len(keys) < 2:
        return []
    # Arms with equal swept values differ in an unswept key, so their reference is ambiguous.
    counts = Counter(frozenset(arm.settings.items()) for arm in arms)
    unique = {s: arm for arm in arms if counts[s := frozenset(arm.settings.items())] == 1}
    effects = []
    for key in keys:
        pairs_by_value, reference_setting = defaultdict(list), {key: baseline.settings[key]}
        for arm in unique.values():
            reference = unique.get(frozenset((arm.settings | reference_setting).items()))
            if reference and reference is not arm and key in arm.settings:
                pairs_by_value[arm.settings[key]].append((arm, reference))
        other_keys = [other for other in keys if other != key]
        effects += [_build_effect(key, other_keys, p, names) for p in pairs_by_value.values()]
    return effects


def _build_effect(
    key: str, other_keys: list[str], pairs: list[tuple[Arm, Arm]], names: SettingNames
) -> Effect:
    def format_keys(arm: Arm, *keys: str) -> str:
        settings = {k: arm.settings[k] for k in keys if k in arm.settings}
        return names.format_settings(settings) or ", ".join(settings.values())

    def build_contrast(name: str, pairs: list[tuple[Arm, Arm]]) -> Contrast:
        runs = [run for pair in pairs for arm in pair for run in arm.runs]
        return Contrast(mark_oracle(name, runs), pairs)

    value_name, reference_name = (format_keys(arm, key) for arm in pairs[0])
    name = f"{value_name} vs {reference_name.removeprefix(f'{key}=')}"
    conditional = [
        build_contrast(f"{name}, with {format_keys(pair[0], *other_keys)}", [pair])
        for pair in pairs
    ]
    if len(pairs) == 1:
        return Effect(conditional[0], [])
    return Effect(build_contrast(name, pairs), conditional)
