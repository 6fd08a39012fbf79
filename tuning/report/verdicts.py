"""The report sections that show the verdicts of a study's runs."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

from .arms import Arm, mark_oracle
from .comparison import Comparison
from .records import Study, get_initial_model_title
from .tables import Cell, Table
from .verdict_tables import build_class_table, build_domain_table


def build_arm_verdict_table(arms: Sequence[Arm]) -> Table:
    """Count the seeds of each arm that are better, unclear and worse on each target."""
    counts: dict[Arm, dict[str, Counter[str]]] = {}
    for arm in arms:
        for run in arm.runs:
            for domain in run.verdict.weathers if run.verdict else ():
                counts.setdefault(arm, {}).setdefault(domain.name, Counter())[domain.direction] += 1
    names = list(dict.fromkeys(name for by_domain in counts.values() for name in by_domain))
    rows: list[list[Cell]] = [
        [arm.name, *(_format_counts(by_domain.get(name, Counter())) for name in names)]
        for arm, by_domain in counts.items()
    ]
    model = get_initial_model_title(run for arm in arms for run in arm.runs).removesuffix(" model")
    return Table(f"Against the {model} model: seeds with each verdict", ["settings", *names], rows)


def build_run_verdict_table(study: Study) -> Table:
    header, rows = ["run"], []
    for run in study.records:
        if run.verdict:
            table = build_domain_table(run.verdict)
            header = ["run", *table.header, "reason"]
            pairs = zip(table.rows, run.verdict.weathers, strict=True)
            rows += [[mark_oracle(run.name, [run]), *row, domain.reason] for row, domain in pairs]
    # The column names of a CSV file must be unique.
    header = [
        header[index - 1].replace("before", name) if name == "after" else name
        for index, name in enumerate(header)
    ]
    return Table("Verdicts", header, rows)


def build_verdict_details(comparison: Comparison) -> dict[str, Any] | None:
    """Return the template context for one run's verdict, preferring a run of the selected arm."""
    selected_runs = comparison.selection.arm.runs if comparison.selection.arm else []
    for run in (*selected_runs, *comparison.study.finished, *comparison.study.unfinished):
        if run.verdict:
            domains = [
                {
                    "verdict": domain,
                    "classes": build_class_table(domain).drop_empty_columns(),
                    "sheets": [
                        (preview, path.read_bytes())
                        for preview in domain.sheets
                        if (path := run.directory.path / preview.file).is_file()
                    ],
                }
                for domain in run.verdict.weathers
            ]
            table = build_domain_table(run.verdict).drop_empty_columns()
            return {"run": mark_oracle(run.name, [run]), "table": table, "weathers": domains}
    return None


def _format_counts(counts: Counter[str]) -> str:
    return ", ".join(f"{count} {direction}" for direction, count in counts.most_common())
