"""A sweep's arms, its baseline, and the arm that its objective selects."""

from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

from ...trainers.core.errors import make_unknown_name_error
from .arms import Arm, group_runs_into_arms
from .effects import Contrast, list_effects
from .filters import SettingNames
from .records import Study, get_initial_model_title

METRIC_TITLES = {
    "unadapted_miou": "unadapted",
    "mean_miou": "mean mIoU",
    "worst_class_iou": "worst class",
    "forgetting": "forgetting",
    "peak_forgetting": "peak forgetting",
    "source_miou": "source mIoU",
    "label_free_score": "label-free score",
}
BOX_METRIC_TITLES = {
    "box_miou": "box mIoU",
    "box_forgetting": "box forgetting",
    "box_peak_forgetting": "box peak forgetting",
}
"""The metrics of the box-scored targets, which only a run that also has masks reports."""
OUTCOMES = {
    **dict.fromkeys(("mean_miou", "box_miou"), ("better", "worse")),
    **dict.fromkeys(("forgetting", "box_forgetting"), ("forgets more", "forgets less")),
    "label_free_score": ("higher", "lower"),
}
"""The words for a significantly higher and a significantly lower value of each metric."""
_OBJECTIVES = {
    "label-free": ("label_free_score", "the label-free score"),
    "labelled": ("labelled_score", "mIoU on the held-out labelled frames"),
    "oracle": ("mean_miou", "target mIoU (oracle: this reads target labels)"),
}


class Selection(NamedTuple):
    arm: Arm | None = None
    text: str = ""


class Comparison:
    def __init__(
        self, study: Study, baseline: str | None = None, names: Sequence[Sequence[str]] = ()
    ) -> None:
        """`names` pairs `KEY=VALUE,...` selectors with their display names."""
        self.study = study
        setting_names = SettingNames(names, study.unfiltered_settings)
        self.arms = group_runs_into_arms(study.finished, setting_names)
        self.baseline = _select_baseline(self.arms, baseline)
        self.challengers = [arm for arm in self.arms if arm is not self.baseline]
        self.effects = (
            list_effects(self.arms, self.baseline, setting_names) if self.baseline else []
        )
        self.domains = list(dict.fromkeys(d for run in study.finished for d in run.scores.domains))
        self.has_labels = any(arm.get_values_by_seed("mean_miou") for arm in self.arms)
        has_box_metrics = any("box_miou" in run.metrics for run in study.finished)
        self.metric_titles = METRIC_TITLES | (BOX_METRIC_TITLES if has_box_metrics else {})
        self.metric_titles["unadapted_miou"] = get_initial_model_title(study.finished)
        if any("labelled_score" in run.metrics for run in study.finished):
            self.metric_titles["labelled_score"] = "labelled score"
        # Forgetting accompanies mIoU, because a model that learns nothing forgets nothing.
        metrics = ["mean_miou", "forgetting"] if self.has_labels else ["label_free_score"]
        self.compared_metrics = metrics + ["box_miou", "box_forgetting"] * has_box_metrics

    def select_top_arms(self, max_count: int) -> list[Arm]:
        """Return the baseline, then the best `max_count` other arms in the sweep's order."""
        metric = self.compared_metrics[0]
        top = sorted(self.challengers, key=lambda arm: -(arm.compute_mean(metric) or 0))[:max_count]
        return [self.baseline, *(arm for arm in self.arms if arm in top)] if self.baseline else []

    def list_baseline_contrasts(self, arms: Sequence[Arm]) -> list[Contrast]:
        baseline = self.baseline
        return [Contrast(a.name, [(a, baseline)]) for a in arms if baseline and a is not baseline]

    def rank_arms(self, metric: str) -> list[Arm]:
        """Sort the arms by descending `metric`, each reduced to the seeds that all arms have."""
        arms = [arm for arm in self.arms if arm.get_values_by_seed(metric)]
        seed_sets = [set(arm.get_values_by_seed(metric)) for arm in arms]
        if not (arms and (seeds := set.intersection(*seed_sets))):
            return []
        reduced_arms = [arm.select_seeds(seeds) for arm in arms]
        return sorted(reduced_arms, key=lambda arm: -(arm.compute_mean(metric) or 0))

    def describe_common_seeds(self, ranking: Sequence[Arm]) -> str:
        """Return a caveat if `ranking`, from `rank_arms`, omits a finished seed."""
        if all(len(arm.runs) <= len(ranking[0].runs) for arm in self.arms):
            return ""
        return (
            f"The ranking uses only the seeds {[run.seed for run in ranking[0].runs]}, which all "
            "settings have finished; the tables use every finished seed."
        )

    @cached_property
    def selection(self) -> Selection:
        """The arm with the highest mean objective on the seeds that all arms have finished."""
        metric, title = _OBJECTIVES[self.study.manifest.objective]
        has_stopped_runs = any(run.status == "stopped" for run in self.study.records)
        arm_count = sum(bool(arm.get_values_by_seed(metric)) for arm in self.arms)
        if arm_count < (1 if has_stopped_runs else 2):
            return Selection()
        if not (ranking := self.rank_arms(metric)):
            return Selection(text="Nothing is selected: no seed has finished with all settings.")
        reason = "the only setting that finished"
        if len(ranking) > 1:
            first, second = (arm.compute_mean(metric) for arm in ranking[:2])
            reason = f"with {first:.1f} against {second:.1f} for {ranking[1].name}"
        return Selection(ranking[0], f"Selected by {title}: {ranking[0].name}, {reason}.")


def _select_baseline(arms: list[Arm], requested: str | None) -> Arm | None:
    """Among the arms with the `requested` settings, return the first with most `none` values."""
    if requested:
        settings = {setting.strip() for setting in requested.split(",")}
        matching = [
            arm
            for arm in arms
            if settings <= {*arm.name.split(", "), *map("=".join, arm.settings.items())}
        ]
        if not matching:
            raise make_unknown_name_error("baseline", requested, [arm.name for arm in arms])
        arms = matching
    return max(arms, key=lambda arm: list(arm.settings.values()).count("none"), default=None)
