"""Printing a report and writing its files."""

from collections.abc import Sequence
from pathlib import Path

from ...trainers.core.fetch import is_not_weights
from ...trainers.core.outputs import OutputDirectory
from ...trainers.core.uris import format_location, relocate_path
from ..storage.working_copy import open_working_copy
from . import summaries
from .comparison import Comparison
from .contents import FIGURE_DIRECTORY, ReportContents
from .filters import NO_FILTER, RunFilter
from .headline import build_headline
from .notes import collect_caveats
from .page import render_page
from .records import read_study
from .setting_schedule import build_schedule_table
from .terminal import print_runs, print_table
from .verdicts import build_arm_verdict_table

_PAGE_FILE = "index.html"
_MAX_PRINTED_ARMS = 20
# Format 1 wrote these files without recording them in the output manifest.
_FORMAT_1_FILES = _PAGE_FILE, "runs.csv", "summary.csv", "differences.csv", "tables.tex"


def publish_report(
    directory: Path,
    output_directory: Path | None = None,
    baseline: str | None = None,
    run_filter: RunFilter = NO_FILTER,
    names: Sequence[Sequence[str]] = (),
) -> None:
    """Print the report of the run or sweep in `directory`, and write its files."""
    comparison = Comparison(read_study(directory, run_filter), baseline, names)
    _print_comparison(comparison)
    contents = ReportContents(comparison)
    files = contents.render_files()
    files[_PAGE_FILE] = render_page(contents, list(files))
    output_directory = relocate_path(output_directory or directory / "report", "outputs")
    with open_working_copy(output_directory, is_not_weights):
        _write_files(OutputDirectory(output_directory), files)
    print(f"\nReport: {format_location(output_directory / _PAGE_FILE)}")


def _print_comparison(comparison: Comparison) -> None:
    study, arms = comparison.study, comparison.select_top_arms(_MAX_PRINTED_ARMS)
    if len(study.finished) > 1:
        print("", *build_headline(comparison), sep="\n")
        print_table(build_schedule_table(comparison))
        print_table(summaries.build_effect_table(comparison, _MAX_PRINTED_ARMS))
        print_table(summaries.build_summary_table(comparison, arms).drop_empty_columns())
        print_table(summaries.build_difference_table(comparison, arms))
        if not comparison.has_labels:
            print_table(build_arm_verdict_table(arms))
    else:
        print_runs(study)
        if selection := comparison.selection.text:
            print(f"\n{selection}")
    if len(arms) < len(comparison.arms):
        print(f"\nThe baseline and the best {len(arms) - 1} of {len(comparison.arms)} settings.")
    print_table(summaries.build_unfinished_table(study))
    if caveats := collect_caveats(comparison):
        print("", *caveats, sep="\n")


def _write_files(output: OutputDirectory, files: dict[str, str | bytes]) -> None:
    page = output.path / _PAGE_FILE
    if page.is_file() and not output.has_written(page) and b"<title>Squall: " in page.read_bytes():
        output.register_existing_files(_FORMAT_1_FILES)
    output.validate_writable(*files)
    for name, content in files.items():
        output.write_file(name, content, durable=False)
    # Remove the stale figures of an earlier report.
    for path in (output.path / FIGURE_DIRECTORY).glob("*"):
        if f"{FIGURE_DIRECTORY}/{path.name}" not in files:
            output.remove_file(path)
