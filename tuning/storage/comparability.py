"""Validation that compared runs used the same data, weights and code."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import TypedDict

from ...trainers.core.errors import InputError

CODE_PREFIX = "code of "
"""The start of the fingerprint key of a plug-in class."""
_DATA_ROOT_KEYS = {"data_root", "roots"}


class Fingerprint(TypedDict):
    content: str
    place: str
    """The dotted config key that references the input."""
    origin: str
    """Equal for two configs that reference the same paths or the same class."""


Fingerprints = dict[str, Fingerprint]
"""Fingerprints under keys such as `labels of target night (val)`."""


def validate_comparable(runs: Mapping[str, Fingerprints], swept_keys: Iterable[str] = ()) -> None:
    """Raise `InputError` if an input differs between `runs`, unless a swept key selects it."""
    swept_sections = {key.partition(".")[0] for key in swept_keys}
    if swept_sections & _DATA_ROOT_KEYS:
        swept_sections |= {"source", "targets"}
    versions: dict[tuple[str, str], dict[str, str]] = defaultdict(dict)
    for name, fingerprints in runs.items():
        for key, fingerprint in fingerprints.items():
            is_swept = fingerprint["place"].partition(".")[0] in swept_sections
            origin = fingerprint["origin"] if is_swept else ""
            versions[key, origin].setdefault(fingerprint["content"], name)
    lines = [
        f"  {key}: changed between {' and '.join(names.values())}"
        for (key, _), names in versions.items()
        if len(names) > 1
    ]
    if lines:
        advice = "Restore the changed inputs, or rerun all runs with another --out."
        raise InputError("\n".join(["these runs cannot be compared:", *lines, advice]))
