"""The report as one HTML page with embedded figures and images."""

import base64
from pathlib import Path
from typing import Any

import jinja2
import pandas as pd

from . import notes, summaries
from .arms import Arm, mark_oracle
from .by_class import ALL_DOMAINS, CLASS_DEVIATION, pivot_frame, to_table
from .contents import FIGURE_DIRECTORY, ReportContents
from .headline import build_headline
from .records import RunRecord
from .setting_schedule import build_schedule_table
from .stages import build_stage_table
from .tables import format_cell
from .verdicts import build_arm_verdict_table, build_verdict_details

_MAX_PARTIAL_RUNS = 24
_OMITTED_CLASS_COLUMNS = ["settings", "weather", "seeds", CLASS_DEVIATION]


def render_page(contents: ReportContents, file_names: list[str]) -> str:
    comparison = contents.comparison
    study, arms = comparison.study, contents.listed_arms
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
    )
    environment.filters |= {"format_cell": format_cell, "to_data_url": _to_data_url}
    partial_runs = [run for run in study.unfinished if run.results and run.status != "failed"]
    return environment.get_template("page.jinja").render(
        study=study,
        comparison=comparison,
        contents=contents,
        figure_directory=FIGURE_DIRECTORY,
        files=[name for name in file_names if not name.startswith(FIGURE_DIRECTORY)],
        headline=build_headline(comparison),
        schedule=build_schedule_table(comparison),
        summary=contents.summary_table.drop_empty_columns(),
        classes=contents.build_class_table(arms),
        runs=summaries.build_run_table(comparison).drop_empty_columns(),
        unfinished=summaries.build_unfinished_table(study),
        partial_tables=[
            build_stage_table(title, [run]).drop_empty_columns()
            for run in partial_runs[:_MAX_PARTIAL_RUNS]
            for title in [mark_oracle(f"{run.name} ({run.status})", [run])]
        ],
        verdicts=build_arm_verdict_table(arms),
        verdict=build_verdict_details(comparison),
        details=[_build_arm_details(contents, arm) for arm in contents.detailed_arms],
        caveats=notes.collect_caveats(comparison),
        machines=notes.list_machines(study),
        config=notes.format_config(study),
    )


def _build_arm_details(contents: ReportContents, arm: Arm) -> dict[str, Any]:
    first_run, means, differences = arm.runs[0], contents.class_means, contents.class_differences
    stages = build_stage_table("After each stage", arm.runs)
    means = means[(means["settings"] == arm.name) & (means["weather"] == ALL_DOMAINS)]
    return {
        "name": arm.name,
        "seed": first_run.seed,
        "rows": [row[0] for row in stages.rows],
        "stages": stages.drop_empty_columns(),
        "classes": to_table("Mean over targets", means.drop(columns=_OMITTED_CLASS_COLUMNS)),
        "gains": _nest_differences(differences[differences["settings"] == arm.name]),
        "previews": _read_previews(first_run),
        "legend": dict(zip(first_run.class_set.names, first_run.class_set.colours, strict=True)),
    }


def _nest_differences(differences: pd.DataFrame) -> dict[str, dict[str, tuple[Any, Any]]]:
    """Return the difference and its margin by class and domain, with NaN for missing values."""
    means, margins = (
        pivot_frame(differences, "class", "weather", column)
        for column in ("difference", "95% margin")
    )
    return {
        name: {domain: (means.at[name, domain], margins.at[name, domain]) for domain in means}
        for name in means.index
    }


def _read_previews(run: RunRecord) -> dict[str, list[bytes | None]]:
    """Read each domain's image, label, and prediction for every row of the score matrix."""
    suffixes, previews = ["image", "label", *map(str, range(len(run.results["miou"])))], {}
    for index, domain in enumerate(run.results["domains"]):
        paths = (run.directory.get_preview_file(index, suffix) for suffix in suffixes)
        previews[domain] = [path.read_bytes() if path.exists() else None for path in paths]
    return previews


def _to_data_url(content: bytes, image_type: str) -> str:
    return f"data:image/{image_type};base64,{base64.b64encode(content).decode()}"
