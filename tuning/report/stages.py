"""The stage × domain score matrix as a table."""

from collections import Counter
from collections.abc import Sequence
from statistics import fmean

from ...trainers.inference.metrics import compute_optional_mean
from ..tracking.scores import Scores
from .records import RunRecord, get_initial_model_title
from .tables import Cell, Table, format_cell

STAGE_COLUMNS = ["mean", "worst class", "forgetting"]
BOX_COLUMNS = ["box mean", "box forgetting"]


def build_stage_table(title: str, records: Sequence[RunRecord]) -> Table:
    """Tabulate the mIoU after each stage, averaged over `records` with the same stages."""
    runs = [record.scores for record in records]
    first, box_runs = runs[0], [scores for run in runs if (scores := run.box_scores)]
    names = [get_initial_model_title(records), *(f"after {s}" for s in records[0].stage_names)]
    rows: list[list[Cell]] = []
    for index, name in enumerate(names[: len(first.iou)]):
        miou = _average_columns([run.miou[index] for run in runs])
        mean, forgetting = _average_totals(runs, index)
        worst = _describe_worst_class(runs, index)
        rows.append([name, *miou, mean, worst, forgetting, *_average_totals(box_runs, index)])
    columns = STAGE_COLUMNS + BOX_COLUMNS * bool(box_runs)
    return Table(title, ["mIoU %", *first.domains, *columns], rows)


def _describe_worst_class(runs: Sequence[Scores], row_index: int) -> str | None:
    """Name each run's worst class and average its IoU, as the metric `worst_class_iou` does."""
    if not (worst := [pair for run in runs if (pair := run.find_worst_class(row_index))]):
        return None
    names = (name for name, _ in Counter(name for _, name in worst).most_common())
    return f"{'/'.join(names)} {format_cell(fmean(iou for iou, _ in worst))}"


def _average_totals(runs: Sequence[Scores], row_index: int) -> list[float | None]:
    """Return the mean mIoU and the forgetting at `row_index`; an empty list without `runs`."""
    truncated = [run.truncate_rows(row_index) for run in runs]
    return _average_columns([[s.compute_mean_miou(), s.compute_forgetting()] for s in truncated])


def _average_columns(rows: Sequence[Sequence[float | None]]) -> list[float | None]:
    return [compute_optional_mean(column) for column in zip(*rows, strict=True)]
