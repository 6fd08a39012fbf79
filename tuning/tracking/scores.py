"""The stage × target matrix of class IoU scores, and the metrics derived from it."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from ...trainers.inference.metrics import ClassScores, compute_optional_mean

Series = Sequence[float | None]
"""The scores of one target: before adaptation, then after each completed stage."""


def compute_drop(series: Series, stage_index: int) -> float | None:
    """Return the score after stage `stage_index` minus the last score (a term of equation 7)."""
    initial = series[stage_index + 1] if stage_index + 1 < len(series) else None
    return None if initial is None or series[-1] is None else initial - series[-1]


def compute_peak_drop(series: Series, stage_index: int) -> float | None:
    """Return the maximum score since stage `stage_index` minus the last score."""
    later_scores = [score for score in series[stage_index + 1 :] if score is not None]
    return max(later_scores) - later_scores[-1] if later_scores else None


def sum_ignoring_none(values: Series) -> float | None:
    present = [value for value in values if value is not None]
    return sum(present) if present else None


@dataclass
class Scores:
    """The score matrix of one run, with the field names of `results.json`.

    Box scores cover one class and are not comparable with mask scores. If a run has both types, the
    aggregates cover the mask targets, and `box_scores` covers the box targets.
    """

    domains: list[str]
    classes: list[str]
    stages: list[list[str]]
    iou: list[list[ClassScores | None]] = field(default_factory=list)
    """Row 0 is before adaptation and row s after stage s. `None` marks an unscored target."""
    source_iou: list[ClassScores | None] = field(default_factory=list)
    earlier: list[str] = field(default_factory=list)
    """The targets that the `start` model was adapted to. Row 0 counts as their stage."""
    interim: list[dict[str, Any]] = field(default_factory=list)
    """Scores within a stage: the `step`, the `row` that ends the stage, and one row of `iou`."""
    box_domains: list[str] = field(default_factory=list)
    """The targets that are scored against bounding boxes."""

    @classmethod
    def from_results(cls, results: dict[str, Any]) -> Scores:
        return cls(**{name: results[name] for name in results.keys() & cls.__dataclass_fields__})

    def truncate_rows(self, row: int) -> Scores:
        """Return a copy without the rows after `row`."""
        return replace(self, iou=self.iou[: row + 1], source_iou=self.source_iou[: row + 1])

    def get_interim_scores(self, point: dict[str, Any]) -> Scores:
        """Return a copy whose last row is `point`, an element of `interim`."""
        row = point["row"]
        return replace(
            self, iou=[*self.iou[:row], point["iou"]], source_iou=[*self.source_iou[:row], None]
        )

    def get_latest(self) -> Scores:
        is_in_stage = self.interim and self.interim[-1]["row"] == len(self.iou)
        return self.get_interim_scores(self.interim[-1]) if is_in_stage else self

    def get_history(self, stage_starts: Sequence[int]) -> dict[int, Scores]:
        """Return the scores at each evaluated step, sorted by step."""
        points = {stage_starts[row]: self.truncate_rows(row) for row in range(len(self.iou))}
        points |= {point["step"]: self.get_interim_scores(point) for point in self.interim}
        return dict(sorted(points.items()))

    @property
    def miou(self) -> list[list[float | None]]:
        return [[compute_optional_mean(scores or []) for scores in row] for row in self.iou]

    @property
    def source_miou(self) -> list[float | None]:
        return [compute_optional_mean(scores or []) for scores in self.source_iou]

    @property
    def stage_by_domain(self) -> dict[int, int]:
        """The stage index of each trained target, keyed by the target's column index."""
        stages = enumerate([self.earlier, *self.stages], -1)
        return {self.domains.index(name): index for index, names in stages for name in names}

    @property
    def box_scores(self) -> Scores | None:
        """The scores of the box targets, if the run also has scored mask targets."""
        if not self.box_domains:
            return None
        scored = {self.domains[i] for i in self.stage_by_domain if any(row[i] for row in self.iou)}
        if not set() < scored.intersection(self.box_domains) < scored:
            return None
        earlier, *stages = (
            [name for name in names if name in self.box_domains]
            for names in (self.earlier, *self.stages)
        )
        return replace(self, box_domains=[], earlier=earlier, stages=stages)

    def compute_mean_miou(self, row: int = -1) -> float | None:
        """Average mIoU over the trained targets."""
        return compute_optional_mean(map(compute_optional_mean, self._get_trained_scores(row)))

    def compute_class_iou(self, row: int = -1) -> ClassScores:
        """Average the IoU of each class over the trained targets."""
        table = self._get_trained_scores(row)
        return [compute_optional_mean(iou[i] for iou in table) for i in range(len(self.classes))]

    def find_worst_class(self, row: int = -1) -> tuple[float, str] | None:
        pairs = zip(self.compute_class_iou(row), self.classes, strict=True)
        return min(((score, name) for score, name in pairs if score is not None), default=None)

    def compute_forgetting(self, class_index: int | None = None) -> float | None:
        """Compute equation 7 of Yang et al. for mIoU, or for the IoU of class `class_index`."""
        stages = self._get_aggregated_stages().items()
        drops = [compute_drop(self.get_series(i, class_index), stage) for i, stage in stages]
        return sum_ignoring_none(drops)

    def compute_class_forgetting(self) -> ClassScores:
        return [self.compute_forgetting(index) for index in range(len(self.classes))]

    def compute_peak_forgetting(self) -> float | None:
        stages = self._get_aggregated_stages().items()
        return sum_ignoring_none([compute_peak_drop(self.get_series(i), s) for i, s in stages])

    def compute_totals(self) -> dict[str, float | None]:
        drops = (drop for drop in self.compute_class_forgetting() if drop is not None)
        return self._compute_aggregates() | {
            "source_miou": self.source_miou[-1],
            "worst_class_forgetting": max(drops, default=None),
        }

    def to_results(self) -> dict[str, Any]:
        matrices = {"miou": self.miou, "source_miou": self.source_miou}
        return matrices | self._compute_aggregates() | vars(self)

    def get_series(self, domain_index: int, class_index: int | None = None) -> Series:
        """Return the target's mIoU in each row, or its IoU of class `class_index`."""
        column = [row[domain_index] for row in self.iou]
        if class_index is None:
            return [compute_optional_mean(iou or []) for iou in column]
        return [iou[class_index] if iou else None for iou in column]

    def _compute_aggregates(self) -> dict[str, float | None]:
        boxes = self.box_scores
        return {
            "mean_miou": self.compute_mean_miou(),
            "forgetting": self.compute_forgetting(),
            "peak_forgetting": self.compute_peak_forgetting(),
            "box_miou": boxes.compute_mean_miou() if boxes else None,
            "box_forgetting": boxes.compute_forgetting() if boxes else None,
            "box_peak_forgetting": boxes.compute_peak_forgetting() if boxes else None,
        }

    def _get_aggregated_stages(self) -> dict[int, int]:
        excluded = self.box_domains if self.box_scores else []
        return {i: s for i, s in self.stage_by_domain.items() if self.domains[i] not in excluded}

    def _get_trained_scores(self, row: int) -> list[ClassScores]:
        return [iou for index in self._get_aggregated_stages() if (iou := self.iou[row][index])]
