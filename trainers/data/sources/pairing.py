"""Pairing of each image with its mask or its reference image, by file name."""

import re
from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Literal, NamedTuple

from ...core.errors import InputError, raise_errors
from .directories import strip_extension
from .layouts import LAYOUTS

_SAMPLED_IMAGE_COUNT, _MAX_NEIGHBOURS, _MAX_RULES = 50, 12, 8
_WORD_END = re.compile(r"(?<=[^\W_])(?=[\W_]|$)|(?<=\d)(?=\D)")


class _SuffixRule(NamedTuple):
    """A rule that replaces `image_suffix` in an image's stem with `paired_suffix`."""

    image_suffix: str
    paired_suffix: str

    def replace_suffix(self, stem: str) -> str | None:
        if not stem.endswith(self.image_suffix):
            return None
        return stem.removesuffix(self.image_suffix) + self.paired_suffix


def pair_files(
    images: Mapping[str, Path],
    files: Mapping[str, Path],
    directory: Path,
    file_type: Literal["label", "reference"],
    suffix: str | None = None,
) -> dict[str, Path]:
    """Map each name in `images` to one of `files`, among those whose stem ends in `suffix`."""
    paths_by_stem = defaultdict(list)
    for name, path in files.items():
        if strip_extension(name).endswith(suffix or ""):
            paths_by_stem[strip_extension(name)].append(path)
    paired_stems = {
        stem: next(filter(paths_by_stem.get, _iterate_standard_stems(stem, file_type)), None)
        for stem in map(strip_extension, images)
    }
    applied_rule = _SuffixRule("", suffix or "")
    if missing_count := list(paired_stems.values()).count(None):
        stems = list(paired_stems)
        rule, pair_count = _infer_suffix_rule(stems, paths_by_stem, directory, file_type)
        if rule and pair_count > len(stems) - missing_count and 2 * pair_count >= len(stems):
            applied_rule, paired_stems = rule, {stem: rule.replace_suffix(stem) for stem in stems}
    pairs, errors = {}, []
    for name, image in images.items():
        stem = strip_extension(name)
        paths = paths_by_stem.get(paired_stems[stem] or "", [])
        if len(paths) == 1:
            pairs[name] = paths[0]
        elif paths:
            errors.append(f"{image}: several {file_type}s: {', '.join(map(str, paths))}")
        else:
            expected_stem = applied_rule.replace_suffix(stem) or stem
            errors.append(f"{image}: no {file_type} named {expected_stem}.* in {directory}")
    raise_errors(errors)
    return pairs


def _iterate_standard_stems(stem: str, file_type: str) -> Iterator[str]:
    """Yield `stem`, then the stems that the public data sets would use for the paired file."""
    yield stem
    for layout in LAYOUTS.values():
        # `rpartition` also handles Foggy Cityscapes, whose names continue after the suffix.
        suffix = layout.images[0].suffix
        if frame_name := stem.rpartition(suffix)[0] if suffix else stem:
            patterns = layout.labels if file_type == "label" else (layout.references,)
            yield from (frame_name + pattern.suffix for pattern in patterns if pattern)


def _infer_suffix_rule(
    stems: list[str], candidates: Mapping[str, object], directory: Path, file_type: str
) -> tuple[_SuffixRule | None, int]:
    """Return the rule that maps the most `stems` to `candidates`, and the number that it maps."""
    sorted_candidates = sorted(candidates)
    sample = stems[:: -(-len(stems) // _SAMPLED_IMAGE_COUNT)]
    votes = Counter(rule for stem in sample for rule in _propose_rules(stem, sorted_candidates))
    rules_by_result: dict[tuple[str | None, ...], _SuffixRule] = {}
    for rule, _ in votes.most_common(_MAX_RULES):
        result = (stem if stem in candidates else None for stem in map(rule.replace_suffix, stems))
        rules_by_result.setdefault(tuple(result), rule)
    counts = {rule: len(stems) - result.count(None) for result, rule in rules_by_result.items()}
    max_count = max(counts.values(), default=0)
    best_rules = [rule for rule, count in counts.items() if count == max_count]
    if len(best_rules) > 1 and max_count == len(stems):
        suffixes = " or ".join(sorted(f"'{rule.paired_suffix}'" for rule in best_rules))
        advice = "select one with `label_suffix`" if file_type == "label" else "remove all but one"
        raise InputError(f"{directory}: an image's {file_type} could end in {suffixes}; {advice}")
    return next(iter(best_rules), None), max_count


def _propose_rules(stem: str, sorted_candidates: list[str]) -> list[_SuffixRule]:
    """Derive rules from the longest prefix of `stem` that one of `sorted_candidates` shares."""
    for match in reversed(list(_WORD_END.finditer(stem, stem.rfind("/") + 1))):
        prefix, suffix = stem[: match.start()], stem[match.start() :]
        # Candidates that continue `prefix` with a digit belong to other frames: skip that range.
        start, digits_start, digits_end, end = (
            bisect_left(sorted_candidates, prefix + bound) for bound in ("", "0", ":", "\U0010ffff")
        )
        indices = (
            *range(start, digits_start)[:_MAX_NEIGHBOURS],
            *range(digits_end, end)[:_MAX_NEIGHBOURS],
        )
        # Suffixes that both contain a number also belong to different frames.
        if rules := [
            _SuffixRule(suffix, other)
            for other in (sorted_candidates[index][len(prefix) :] for index in indices)
            if "/" not in other and not (_has_number(suffix) and _has_number(other))
        ]:
            return rules
    return []


def _has_number(text: str) -> bool:
    return re.search(r"(?<![^\W_])\d+(?![^\W_])", text) is not None
