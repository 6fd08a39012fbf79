"""The caveats, hardware and config that accompany a report's scores."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import yaml

from .comparison import Comparison
from .records import Study


def collect_caveats(comparison: Comparison) -> list[str]:
    study = comparison.study
    overlaps = (overlap for run in study.records for overlap in run.results.get("overlaps", ()))
    return [
        *_describe_data(comparison),
        *_describe_labelled_frames(comparison),
        *_describe_box_scores(study),
        *_describe_runs(study),
        *_describe_unequal_actions(comparison),
        *(f"{overlap}." for overlap in dict.fromkeys(overlaps)),
    ]


def list_machines(study: Study) -> list[str]:
    machines = set()
    for results in filter(None, (run.results for run in study.records)):
        versions = ", ".join(f"{name} {version}" for name, version in results["versions"].items())
        machines.add(f"{results['hardware']}; {versions}")
    return sorted(machines)


def format_config(study: Study) -> str:
    """Return YAML with the keys that the runs share, and the swept values under `sweep`."""
    manifest, config = study.manifest, next((run.config for run in study.records), {})
    if manifest.base:
        axes: dict[str, Any] = {
            key: [*dict.fromkeys(r.get_setting(key) for r in study.records if key in r.settings)]
            for key in manifest.keys
        }
        # The runs include seeds from earlier commands; only the manifest has ranges and mappings.
        for key, axis in manifest.sweep.items():
            if isinstance(axis, dict) or any(isinstance(value, dict | list) for value in axis):
                axes[key] = axis
        search = {"search": manifest.search} if manifest.search else {}
        config = {"sweep": axes} | search | _drop_keys(manifest.base, manifest.keys)
    return yaml.safe_dump(config, sort_keys=False, allow_unicode=True, default_flow_style=None)


def _describe_data(comparison: Comparison) -> Iterator[str]:
    study = comparison.study
    targets = [target for run in study.records for target in run.config.get("targets", [])]
    if any(target["scenes"] for target in targets):
        yield "The scenes are generated, not photographed."
    if rendered := dict.fromkeys(target["name"] for target in targets if target["weather"]):
        yield f"The weather is rendered in: {', '.join(rendered)}."
    unscored = dict.fromkeys(target["name"] for target in targets if not target["val"])
    if study.finished and not comparison.has_labels:
        yield (
            "No target that was trained on has labels, so there is no mean mIoU or forgetting. "
            "The label-free score measures the consistency of predictions, not their accuracy."
        )
    elif study.finished and unscored:
        yield f"Excluded from mean mIoU and forgetting, for lack of a `val`: {', '.join(unscored)}."


def _describe_labelled_frames(comparison: Comparison) -> Iterator[str]:
    arms_by_counts: dict[str, dict[str, None]] = defaultdict(dict)
    for arm in comparison.arms:
        for run in arm.runs:
            counts = ", ".join(
                f"{name} {count['trained']}"
                + (f" (and {count['held_out']} held out)" if count["held_out"] else "")
                for name, count in run.results.get("labelled_frames", {}).items()
            )
            arms_by_counts[counts][arm.name] = None
    for counts, names in arms_by_counts.items():
        if counts:
            scope = f" in {'; '.join(names)}" if len(names) < len(comparison.arms) else ""
            yield f"Labelled target frames that were trained on{scope}: {counts}."


def _describe_box_scores(study: Study) -> Iterator[str]:
    domains_by_classes: dict[str, dict[str, None]] = defaultdict(dict)
    for scores in (run.scores for run in study.finished):
        for domain, row in zip(scores.domains, scores.iou[-1], strict=True):
            if row and domain in scores.box_domains:
                names = (c for c, iou in zip(scores.classes, row, strict=True) if iou is not None)
                domains_by_classes[", ".join(names)][domain] = None
    for classes, domains in domains_by_classes.items():
        yield (
            f"Scored against boxes, not masks: {', '.join(domains)}. "
            f"Only {classes} can have an IoU there, and mIoU averages no other class."
        )
    if any("box_miou" in run.metrics for run in study.finished):
        yield "The `box` columns cover those targets; all other means cover the mask targets."


def _describe_runs(study: Study) -> Iterator[str]:
    if omitted_count := len(study.unfiltered_settings) - len(study.records):
        yield f"{omitted_count} more runs are omitted by {study.run_filter}."
    if any(run.status == "stopped" for run in study.records):
        yield "Runs that were stopped early are excluded, which biases the means upwards."
    if len(study.finished) > 1 and (count := sum(not run.fingerprints for run in study.finished)):
        yield (
            f"{count} of these runs have no input fingerprints (format 1), "
            "so their data and code cannot be checked against the other runs."
        )
    agents = {run.config["agent"]["name"] for run in study.records if run.config}
    if len(agents) > 1 and not {"agent", "agent.name"} & set(study.manifest.keys):
        names = ", ".join(sorted(agents - {"none"}))
        yield f"Only the runs that mix classes had an agent ({names}); the others had none."
    if any(run.is_oracle for run in study.records):
        yield "An oracle run's agent or reward read the labels of the frames that it is scored on."


def _describe_unequal_actions(comparison: Comparison) -> Iterator[str]:
    arms_by_field = defaultdict(list)
    for arm in comparison.arms:
        for field in sorted({field for run in arm.runs for field in run.action_fields}):
            arms_by_field[field].append(arm.name)
    for field, names in arms_by_field.items():
        if len(names) < len(comparison.arms):
            yield (
                f"The agent sets `{field}` only in: {'; '.join(names)}. "
                "A difference from the other settings is not due to the ranking alone."
            )


def _drop_keys(node: Any, keys: list[str]) -> Any:
    """Return `node` without the dotted `keys`."""
    if not isinstance(node, dict):
        return node
    return {
        name: _drop_keys(value, [k.partition(".")[2] for k in keys if k.startswith(f"{name}.")])
        for name, value in node.items()
        if name not in keys
    }
