"""The `KEY=VALUE,...` options of `squall report`, which filter runs and rename settings."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from ...trainers.core.errors import InputError, make_unknown_name_error
from ..storage.sweep_directory import parse_swept_value

Settings = Mapping[str, str]
"""The swept values of a run, by dotted key."""
Selector = set[tuple[str, str]]
"""Swept keys and values, spelled as in `Settings`."""


@dataclass(frozen=True)
class RunFilter:
    only: Sequence[str] = ()
    """A run must have one of the listed values of each listed key."""
    exclude: Sequence[str] = ()
    """A run must not have all settings of any one element."""

    def select_indices(self, runs: Sequence[Settings]) -> list[int]:
        allowed = {pair for text in self.only for pair in parse_selector("--only", text, runs)}
        excluded = [parse_selector("--exclude", text, runs) for text in self.exclude]
        indices = [
            index
            for index, settings in enumerate(runs)
            if all((key, settings.get(key)) in allowed for key, _ in allowed)
            and not any(selector <= settings.items() for selector in excluded)
        ]
        if runs and not indices:
            raise InputError(f"no run matches {self}")
        return indices

    def __str__(self) -> str:
        options = {"--only": self.only, "--exclude": self.exclude}
        return " ".join(f"{option} {text}" for option in options for text in options[option])


NO_FILTER = RunFilter()


class SettingNames:
    """Display names for swept settings. `names` pairs a selector with its replacement."""

    def __init__(self, names: Sequence[Sequence[str]], runs: Sequence[Settings]) -> None:
        pairs = [(parse_selector("--name", text, runs), name.strip()) for text, name in names]
        self._names = sorted(pairs, key=lambda pair: -len(pair[0]))

    def format_settings(self, settings: Settings) -> str:
        """Join `settings` as `key=value`, with each selector's name in place of its settings."""
        remaining, words = set(settings.items()), {k: f"{k}={v}" for k, v in settings.items()}
        for selector, name in self._names:
            if selector <= remaining:
                remaining -= selector
                first_key, *other_keys = (key for key in settings if key in dict(selector))
                words |= {first_key: name} | dict.fromkeys(other_keys, "")
        return ", ".join(filter(None, words.values()))


def parse_selector(option: str, text: str, runs: Sequence[Settings]) -> Selector:
    """Parse the argument `text` of `option`. Each setting must occur in one of `runs`."""
    selector = set()
    for setting in re.split(r",(?=\s*[\w.]+\s*=)", text):
        key, separator, value = map(str.strip, setting.partition("="))
        if not separator:
            raise InputError(f"{option}: expected KEY=VALUE,..., not '{text}'")
        if not (values := dict.fromkeys(run[key] for run in runs if key in run)):
            if not (keys := dict.fromkeys(key for run in runs for key in run)):
                raise InputError(f"{option}: the directory has no swept keys")
            raise make_unknown_name_error(f"swept key of {option}", key, keys)
        matches = [v for v in values if parse_swept_value(v) == parse_swept_value(value)]
        if not matches:
            raise make_unknown_name_error(f"value of {key} in {option}", value, values)
        selector.add((key, matches[0]))
    return selector
