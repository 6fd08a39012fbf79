"""The schema of `verdict.json`, and the decision from target labels. Imports no PyTorch."""

from collections.abc import Iterable, Mapping, Sequence
from operator import itemgetter
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, Field, ValidationError

from ...trainers.core.errors import InputError
from ...trainers.inference.metrics import ClassScores
from ..storage.run_directory import RESULTS_FORMAT, RunDirectory, read_json

Direction = Literal["better", "unclear", "worse"]
LabelScores = Mapping[str, tuple[ClassScores, ClassScores]]
"""The class IoU against the labels before and after adaptation, by target name."""

VERDICT_FILE, PREVIEW_DIRECTORY = "verdict.json", "verdict"
LABEL_MARGIN = 0.5
_MIN_LEARNED_IOU, _MAX_LOST_IOU_RATIO = 15, 1 / 3


class Metrics(BaseModel):
    """The metrics of one model, in percent."""

    score: float
    confidence: float | None
    """`None` for a class that is never predicted."""
    agreement: float | None = None
    """The IoU against the witness."""
    iou: float | None = None
    """The IoU against the target's labels."""


class ClassMetrics(Metrics):
    share: float


class ClassVerdict(BaseModel):
    name: str
    direction: Direction
    before: ClassMetrics | None
    after: ClassMetrics


class Preview(BaseModel):
    """An image file that shows some frames beside their predictions."""

    title: str
    file: str
    """Relative to the directory of `verdict.json`."""
    frames: list[str]


class DomainVerdict(BaseModel):
    name: str
    direction: Direction
    """From the target's labels if it has any, otherwise equal to `label_free_direction`."""
    reason: str
    label_free_direction: Direction = Field(default_factory=itemgetter("direction"))
    label_free_reason: str = Field(default_factory=itemgetter("reason"))
    witness: str | None = None
    """The witness's features and training data."""
    collapsed: bool
    frames_judged: int
    frames: int
    before: Metrics | None
    """`None` if there was no unadapted model to compare with."""
    after: Metrics
    drift: float | None
    """Half the summed change of the class fractions, in percent of all pixels."""
    classes: list[ClassVerdict]
    sheets: list[Preview] = []

    @property
    def has_labels(self) -> bool:
        return self.after.iou is not None

    def apply_labels(
        self,
        before_iou: ClassScores,
        after_iou: ClassScores,
        subject: str = "mIoU against the labels",
        margin: float = LABEL_MARGIN,
        class_margins: Sequence[float] = (),
    ) -> None:
        """Decide `direction` and `reason` from the class IoU against the target's labels."""
        class_iou, margins = {}, class_margins or [margin] * len(self.classes)
        rows = zip(self.classes, before_iou, after_iou, margins, strict=True)
        for verdict, before, after, class_margin in rows:
            verdict.direction = "unclear"
            if verdict.before and before is not None and after is not None:
                verdict.before.iou, verdict.after.iou = class_iou[verdict.name] = before, after
                verdict.direction = classify_change(after - before, class_margin)
        if self.before and class_iou:
            means = [sum(iou) / len(iou) for iou in zip(*class_iou.values(), strict=True)]
            self.before.iou, self.after.iou = means
            self.direction = classify_change(means[1] - means[0], margin)
            self.reason = describe_change(subject, means, margin, class_iou)


class Verdict(BaseModel):
    format: int = RESULTS_FORMAT
    direction: Direction
    label_free_direction: Direction = Field(default_factory=itemgetter("direction"))
    weathers: list[DomainVerdict]

    @property
    def collapse(self) -> str | None:
        """The error message for the first target on which the model collapsed."""
        for domain in self.weathers:
            if domain.collapsed:
                return f"the model collapsed on {domain.name}: {domain.label_free_reason}"
        return None

    def apply_labels(self, label_scores: LabelScores) -> None:
        for domain in self.weathers:
            if domain.name in label_scores:
                domain.apply_labels(*label_scores[domain.name])
                self.direction = combine_directions(other.direction for other in self.weathers)


def read_verdict(directory: Path) -> Verdict | None:
    """Read `verdict.json`, and apply the label scores of a `results.json` in `directory`."""
    if not (path := directory / VERDICT_FILE).exists():
        return None
    try:
        verdict = Verdict.model_validate(read_json(path, RESULTS_FORMAT))
    except (ValidationError, KeyError) as error:
        raise InputError(f"{path}: damaged, or not written by Squall") from error
    verdict.apply_labels(extract_label_scores(RunDirectory(directory).read_results()))
    return verdict


def extract_label_scores(results: Mapping[str, Any] | None) -> LabelScores:
    """Return the first and last IoU row of each labelled target in a run's `results`."""
    if not results:
        return {}
    columns = zip(results["domains"], results["iou"][0], results["iou"][-1], strict=True)
    return {name: (before, after) for name, before, after in columns if before and after}


def classify_change(gain: float, margin: float) -> Direction:
    if abs(gain) <= margin:
        return "unclear"
    return "better" if gain > 0 else "worse"


def combine_directions(directions: Iterable[Direction]) -> Direction:
    """Return the direction that all decided entries of `directions` share, or "unclear"."""
    decided = set(directions) - {"unclear"}
    return decided.pop() if len(decided) == 1 else "unclear"


def is_iou_lost(before_iou: float, after_iou: float) -> bool:
    return before_iou >= _MIN_LEARNED_IOU and after_iou < _MAX_LOST_IOU_RATIO * before_iou


def describe_change(
    subject: str, means: Sequence[float], margin: float, class_iou: Mapping[str, Sequence[float]]
) -> str:
    """Return a verdict's reason. `means` and each value of `class_iou` are (before, after)."""

    def format_class(name: str) -> str:
        return f"{name} ({class_iou[name][0]:.0f} to {class_iou[name][1]:.0f})"

    gain, span = means[1] - means[0], f"from {means[0]:.1f} to {means[1]:.1f}"
    lost_names = [name for name, iou in class_iou.items() if is_iou_lost(*iou)]
    if classify_change(gain, margin) == "unclear":
        reason = f"{subject} went {span}, within the margin of {margin:.1f}"
    else:
        top = max(class_iou, key=lambda name: gain * (class_iou[name][1] - class_iou[name][0]))
        reason = f"{subject} {'rose' if gain > 0 else 'fell'} {span}"
        reason += "" if top in lost_names else f", most for {format_class(top)}"
    return reason + (f"; lost: {', '.join(map(format_class, lost_names))}" if lost_names else "")
