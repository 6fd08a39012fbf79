"""The tables of one verdict, shared by the terminal output and the report."""

from ..verdict.record import ClassVerdict, DomainVerdict, Verdict
from .tables import Cell, Table

_METRICS = "iou", "agreement", "score", "confidence"
_CLASS_METRICS = *_METRICS, "share"


def build_domain_table(verdict: Verdict) -> Table:
    rows: list[list[Cell]] = [
        [
            domain.name,
            domain.direction,
            domain.label_free_direction if domain.has_labels else "",
            *_get_metric_cells(domain, _METRICS),
            domain.drift,
            domain.frames_judged,
        ]
        for domain in verdict.weathers
    ]
    header = ["weather", "verdict", "without labels", *_build_header(_METRICS), "drift", "frames"]
    has_labels = any(domain.has_labels for domain in verdict.weathers)
    title = "Verdict" if has_labels else "Verdict without labels"
    return Table(f"{title}: {verdict.direction}", header, rows)


def build_class_table(domain: DomainVerdict) -> Table:
    """Build a table of the classes that are labelled, or predicted by either model."""
    rows: list[list[Cell]] = [
        [verdict.name, verdict.direction, *_get_metric_cells(verdict, _CLASS_METRICS)]
        for verdict in domain.classes
        if verdict.after.iou is not None or any(_get_metric_cells(verdict, ("share",)))
    ]
    header = ["class", "verdict", *_build_header(_CLASS_METRICS)]
    return Table(f"Classes in {domain.name}, in %", header, rows)


def _build_header(metrics: tuple[str, ...]) -> list[str]:
    return [
        title for name in metrics for title in (f"{name.replace('iou', 'IoU')} before", "after")
    ]


def _get_metric_cells(
    verdict: DomainVerdict | ClassVerdict, metrics: tuple[str, ...]
) -> list[Cell]:
    models = verdict.before, verdict.after
    return [getattr(model, name, None) for name in metrics for model in models]
